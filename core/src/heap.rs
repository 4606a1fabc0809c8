//! The symmetric heap's allocator.
//!
//! It keeps the records of live blocks outside the heap, where no remote write can reach them. Free
//! space is the gaps between blocks, so neighbours coalesce by themselves. First fit is
//! deterministic: PEs that make the same calls get the same offsets.
//!
//! The records form a treap: a search tree by offset that stays about 2 log₂ n deep, because it is
//! also a heap by a hash of the offset. Each record knows the widest gap beneath it, so one descent
//! finds the first gap that is wide enough.

use core::cmp::Ordering;
use core::ops::Range;

use crate::error::require;
use crate::{Error, Result};

/// Blocks begin and end on cache lines, so that two objects never share one.
pub(crate) const GRAIN: u64 = 64;

/// Storage for the record of one live allocation. The embedder lends a slice of them.
#[derive(Clone, Copy, Debug, Default, bytemuck::Zeroable)]
pub struct Block {
    start: u64,
    end: u64,
    /// The widest gap in the part of the heap that this record's subtree covers.
    widest_gap: u64,
    /// The subtrees before and after it. A free record links to the next free one by the first.
    children: [Id; 2],
}

/// A record's index in the storage.
type Id = u32;
const NONE: Id = Id::MAX;

/// A subtree, and the part of the heap that it covers. One with no root is a gap.
#[derive(Clone, Copy)]
struct Subtree {
    root: Id,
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
    whole: Subtree,
    used: u64,
    /// How many records have ever been used, and the first of those that is free again.
    touched: usize,
    free_record: Id,
}

impl<S: core::ops::DerefMut<Target = [Block]>> Heap<S> {
    pub(crate) fn new(storage: S, size: u64) -> Self {
        let whole = Subtree { root: NONE, start: 0, end: size / GRAIN * GRAIN };
        Self { storage, whole, used: 0, touched: 0, free_record: NONE }
    }

    #[cfg(test)]
    fn allocate(&mut self, len: u64, align: u64) -> Result<u64> {
        self.allocate_past(0, len, align)
    }

    /// Returns the offset of a new block, which is `past` or more. `align` is a power of two.
    pub(crate) fn allocate_past(&mut self, past: u64, len: u64, align: u64) -> Result<u64> {
        let limit = self.storage.len().min(NONE as usize) as u64;
        if self.free_record == NONE && self.touched as u64 == limit {
            let remedy = "free some, or allocate fewer and larger arrays";
            let what = "live symmetric objects";
            return Err(Error::Limit { what, need: limit + 1, limit, remedy });
        }
        let full = Error::HeapFull { need: len, largest: self.widest_gap(self.whole) };
        let len = end_of(0, len).ok_or(full)?;
        // A gap with room for the padding too always fits, so the first search never backtracks.
        // Narrower gaps may each have to be tried, and are only the last resort.
        let padded = len.saturating_add(align.saturating_sub(GRAIN));
        let search = |width| self.first_fit(self.whole, past, width, len, align);
        let start = search(padded).or_else(|| search(len)).ok_or(full)?;
        self.add(start, start + len);
        Ok(start)
    }

    /// Changes a block's length where it stands, and says whether there was room.
    pub(crate) fn resize(&mut self, start: u64, len: u64) -> Result<bool> {
        let next_start = self.gap_after(start)?.end;
        let Some(end) = end_of(start, len).filter(|&end| end <= next_start) else {
            return Ok(false);
        };
        self.free(start)?;
        self.add(start, end);
        Ok(true)
    }

    /// Removes a block, and returns the whole gap that it is now part of.
    pub(crate) fn free(&mut self, start: u64) -> Result<Range<u64>> {
        self.gap_after(start)?;
        self.whole.root = self.remove(self.whole, start);
        Ok(self.descend(start).0)
    }

    pub(crate) fn usage(&self) -> HeapUsage {
        HeapUsage {
            size: self.whole.end,
            used: self.used,
            largest_free: self.widest_gap(self.whole),
        }
    }

    fn block(&self, id: Id) -> Option<&Block> {
        self.storage.get(id as usize).filter(|_| id != NONE)
    }

    /// The subtrees before and after the root of `tree`, if it has one.
    fn children(&self, tree: Subtree) -> Option<[Subtree; 2]> {
        let &Block { start, end, children: [before, after], .. } = self.block(tree.root)?;
        Some([
            Subtree { root: before, end: start, ..tree },
            Subtree { root: after, start: end, ..tree },
        ])
    }

    fn widest_gap(&self, tree: Subtree) -> u64 {
        self.block(tree.root).map_or(tree.end - tree.start, |block| block.widest_gap)
    }

    /// Records with a higher priority are nearer the root. The hash is SplitMix64's.
    fn priority(&self, id: Id) -> Option<u64> {
        let mix = |bits: u64, shift: u32, factor: u64| (bits ^ bits >> shift).wrapping_mul(factor);
        let start = self.block(id)?.start;
        Some(mix(mix(start, 30, 0xbf58_476d_1ce4_e5b9), 27, 0x94d0_49bb_1331_11eb))
    }

    /// The lowest aligned place from `past` on for `len` bytes, in a gap of at least `width`.
    fn first_fit(&self, tree: Subtree, past: u64, width: u64, len: u64, align: u64) -> Option<u64> {
        if self.widest_gap(tree) < width || tree.end <= past {
            return None;
        }
        match self.children(tree) {
            Some(sides) => {
                sides.into_iter().find_map(|side| self.first_fit(side, past, width, len, align))
            }
            None => tree
                .start
                .max(past)
                .checked_next_multiple_of(align.max(GRAIN))
                .filter(|&at| at <= tree.end - len),
        }
    }

