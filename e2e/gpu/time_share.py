"""time_share.py MODE: times launches without and with the container's compute share, in one process.

Each input line is answered with the microseconds without the share, a bar, and those with it.
"""

import ctypes
import itertools
import sys
from collections.abc import Callable
from ctypes import byref, c_char_p, c_int, c_void_p
from functools import partial

from census import check, cuda
from own_turn import time_slice
from time_driver import launch_timer
from timing import serve

LIBCUDAS_SLICE = 2048
RUNS = 5


def past_the_partition_library(name: bytes, *arguments: object) -> None:
    system_dlsym = ctypes.CDLL("libdl.so.2").dlsym
    system_dlsym.argtypes, system_dlsym.restype = [c_void_p, c_char_p], c_void_p
    check(ctypes.CFUNCTYPE(c_int)(system_dlsym(cuda._handle, name))(*arguments))


def main() -> None:
    whole, own = c_void_p(), c_void_p()
    check(cuda.cuInit(0))
    check(cuda.cuDevicePrimaryCtxRetain(byref(own), 0))
    check(cuda.cuCtxSetCurrent(own))
    timer = launch_timer(cuda, RUNS)
    sides: list[tuple[Callable[[], object], Callable[[], str]]]
    if sys.argv[1] == "time-slicing":
        short = time_slice()
        assert short != LIBCUDAS_SLICE
        # Both sides launch on one stream, because two streams differ in speed by themselves.
        sides = [(partial(time_slice, length), timer) for length in (LIBCUDAS_SLICE, short)]
    else:
        past_the_partition_library(b"cuDevicePrimaryCtxRetain", byref(whole), 0)
        assert whole.value != own.value
        use_whole = partial(past_the_partition_library, b"cuCtxSetCurrent", whole)
        use_whole()
        sides = [(use_whole, launch_timer(cuda, RUNS)), (lambda: check(cuda.cuCtxSetCurrent(own)), timer)]
    # Each side goes first as often as second.
    orders = itertools.cycle([(0, 1), (1, 0)])

    def turn(_: str) -> str:
        figures = {}
        for side in next(orders):
            switch, measure = sides[side]
            switch()
            figures[side] = measure()
        return f"{figures[0]} | {figures[1]}"

    serve(turn)


if __name__ == "__main__":
    main()
