//! Carries out `ioctl` calls as the kernel module would.

use gpu_sim::{
    protocol::MIB,
    rm::{
        ALLOC, ALLOC_MEMORY, CHANNEL_CLASS, CHANNEL_GROUP_CLASS, CLIENT_CLASS, CONTROL, DEVICE_CLASS,
        DOORBELL_CLASS, DUP, ENGINE_3D_CLASS, ENGINE_COMPUTE_CLASS, EXPORT, FREE, HEAP_ALLOC, HEAP_CONTROL,
        HEAP_FREE, HEAP_SIZE, HOST_MEMORY_CLASS, IMPORT, INVALID, MAP_FOR_CPU, MAP_FOR_GPU, MEMORY_INFO,
        MEMORY_INFO_BY_POINTER, PROCESS_MEMORY_CLASS, REGISTER_FOR_RDMA, SCHEDULE_GROUP, SET_TIME_SLICE,
        SHARE, SUBDEVICE_CLASS, Status, TOTAL_RAM, VIDEO_MEMORY_CLASS, schedule_params_size,
    },
};

use crate::{
    channels::{CopyChannel, TOKEN},
    gpu_uuid, mappings,
    memory::Content,
    notifications::{Caller, join, narrow},
    state::{Holder, State},
};

const DISABLE_CHANNELS: u32 = 0x2080_110B;
const SCHEDULE: u32 = 0xA06F_0103;
const BIND: u32 = 0xA06F_0104;
const GET_SUBMIT_TOKEN: u32 = 0xC36F_0108;
const SURFACE_INFO: u32 = 0x41_0110;
const SET_TAG: u32 = 0x41_0120;
const GET_TAG: u32 = 0x41_0121;

/// Carries out one call, and leaves its status in the argument. An error means that the system call itself fails.
pub(crate) fn answer(state: &mut State, caller: &Caller) -> Result<(), Status> {
    let [number, b'F', size, _] = caller.request.to_le_bytes() else {
        return mappings::answer_uvm(state, caller);
    };
    let (argument, map_size) = (caller.argument, if state.machine.branch() < 580 { 56 } else { 64 });
    let words = caller.read(argument, usize::from(size) / 4)?;
    let (status_at, result) = match (number, &words[..]) {
        (ALLOC, &[client, parent, handle, class, low, high, _, _, _, _, _, _]) => {
            (40, alloc(state, caller, [client, parent, handle, class], join(low, high)))
        }
        (CONTROL, &[client, object, command, _, low, high, size, _]) => {
            (28, control(state, caller, [client, object, command], join(low, high), size))
        }
        (ALLOC_MEMORY, &[client, parent, _, VIDEO_MEMORY_CLASS, ..]) if size == 56 => {
            (40, state.gpu_of(client, parent).map(drop))
        }
        (
            ALLOC_MEMORY,
            &[client, parent, handle, PROCESS_MEMORY_CLASS, _, _, low, high, last_low, last_high, _, _, _, _],
        ) => {
            let file = caller.memory.try_clone().or(Err(INVALID))?;
            let (content, bytes) =
                (Content::Host { file, start: join(low, high) }, join(last_low, last_high) + 1);
            let on_its_gpu =
                state.gpu_of(client, parent).and_then(|gpu| caller.check_device(caller.fd, Some(gpu)));
            (
                40,
                on_its_gpu
                    .and_then(|()| state.add_host_memory(Holder::Handle { client, handle }, bytes, content)),
            )
        }
        (MAP_FOR_CPU, &[client, _, handle, .., fd, _]) if size == 56 => {
            (40, mappings::map_for_cpu(state, caller, client, handle, fd))
        }
        (MAP_FOR_GPU, _) if size == map_size => {
            let status_at = u64::from(size) - 8;
            (status_at, mappings::map_for_gpu(state, caller, &words, argument + status_at - 8))
        }
        (HEAP_CONTROL, &[client, parent, HEAP_ALLOC, ..]) if size == 184 => {
            (20, allocate(state, caller, [client, parent, words[11]], argument + 88))
        }
        (FREE, &[client, _, handle, _]) => {
            state.free(client, handle);
            (12, Ok(()))
        }
        (DUP, &[client, _, handle, source_client, source, _, _]) => (
            24,
            state.duplicate(
                Holder::Handle { client: source_client, handle: source },
                Holder::Handle { client, handle },
            ),
        ),
        (SHARE, &[_, _, _, _, _, _]) => (20, Ok(())),
        _ => return Err(INVALID),
    };
    caller.write(argument + status_at, &[result.err().unwrap_or(0)])
}

