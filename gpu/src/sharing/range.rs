//! One reserved range of a process's addresses, and what is mapped in it.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, Weak};

use farput_core::Result;

use crate::locked;
use crate::peer::{GpuId, VirtualMemory};

/// Identifies a range uniquely on its machine.
pub(super) type RangeId = [u64; 2];

/// A GPU, and its virtual-memory calls.
#[derive(Clone, Debug)]
pub(super) struct Mapper {
    pub memory: Arc<dyn VirtualMemory>,
    pub gpu: GpuId,
}

#[derive(Debug)]
struct Mapping {
    len: usize,
    /// Holding it keeps its GPU from being reset when the PE that used it ends.
    mapped_by: Mapper,
    /// The GPUs that may reach it.
    allowed: Vec<GpuId>,
}

/// A range that all PEs of one process share. So memory is mapped only once, has one address, and
/// stays until the last of those PEs has ended.
#[derive(Debug)]
pub(super) struct Range {
    pub start: u64,
    len: usize,
    reserved_by: Arc<dyn VirtualMemory>,
    mappings: Mutex<BTreeMap<u64, Mapping>>,
}

impl Range {
    /// This process's range with that id. The first PE to ask reserves it.
    pub fn shared(id: RangeId, memory: &Arc<dyn VirtualMemory>, len: usize) -> Result<Arc<Self>> {
        static RANGES: Mutex<BTreeMap<RangeId, Weak<Range>>> = Mutex::new(BTreeMap::new());
        let mut ranges = locked(&RANGES);
        ranges.retain(|_, range| range.strong_count() > 0);
        if let Some(range) = ranges.get(&id).and_then(Weak::upgrade) {
            return Ok(range);
        }
        let (start, reserved_by) = (memory.reserve(len)?, memory.clone());
        let range = Arc::new(Self { start, len, reserved_by, mappings: Mutex::default() });
        ranges.insert(id, Arc::downgrade(&range));
        Ok(range)
    }

    /// Maps new memory of `mapper`'s GPU.
    ///
    /// # Safety
    ///
    /// The addresses are granules of this range, which nobody else maps.
    pub unsafe fn create(&self, mapper: &Mapper, address: u64, len: usize) -> Result<OwnedFd> {
        // SAFETY: the caller's promise is passed on.
        let file = unsafe { mapper.memory.create(address, len) }?;
        let mapping = Mapping { len, mapped_by: mapper.clone(), allowed: vec![mapper.gpu] };
        locked(&self.mappings).insert(address, mapping);
        Ok(file)
    }

    /// Maps a peer's memory, unless it is in this process or another PE has imported it.
    ///
    /// # Safety
    ///
    /// The addresses are granules of this range, as long as that memory, and meant for it alone.
    pub unsafe fn import(
        &self,
        mapper: &Mapper,
        address: u64,
        len: usize,
        file: BorrowedFd<'_>,
    ) -> Result<()> {
        if let Entry::Vacant(place) = locked(&self.mappings).entry(address) {
            // SAFETY: the caller's promise is passed on, and nothing is mapped there yet.
            unsafe { mapper.memory.import(address, len, file) }?;
            place.insert(Mapping { len, mapped_by: mapper.clone(), allowed: Vec::new() });
        }
        Ok(())
    }

    /// Lets `mapper`'s GPU reach the mapping at `address`, and says whether there is one.
    pub fn allow(&self, mapper: &Mapper, address: u64) -> Result<bool> {
        let mut mappings = locked(&self.mappings);
        let Some(mapping) = mappings.get_mut(&address) else { return Ok(false) };
        if !mapping.allowed.contains(&mapper.gpu) {
            // SAFETY: this is one whole mapping.
            unsafe { mapper.memory.allow(address, mapping.len) }?;
            mapping.allowed.push(mapper.gpu);
        }
        Ok(true)
    }

    /// Removes the mapping at `address`, if there is one.
    ///
    /// # Safety
    ///
    /// Nothing uses it again.
    pub unsafe fn unmap(&self, address: u64) {
        if let Some(Mapping { len, mapped_by, .. }) = locked(&self.mappings).remove(&address) {
            // SAFETY: the caller's promise is passed on.
            unsafe { mapped_by.memory.unmap(address, len) };
        }
    }
}

impl Drop for Range {
    fn drop(&mut self) {
        let mappings = locked(&self.mappings);
        // Another library may still have work queued on the heap, as it may on any memory that is freed.
        mappings.values().for_each(|mapping| mapping.mapped_by.memory.wait_for_kernels());
        // SAFETY: every PE that used the range has ended, and so have the kernels.
        unsafe {
            for (&address, mapping) in mappings.iter() {
                mapping.mapped_by.memory.unmap(address, mapping.len);
            }
            self.reserved_by.unreserve(self.start, self.len);
        }
    }
}
