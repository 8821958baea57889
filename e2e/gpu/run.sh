#!/bin/sh
# The GPU kit's entry point. It needs root, an NVIDIA driver, and a python3 with PyTorch, Triton, JAX, CuPy and pynvml.
#
#   ./run [CHECK...]                runs the hardware checks, or those named in that order, and prints a table
#   ./run record FOLDER [NAME...]   records the driver's calls for e2e/recordings
#   ./run round-trip [RECORDING]    moves a process's GPU memory to the host and back
set -eu
kit=$(cd "$(dirname "$0")" && pwd)

if [ "${1:-}" = record ]; then
    mkdir -p "${2:?name a folder for the recordings}"
    shift
    exec python3 "$kit/gpu/record.py" "$kit/lib/libioctl_recorder.so" "$@"
fi
if [ "${1:-}" = round-trip ]; then
    shift
    exec python3 "$kit/gpu/round_trip.py" "$kit/lib" "$@"
fi
exec "$kit/bin/xtask" gpu-check "$kit" "$@"
