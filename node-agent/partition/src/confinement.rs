//! Keeps, for each CUDA device, the container's SM partition and the green context that replaces the primary context.

use core::{
    cell::UnsafeCell,
    ffi::c_uint,
    ptr::null_mut,
    sync::atomic::{
        AtomicPtr, AtomicU64,
        Ordering::{Acquire, Relaxed, Release},
    },
};

use aliquot_ledger::{Limits, MOST_PIECES, Partition, Paths, SMS_IN_A_GROUP};

use crate::cuda::{
    Device, Error, Handle, INVALID_DEVICE, NOT_PERMITTED, Resource, SM_RESOURCE, Status, WITH_DEFAULT_STREAM,
    driver,
};

const UNREAD: u64 = 0;
/// Marks a device that the process may use in full. It cannot be a packed partition, because it has no SM groups.
const UNCONFINED: u64 = 1 << MOST_PIECES;

struct DeviceState {
    /// The packed partition. It is read only once, because a program may have sized its kernels from the SM count.
    partition: AtomicU64,
    primary: AtomicPtr<core::ffi::c_void>,
    green: AtomicPtr<core::ffi::c_void>,
}

static DEVICES: [DeviceState; 32] = [const {
    DeviceState {
        partition: AtomicU64::new(UNREAD),
        primary: AtomicPtr::new(null_mut()),
        green: AtomicPtr::new(null_mut()),
    }
}; 32];

/// A device on which the process may use only some SMs.
#[derive(Clone, Copy)]
pub(crate) struct Confined {
    device: Device,
    state: &'static DeviceState,
    pub(crate) partition: Partition,
}

impl Confined {
    /// Returns `None` if the container may use the whole device.
    pub(crate) fn on(device: Device) -> Result<Option<Self>, Error> {
        let state = DEVICES.get(device.cast_unsigned() as usize).ok_or(INVALID_DEVICE)?;
        if state.partition.load(Relaxed) == UNREAD {
            let word = read_partition(device)?.map_or(UNCONFINED, Partition::pack);
            _ = state.partition.compare_exchange(UNREAD, word, Relaxed, Relaxed);
        }
        Ok(Partition::unpack(state.partition.load(Relaxed)).map(|partition| Self {
            device,
            state,
            partition,
        }))
    }

    /// The green context that all threads share, as they would the primary one. It is made on first use.
    pub(crate) fn shared_green(self) -> Result<Handle, Error> {
        if self.state.green.load(Acquire).is_null() {
            with_lock(|| {
                if self.state.green.load(Acquire).is_null() {
                    self.state.green.store(self.new_green()?, Release);
                }
                Ok(())
            })?;
        }
        Ok(self.state.green.load(Acquire))
    }

    pub(crate) fn is_primary(self, context: Handle) -> Result<bool, Error> {
        if self.state.primary.load(Relaxed).is_null() {
            self.shared_green()?;
        }
        Ok(self.state.primary.load(Relaxed) == context)
    }

    pub(crate) fn is_shared(self, green: Handle) -> bool {
        self.state.green.load(Acquire) == green
    }

    /// Destroys the shared green context, which cannot outlive a reset of the primary one.
    pub(crate) fn drop_shared_green(self) -> Status {
        let green = self.state.green.swap(null_mut(), Acquire);
        if green.is_null() {
            return Ok(());
        }
        if current()? == as_context(green)? {
            driver!(cuCtxSetCurrent(null_mut() => Handle))?;
        }
        driver!(cuGreenCtxDestroy(green => Handle))
    }

    pub(crate) fn new_green(self) -> Result<Handle, Error> {
        // Retaining the primary context keeps the driver from creating and destroying it for each step below.
        let mut primary = null_mut();
        driver!(cuDevicePrimaryCtxRetain(&mut primary => &mut Handle, self.device => Device))?;
        self.state.primary.store(primary, Relaxed);
        let mut green = null_mut();
        let made = self.resource_descriptor().and_then(|description| {
            driver!(cuGreenCtxCreate(
                &mut green => &mut Handle, description => Handle, self.device => Device, WITH_DEFAULT_STREAM => c_uint
            ))
        });
        driver!(cuDevicePrimaryCtxRelease_v2(self.device => Device)).and(made).map(|()| green)
    }

