//! Users' own types and memory.

use bytemuck::{Pod, Zeroable};
use farput_conformance::Simulator;
use farput_core::{Context, Error, Reduction, Result, Scan, Team};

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

#[test]
fn members_that_allocate_different_elements_get_an_error() {
    let ran = Simulator::new(2).run(|node| {
        let pe = node.context();
        let error = if pe.pe() == 0 { pe.alloc::<u64>(2).err() } else { pe.alloc::<u32>(4).err() };
        assert!(matches!(error, Some(Error::CallMismatch { .. })), "{error:?}");
        pe.barrier_all()
    });
    ran.unwrap();
}

#[test]
fn an_element_is_aligned_as_its_type_asks() {
    #[derive(Clone, Copy, Pod, Zeroable)]
    #[repr(C, align(256))]
    struct Page([u8; 256]);
    let ran = Simulator::new(1).run(|node| {
        node.context().alloc::<u8>(1)?;
        let pages = node.context().alloc_aligned::<Page>(2, 64)?;
        node.context().local(&pages).map(|pages| pages.as_ptr().addr() % 256)
    });
    assert_eq!(ran, Ok(vec![0]));
}

/// Every collective on slices of about `len` elements.
fn on_slices(pe: Context<'_>, team: &Team<'_>, len: usize) -> Result<()> {
    let (me, size) = (team.rank(), team.size());
    let of = |rank, len| Vec::from_iter((0..len).map(|index| Affine::of(rank, index)));
    let over = |ranks, len| Vec::from_iter((0..len).map(|index| Affine::over(ranks, index)));

    let mut data = of(me, len);
    pe.broadcast_slice(team, &mut data, size - 1)?;
    assert!(data == of(size - 1, len));
    data = of(me, len);
    pe.reduce_slice(team, &mut data, Affine::then)?;
    assert!(data == over(size, len));
    data = of(me, len);
    pe.scan_slice(team, &mut data, Affine::then, Scan::Exclusive)?;
    assert!(data == over(me, len));
    pe.reduce_scatter_slice(team, &mut data, &of(me, size * len), Affine::then)?;
    assert!(data == over(size, size * len)[me * len..][..len]);

    let (mut all, mut counts) = (vec![Affine::zeroed(); size * len], vec![0; size]);
    pe.fcollect_slice(team, &mut all, &of(me, len))?;
    assert!(all.iter().copied().eq((0..size).flat_map(|rank| of(rank, len))));
    pe.alltoall_slice(team, &mut all, &of(me, size * len))?;
    assert!(all.iter().eq(&Vec::from_iter(
        (0..size).flat_map(|rank| of(rank, size * len)[me * len..][..len].to_vec())
    )));
    let total = pe.collect_slice(team, &mut all, &mut counts, &of(me, me * len / size))?;
    assert!(counts.iter().copied().eq((0..size).map(|rank| rank * len / size)));
    assert!(
        all[..total].iter().copied().eq((0..size).flat_map(|rank| of(rank, rank * len / size)))
    );

    let block = |from: usize, to: usize| of(from + 10 * to, (from + 2 * to) % 3 * len / 2);
    let (blocks, expected) =
        ((0..size).map(|to| block(me, to)), (0..size).map(|from| block(from, me)));
    let from_counts = Vec::from_iter(blocks.clone().map(|block| block.len()));
    let total =
        pe.alltoallv(team, &mut all, &mut counts, &Vec::from_iter(blocks.flatten()), &from_counts)?;
    assert!(counts.iter().copied().eq(expected.clone().map(|block| block.len())));
    assert!(all[..total].iter().copied().eq(expected.flatten()));
    Ok(())
}

#[test]
fn collectives_take_slices_and_values() {
    everywhere(3, |node| {
        let (pe, world) = (node.context(), &node.context().team_world());
        assert_eq!(pe.reduce_value(world, 0.5 * pe.pe() as f64, Reduction::Sum)?, 1.5);
        assert_eq!(pe.scan_value(world, 2, Reduction::Product, Scan::Inclusive)?, 2 << pe.pe());
        assert_eq!(pe.broadcast_value(world, [pe.pe(); 2], 1)?, [1, 1]);
        on_slices(pe, world, 0)?;
        on_slices(pe, world, 1)?;
        if pe.pe() != 1 {
            on_slices(pe, &world.active_set(0, 1, 2)?, 5)?;
        }
        // Its staging area is small, so this takes several pieces.
        on_slices(pe, &pe.split_strided(world, 2, -1, 3)?.unwrap(), 130)
    });
}

#[test]
fn bad_slices_fail_on_all_members_and_the_team_goes_on() {
    let ran = Simulator::new(2).run(|node| -> Result<()> {
        let (pe, world) = (node.context(), &node.context().team_world());
        let (me, team) = (pe.pe(), pe.split_strided(world, 0, 1, 2)?.unwrap());
        // The first pieces are alike on both members.
        let longer = pe.reduce_slice(&team, &mut vec![0_u8; 8192 << me], Reduction::Sum);
        assert!(matches!(longer, Err(Error::CallMismatch { .. })), "{longer:?}");
        let mut counts = [0; 2];
        let short =
            pe.alltoallv(world, &mut vec![0; 2 + me], &mut counts, &[1; 4], &[2 - me, 2 * me]);
        let expected = [Error::OutOfBounds { need: 3, len: 2 }, Error::FailedElsewhere { pe: 0 }];
        assert_eq!((short, counts), (Err(expected[me]), [[2, 1], [0, 2]][me]));
        assert!(
            pe.alltoallv(world, &mut [0; 9], &mut counts, &[1; 4], &[usize::MAX * me, 1]).is_err()
        );
        assert!(pe.collect_slice(world, &mut [0; 9], &mut counts[me..], &[1]).is_err());
        assert!(pe.alltoall_slice(world, &mut [0; 9], &[1; 3]).is_err());
        assert!(pe.fcollect_slice(world, &mut [0; 2][me..], &[1]).is_err());
        assert!(pe.broadcast_value(world, 1, 2).is_err());
        let huge = pe.reduce_value(&team, [0_u8; 9000], |left, _| left);
        assert!(matches!(huge, Err(Error::Limit { .. })));
        assert_eq!(
            pe.reduce_value(&team, 1, Reduction::Sum)?,
            pe.reduce_value(world, 1, Reduction::Sum)?
        );
        Ok(())
    });
    ran.unwrap();
}
