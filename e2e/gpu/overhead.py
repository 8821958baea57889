"""Times a short run of the measure that each input line names. Prints microseconds for one operation."""

import ctypes
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as functional

LAYERS, WIDTH, HEADS, CONTEXT, VOCABULARY = 12, 768, 12, 256, 32000
TIME_CUDA_START = """
import ctypes, time
cuda, start = ctypes.CDLL("libcuda.so.1"), time.perf_counter()
assert cuda.cuInit(0) == 0 and cuda.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), 0) == 0
print((time.perf_counter() - start) * 1e6)
"""


def timed(operation: Callable[[], object], count: int) -> float:
    operation()
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(count):
        operation()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e6 / count


def decoder() -> Callable[[], None]:
    """One greedy step of a GPT-2-sized transformer with random weights and a key-value cache."""

    def random(*shape: int) -> torch.Tensor:
        return torch.randn(*shape, device="cuda", dtype=torch.bfloat16) * 0.02

    shapes = [
        (WIDTH, 3 * WIDTH),
        (WIDTH, WIDTH),
        (WIDTH, 4 * WIDTH),
        (4 * WIDTH, WIDTH),
        (2, HEADS, CONTEXT, WIDTH // HEADS),
    ]
    layers, embedding = (
        [[random(*shape) for shape in shapes] for _ in range(LAYERS)],
        random(VOCABULARY, WIDTH),
    )
    token = 0

    def step() -> None:
        nonlocal token
        state = embedding[token : token + 1]
        for attend, project, widen, narrow, cache in layers:
            heads = (functional.layer_norm(state, [WIDTH]) @ attend).view(3, HEADS, 1, -1)
            cache[:, :, -1:] = heads[1:]
            state = (
                state
                + functional.scaled_dot_product_attention(heads[:1], cache[:1], cache[1:]).reshape(1, -1)
                @ project
            )
            state = state + functional.gelu(functional.layer_norm(state, [WIDTH]) @ widen) @ narrow
        token = int((state @ embedding.T).argmax())

    return step


def main() -> None:
    cuda, pointer = ctypes.CDLL("libcuda.so.1"), ctypes.c_uint64()
    counter, graph, decode = torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph(), decoder()
    with torch.cuda.graph(graph):
        counter.add_(1)
    decode()

    def malloc_and_free() -> None:
        if cuda.cuMemAlloc_v2(ctypes.byref(pointer), ctypes.c_size_t(16 << 20)) or cuda.cuMemFree_v2(pointer):
            raise RuntimeError("malloc or free failed")

    measures: dict[str, Callable[[], float]] = {
        "kernel": lambda: timed(counter.zero_, 4000),
        "graph": lambda: timed(graph.replay, 4000),
        "decode": lambda: timed(decode, 12),
        "malloc": lambda: timed(malloc_and_free, 100),
        "start": lambda: float(subprocess.check_output([sys.executable, "-S", "-c", TIME_CUDA_START])),
        "spawn": lambda: timed(lambda: os.waitpid(os.posix_spawn("/usr/bin/true", ["true"], {}), 0), 100),
    }
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    print(f"guarded={int('aliquot_guard' in Path('/proc/self/maps').read_text())}")
    for line in sys.stdin:
        print(measures[line.strip()]())


if __name__ == "__main__":
    main()