fn alloc(
    state: &mut State,
    caller: &Caller,
    [client, parent, handle, class]: [u32; 4],
    params: u64,
) -> Result<(), Status> {
    match class {
        CLIENT_CLASS => caller
            .write(caller.argument + 8, &[state.add_client(caller.pid()?, caller.description(caller.fd)?)]),
        DEVICE_CLASS => state.add_object(client, parent, handle, class, caller.read(params, 1)?[0]),
        SUBDEVICE_CLASS | CHANNEL_GROUP_CLASS | ENGINE_COMPUTE_CLASS | CHANNEL_CLASS | DOORBELL_CLASS => {
            if class == DOORBELL_CLASS {
                state.add_host_memory(
                    Holder::Handle { client, handle },
                    0x1_0000,
                    Content::mappable(0x1_0000)?,
                )?;
            } else if class == CHANNEL_CLASS
                && state
                    .client(client)?
                    .objects
                    .get(&parent)
                    .is_some_and(|parent| parent.class == DEVICE_CLASS)
            {
                make_copy_channel(state, client, handle, &caller.read(params, 18)?)?;
            }
            state.add_object(client, parent, handle, class, state.gpu_of(client, parent)?)
        }
        ENGINE_3D_CLASS => state.start_drawing(client, parent, handle),
        VIDEO_MEMORY_CLASS => allocate(state, caller, [client, parent, handle], params + 64),
        HOST_MEMORY_CLASS => {
            let bytes = caller.read(params + 64, 2).map(|size| join(size[0], size[1]))?;
            state.add_host_memory(Holder::Handle { client, handle }, bytes, Content::mappable(bytes)?)
        }
        _ => Ok(()),
    }
}

fn make_copy_channel(state: &mut State, client: u32, handle: u32, params: &[u32]) -> Result<(), Status> {
    let control_memory = state.allocation(Holder::Handle { client, handle: params[8] })?.content.clone();
    state.client(client)?.channels.copy_channel = Some(CopyChannel {
        handle,
        ring: join(params[2], params[3]),
        entries: Some(params[4]).filter(|entries| entries.is_power_of_two()).ok_or(INVALID)?,
        control_block: (control_memory, join(params[16], params[17])),
        next_entry: 0,
        is_bound: false,
        is_scheduled: false,
    });
    Ok(())
}

/// Carries out the commands that prepare, pause and resume channels.
fn control_channels(
    state: &mut State,
    [client, object, command]: [u32; 3],
    params: &mut [u32],
    size: u32,
) -> Result<(), Status> {
    let is_schedule = size as usize == schedule_params_size(state.machine.branch());
    let own = state.client(client)?;
    let class = own.objects.get(&object).ok_or(INVALID)?.class;
    match (command, own.channels.copy_channel.as_mut().filter(|channel| channel.handle == object)) {
        (BIND, Some(channel)) if size == 4 => channel.is_bound = true,
        (SCHEDULE, Some(channel)) if is_schedule && channel.is_bound => channel.is_scheduled = true,
        (GET_SUBMIT_TOKEN, Some(channel)) if size == 4 && channel.is_bound => params[0] = TOKEN,
        (SCHEDULE_GROUP, _) if is_schedule && class == CHANNEL_GROUP_CLASS => {}
        (DISABLE_CHANNELS, _) if size == 536 && class == SUBDEVICE_CLASS => {
            for (&owner, &channel) in params[6..70].iter().zip(&params[70..]).take(params[1] as usize) {
                let owner = state.client(owner)?;
                owner.objects.get(&channel).filter(|object| object.class == CHANNEL_CLASS).ok_or(INVALID)?;
                owner.channels.set_paused(channel, params[0] & 0xFF == 1);
            }
        }
        _ => return Err(INVALID),
    }
    Ok(())
}

