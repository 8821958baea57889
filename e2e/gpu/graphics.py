"""graphics.py vulkan|egl|nvdec: a tenant of that API, which prints its GPU's size and then answers each line.

allocate, free     takes 256 MiB of video memory or gives them back: ok, or refused
fill MIB           allocates until it is refused or has that much: held_mib and refused
check              does its work once: right
work START END     works without pause over that span of wall-clock time: rate and right
slice              the time slice that the driver has for its context
"""

import sys
import time
from collections.abc import Callable
from typing import Protocol

from egl_program import Egl
from nvdec_program import Nvdec
from own_turn import time_slice
from vulkan_program import Vulkan

STEP_MIB = 256


class Program(Protocol):
    def total(self) -> int: ...
    def allocate(self, size: int) -> None: ...
    def free(self) -> None: ...
    def work(self) -> None: ...
    def is_right(self) -> bool: ...


PROGRAMS: dict[str, Callable[[], Program]] = {"vulkan": Vulkan, "egl": Egl, "nvdec": Nvdec}


def allocate(program: Program) -> bool:
    try:
        program.allocate(STEP_MIB << 20)
    except MemoryError:
        return False
    return True


def rate(program: Program, start: float, end: float) -> float:
    """Batches a second, from the first that finishes within the span to the last.

    A small share finishes so few that a count over the whole span would be off by a large part of one.
    """
    finished = []
    while time.time() < end:
        program.work()
        if start <= (now := time.time()) <= end:
            finished.append(now)
    return (len(finished) - 1) / (finished[-1] - finished[0])


def answer(program: Program, words: list[str]) -> object:
    match words:
        case ["allocate"]:
            return "ok" if allocate(program) else "refused"
        case ["free"]:
            program.free()
            return "ok"
        case ["fill", most]:
            held = 0
            while held < int(most) and allocate(program):
                held += STEP_MIB
            return f"held_mib={held} refused={held < int(most)}"
        case ["check"]:
            return f"right={program.is_right()}"
        case ["work", start, end]:
            return f"rate={rate(program, float(start), float(end))} right={program.is_right()}"
        case ["slice"]:
            return time_slice()
    raise ValueError(f"there is no step {words}")


def main() -> None:
    program = PROGRAMS[sys.argv[1]]()
    print(f"total_mib={program.total() >> 20}", flush=True)
    for line in sys.stdin:
        print(answer(program, line.split()), flush=True)


if __name__ == "__main__":
    main()
