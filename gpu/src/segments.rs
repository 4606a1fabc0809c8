//! A context's state in device memory, and its table of the segments that kernels can name.

use std::mem::offset_of;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, MutexGuard};

use bytemuck::Pod;
use farput_core::checks::require;
use farput_core::{Error, Result, World};

use crate::allocators::Owned;
use crate::layout::{self, ContextState, MOST_SEGMENTS, RingMemory, RingState, SegmentEntry};
use crate::{DeviceMemory, Platform};

/// Who executes kernels' atomics on a segment. It must be the same for every PE.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Atomics {
    /// The GPUs, which have all mapped each other's parts.
    Gpu,
    /// The transport, through the proxy: it is host memory, or a network reaches it.
    Transport,
    /// Nobody: the GPUs have mapped each other's parts, but have no native peer atomics. Kernels
    /// refuse atomics and signals that add.
    Missing,
}

/// A heap, or another piece of symmetric memory, as one GPU reaches it.
#[derive(Clone, Debug)]
pub struct KernelSegment {
    /// The symmetric offset of its first byte.
    pub offset: u64,
    /// How many bytes kernels may reach now, on every PE.
    pub len: u64,
    /// This GPU's address for this PE's part. It never changes.
    pub address: u64,
    /// This GPU's address for each PE's part, or 0 for a part that only the proxy reaches.
    pub peers: Vec<u64>,
    /// Whether it is host memory.
    pub on_host: bool,
    /// Who executes atomics on it.
    pub atomics: Atomics,
}

impl KernelSegment {
    pub(crate) fn flags(&self) -> u64 {
        match self.atomics {
            _ if self.on_host => layout::FLAG_ON_HOST,
            Atomics::Gpu => layout::FLAG_DIRECT,
            Atomics::Transport => 0,
            Atomics::Missing => layout::FLAG_DIRECT | layout::FLAG_NO_ATOMICS,
        }
    }

    /// The distance from each PE's part to the next, if it is direct and they are evenly spaced.
    pub(crate) fn stride(&self) -> Option<u64> {
        let mut steps = self.peers.windows(2).map(|pair| pair[1].wrapping_sub(pair[0]));
        let stride = steps.next().unwrap_or(0);
        let direct = self.flags() & layout::FLAG_DIRECT != 0 && !self.peers.contains(&0);
        (direct && steps.all(|step| step == stride)).then_some(stride)
    }
}

/// A `ContextState`, its `RingState`s, and a table of peers for every possible segment. All are
/// allocated at once, because a later allocation could wait for running kernels.
#[derive(Debug)]
pub(crate) struct DeviceState {
    platform: Arc<dyn Platform>,
    memory: Owned<DeviceMemory>,
    rings: usize,
    pes: usize,
    /// The host's copy of the table. An entry of length 0 is free, unless it is the main heap's.
    entries: Mutex<Vec<SegmentEntry>>,
}

impl DeviceState {
    /// `report` is the address of the context's `Report`.
    pub fn new(
        platform: &Arc<dyn Platform>,
        world: &World<'_>,
        rings: usize,
        report: u64,
    ) -> Result<Self> {
        let pes = world.size();
        let words = Self::ring_place(rings) / 8 + MOST_SEGMENTS as usize * pes;
        let memory = Owned::array::<u64>(DeviceMemory(platform.clone()), words)?;
        let state =
            Self { platform: platform.clone(), memory, rings, pes, entries: Mutex::default() };
        state.write(offset_of!(ContextState, report), &[report])?;
        state.write(offset_of!(ContextState, pe), &[world.pe() as u64])?;
        state.write(offset_of!(ContextState, size), &[pes as u64])?;
        Ok(state)
    }

    pub fn address(&self) -> u64 {
        self.memory.address()
    }

    /// The address of the table of peers that goes with entry `index`.
    pub fn peers_address(&self, index: usize) -> u64 {
        self.address() + self.peers_place(index) as u64
    }

    pub fn set_ring(&self, ring: &RingMemory) -> Result<()> {
        self.write(Self::ring_place(ring.index as usize) + offset_of!(RingState, memory), &[*ring])
    }

    pub fn set_mlx5(&self, table: u64) -> Result<()> {
        self.write(offset_of!(ContextState, mlx5), &[table])
    }

