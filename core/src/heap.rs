//! The symmetric heap's allocator.
//!
//! It keeps a sorted list of live blocks outside the heap, where no remote write can reach it. Free
//! space is the gaps between them, so neighbours coalesce by themselves. First fit is deterministic:
//! PEs that make the same calls get the same offsets.

use crate::{Error, Result};

/// Blocks begin and end on cache lines, so that two objects never share one.
pub(crate) const GRAIN: u64 = 64;

/// Storage for the record of one live allocation. The embedder lends a slice of them.
#[derive(Clone, Copy, Debug, Default)]
pub struct Block {
    start: u64,
    end: u64,
}

/// How full the symmetric heap is, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct HeapUsage {
    /// The whole heap.
    pub size: u64,
    /// What live objects take, each rounded up to 64.
    pub used: u64,
    /// The largest object that would fit.
    pub largest_free: u64,
}

pub(crate) struct Heap<S> {
    storage: S,
    live: usize,
    size: u64,
}

impl<S: core::ops::DerefMut<Target = [Block]>> Heap<S> {
    pub(crate) fn new(storage: S, size: u64) -> Self {
        Self { storage, live: 0, size: size / GRAIN * GRAIN }
    }

    /// The free space before block `index`, or after the last block.
    fn gap(&self, index: usize) -> Block {
        let blocks = &self.storage[..self.live];
        let start = index.checked_sub(1).map_or(0, |before| blocks[before].end);
        Block { start, end: blocks.get(index).map_or(self.size, |block| block.start) }
    }

    fn position(&self, start: u64) -> Result<usize> {
        self.storage[..self.live].binary_search_by_key(&start, |block| block.start).map_err(|_| {
            Error::Invalid { rule: "only a live object of the heap can be freed or resized" }
        })
    }

    /// Returns the offset of a new block. `align` is a power of two.
    pub(crate) fn allocate(&mut self, len: u64, align: u64) -> Result<u64> {
        if self.live == self.storage.len() {
            let limit = self.live as u64;
            let remedy = "free some, or allocate fewer and larger arrays";
            return Err(Error::Limit {
                what: "live symmetric objects",
                need: limit + 1,
                limit,
                remedy,
            });
        }
        for index in 0..=self.live {
            let gap = self.gap(index);
            let start = gap.start.next_multiple_of(align);
            if let Some(end) = end_of(start, len).filter(|&end| end <= gap.end) {
                self.storage.copy_within(index..self.live, index + 1);
                self.storage[index] = Block { start, end };
                self.live += 1;
                return Ok(start);
            }
        }
        Err(Error::HeapFull { need: len, largest: self.usage().largest_free })
    }

    /// Changes a block's length where it stands, and says whether there was room.
    pub(crate) fn resize(&mut self, start: u64, len: u64) -> Result<bool> {
        let index = self.position(start)?;
        let end = end_of(start, len).filter(|&end| end <= self.gap(index + 1).end);
        if let Some(end) = end {
            self.storage[index].end = end;
        }
        Ok(end.is_some())
    }

    pub(crate) fn free(&mut self, start: u64) -> Result<()> {
        let index = self.position(start)?;
        self.storage.copy_within(index + 1..self.live, index);
        self.live -= 1;
        Ok(())
    }

    pub(crate) fn usage(&self) -> HeapUsage {
        let gaps = (0..=self.live).map(|index| self.gap(index)).map(|gap| gap.end - gap.start);
        let (free, largest_free) = gaps.fold((0, 0), |(sum, max), len| (sum + len, len.max(max)));
        HeapUsage { size: self.size, used: self.size - free, largest_free }
    }
}

/// An empty object takes a grain too, so that each object has an offset of its own.
fn end_of(start: u64, len: u64) -> Option<u64> {
    start.checked_add(len.max(1).checked_next_multiple_of(GRAIN)?)
}

#[cfg(test)]
mod tests {
    extern crate std;
    use super::*;
    use proptest::prelude::*;
    use std::{vec, vec::Vec};

    const GRAINS: usize = 256;

    fn grains(len: u64) -> usize {
        len.max(1).div_ceil(GRAIN) as usize
    }

    fn is_free(map: &[bool], first: usize, count: usize) -> bool {
        map.get(first..first + count).is_some_and(|run| !run.contains(&true))
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::with_cases(128)
        })]

        #[test]
        fn agrees_with_a_map_of_grains(
            steps in prop::collection::vec((0..4_u8, 0..3000_u64, 0..12_u32, any::<usize>()), 1..120),
        ) {
            let mut heap = Heap::new(vec![Block::default(); GRAINS], GRAINS as u64 * GRAIN);
            let mut map = [false; GRAINS];
            let mut live: Vec<(usize, usize)> = Vec::new();
            for (kind, len, shift, pick) in steps {
                let count = grains(len);
                if kind < 2 || live.is_empty() {
                    let step = grains(1 << shift);
                    let first = (0..GRAINS).step_by(step).find(|&at| is_free(&map, at, count));
                    prop_assert_eq!(heap.allocate(len, 1 << shift).ok(), first.map(|at| at as u64 * GRAIN));
                    live.extend(first.map(|at| (at, count)));
                } else {
                    let (at, old) = live.swap_remove(pick % live.len());
                    map[at..at + old].fill(false);
                    if kind == 2 {
                        heap.free(at as u64 * GRAIN).unwrap();
                        prop_assert!(heap.free(at as u64 * GRAIN).is_err());
                    } else {
                        let room = is_free(&map, at, count);
                        prop_assert_eq!(heap.resize(at as u64 * GRAIN, len), Ok(room));
                        live.push((at, if room { count } else { old }));
                    }
                }
                live.iter().for_each(|&(at, count)| map[at..at + count].fill(true));
                let longest = map.split(|&used| used).map(<[bool]>::len).max().unwrap();
                prop_assert_eq!(heap.usage().largest_free, longest as u64 * GRAIN);
                prop_assert_eq!(heap.usage().used, map.iter().filter(|&&used| used).count() as u64 * GRAIN);
            }
        }
    }

    #[test]
    fn sizes_past_4_gib_fit_and_absurd_ones_are_refused() {
        let mut heap = Heap::new(vec![Block::default(); 2], 12 << 30);
        assert_eq!(heap.allocate(5 << 30, 1), Ok(0));
        assert_eq!(
            heap.allocate(u64::MAX, 1),
            Err(Error::HeapFull { need: u64::MAX, largest: 7 << 30 })
        );
        assert_eq!(heap.allocate(1, 1), Ok(5 << 30));
        assert!(matches!(heap.allocate(1, 1), Err(Error::Limit { limit: 2, .. })));
    }
}
