"""Counts the SMs that kernels really run on. A green context numbers its own from 0, whichever they are."""

import ctypes
from ctypes import byref, c_size_t, c_uint64, c_void_p

MOST_SMS = 256
# Each block lingers, so that the blocks spread over every SM that they may use.
KERNEL = b"""
.version 7.0
.target sm_75
.address_size 64
.visible .entry census(.param .u64 marks) {
    .reg .u32 sm;
    .reg .u64 place, offset;
    ld.param.u64 place, [marks];
    mov.u32 sm, %smid;
    cvt.u64.u32 offset, sm;
    add.u64 place, place, offset;
    st.global.u8 [place], 1;
    nanosleep.u32 20000;
    ret;
}
"""

cuda = ctypes.CDLL("libcuda.so.1")


def check(status: int) -> None:
    if status:
        raise RuntimeError(f"CUDA returned {status}")


class Census:
    """Needs a current context."""

    def __init__(self) -> None:
        module, self.kernel, self.marks = c_void_p(), c_void_p(), c_uint64()
        check(cuda.cuModuleLoadData(byref(module), KERNEL))
        check(cuda.cuModuleGetFunction(byref(self.kernel), module, b"census"))
        check(cuda.cuMemAlloc_v2(byref(self.marks), c_size_t(MOST_SMS)))
        check(cuda.cuMemsetD8_v2(self.marks, 0, c_size_t(MOST_SMS)))
        check(cuda.cuCtxSynchronize())

    def launch(self, stream: int = 0) -> None:
        arguments = (c_void_p * 1)(ctypes.addressof(self.marks))
        check(cuda.cuLaunchKernel(self.kernel, 2048, 1, 1, 1024, 1, 1, 0, c_void_p(stream), arguments, None))

    def sms(self) -> list[int]:
        marks = (ctypes.c_uint8 * MOST_SMS)()
        check(cuda.cuCtxSynchronize())
        check(cuda.cuMemcpyDtoH_v2(marks, self.marks, c_size_t(MOST_SMS)))
        return [sm for sm, mark in enumerate(marks) if mark]
