//! The calls that map memory: into a CUDA context, into an address space of the caller's own, and for the CPU.

use gpu_sim::{
    protocol::{Copied, MIB},
    rm::{DOORBELL_CLASS, INVALID, Status, UVM_CREATE_RANGE, UVM_FREE_RANGE, UVM_INITIALIZE, UVM_MAP},
    uvm,
};

use crate::{
    memory::{AddressSpace, Content, Mapping},
    notifications::{Caller, join, narrow},
    state::{Holder, State},
};

/// Carries out a call of `/dev/nvidia-uvm`.
pub(crate) fn answer_uvm(state: &mut State, caller: &Caller) -> Result<(), Status> {
    let (size, status_at) = uvm::layout(caller.request, state.machine.branch()).ok_or(INVALID)?;
    let (words, description) = (caller.read(caller.argument, size / 4)?, caller.description(caller.fd)?);
    let (base, length) = (join(words[0], words[1]), join(words[2], words[3]));
    let result = match (caller.request, state.contexts.get_mut(&description)) {
        (UVM_INITIALIZE, None) => {
            state.contexts.insert(description, AddressSpace::default()).map_or(Ok(()), |_| Err(INVALID))
        }
        (UVM_CREATE_RANGE, Some(space)) => space.ranges.insert(base, length).map_or(Ok(()), |_| Err(INVALID)),
        (UVM_FREE_RANGE, Some(space)) => {
            space.ranges.remove(&base).map(|length| space.unmap(base, length)).ok_or(INVALID)
        }
        (UVM_MAP, Some(_)) => {
            let [client, handle] = [3, 2].map(|from_end| words[words.len() - from_end]);
            let mapping = mapping(state, client, handle, join(words[4], words[5]), length);
            map_into_context(state.contexts.entry(description).or_default(), base, length, mapping).and_then(
                |()| state.duplicate(Holder::Handle { client, handle }, Holder::Mapped { description, base }),
            )
        }
        _ => Err(INVALID),
    };
    caller.write(caller.argument + status_at as u64, &[result.err().unwrap_or(0)])
}

/// Like the real driver, it removes what was there before anything else can fail.
fn map_into_context(
    space: &mut AddressSpace,
    base: u64,
    length: u64,
    new: Result<Mapping, Status>,
) -> Result<(), Status> {
    space
        .ranges
        .range(..=base)
        .next_back()
        .filter(|&(start, size)| base + length <= start + size)
        .ok_or(INVALID)?;
    space.unmap(base, length);
    space.mappings.insert(base, new?);
    Ok(())
}

fn mapping(state: &mut State, client: u32, handle: u32, offset: u64, length: u64) -> Result<Mapping, Status> {
    let allocation = state.allocation(Holder::Handle { client, handle })?;
    let fits = offset + length <= allocation.bytes;
    fits.then(|| Mapping { content: allocation.content.clone(), handle, offset, length }).ok_or(INVALID)
}

/// Writes the address that it chose at `address_at`.
pub(crate) fn map_for_gpu(
    state: &mut State,
    caller: &Caller,
    words: &[u32],
    address_at: u64,
) -> Result<(), Status> {
    let (client, handle) = (words[0], words[3]);
    let new = mapping(state, client, handle, join(words[4], words[5]), join(words[6], words[7]))?;
    let mappings = &mut state.client(client)?.own_space.mappings;
    let address = mappings.last_key_value().map_or(5 << 32, |(start, last)| start + last.length + 2 * MIB);
    mappings.insert(address, new);
    caller.write(address_at, &[narrow(address), narrow(address >> 32)])
}

/// The real driver attaches the memory to the descriptor. Here the descriptor is replaced with the memory's file.
pub(crate) fn map_for_cpu(
    state: &mut State,
    caller: &Caller,
    client: u32,
    handle: u32,
    fd: u32,
) -> Result<(), Status> {
    let content = state.allocation(Holder::Handle { client, handle })?.content.clone();
    let (Content::Host { file, start: 0 }, client) = (&*content, state.client(client)?) else {
        return Err(INVALID);
    };
    let doorbell = client.objects.get(&handle).filter(|object| object.class == DOORBELL_CLASS);
    caller.check_device(fd, doorbell.map(|doorbell| doorbell.gpu))?;
    caller.replace_descriptor(fd, file)?;
    if doorbell.is_some() {
        client.channels.doorbell = Some(content);
    }
    Ok(())
}

/// Carries out a `cuMemcpy`. It would run on the process's channels, so it waits while they are paused.
pub(crate) fn copy(
    state: &mut State,
    process: &AddressSpace,
    client: u32,
    space: u64,
    [address, buffer, bytes]: [u64; 3],
    to_gpu: bool,
) -> Copied {
    if state.client(client).is_ok_and(|client| client.channels.is_paused()) {
        return Copied::Paused;
    }
    let copy = |gpu: &AddressSpace| {
        if to_gpu {
            process.copy(buffer, gpu, address, bytes)
        } else {
            gpu.copy(address, process, buffer, bytes)
        }
    };
    if state.contexts.get(&space).is_some_and(|gpu| copy(gpu).is_ok()) { Copied::Done } else { Copied::Fault }
}
