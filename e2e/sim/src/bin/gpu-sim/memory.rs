//! The data in memory objects, and the address spaces through which the GPU reaches it.

use std::{
    collections::BTreeMap,
    fs::File,
    os::unix::fs::FileExt,
    sync::{Arc, Mutex, PoisonError},
};

use gpu_sim::rm::{INVALID, Status};
use rustix::fs::{MemfdFlags, memfd_create};

const CHUNK: u64 = 1 << 20;

pub(crate) enum Content {
    /// Only the chunks that have ever held more than zeros are stored, so that a simulated card costs nothing.
    Card(Mutex<BTreeMap<u64, Vec<u8>>>),
    /// Host memory, as a part of a file: either a process's `/proc/<pid>/mem`, or a memfd that the process can map.
    Host { file: File, start: u64 },
}

impl Content {
    pub(crate) fn mappable(bytes: u64) -> Result<Self, Status> {
        let file = File::from(memfd_create("gpu-sim", MemfdFlags::CLOEXEC).or(Err(INVALID))?);
        file.set_len(bytes).or(Err(INVALID)).map(|()| Self::Host { file, start: 0 })
    }

    /// The range must lie within one chunk. The same goes for `write`.
    pub(crate) fn read(&self, at: u64, buffer: &mut [u8]) -> Result<(), Status> {
        match self {
            Self::Host { file, start } => return file.read_exact_at(buffer, start + at).or(Err(INVALID)),
            Self::Card(chunks) => {
                match chunks.lock().unwrap_or_else(PoisonError::into_inner).get(&(at / CHUNK)) {
                    Some(chunk) => buffer.copy_from_slice(&chunk[index(at % CHUNK)..][..buffer.len()]),
                    None => buffer.fill(0),
                }
            }
        }
        Ok(())
    }

    pub(crate) fn write(&self, at: u64, data: &[u8]) -> Result<(), Status> {
        match self {
            Self::Host { file, start } => return file.write_all_at(data, start + at).or(Err(INVALID)),
            Self::Card(chunks) => {
                let mut chunks = chunks.lock().unwrap_or_else(PoisonError::into_inner);
                if chunks.contains_key(&(at / CHUNK)) || *data != *vec![0; data.len()] {
                    let chunk = chunks.entry(at / CHUNK).or_insert_with(|| vec![0; index(CHUNK)]);
                    chunk[index(at % CHUNK)..][..data.len()].copy_from_slice(data);
                }
            }
        }
        Ok(())
    }
}

/// A mapping keeps its memory alive, whatever becomes of the memory's handles.
#[derive(Clone)]
pub(crate) struct Mapping {
    pub(crate) content: Arc<Content>,
    pub(crate) handle: u32,
    pub(crate) offset: u64,
    pub(crate) length: u64,
}

#[derive(Default)]
pub(crate) struct AddressSpace {
    pub(crate) mappings: BTreeMap<u64, Mapping>,
    /// The lengths of the ranges in which the CUDA driver may map, by their bases.
    pub(crate) ranges: BTreeMap<u64, u64>,
}

impl AddressSpace {
    /// An address space that is a process's own memory.
    pub(crate) fn of_process(file: File) -> Self {
        let content = Arc::new(Content::Host { file, start: 0 });
        Self {
            mappings: [(0, Mapping { content, handle: 0, offset: 0, length: u64::MAX })].into(),
            ..Self::default()
        }
    }

    /// Unmaps a range. The parts of a mapping that lie outside the range stay mapped.
    pub(crate) fn unmap(&mut self, base: u64, length: u64) {
        for edge in [base, base + length] {
            if let Some((&start, mapping)) = self.mappings.range_mut(..edge).next_back()
                && edge - start < mapping.length
            {
                let (offset, length) = (mapping.offset + edge - start, mapping.length - (edge - start));
                let rest = Mapping { offset, length, ..mapping.clone() };
                mapping.length = edge - start;
                self.mappings.insert(edge, rest);
            }
        }
        self.mappings.extract_if(base..base + length, |_, _| true).for_each(drop);
    }

    pub(crate) fn word(&self, address: u64) -> Result<u32, Status> {
        let ((content, at, _), mut word) = (self.resolve(address)?, [0; 4]);
        content.read(at, &mut word).map(|()| u32::from_ne_bytes(word))
    }

    pub(crate) fn set_word(&self, address: u64, value: u32) -> Result<(), Status> {
        self.resolve(address).and_then(|(content, at, _)| content.write(at, &value.to_ne_bytes()))
    }

    /// An error is a GPU fault.
    pub(crate) fn copy(&self, from: u64, destination: &Self, to: u64, bytes: u64) -> Result<(), Status> {
        let (mut done, mut buffer) = (0, vec![0; index(CHUNK.min(bytes))]);
        while done < bytes {
            let ((source, read_at, readable), (target, write_at, writable)) =
                (self.resolve(from + done)?, destination.resolve(to + done)?);
            let piece = &mut buffer[..index((bytes - done).min(readable).min(writable))];
            source.read(read_at, piece).and_then(|()| target.write(write_at, piece))?;
            done += piece.len() as u64;
        }
        Ok(())
    }

    /// The memory at an address, the offset in it, and how much can be reached from there in one piece.
    fn resolve(&self, address: u64) -> Result<(&Content, u64, u64), Status> {
        let (start, mapping) = self.mappings.range(..=address).next_back().ok_or(INVALID)?;
        let left = mapping.length.checked_sub(address - start).filter(|&left| left > 0).ok_or(INVALID)?;
        let at = mapping.offset + address - start;
        Ok((&mapping.content, at, left.min(CHUNK - at % CHUNK)))
    }
}

#[expect(clippy::cast_possible_truncation, reason = "no figure is above a chunk")]
fn index(bytes: u64) -> usize {
    bytes as usize
}
