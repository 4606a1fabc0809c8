//! Large reductions and scans fetch and combine their data a tile at a time.

use core::sync::atomic::Ordering::{Acquire, Release};

use super::machines::Group;
use super::{Reducer, Run, Span};
use crate::Result;

/// The most members from which a tile is fetched at once. More would make the tiles small.
const MOST_AT_ONCE: usize = 15;

/// How one member goes through its share of the data.
#[derive(Clone, Copy, Debug)]
pub(super) struct Tiles {
    /// Where the running total is kept. Fetched tiles follow it.
    pub(super) work: Span,
    /// The size of a tile in bytes, which is whole elements.
    pub(super) len: usize,
}

impl Tiles {
    /// The start and length of each tile of `len` bytes.
    pub(super) fn of(self, len: usize) -> impl Iterator<Item = (u64, usize)> {
        (0..len).step_by(self.len).map(move |done| (done as u64, self.len.min(len - done)))
    }
}

impl Run<'_> {
    /// The team's own work area.
    #[inline(always)]
    pub(super) fn work(&self) -> Span {
        Span { offset: self.area.work, len: self.world.control.work() }
    }

    /// Runs `body` with tiles that suit the bytes at `from` on all of `group`. When it succeeds, it
    /// has nothing in flight on their work area.
    ///
    /// Small tiles stay in the cache, which is best for mapped memory. Over a network each tile costs
    /// a round trip, so there this borrows the PE's large work area, if no other team has it.
    pub(super) async fn in_tiles(
        &self,
        group: Group<'_>,
        from: Span,
        reducer: &Reducer,
        body: impl AsyncFnOnce(Tiles) -> Result<()>,
    ) -> Result<()> {
        let (small, growth, unit) = (self.tile(reducer), reducer.growth(), reducer.unit);
        let work = self.world.control.large_work();
        let parts = growth + (group.size - 1).clamp(1, MOST_AT_ONCE);
        let len = work.len / parts / (64 * unit) * (64 * unit);
        let is_far = |nth| self.task.context.mapped(group.pe(nth), from.offset, from.len).is_none();
        // The acquire and the release order one borrower's use of the area before the next one's.
        let is_borrowed = from.len.min(len) > small
            && (0..group.size).any(is_far)
            && !self.world.is_large_work_taken.swap(true, Acquire);
        let tiles = match is_borrowed {
            true => Tiles { work, len },
            false => Tiles { work: self.work(), len: small },
        };
        // After a failure a get may still land in the area, so it is then never lent again.
        body(tiles).await?;
        if is_borrowed {
            self.world.is_large_work_taken.store(false, Release);
        }
        Ok(())
    }

    /// The most bytes of whole elements whose totals fit in half of the team's work area.
    pub(super) fn tile(&self, reducer: &Reducer) -> usize {
        self.world.control.work() / 2 / reducer.growth() / reducer.unit * reducer.unit
    }
}
