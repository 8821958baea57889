"""frameworks.py NAME: computes with one framework, fills the GPU until it is refused, and computes again.

Small integers keep float32 arithmetic exact, so every result must match the CPU's to the bit.
"""

import os
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np

STEP = 64 << 20
LEFT, RIGHT = np.random.default_rng(1).integers(-4, 5, (2, 512, 512)).astype(np.float32)
PRODUCT = LEFT @ RIGHT

# What computes and says whether it was right, and what takes one more step of memory.
Workload = tuple[Callable[[], bool], Callable[[], object]]


def with_torch(name: str) -> Workload:
    settings = {
        "torch-expandable-segments": "expandable_segments:True",
        "torch-malloc-async": "backend:cudaMallocAsync",
    }
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = settings.get(name, "")
    import torch

    left, right = torch.from_numpy(LEFT).cuda(), torch.from_numpy(RIGHT).cuda()
    result = left @ right

    def plain() -> torch.Tensor:
        return left @ right

    def from_graph() -> torch.Tensor:
        # A graph holds only addresses. Using its inputs here keeps them from being freed under it.
        left.copy_(torch.from_numpy(LEFT))
        right.copy_(torch.from_numpy(RIGHT))
        result.zero_()
        graph.replay()
        return result

    def from_other_process() -> torch.Tensor:
        result.zero_()
        torch.cuda.synchronize()
        pipe.send((left, right, result))
        pipe.recv()
        return result

    def from_triton() -> torch.Tensor:
        from triton_product import product

        result.zero_()
        product[(16, 16)](left, right, result, 512, 32)
        return result

    compute: Callable[[], torch.Tensor] = plain
    if name == "torch-graph":
        graph, compute = torch.cuda.CUDAGraph(), from_graph
        with torch.cuda.graph(graph):
            torch.mm(left, right, out=result)
    elif name == "torch-compile":
        compute = torch.compile(lambda: ((left + 1) @ right - right.sum(0)).clamp(min=-1e6))
    elif name == "torch-shared-tensor":
        context, compute = torch.multiprocessing.get_context("spawn"), from_other_process
        pipe, theirs = context.Pipe()
        context.Process(target=multiply_shared, args=(theirs,), daemon=True).start()
    elif name == "triton":
        compute = from_triton
    return (
        lambda: bool((compute().cpu().numpy() == PRODUCT).all()),
        lambda: torch.empty(STEP, dtype=torch.uint8, device="cuda"),
    )


def multiply_shared(pipe: Connection) -> None:
    import torch.multiprocessing

    while True:
        left, right, result = pipe.recv()
        torch.mm(left, right, out=result)
        torch.cuda.synchronize()
        pipe.send(None)


def with_jax() -> Workload:
    import jax
    import jax.numpy as jnp

    gpu = jax.devices("gpu")[0]
    left, right = jax.device_put((LEFT, RIGHT), gpu)
    return (
        lambda: bool((np.asarray(jax.jit(jnp.matmul)(left, right)) == PRODUCT).all()),
        lambda: jnp.zeros(STEP, jnp.uint8, device=gpu).block_until_ready(),
    )


def with_cupy() -> Workload:
    import cupy

    left, right = cupy.asarray(LEFT), cupy.asarray(RIGHT)
    return lambda: bool(((left @ right + 0).get() == PRODUCT).all()), lambda: cupy.empty(STEP, cupy.uint8)


def main() -> None:
    # Triton would ask ldconfig, which this pod's image lacks.
    for folder in os.environ["LD_LIBRARY_PATH"].split(":"):
        if Path(folder, "libcuda.so.1").exists():
            os.environ["TRITON_LIBCUDA_PATH"] = folder
    name = sys.argv[1]
    is_right, take_step = {"jax": with_jax, "cupy": with_cupy}.get(name, lambda: with_torch(name))()
    right_before = is_right()
    held = []
    try:
        while True:
            held.append(take_step())
    except Exception as error:
        print(f"{type(error).__name__}: {str(error)[:200]}")
        refused = "out of memory" in str(error).lower() or "OutOfMemory" in type(error).__name__
    del held[-2:]
    print(f"refused={refused} right={right_before and is_right()}")


if __name__ == "__main__":
    main()
