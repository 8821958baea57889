"""Reads and sets the time slice of this process's context, whose handles are in the container's ledger."""

import ctypes
import fcntl
import os
import struct
from pathlib import Path

CONTEXTS = slice(524_592, 591_152)
CONTROL, SET_SLICE, GET_SLICE = 0xC020462A, 0xA06C0103, 0xA06C0104


def time_slice(new: int | None = None) -> int:
    lines = struct.iter_unpack("4I", Path("/run/aliquot/ledger").read_bytes()[CONTEXTS])
    group, client, _, fd = next(line for line in lines if line[0] and line[2] >> 8 == os.getpid())
    value = ctypes.c_uint64(new or 0)
    call = struct.pack(
        "4IQ2I", client, group, SET_SLICE if new else GET_SLICE, 0, ctypes.addressof(value), 8, 0
    )
    if status := struct.unpack("4IQ2I", fcntl.ioctl(fd, CONTROL, call))[-1]:
        raise RuntimeError(f"the driver answered {status:#x}")
    return value.value
