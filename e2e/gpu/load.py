"""A tenant that works for a span of wall-clock time on each line of input, and answers with its figures.

products plain|graph START END    bf16 matrix products without pause: tflops
launches KIND START END           one integer kernel without pause, launched in that way: rate
requests LABEL START END          a small model's CUDA graph each millisecond: p99 under that label so far
paced LABEL START END             the same every 5 ms
slice                             the time slice that the driver has for this context
guard-cpu                         the seconds of CPU time that the guard's thread has taken
"""

import os
import sys
import time
from collections import defaultdict, deque
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from launches import FixedWork
from own_turn import time_slice

SIZE, BATCH = 4096, 10


def whole_numbers(*shape: int) -> torch.Tensor:
    return torch.randint(-1, 2, shape, generator=torch.Generator().manual_seed(1)).float()


def captured(work: Callable[[], object]) -> Callable[[], None]:
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    replay: Callable[[], None] = graph.replay
    return replay


def batches_a_second(batch: Callable[[], object], start: float, end: float) -> float:
    """Keeps the GPU's queue full from now on, and counts what finishes within the span."""
    queue: deque[torch.cuda.Event] = deque()
    finished = []
    while time.time() < end:
        batch()
        queue.append(torch.cuda.current_stream().record_event())
        if len(queue) > 3:
            queue.popleft().synchronize()
            finished.append(time.time())
    torch.cuda.synchronize()
    return sum(start <= moment <= end for moment in finished) / (end - start)


def guard_cpu_seconds() -> float:
    threads = [task for task in Path("/proc/self/task").iterdir() if "aliquot" in (task / "comm").read_text()]
    (thread,) = threads
    return int((thread / "schedstat").read_text().split()[0]) / 1e9


class Products:
    def __init__(self) -> None:
        self.matrix = torch.randn(SIZE, SIZE).bfloat16()
        self.on_gpu, self.result = self.matrix.cuda(), torch.empty_like(self.matrix, device="cuda")
        self.batches = {"plain": self.batch, "graph": captured(self.batch)}

    def batch(self) -> None:
        for _ in range(BATCH):
            torch.mm(self.on_gpu, self.on_gpu, out=self.result)

    def run(self, kind: str, start: float, end: float) -> str:
        self.result.zero_()
        tflops = batches_a_second(self.batches[kind], start, end) * BATCH * 2 * SIZE**3 / 1e12
        reference = self.matrix[:4].float() @ self.matrix.float()
        return f"rate={tflops} right={torch.allclose(self.result[:4].float().cpu(), reference, 0.02, 0.5)}"


class Requests:
    """Each layer is too small to fill an SM, so the time goes to one kernel waiting for the last."""

    def __init__(self) -> None:
        self.weights, self.input = whole_numbers(24, 64, 64).cuda(), whole_numbers(8, 64).cuda()
        self.output = torch.zeros_like(self.input)
        self.replay = captured(lambda: self.output.copy_(self.model(self.input, self.weights)))
        self.latencies: dict[str, list[float]] = defaultdict(list)

    @staticmethod
    def model(values: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        for layer in weights:
            values = (values @ layer).clamp(-1, 1)
        return values

    def run(self, label: str, start: float, end: float, period: float = 0.001) -> str:
        self.output.zero_()
        latencies, was_finished = self.latencies[label], True
        while (now := time.time()) < end:
            self.replay()
            torch.cuda.synchronize()
            if now >= start:
                latencies.append(time.time() - now)
            # The time means nothing if the wait for the device did not cover the graph.
            was_finished &= torch.cuda.current_stream().query()
            while time.time() < now + period:
                pass
        expected = self.model(self.input.cpu(), self.weights.cpu())
        right = was_finished and torch.equal(self.output.cpu(), expected)
        return f"p99_us={sorted(latencies)[len(latencies) * 99 // 100] * 1e6} {right=}"


def main() -> None:
    torch.set_num_threads(1)
    products, requests, fixed = Products(), Requests(), FixedWork()

    def launches(kind: str, start: float, end: float) -> str:
        fixed.clear()
        rate = batches_a_second(fixed.launchers[kind], start, end)
        return f"{rate=} right={fixed.is_right()}"

    loads: dict[str, Callable[[str, float, float], str]] = {
        "products": products.run,
        "requests": requests.run,
        "paced": partial(requests.run, period=0.005),
        "launches": launches,
    }
    os.sched_setaffinity(0, {int(sys.argv[1])})
    print(f"sms={torch.cuda.get_device_properties(0).multi_processor_count}")
    for line in sys.stdin:
        match line.split():
            case ["slice"]:
                print(time_slice())
            case ["guard-cpu"]:
                print(guard_cpu_seconds())
            case [load, kind, start, end]:
                print(loads[load](kind, float(start), float(end)))


if __name__ == "__main__":
    main()