    /// Splits the device's SMs into groups, and returns a resource descriptor of the groups in the partition.
    fn resource_descriptor(self) -> Result<Handle, Error> {
        let (mut whole, mut left_over) = (Resource::EMPTY, Resource::EMPTY);
        let (mut groups, mut full_groups) = ([Resource::EMPTY; MOST_PIECES as usize], MOST_PIECES - 1);
        driver!(cuDeviceGetDevResource(self.device => Device, &mut whole => &mut Resource, SM_RESOURCE => c_uint))?;
        driver!(cuDevSmResourceSplitByCount(
            groups.as_mut_ptr() => *mut Resource, &mut full_groups => &mut c_uint, &whole => &Resource,
            &mut left_over => &mut Resource, 0 => c_uint, SMS_IN_A_GROUP => c_uint
        ))?;
        *groups.get_mut(full_groups as usize).ok_or(NOT_PERMITTED)? = left_over;

        let (mut own, mut count) = ([Resource::EMPTY; MOST_PIECES as usize], 0);
        let chosen =
            (0..=full_groups).zip(&groups).filter(|(index, _)| self.partition.pieces >> index & 1 == 1);
        for ((position, place), (_, group)) in (1..).zip(&mut own).zip(chosen) {
            (*place, count) = (*group, position);
        }
        let mut description = null_mut();
        driver!(cuDevResourceGenerateDesc(
            &mut description => &mut Handle, own.as_mut_ptr() => *mut Resource, count => c_uint
        ))?;
        Ok(description)
    }
}

/// The green context that replaces this one, if it is the primary context of a confined device.
pub(crate) fn green_in_place_of(context: Handle) -> Option<Handle> {
    let state = DEVICES.iter().find(|state| state.primary.load(Relaxed) == context)?;
    Some(state.green.load(Acquire)).filter(|green| !green.is_null())
}

pub(crate) fn as_context(green: Handle) -> Result<Handle, Error> {
    let mut context = null_mut();
    driver!(cuCtxFromGreenCtx(&mut context => &mut Handle, green => Handle)).map(|()| context)
}

pub(crate) fn current() -> Result<Handle, Error> {
    let mut context = null_mut();
    driver!(cuCtxGetCurrent(&mut context => &mut Handle)).map(|()| context)
}

fn read_partition(device: Device) -> Result<Option<Partition>, Error> {
    const MESSAGE: &str = "aliquot: GPU refused: /run/aliquot is missing or damaged; restart the container\n";
    let mut uuid = [0; 16];
    driver!(cuDeviceGetUuid(&mut uuid => &mut [u8; 16], device => Device))?;
    Limits::occupy_partition(Paths::IN_CONTAINER.limits, u128::from_be_bytes(uuid)).map_err(|_| {
        // SAFETY: the pointer and length are those of one string.
        unsafe { libc::syscall(libc::SYS_write, libc::STDERR_FILENO, MESSAGE.as_ptr(), MESSAGE.len()) };
        NOT_PERMITTED
    })
}

fn with_lock(work: impl FnOnce() -> Status) -> Status {
    struct Mutex(UnsafeCell<libc::pthread_mutex_t>);
    // SAFETY: only pthread's own functions touch it.
    unsafe impl Sync for Mutex {}
    static MUTEX: Mutex = Mutex(UnsafeCell::new(libc::PTHREAD_MUTEX_INITIALIZER));

    // SAFETY: the mutex is initialized and never moves.
    unsafe { libc::pthread_mutex_lock(MUTEX.0.get()) };
    let status = work();
    // SAFETY: this thread locked it above.
    unsafe { libc::pthread_mutex_unlock(MUTEX.0.get()) };
    status
}
