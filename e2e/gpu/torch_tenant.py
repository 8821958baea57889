"""An ordinary PyTorch program that fills its GPU, then computes with what it has."""

import ctypes
import signal
import subprocess
import time
from pathlib import Path

import torch

MPS_ENABLED = 133
PRODUCTS = 2000


def attached_to_mps() -> int:
    value = ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cuDeviceGetAttribute(ctypes.byref(value), MPS_ENABLED, 0)
    return value.value


def main() -> None:
    smi = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    print(f"torch={torch.__version__} total_mib={torch.cuda.mem_get_info()[1] >> 20}", end=" ")
    print(f"smi_total_mib={subprocess.check_output(smi, text=True).strip()} mps={attached_to_mps()}")

    # Small integers keep float32 products exact, so the GPU must match the CPU to the bit.
    left, right = (torch.randint(-4, 5, (2048, 2048)).float() for _ in range(2))
    expected = (left @ right).cuda()
    left, right = left.cuda(), right.cuda()
    torch.equal(left @ right, expected)

    held = []
    try:
        while True:
            held.append(torch.empty(64 << 20, dtype=torch.uint8, device="cuda"))
    except torch.OutOfMemoryError as error:
        print(f"refused={type(error).__name__} held_mib={64 * len(held)}: {str(error).split(' Of the')[0]}")
    held.pop()

    while not Path("/tmp/compute").exists():
        time.sleep(0.05)
    print(f"products={PRODUCTS} right={sum(torch.equal(left @ right, expected) for _ in range(PRODUCTS))}")
    signal.pause()


if __name__ == "__main__":
    main()