    /// The gap that follows the block at `start`. It may be empty.
    pub(crate) fn gap_after(&self, start: u64) -> Result<Range<u64>> {
        let (gap, is_live) = self.descend(start);
        require(is_live, "only a live object of the heap can be freed or resized").map(|()| gap)
    }

    /// The gap that holds `start` or follows its block, and whether a block begins there.
    fn descend(&self, start: u64) -> (Range<u64>, bool) {
        let (mut tree, mut is_live) = (self.whole, false);
        while let Some([before, after]) = self.children(tree) {
            is_live |= before.end == start;
            tree = if start < before.end { before } else { after };
        }
        (tree.start..tree.end, is_live)
    }

    /// Records a block that lies within a gap. There is a record to spare.
    fn add(&mut self, start: u64, end: u64) {
        let id = match self.block(self.free_record) {
            Some(&Block { children: [next, _], .. }) => {
                core::mem::replace(&mut self.free_record, next)
            }
            None => {
                self.touched += 1;
                self.touched as Id - 1
            }
        };
        self.storage[id as usize] = Block { start, end, widest_gap: 0, children: [NONE; 2] };
        self.used += end - start;
        self.whole.root = self.insert(self.whole, id);
    }

    /// Puts the record `id` into `tree`. This and the functions below return the tree's new root.
    fn insert(&mut self, tree: Subtree, id: Id) -> Id {
        let Some(sides) = self.children(tree) else {
            return self.update(Subtree { root: id, ..tree });
        };
        let side = usize::from(self.storage[id as usize].start > sides[0].end);
        let child = self.insert(sides[side], id);
        self.storage[tree.root as usize].children[side] = child;
        if self.priority(child) > self.priority(tree.root) {
            self.rotate(tree, side)
        } else {
            self.update(tree)
        }
    }

    /// Takes the block at `start` out of `tree`, by rotating it down until it is a leaf.
    fn remove(&mut self, mut tree: Subtree, start: u64) -> Id {
        let block = self.storage[tree.root as usize];
        let side = match start.cmp(&block.start) {
            Ordering::Less => 0,
            Ordering::Greater => 1,
            Ordering::Equal if block.children == [NONE; 2] => {
                self.used -= block.end - block.start;
                self.storage[tree.root as usize].children[0] = self.free_record;
                self.free_record = tree.root;
                return NONE;
            }
            Ordering::Equal => {
                let [before, after] = block.children.map(|child| self.priority(child));
                let rising = usize::from(after > before);
                tree.root = self.rotate(tree, rising);
                1 - rising
            }
        };
        let child = self.remove(self.child(tree, side), start);
        self.storage[tree.root as usize].children[side] = child;
        self.update(tree)
    }

    /// Makes the root's child on `side` the root.
    fn rotate(&mut self, tree: Subtree, side: usize) -> Id {
        let rising = self.storage[tree.root as usize].children[side];
        let inner = &mut self.storage[rising as usize].children[1 - side];
        self.storage[tree.root as usize].children[side] = core::mem::replace(inner, tree.root);
        let rotated = Subtree { root: rising, ..tree };
        self.update(self.child(rotated, 1 - side));
        self.update(rotated)
    }

    /// Works out the root's widest gap from those of its children.
    fn update(&mut self, tree: Subtree) -> Id {
        let [before, after] = self.children(tree).expect("the tree has a root");
        self.storage[tree.root as usize].widest_gap =
            self.widest_gap(before).max(self.widest_gap(after));
        tree.root
    }

    fn child(&self, tree: Subtree, side: usize) -> Subtree {
        self.children(tree).expect("the tree has a root")[side]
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
                    let roomy = (0..GRAINS).find(|&at| is_free(&map, at, count + step - 1));
                    let first = roomy.map(|at| at.next_multiple_of(step))
                        .or((0..GRAINS).step_by(step).find(|&at| is_free(&map, at, count)));
                    prop_assert_eq!(heap.allocate(len, 1 << shift).ok(), first.map(|at| at as u64 * GRAIN));
                    live.extend(first.map(|at| (at, count)));
                } else {
                    let (at, old) = live.swap_remove(pick % live.len());
                    map[at..at + old].fill(false);
                    if kind == 2 {
                        let first = map[..at].iter().rposition(|&used| used).map_or(0, |last| last + 1);
                        let end = (at..GRAINS).find(|&grain| map[grain]).unwrap_or(GRAINS);
                        prop_assert_eq!(heap.free(at as u64 * GRAIN), Ok(first as u64 * GRAIN..end as u64 * GRAIN));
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
    fn the_tree_stays_shallow_when_blocks_come_and_go_in_order() {
        fn depth(heap: &Heap<Vec<Block>>, tree: Subtree) -> usize {
            let deeper = |[one, other]: [Subtree; 2]| depth(heap, one).max(depth(heap, other));
            heap.children(tree).map_or(0, |sides| 1 + deeper(sides))
        }
        for align in [GRAIN, 4096] {
            let mut heap = Heap::new(vec![Block::default(); 1 << 14], 1 << 30);
            (0..1 << 14).for_each(|nth| assert_eq!(heap.allocate(1, align), Ok(nth * align)));
            assert!(depth(&heap, heap.whole) <= 3 * 14);
            (0..1 << 14).step_by(2).for_each(|nth| assert!(heap.free(nth * align).is_ok()));
            assert!(depth(&heap, heap.whole) <= 3 * 13);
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
