"""Times the CUDA driver's start, launches and allocations.

The line `start` replaces the process that uses CUDA. Any other line gives that process one short turn.
"""

import ctypes
import os
import subprocess
import sys
import time
from collections.abc import Callable
from ctypes import byref, c_size_t, c_uint64, c_void_p
from functools import cache, partial
from pathlib import Path

from timing import microseconds, serve

EMPTY_KERNEL = b".version 7.0\n.target sm_75\n.address_size 64\n.visible .entry empty() { ret; }\n"
LAUNCHES, ALLOCATIONS = 400, 10
# The first run of a turn finds the caches cold, and a median of three leaves it out.
RUNS = 3


def check(*statuses: int) -> None:
    if any(statuses):
        raise RuntimeError(f"CUDA returned {statuses}")


@cache
def loops() -> ctypes.CDLL:
    library = Path("/tmp/timed_loops.so")
    if not library.exists():
        source = Path(__file__).with_name("timed_loops.c")
        subprocess.run(["gcc", "-O2", "-shared", "-fPIC", "-o", library, source], check=True)
    return ctypes.CDLL(str(library))


def launch_timer(cuda: ctypes.CDLL, runs: int) -> Callable[[], str]:
    """What times the launches of an empty kernel, and of a graph of it, in the current context."""
    module, kernel, stream, graph, executable = (c_void_p() for _ in range(5))
    check(cuda.cuModuleLoadData(byref(module), EMPTY_KERNEL))
    check(cuda.cuModuleGetFunction(byref(kernel), module, b"empty"), cuda.cuStreamCreate(byref(stream), 1))
    launch = partial(cuda.cuLaunchKernel, kernel, 1, 1, 1, 1, 1, 1, 0, stream, None, None)
    check(
        launch(),
        cuda.cuStreamBeginCapture_v2(stream, 0),
        launch(),
        cuda.cuStreamEndCapture(stream, byref(graph)),
    )
    check(cuda.cuGraphInstantiateWithFlags(byref(executable), graph, c_uint64()))
    check(cuda.cuGraphLaunch(executable, stream))
    kernels = partial(loops().launch_kernels, cuda.cuLaunchKernel, kernel, stream, LAUNCHES)
    graphs = partial(loops().launch_graphs, cuda.cuGraphLaunch, executable, stream, LAUNCHES)

    def timed(loop: Callable[[], int]) -> float:
        return microseconds(lambda: check(loop(), cuda.cuStreamSynchronize(stream)), runs) / LAUNCHES

    return lambda: f"kernel={timed(kernels)} graph={timed(graphs)}"


def measure() -> None:
    cuda, context = ctypes.CDLL("libcuda.so.1"), c_void_p()
    started = time.perf_counter()
    check(cuda.cuInit(0), cuda.cuDevicePrimaryCtxRetain(byref(context), 0), cuda.cuCtxSetCurrent(context))
    start = (time.perf_counter() - started) * 1e6
    allocations = partial(
        loops().allocate_and_free, cuda.cuMemAlloc_v2, cuda.cuMemFree_v2, c_size_t(16 << 20), ALLOCATIONS
    )
    launches = launch_timer(cuda, RUNS)
    print(f"{start=}", flush=True)
    for _ in sys.stdin:
        malloc = microseconds(lambda: check(allocations()), RUNS) / ALLOCATIONS
        print(launches(), f"{malloc=}", flush=True)


class Turns:
    def __init__(self) -> None:
        self.process: subprocess.Popen[str] | None = None

    def take(self, line: str) -> str:
        if line == "start":
            return self.start()
        assert self.process
        print(file=self.process.stdin, flush=True)
        return self.answer()

    def start(self) -> str:
        if self.process:
            self.process.communicate()
        spawn = microseconds(lambda: os.waitpid(os.posix_spawn("/usr/bin/true", ["true"], {}), 0), 21)
        command = [sys.executable, "-S", __file__, "measure"]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        return f"{self.answer()} {spawn=}"

    def answer(self) -> str:
        assert self.process
        assert self.process.stdout
        answer: str = self.process.stdout.readline()
        return answer.strip()


if __name__ == "__main__":
    if sys.argv[1:] == ["measure"]:
        measure()
    else:
        serve(Turns().take)
