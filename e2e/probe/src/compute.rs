//! Gets a CUDA context in each of the ways that programs do, and launches kernels that show which SMs it runs on.
#![allow(unsafe_code)]

use std::{
    ffi::{CStr, c_char, c_int, c_void},
    mem,
};

use anyhow::{Context, ensure};

use crate::cuda::{Cuda, Error, call};

const MOST_SMS: usize = 256;
const SM_COUNT: c_int = 16;

/// `census` marks each SM that it runs on. `spin` never ends and `crash` causes a GPU fault, so those two are only
/// for the simulated driver.
const KERNELS: &CStr = c"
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
.visible .entry spin(.param .u64 unused) { again: bra again; }
.visible .entry crash(.param .u64 unused) { trap; }
";

/// The UUID of the CUDA runtime's private table of driver functions.
const RUNTIME_TABLE: [u8; 16] = 0x6bd5_fb6c_5bf4_e74a_8987_d939_12fd_9df9_u128.to_be_bytes();

type Resource = [u64; 18];

impl Cuda {
    pub(crate) fn launch(&self, name: &str, mut argument: u64) -> Result<(), Error> {
        let (name, mut module, mut kernel) = (format!("{name}\0"), 0, 0);
        call!(self, cuModuleLoadData(&mut module => &mut usize, KERNELS.as_ptr() => *const c_char))?;
        call!(self, cuModuleGetFunction(&mut kernel => &mut usize, module => usize, name.as_ptr() => *const u8))?;
        call!(self, cuLaunchKernel(
            kernel => usize, 2048 => u32, 1 => u32, 1 => u32, 1024 => u32, 1 => u32, 1 => u32, 0 => u32, 0 => usize,
            &&mut argument => &&mut u64, 0 => usize
        ))
    }

    /// Returns the SM count that CUDA reports, and how many SMs a large kernel runs on.
    pub(crate) fn sms(&self) -> Result<String, Error> {
        let (marks, mut copy, mut count) = (self.alloc(MOST_SMS as u64)?, [0; MOST_SMS], 0);
        call!(self, cuMemsetD8_v2(marks => u64, 0 => u8, MOST_SMS => usize))?;
        self.launch("census", marks)?;
        call!(self, cuMemcpyDtoH_v2(&mut copy => &mut [u8; MOST_SMS], marks => u64, MOST_SMS => usize))?;
        call!(self, cuDeviceGetAttribute(&mut count => &mut c_int, SM_COUNT => c_int, 0 => c_int))?;
        let used: usize = copy.into_iter().map(usize::from).sum();
        self.free(marks).map(|()| format!("count={count} used={used}"))
    }

    pub(crate) fn use_device_like_the_runtime(&self) -> anyhow::Result<()> {
        self.call_like_the_runtime(c"cuCtxSetCurrent", 4000)
    }

    /// Launches a kernel and waits as `cudaDeviceSynchronize` does. Fails if the kernel has not ended then.
    pub(crate) fn synchronize_like_the_runtime(&self) -> anyhow::Result<()> {
        let marks = self.alloc(MOST_SMS as u64)?;
        self.launch("census", marks)?;
        self.call_like_the_runtime(c"cuCtxSynchronize", 13000)?;
        call!(self, cuStreamQuery(0 => usize))?;
        Ok(self.free(marks)?)
    }

    /// Does what the CUDA runtime does: gets the primary context from a private table, and passes it to a function from
    /// `cuGetProcAddress`.
    fn call_like_the_runtime(&self, name: &CStr, version: c_int) -> anyhow::Result<()> {
        type GetPrimary = unsafe extern "C" fn(&mut usize, c_int) -> c_int;
        let (mut table, mut context) = (None, 0);
        call!(self, cuGetExportTable(&mut table => &mut Option<&[Option<GetPrimary>; 3]>, &RUNTIME_TABLE => &[u8; 16]))?;
        let get_primary = table.and_then(|table| table[2]).context("the table is empty")?;
        // SAFETY: these are the two functions' types.
        let codes = unsafe {
            let function: Option<unsafe extern "C" fn(usize) -> c_int> =
                mem::transmute(self.look_up(name, version, 0)?);
            [get_primary(&mut context, 0), function.context("the driver lacks the function")?(context)]
        };
        ensure!(codes == [0, 0], "CUDA returned {codes:?}");
        Ok(())
    }

    pub(crate) fn create_context(&self) -> Result<(), Error> {
        call!(self, cuCtxCreate_v2(&mut 0 => &mut usize, 0 => u32, 0 => c_int))
    }

    pub(crate) fn destroy_context(&self) -> Result<(), Error> {
        let mut context = 0;
        call!(self, cuCtxGetCurrent(&mut context => &mut usize))?;
        call!(self, cuCtxDestroy_v2(context => usize))
    }

    pub(crate) fn reset(&self) -> Result<(), Error> {
        call!(self, cuDevicePrimaryCtxReset_v2(0 => c_int))
    }

    /// Makes a green context of all the SM groups that CUDA reports for the device.
    pub(crate) fn create_green_context(&self) -> Result<(), Error> {
        let (mut whole, mut groups, mut count) = ([0; 18], [[0; 18]; 32], 32);
        let (mut description, mut green, mut context) = (0, 0, 0);
        call!(self, cuDeviceGetDevResource(0 => c_int, &mut whole => &mut Resource, 1 => u32))?;
        call!(self, cuDevSmResourceSplitByCount(
            groups.as_mut_ptr() => *mut Resource, &mut count => &mut u32, &whole => &Resource, 0 => usize, 0 => u32, 8 => u32
        ))?;
        call!(self, cuDevResourceGenerateDesc(&mut description => &mut usize, groups.as_ptr() => *const Resource, count => u32))?;
        call!(self, cuGreenCtxCreate(&mut green => &mut usize, description => usize, 0 => c_int, 1 => u32))?;
        call!(self, cuCtxFromGreenCtx(&mut context => &mut usize, green => usize))?;
        call!(self, cuCtxSetCurrent(context => usize))
    }

    /// The name of the function that `cuGetProcAddress` gives, for each CUDA version and stream flag.
    pub(crate) fn lookups(&self) -> Result<String, Error> {
        let names = [
            c"cuCtxCreate",
            c"cuCtxSetCurrent",
            c"cuDeviceGetDevResource",
            c"cuGetProcAddress",
            c"cuLaunchKernel",
            c"cuMemAlloc",
            c"cuNoSuchFunction",
        ];
        let mut found = vec![];
        for name in names {
            for version in [2000, 3020, 7000, 11030, 11040, 12000, 12040, 12050, 13000, 99000] {
                for flags in [0, 1, 2] {
                    found.push(name_of(self.look_up(name, version, flags)?));
                }
            }
        }
        Ok(found.join(" "))
    }

    fn look_up(&self, name: &CStr, version: c_int, flags: u64) -> Result<*mut c_void, Error> {
        let mut found = std::ptr::null_mut();
        call!(self, cuGetProcAddress_v2(
            name.as_ptr() => *const c_char, &mut found => &mut *mut c_void, version => c_int, flags => u64, 0 => usize
        ))?;
        Ok(found)
    }
}

fn name_of(function: *mut c_void) -> String {
    // SAFETY: zeros are a valid `Dl_info`, and a name that `dladdr` gives is a C string.
    unsafe {
        let mut info: libc::Dl_info = mem::zeroed();
        libc::dladdr(function, &raw mut info);
        if info.dli_sname.is_null() {
            "-".into()
        } else {
            CStr::from_ptr(info.dli_sname).to_string_lossy().into()
        }
    }
}
