"""Prints how long NVIDIA's checkpoint API takes to move 8 GiB of another process off the GPU."""

import ctypes
import multiprocessing
import time

from cuda_worker import Worker, serve


def main() -> None:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    holder = context.Process(target=serve, args=(theirs,))
    holder.start()
    for step in [("start",), ("malloc", 8 << 30)]:
        ours.send(step)
        ours.recv()

    cuda, no_options = Worker(ours), (ctypes.c_uint64 * 16)()
    cuda.call("cuInit", 0)
    start = time.perf_counter()
    cuda.call("cuCheckpointProcessLock", holder.pid, no_options)
    cuda.call("cuCheckpointProcessCheckpoint", holder.pid, no_options)
    print(f"seconds={time.perf_counter() - start}")
    cuda.call("cuCheckpointProcessRestore", holder.pid, no_options)
    cuda.call("cuCheckpointProcessUnlock", holder.pid, no_options)
    ours.send(None)
    holder.join()


if __name__ == "__main__":
    main()
