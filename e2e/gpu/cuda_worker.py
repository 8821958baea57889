"""A CUDA process that takes one memory operation at a time from its parent."""

import ctypes
import os
from collections.abc import Callable
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from multiprocessing import reduction
from multiprocessing.connection import Connection

MIB = 1 << 20
DEVICE, HOST_NUMA = 1, 3
POSIX_DESCRIPTOR = 1


class CudaError(RuntimeError):
    def __init__(self, name: str, status: int) -> None:
        super().__init__(f"{name} returned {status}")
        self.status = status


class IpcHandle(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 64),)


def words(*values: int) -> ctypes.Array[c_int]:
    """A zero-padded C structure whose first fields are 32-bit integers."""
    return (c_int * 32)(*values)


class Worker:
    """Keeps the latest object of each kind, so that an operation needs no handle."""

    def __init__(self, parent: Connection) -> None:
        self.parent = parent
        self.cuda = ctypes.CDLL("libcuda.so.1")
        self.context, self.array = c_void_p(), c_void_p()
        self.pointer, self.handle, self.address = c_uint64(), c_uint64(), c_uint64()
        self.descriptor = c_int(-1)
        self.size = c_size_t(256 * MIB)

    def call(self, name: str, *arguments: object) -> None:
        if status := getattr(self.cuda, name)(*arguments):
            raise CudaError(name, status)

    def start(self) -> None:
        self.call("cuInit", 0)
        self.call("cuDevicePrimaryCtxRetain", byref(self.context), 0)
        self.call("cuCtxSetCurrent", self.context)

    def stop(self) -> None:
        self.call("cuDevicePrimaryCtxRelease_v2", 0)

    def second_context(self) -> None:
        self.call("cuCtxCreate_v2", byref(self.context), 0, 0)

    def destroy_second_context(self) -> None:
        self.call("cuCtxDestroy_v2", self.context)

    def memory_info(self) -> None:
        self.call("cuMemGetInfo_v2", byref(c_size_t()), byref(c_size_t()))

    def malloc(self, size: int) -> None:
        self.call("cuMemAlloc_v2", byref(self.pointer), c_size_t(size))

    def free(self) -> None:
        self.call("cuMemFree_v2", self.pointer)

    def malloc_async(self) -> None:
        self.call("cuMemAllocAsync", byref(self.pointer), self.size, None)

    def free_async(self) -> None:
        self.call("cuMemFreeAsync", self.pointer, None)
        self.call("cuCtxSynchronize")

    def pin_host_memory(self) -> None:
        self.call("cuMemAllocHost_v2", byref(c_void_p()), self.size)

    def create_array(self) -> None:
        float_format = 0x20
        self.call("cuArrayCreate_v2", byref(self.array), words(8192, 0, 8192, 0, float_format, 1))

    def destroy_array(self) -> None:
        self.call("cuArrayDestroy", self.array)

    def set_stack_limit(self, size: int) -> None:
        self.call("cuCtxSetLimit", 0, c_size_t(size))

    def vmm_create(self, location: int, handle_types: int) -> None:
        self.call("cuMemCreate", byref(self.handle), self.size, words(1, handle_types, location), c_uint64())

    def vmm_map(self) -> None:
        self.call("cuMemAddressReserve", byref(self.address), self.size, c_size_t(), c_uint64(), c_uint64())
        self.call("cuMemMap", self.address, self.size, c_size_t(), self.handle, c_uint64())
        self.call("cuMemSetAccess", self.address, self.size, words(DEVICE, 0, 3), c_size_t(1))

    def vmm_unmap(self) -> None:
        self.call("cuMemUnmap", self.address, self.size)

    def vmm_release(self) -> None:
        self.call("cuMemRelease", self.handle)

    def vmm_export(self) -> None:
        self.call(
            "cuMemExportToShareableHandle", byref(self.descriptor), self.handle, POSIX_DESCRIPTOR, c_uint64()
        )

    def vmm_import(self) -> None:
        descriptor = c_void_p(self.descriptor.value)
        self.call("cuMemImportFromShareableHandle", byref(self.handle), descriptor, POSIX_DESCRIPTOR)

    def send_descriptor(self) -> None:
        reduction.send_handle(self.parent, self.descriptor.value, os.getppid())

    def receive_descriptor(self) -> None:
        self.descriptor.value = reduction.recv_handle(self.parent)

    def close_descriptor(self) -> int:
        os.close(self.descriptor.value)
        return self.descriptor.value

    def ipc_export(self) -> bytes:
        handle = IpcHandle()
        self.call("cuIpcGetMemHandle", byref(handle), self.pointer)
        return bytes(handle)

    def ipc_open(self, handle: bytes) -> None:
        self.call("cuIpcOpenMemHandle_v2", byref(self.pointer), IpcHandle.from_buffer_copy(handle), 1)

    def ipc_close(self) -> None:
        self.call("cuIpcCloseMemHandle", self.pointer)


def serve(parent: Connection) -> None:
    worker = Worker(parent)
    while step := parent.recv():
        operation: Callable[..., object] = getattr(worker, step[0])
        parent.send(operation(*step[1:]))
