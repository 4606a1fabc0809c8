//! Users' own types and memory.

use bytemuck::{Pod, Zeroable};
use farput_core::{Reduction, Scan};

use crate::everywhere;

/// The function `x -> factor * x + term`. Composing such is associative, and not commutative.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct Affine {
    factor: u64,
    term: u64,
    /// Makes it larger than a cache line, and no power of two.
    unused: [u32; 14],
}

impl Affine {
    pub fn of(rank: usize, index: usize) -> Self {
        Self { factor: rank as u64 + 2, term: (7 * rank + index) as u64, unused: [9; 14] }
    }

    pub fn then(self, next: Self) -> Self {
        let (factor, term) = (self.factor * next.factor, self.term * next.factor + next.term);
        Self { factor, term, ..self }
    }

    /// The composition over the first `ranks`.
    pub fn over(ranks: usize, index: usize) -> Self {
        (0..ranks).map(|rank| Self::of(rank, index)).reduce(Self::then).unwrap_or(Self::zeroed())
    }
}

#[test]
fn structures_are_moved_and_reduced_in_rank_order() {
    everywhere(3, |node| {
        let (pe, world) = (node.context(), &node.context().team_world());
        for len in [1, 900] {
            let array = pe.alloc::<Affine>(len)?;
            let cells = pe.local(&array)?;
            (0..len).for_each(|index| cells[index].store(Affine::of(pe.pe(), index)));
            pe.barrier_all()?;
            let mut last = [Affine::zeroed()];
            pe.get(&mut last, array.slice(len - 1..)?, 2)?;
            assert_eq!(last, [Affine::of(2, len - 1)]);
            pe.barrier_all()?;
            pe.reduce(world, &array, &array, Affine::then)?;
            // SAFETY: the reduction has ended, and nothing else writes the array.
            let totals = unsafe { pe.local_slice(&array) }?;
            assert!(totals.iter().copied().eq((0..len).map(|index| Affine::over(3, index))));
        }
        Ok(())
    });
}

#[test]
fn scans_cover_the_lower_ranks() {
    everywhere(3, |node| {
        let (pe, world) = (node.context(), &node.context().team_world());
        let (to, from) = (pe.alloc::<usize>(1)?, pe.alloc::<usize>(1)?);
        // SAFETY: no call is using the array.
        unsafe { pe.local_slice_mut(&from) }?.fill(pe.pe() + 1);
        for (scan, sums) in [(Scan::Inclusive, [1, 3, 6]), (Scan::Exclusive, [0, 1, 3])] {
            pe.scan(world, &to, &from, Reduction::Sum, scan)?;
            assert_eq!(pe.local(&to)?[0].load(), sums[pe.pe()]);
        }
        Ok(())
    });
}
