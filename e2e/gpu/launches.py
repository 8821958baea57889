"""One kernel with a known result, and the four ways to launch it."""

import ctypes
from ctypes import byref, c_int, c_size_t, c_uint32, c_uint64, c_void_p

from census import check, cuda

STEPS, THREADS = 50_000, 1024
KERNEL = b"""
.version 7.0
.target sm_75
.address_size 64
.visible .entry count(.param .u64 result, .param .u32 steps) {
    .reg .u32 value, left;
    .reg .u64 place;
    .reg .pred more;
    ld.param.u64 place, [result];
    ld.param.u32 left, [steps];
    mov.u32 value, %tid.y;
again:
    mad.lo.u32 value, value, value, left;
    sub.u32 left, left, 1;
    setp.ne.u32 more, left, 0;
    @more bra again;
    st.global.u32 [place], value;
    ret;
}
"""


class LaunchConfig(ctypes.Structure):
    _fields_ = (("shape", c_uint32 * 7), ("stream", c_void_p), ("attributes", c_void_p), ("count", c_uint32))


class FixedWork:
    """Needs a current context. Every launch goes to its default stream, with one block for each SM."""

    def __init__(self) -> None:
        module, kernel, stream, graph, executable = (c_void_p() for _ in range(5))
        self.result, self.steps, sms = c_uint64(), c_uint32(STEPS), c_int()
        check(cuda.cuModuleLoadData(byref(module), KERNEL))
        check(cuda.cuModuleGetFunction(byref(kernel), module, b"count"))
        check(cuda.cuMemAlloc_v2(byref(self.result), c_size_t(4)))
        check(cuda.cuDeviceGetAttribute(byref(sms), 16, 0))
        arguments = (c_void_p * 2)(ctypes.addressof(self.result), ctypes.addressof(self.steps))
        shape = (sms.value, 1, 1, THREADS, 1, 1, 0)
        config = LaunchConfig(shape)

        check(cuda.cuStreamCreate(byref(stream), 1))
        check(cuda.cuStreamBeginCapture_v2(stream, 0))
        check(cuda.cuLaunchKernel(kernel, *shape, stream, arguments, None))
        check(cuda.cuStreamEndCapture(stream, byref(graph)))
        check(cuda.cuGraphInstantiateWithFlags(byref(executable), graph, c_uint64()))
        self.launchers = {
            "plain": lambda: check(cuda.cuLaunchKernel(kernel, *shape, None, arguments, None)),
            "extended": lambda: check(cuda.cuLaunchKernelEx(byref(config), kernel, arguments, None)),
            "cooperative": lambda: check(cuda.cuLaunchCooperativeKernel(kernel, *shape, None, arguments)),
            "graph": lambda: check(cuda.cuGraphLaunch(executable, None)),
        }
        self.reference = 0
        for left in range(STEPS, 0, -1):
            self.reference = (self.reference**2 + left) % 2**32

    def clear(self) -> None:
        check(cuda.cuMemsetD32_v2(self.result, self.reference ^ 1, c_size_t(1)))

    def is_right(self) -> bool:
        value = c_uint32()
        check(cuda.cuMemcpyDtoH_v2(byref(value), self.result, c_size_t(4)))
        return value.value == self.reference
