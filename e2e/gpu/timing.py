"""Shared by the timing scripts. Each input line is a turn, answered with microseconds for each measure."""

import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path


def microseconds(operation: Callable[[], object], runs: int) -> float:
    """The median time of several runs."""
    times = []
    for _ in range(runs):
        start = time.perf_counter()
        operation()
        times.append((time.perf_counter() - start) * 1e6)
    return statistics.median(times)


def serve(turn: Callable[[str], str]) -> None:
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    print(f"guarded={int('aliquot_guard' in Path('/proc/self/maps').read_text())}")
    for line in sys.stdin:
        print(turn(line.strip()))
