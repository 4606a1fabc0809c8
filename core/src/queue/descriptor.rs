//! Queue descriptors: a ring's two indices, a cache line each, as rocSHMEM lays them out.

use core::sync::atomic::Ordering::Acquire;

use super::{Array, Word};
use crate::error::require;
use crate::{Allocator, Region, Result};

crate::shared_struct! {
    /// The indices of one ring: 128 bytes, aligned to 64. They count units and only grow.
    #[derive(Debug)]
    #[repr(align(64))]
    pub struct QueueDesc {
        /// Units consumed. The consumer writes it; a producer reads it only when the ring looks full.
        pub(super) read_index: Word,
        read_padding: [u64; 7],
        /// Units reserved by producers on the CPU. Kernels keep theirs in device memory.
        pub(super) write_index: Word,
        write_padding: [u64; 7],
    }
}

#[cfg(not(loom))]
const _: () =
    assert!(size_of::<QueueDesc>() == 128 && core::mem::offset_of!(QueueDesc, write_index) == 64);

impl QueueDesc {
    /// How many units the consumer has taken.
    #[inline]
    pub fn read_index(&self) -> u64 {
        self.read_index.load(Acquire)
    }

    /// How many units producers on the CPU have reserved.
    #[inline]
    pub fn write_index(&self) -> u64 {
        self.write_index.load(Acquire)
    }
}

/// Owns an array of [`QueueDesc`]s in the memory of an [`Allocator`].
#[derive(Debug)]
pub struct QueueDescProxy<A: Allocator>(Array<A, QueueDesc>);

impl<A: Allocator> QueueDescProxy<A> {
    /// Allocates `count` descriptors, with both indices at 0.
    pub fn new(allocator: A, count: usize) -> Result<Self> {
        Self::starting_at(allocator, count, 0)
    }

    pub(super) fn starting_at(allocator: A, count: usize, index: u64) -> Result<Self> {
        require(count > 0, "there must be at least one queue descriptor")?;
        let descriptor = || QueueDesc {
            read_index: Word::new(index),
            read_padding: [0; 7],
            write_index: Word::new(index),
            write_padding: [0; 7],
        };
        Array::new(allocator, count, descriptor).map(Self)
    }

    /// The descriptors.
    pub fn descriptors(&self) -> &[QueueDesc] {
        self.0.values()
    }

    /// Their memory.
    pub fn region(&self) -> Region {
        self.0.region
    }

    /// Where a device finds descriptor `index`, if there is one and it can reach it.
    pub fn device_address(&self, index: usize) -> Option<u64> {
        self.0.device_address(index)
    }
}