/// Allocates the video memory whose size is at `size_address`, and writes the rounded size there.
fn allocate(
    state: &mut State,
    caller: &Caller,
    [client, parent, handle]: [u32; 3],
    size_address: u64,
) -> Result<(), Status> {
    let size = caller.read(size_address, 2)?;
    let bytes = join(size[0], size[1]).checked_next_multiple_of(2 * MIB).ok_or(INVALID)?;
    state.allocate(
        state.gpu_of(client, parent)?,
        bytes,
        Holder::Handle { client, handle },
        caller.cgroup()?,
    )?;
    caller.write(size_address, &[narrow(bytes), narrow(bytes >> 32)])
}

fn control(
    state: &mut State,
    caller: &Caller,
    [client, object, command]: [u32; 3],
    address: u64,
    size: u32,
) -> Result<(), Status> {
    let mut params = caller.read(address, size as usize / 4)?;
    let own = |handle| Holder::Handle { client, handle };
    let exported = |fd| caller.description(fd).map(|description| Holder::Exported { description });
    match (command, size) {
        (gpu_uuid::COMMAND, _) => {
            let gpu =
                state.control_target(client, caller.description(caller.fd)?, object, SUBDEVICE_CLASS)?;
            gpu_uuid::answer(&state.machine, gpu, size, &mut params)?;
        }
        (MEMORY_INFO, 1028) => {
            let (gpu, count) = (state.gpu_of(client, object)?, params[0] as usize);
            let list = params.get_mut(1..=2 * count).ok_or(INVALID)?;
            fill_in_sizes(list, state.memory_sizes(gpu, caller.cgroup()?));
        }
        (MEMORY_INFO_BY_POINTER, 16) => {
            let gpu =
                state.control_target(client, caller.description(caller.fd)?, object, SUBDEVICE_CLASS)?;
            let list_address = join(params[2], params[3]);
            let mut list = caller.read(list_address, 2 * params[0] as usize)?;
            fill_in_sizes(&mut list, state.memory_sizes(gpu, caller.cgroup()?));
            caller.write(list_address, &list)?;
        }
        (EXPORT, 2128) => state.duplicate(own(params[19]), exported(params[0])?)?,
        (IMPORT, 652) => state.duplicate(exported(params[0])?, own(params[2]))?,
        (SET_TIME_SLICE, 8) => state.set_slice(client, caller.description(caller.fd)?, object, params[0])?,
        // The driver takes only video memory.
        (REGISTER_FOR_RDMA, 32) => _ = state.allocation(own(params[0]))?.gpu.ok_or(INVALID)?,
        (SET_TAG, 4) => *state.tag(own(object))? = params[0],
        (GET_TAG, 4) => params[0] = *state.tag(own(object))?,
        (SURFACE_INFO, 16) => {
            let (allocation, list_address) = (state.allocation(own(object))?, join(params[2], params[3]));
            let mut list = caller.read(list_address, 2 * params[0] as usize)?;
            for pair in list.chunks_mut(2) {
                pair[1] = match pair[0] {
                    7 => narrow(allocation.bytes >> 12),
                    9 => allocation.gpu.map_or(1, |_| 2),
                    _ => return Err(INVALID),
                };
            }
            caller.write(list_address, &list)?;
        }
        _ => control_channels(state, [client, object, command], &mut params, size)?,
    }
    caller.write(address, &params)
}

/// The list has pairs of an index and a size in KiB.
fn fill_in_sizes(list: &mut [u32], [total, heap, free]: [u64; 3]) {
    let sizes = [(TOTAL_RAM, total), (HEAP_SIZE, heap), (HEAP_FREE, free)];
    for pair in list.chunks_mut(2) {
        pair[1] = sizes.into_iter().find(|size| size.0 == pair[0]).map_or(0, |size| narrow(size.1 >> 10));
    }
}
