"""Fills the GPU by one path, from several processes at once. Input: `PATH PROCESSES`, then `end`."""

import multiprocessing
import subprocess
import sys
from ctypes import byref, c_size_t, c_uint64, c_void_p
from multiprocessing.connection import Connection
from multiprocessing.synchronize import Barrier

from cuda_worker import DEVICE, MIB, POSIX_DESCRIPTOR, CudaError, Worker, words

OUT_OF_MEMORY = 2
LARGE_MODULE = b".version 7.0\n.target sm_75\n.address_size 64\n.visible .global .b8 large[268435456];\n"


class Filler(Worker):
    """Each `by_` method takes one more step of memory."""

    exported = 0
    stack = 1024
    pool = c_void_p()

    def by_malloc(self) -> None:
        self.malloc(self.size.value)

    def by_malloc_async(self) -> None:
        self.malloc_async()

    def by_array(self) -> None:
        self.create_array()

    def by_vmm(self) -> None:
        self.vmm_create(DEVICE, 0)

    def by_vmm_released(self) -> None:
        self.vmm_create(DEVICE, 0)
        self.vmm_map()
        self.vmm_release()

    def by_vmm_exported(self) -> None:
        self.vmm_create(DEVICE, POSIX_DESCRIPTOR)
        self.vmm_export()
        self.vmm_release()
        self.exported += self.size.value // MIB

    def by_stack(self) -> None:
        self.stack += 1024
        self.set_stack_limit(self.stack)

    def by_graph(self) -> None:
        stream, graph, executable = c_void_p(), c_void_p(), c_void_p()
        self.call("cuStreamCreate", byref(stream), 1)
        self.call("cuStreamBeginCapture_v2", stream, 0)
        self.call("cuMemAllocAsync", byref(self.pointer), self.size, stream)
        self.call("cuStreamEndCapture", stream, byref(graph))
        self.call("cuGraphInstantiateWithFlags", byref(executable), graph, c_uint64())
        self.call("cuGraphLaunch", executable, stream)
        self.call("cuStreamSynchronize", stream)

    def by_user_pool(self) -> None:
        if not self.pool:
            self.call("cuMemPoolCreate", byref(self.pool), words(1, 0, DEVICE))
        self.call("cuMemAllocFromPoolAsync", byref(self.pointer), self.size, self.pool, None)

    def by_context(self) -> None:
        self.second_context()

    def by_module(self) -> None:
        module = c_void_p()
        self.call("cuModuleLoadData", byref(module), LARGE_MODULE)
        self.call("cuModuleGetGlobal_v2", byref(self.pointer), byref(c_size_t()), module, b"large")


def fill(path: str, together: Barrier, parent: Connection) -> None:
    filler = Filler(parent)
    filler.start()
    together.wait()
    try:
        while True:
            getattr(filler, f"by_{path}")()
    except CudaError as error:
        if error.status != OUT_OF_MEMORY:
            print(error, file=sys.stderr)
        parent.send((error.status, filler.exported))
    parent.recv()


def main() -> None:
    print(*(name.removeprefix("by_") for name in vars(Filler) if name.startswith("by_")))
    while line := sys.stdin.readline():
        path, count = line.split()
        together = multiprocessing.Barrier(int(count), timeout=60)
        pipes = [multiprocessing.Pipe() for _ in range(int(count))]
        fillers = [multiprocessing.Process(target=fill, args=(path, together, theirs)) for _, theirs in pipes]
        for filler in fillers:
            filler.start()
        results = [ours.recv() for ours, _ in pipes]
        smi = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
        print(
            f"out_of_memory={sum(status == OUT_OF_MEMORY for status, _ in results)}",
            f"exported_mib={sum(exported for _, exported in results)}",
            f"counted_mib={subprocess.check_output(smi, text=True).strip()}",
        )
        sys.stdin.readline()
        for ours, _ in pipes:
            ours.send(None)
        for filler in fillers:
            filler.join()
        print("ok")


if __name__ == "__main__":
    main()