    /// The first segment that is set is the main heap.
    pub fn set_segment(&self, segment: &KernelSegment) -> Result<()> {
        require(segment.peers.len() == self.pes, "a segment needs one address for each PE")?;
        let mut entries = self.entries();
        let known = (0..entries.len())
            .find(|&index| entries[index].offset == segment.offset && is_used(&entries, index));
        let index = match known {
            Some(index) => index,
            None => self.add_entry(&mut entries, segment)?,
        };
        self.set_len(&mut entries, index, segment.len)
    }

    pub fn remove_segment(&self, offset: u64) -> Result<()> {
        let mut entries = self.entries();
        let added = (1..entries.len()).find(|&i| entries[i].offset == offset && entries[i].len > 0);
        added.map_or(Ok(()), |index| self.set_len(&mut entries, index, 0))
    }

    /// How many bytes of the main heap kernels may reach now.
    pub fn heap_len(&self) -> u64 {
        self.entries()[0].len
    }

    /// The address by which kernels name a symmetric offset.
    pub fn address_of(&self, offset: u64) -> Result<u64> {
        let entries = self.entries();
        let address = |index: usize| {
            let within = offset.checked_sub(entries[index].offset)?;
            (within <= entries[index].len && is_used(&entries, index))
                .then(|| entries[index].address + within)
        };
        // An offset at the very end of one segment may be the first of the next.
        let found = (0..entries.len()).filter(|&index| address(index).is_some());
        found.max_by_key(|&index| entries[index].offset).and_then(address).ok_or(
            Error::Unsupported {
                what: "memory that this device's kernels cannot reach",
                remedy: "allocate on the symmetric heap",
            },
        )
    }

    /// Writes all of an entry but its length, so that running kernels do not find it yet.
    fn add_entry(&self, entries: &mut Vec<SegmentEntry>, segment: &KernelSegment) -> Result<usize> {
        let index = (0..entries.len()).find(|&i| !is_used(entries, i)).unwrap_or(entries.len());
        require(index < MOST_SEGMENTS as usize, "kernels can reach at most 32 segments")?;
        let entry = SegmentEntry {
            address: segment.address,
            len: 0,
            offset: segment.offset,
            flags: segment.flags(),
            peers: self.peers_address(index),
            padding: [0; 3],
        };
        if index > 0 && !segment.on_host {
            self.write(offset_of!(ContextState, has_device_segment), &[1_u64])?;
        }
        self.write(self.peers_place(index), &segment.peers)?;
        self.write(Self::entry_place(index), &[entry])?;
        entries.resize(entries.len().max(index + 1), entry);
        entries[index] = entry;
        self.write(offset_of!(ContextState, segments_used), &[entries.len() as u64])?;
        Ok(index)
    }

    fn set_len(&self, entries: &mut [SegmentEntry], index: usize, len: u64) -> Result<()> {
        self.write(Self::entry_place(index) + offset_of!(SegmentEntry, len), &[len])?;
        entries[index].len = len;
        Ok(())
    }

    fn entries(&self) -> MutexGuard<'_, Vec<SegmentEntry>> {
        crate::locked(&self.entries)
    }

    const fn ring_place(ring: usize) -> usize {
        size_of::<ContextState>() + ring * size_of::<RingState>()
    }

    const fn entry_place(index: usize) -> usize {
        offset_of!(ContextState, segments) + index * size_of::<SegmentEntry>()
    }

    fn peers_place(&self, index: usize) -> usize {
        Self::ring_place(self.rings) + 8 * index * self.pes
    }

    /// Copies `values` to the byte `place` of the state.
    fn write<T: Pod>(&self, place: usize, values: &[T]) -> Result<()> {
        let bytes: &[u8] = bytemuck::cast_slice(values);
        assert!(place + bytes.len() <= self.memory.region.len);
        let (to, from) = (self.address() + place as u64, NonNull::from(bytes).cast());
        // SAFETY: the range is within the state, as just checked.
        unsafe { self.platform.upload(to, from, bytes.len()) }
    }
}

fn is_used(entries: &[SegmentEntry], index: usize) -> bool {
    index == 0 || entries[index].len > 0
}
