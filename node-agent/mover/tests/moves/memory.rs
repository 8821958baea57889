//! Memory of the fake driver. It is a sparse file, so that the mover can map it and a large block costs nothing.

use std::{collections::BTreeMap, fs::File, os::unix::fs::FileExt, rc::Rc};

use aliquot_mover::Place;

/// A block has data only in a word at each multiple of this, and in its last word.
const DATA_SPACING: u64 = 256 << 20;

pub(crate) struct Memory {
    pub(crate) file: File,
    pub(crate) bytes: u64,
    pub(crate) place: Place,
}

impl Memory {
    pub(crate) fn new(bytes: u64, place: Place) -> Rc<Self> {
        let file = tempfile::tempfile().unwrap();
        file.set_len(bytes).unwrap();
        Rc::new(Self { file, bytes, place })
    }

    pub(crate) fn read(&self, at: u64) -> u32 {
        let mut word = [0; 4];
        self.file.read_exact_at(&mut word, at).unwrap();
        u32::from_le_bytes(word)
    }

    pub(crate) fn write(&self, at: u64, value: u32) {
        assert!(at + 4 <= self.bytes, "a write beyond the memory");
        self.file.write_all_at(&value.to_le_bytes(), at).unwrap();
    }

    pub(crate) fn data_offsets(&self) -> Vec<u64> {
        (0..self.bytes.div_ceil(DATA_SPACING))
            .map(|index| index * DATA_SPACING)
            .chain([self.bytes - 4])
            .collect()
    }
}

#[derive(Clone)]
pub(crate) struct Mapping {
    pub(crate) handle: u32,
    pub(crate) memory: Rc<Memory>,
    /// The address of the memory's first byte, which is before the mapping if another one has replaced its start.
    pub(crate) origin: u64,
    pub(crate) end: u64,
}

/// GPU addresses, and the mapping that starts at each.
#[derive(Default)]
pub(crate) struct PageTable(pub(crate) BTreeMap<u64, Mapping>);

impl PageTable {
    pub(crate) fn map(&mut self, base: u64, length: u64, handle: u32, memory: Rc<Memory>) {
        assert!(length <= memory.bytes, "a mapping beyond the memory");
        self.0.insert(base, Mapping { handle, memory, origin: base, end: base + length });
    }

    /// What a mapping has beyond the range stays.
    pub(crate) fn unmap(&mut self, base: u64, length: u64) {
        let end = base + length;
        let last = self.0.extract_if(base..end, |_, _| true).last();
        self.0.extend(last.filter(|(_, last)| last.end > end).map(|(_, rest)| (end, rest)));
    }

    /// The memory and the offset in it. An address that is not mapped would be a GPU fault.
    pub(crate) fn resolve(&self, address: u64, bytes: u64) -> (&Memory, u64) {
        let (_, mapping) = self.0.range(..=address).next_back().expect("a GPU fault");
        assert!(address + bytes <= mapping.end, "a GPU fault at {address:#x}");
        (&mapping.memory, address - mapping.origin)
    }

    pub(crate) fn read(&self, address: u64) -> u32 {
        let (memory, offset) = self.resolve(address, 4);
        memory.read(offset)
    }
}
