"""spill_load.py NAME GIB: changes and checks that much GPU memory with one framework, while it may move.

count     answers with the steps so far, and how many gave a wrong result
rest      stops computing
recover   answers once a step has taken less than twice as long as the quickest so far
rate S    computes for S seconds and one more, and answers with the steps of that last second
end       exits
"""

import os
import select
import sys
import time
from collections.abc import Callable
from itertools import count

# Takes one step, and says whether the result was right.
Step = Callable[[], bool]

ALLOCATORS = {"torch-expandable": "expandable_segments:True", "torch-async": "backend:cudaMallocAsync"}
GIB = 1 << 30


def counting(size: int, pieces: int, as_graph: bool = False) -> Step:
    """Every element is distinct and grows by one in each step, so a lost or misplaced write stays visible."""
    import torch

    length, steps = size // pieces // 8, count(1)
    tensors = [torch.arange(length, device="cuda") + index * length for index in range(pieces)]
    starts = torch.stack([tensor.sum() for tensor in tensors])

    def add() -> None:
        torch._foreach_add_(tensors, 1)

    replay: Callable[[], None] = add
    if as_graph:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            add()
        replay = graph.replay

    def step() -> bool:
        replay()
        return bool(
            (torch.stack([tensor.sum() for tensor in tensors]) == starts + next(steps) * length).all()
        )

    return step


def training(size: int) -> Step:
    """Trains from the same weights again and again. Each pass must give the first one's losses to the bit."""
    import torch

    torch.use_deterministic_algorithms(True)
    # A layer has 64 MiB, and so have its gradient, its momentum and its first weights.
    layers = [torch.nn.Linear(4096, 4096, device="cuda") for _ in range(size >> 28)]
    model, batch = torch.nn.Sequential(*layers), torch.randn(64, 4096, device="cuda")
    first = {name: value.clone() for name, value in model.state_dict().items()}

    def losses() -> list[float]:
        model.load_state_dict(first)
        optimizer, found = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9), []
        for _ in range(3):
            optimizer.zero_grad()
            loss = (model(batch) - batch).square().mean()
            loss.backward()
            optimizer.step()
            found.append(loss.item())
        return found

    expected = losses()
    return lambda: losses() == expected


def with_arrays(name: str, size: int) -> Step:
    if name == "jax":
        import jax.numpy as arrays
    else:
        import cupy as arrays
    length, steps = 16 << 20, count(1)
    held = [arrays.arange(length, dtype="int32") + index for index in range(size // (4 * length))]

    def step() -> bool:
        taken = next(steps)
        for index in range(len(held)):
            held[index] += 1
        return all(
            bool((one - index - taken == arrays.arange(length)).all()) for index, one in enumerate(held)
        )

    return step


def start(name: str, size: int) -> Step:
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = ALLOCATORS.get(name, "")
    os.environ.update(CUBLAS_WORKSPACE_CONFIG=":4096:8", XLA_PYTHON_CLIENT_PREALLOCATE="false")
    if name in ("jax", "cupy"):
        return with_arrays(name, size)
    if name == "torch-training":
        return training(size)
    return counting(size, size >> 19 if name == "torch-small" else size >> 28, name == "torch-graph")


def main() -> None:
    step = start(sys.argv[1], int(sys.argv[2]) * GIB)
    results, is_resting, quickest = [], False, float("inf")

    def timed_step() -> float:
        nonlocal quickest
        began = time.monotonic()
        results.append(step())
        seconds = time.monotonic() - began
        quickest = min(quickest, seconds)
        return seconds

    timed_step()
    print("ready")
    while True:
        if not is_resting and not select.select([sys.stdin], [], [], 0)[0]:
            timed_step()
            continue
        match sys.stdin.readline().split():
            case ["count"]:
                print(f"steps={len(results)} wrong={results.count(False)}")
            case ["rest"]:
                is_resting = True
                print("ok")
            case ["recover"]:
                deadline = time.monotonic() + 20
                while timed_step() >= 2 * quickest and time.monotonic() < deadline:
                    pass
                print("ok")
            case ["rate", seconds]:
                measure_from, finished = time.monotonic() + float(seconds), []
                while (now := time.monotonic()) < measure_from + 1:
                    taken = timed_step()
                    finished += [taken] if now >= measure_from else []
                print(f"rate={len(finished) / (sum(finished) or 1)}")
            case _:
                return


if __name__ == "__main__":
    main()
