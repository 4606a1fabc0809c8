//! Collectives in which every member sends to every other: collect, fcollect and all-to-all.

use super::exchange::Freight;
use super::{Arrays, Call, Fold, Run, Span};
use crate::context::task::Task;
use crate::error::{require, span};
use crate::{Context, Element, Result, Slice, Team};

impl Context<'_> {
    /// Joins every member's `from`, in rank order, at the start of every member's `to`. All `from`
    /// have the same length.
    pub fn fcollect<'s, T: Element>(
        &self,
        team: &Team<'_>,
        to: impl Into<Slice<'s, T>>,
        from: impl Into<Slice<'s, T>>,
    ) -> Result<()> {
        let arrays = Arrays::of(self.world, to.into(), from.into());
        self.block_on_team(async |task| task.fcollect(team, arrays).await)
    }

    /// Like [`fcollect`](Self::fcollect), but the lengths may differ. Returns their sum.
    pub fn collect<'s, T: Element>(
        &self,
        team: &Team<'_>,
        to: impl Into<Slice<'s, T>>,
        from: impl Into<Slice<'s, T>>,
    ) -> Result<usize> {
        let arrays = Arrays::of(self.world, to.into(), from.into());
        self.block_on_team(async |task| task.collect(team, arrays).await)
    }

    /// Cuts `from` into one block for each member, and sends block `j` of rank `i` to block `i` of
    /// `to` on rank `j`.
    pub fn alltoall<'s, T: Element>(
        &self,
        team: &Team<'_>,
        to: impl Into<Slice<'s, T>>,
        from: impl Into<Slice<'s, T>>,
    ) -> Result<()> {
        let (arrays, count) = self.even_blocks(team, to.into(), from.into());
        self.block_on_team(async |task| task.alltoall(team, arrays, [1, 1], count).await)
    }

    /// The arrays of an all-to-all, and the number of elements in each member's block.
    pub(crate) fn even_blocks<T: Element>(
        &self,
        team: &Team<'_>,
        to: Slice<'_, T>,
        from: Slice<'_, T>,
    ) -> (Result<Arrays>, usize) {
        let even = require(
            from.len().is_multiple_of(team.size()),
            "an all-to-all needs an equal block for each member",
        );
        (even.and(Arrays::of(self.world, to, from)), from.len() / team.size())
    }

    /// An [`alltoall`](Self::alltoall) of blocks of `count` elements, which lie `to_stride` apart
    /// in `to` and `from_stride` apart in `from`. The two may interleave, but share no element.
    pub fn alltoall_strided<'s, T: Element>(
        &self,
        team: &Team<'_>,
        to: impl Into<Slice<'s, T>>,
        to_stride: usize,
        from: impl Into<Slice<'s, T>>,
        from_stride: usize,
        count: usize,
    ) -> Result<()> {
        let arrays = Arrays::of(self.world, to.into(), from.into());
        self.block_on_team(async |task| {
            task.alltoall(team, arrays, [to_stride, from_stride], count).await
        })
    }
}

impl Task<'_> {
    /// [`Context::fcollect`] as a future.
    pub async fn fcollect(&self, team: &Team<'_>, arrays: Result<Arrays>) -> Result<()> {
        let arrays = arrays
            .and_then(|arrays| arrays.needing(arrays.from.len.saturating_mul(team.size()), false));
        Run::perform(self, team, Call::FixedCollect, Arrays::signature(&arrays, 0), async |run| {
            if let Ok(Arrays { to, from, .. }) = arrays
                && let Some(scratch) = run.scratch_for(to.len)
            {
                let block_of = run.gather(from, scratch).await?;
                for rank in 0..team.size() {
                    run.copy_locally(
                        block_of(rank),
                        to.offset + (rank * from.len) as u64,
                        from.len,
                    )
                    .await?;
                }
                return Ok(());
            }
            let Arrays { to, from, .. } = run.sync(arrays).await?;
            run.conclude(run.push_to_all(from, to.offset + (team.rank() * from.len) as u64)).await
        })
        .await
    }

    /// [`Context::collect`] as a future.
    pub async fn collect(&self, team: &Team<'_>, arrays: Result<Arrays>) -> Result<usize> {
        let (place, len) =
            arrays.map_or((0, 0), |arrays| (arrays.to.offset, arrays.from.len as u64));
        Run::perform(self, team, Call::Collect, [place], async |run| {
            let (end, arrays) = run.fold(arrays, Fold::RunningSum, len).await?;
            let (total, ()) = run.fold(Ok(()), Fold::Max, end).await?;
            let Arrays { to, from, unit } = run.sync(arrays.needing(total as usize, false)).await?;
            run.conclude(run.push_to_all(from, to.offset + end - len)).await?;
            Ok(total as usize / unit)
        })
        .await
    }

    /// [`Context::alltoall_strided`] as a future. The strides are those of `to` and of `from`.
    pub async fn alltoall(
        &self,
        team: &Team<'_>,
        arrays: Result<Arrays>,
        strides: [usize; 2],
        count: usize,
    ) -> Result<()> {
        let arrays = arrays.and_then(|arrays| {
            let bytes = |stride| {
                Ok(span(count.saturating_mul(team.size()), stride)?.saturating_mul(arrays.unit))
            };
            let from = arrays.from.first(bytes(strides[1])?, arrays.unit)?;
            let to = arrays.to.first(bytes(strides[0])?, arrays.unit)?;
            let arrays = Arrays { to, from, ..arrays };
            require(!arrays.share_an_element(strides), super::DISJOINT).map(|()| arrays)
        });
        let shape = (strides[0] as u64).rotate_left(32) ^ count as u64;
        Run::perform(self, team, Call::AllToAll, Arrays::signature(&arrays, shape), async |run| {
            let Arrays { to, from, unit } = run.sync(arrays).await?;
            let piece = if strides == [1, 1] { count.max(1) } else { 1 };
            run.conclude(async {
                for rank in run.ranks() {
                    for element in (0..count).step_by(piece) {
                        let place = |block: usize, stride: usize| {
                            ((block * count + element) * stride * unit) as u64
                        };
                        let (source, target) =
                            (place(rank, strides[1]), place(team.rank(), strides[0]));
                        run.push(from.offset + source, rank, to.offset + target, piece * unit)
                            .await?;
                    }
                }
                Ok(())
            })
            .await
        })
        .await
    }
}

impl Arrays {
    /// Whether any byte is in an element of both, if theirs lie `strides` elements apart.
    fn share_an_element(&self, strides: [usize; 2]) -> bool {
        if !self.to.overlaps(&self.from) {
            return false;
        }
        let starts = |span: Span, stride: usize| {
            (span.offset..span.offset + span.len as u64).step_by(stride.saturating_mul(self.unit))
        };
        let (unit, mut sources) = (self.unit as u64, starts(self.from, strides[1]).peekable());
        starts(self.to, strides[0]).any(|target| {
            while sources.next_if(|source| source + unit <= target).is_some() {}
            sources.peek().is_some_and(|&source| source < target + unit)
        })
    }
}

impl Run<'_> {
    /// Gathers every member's `from` in `scratch`, and returns where each rank's block is.
    pub(super) async fn gather(
        &self,
        from: Span,
        scratch: u64,
    ) -> Result<impl Fn(usize) -> u64 + use<>> {
        let loaded = self.copy_locally(from.offset, scratch, from.len).await;
        self.exchange(loaded.err(), Fold::Max, 0, Freight::Gather { block: from.len }).await?;
        self.release_scratch().await?;
        let (me, size) = (self.team.rank(), self.team.size());
        Ok(move |rank: usize| scratch + ((me + size - rank) % size * from.len) as u64)
    }

    async fn push_to_all(&self, from: Span, to: u64) -> Result<()> {
        for rank in self.ranks() {
            self.push(from.offset, rank, to, from.len).await?;
        }
        Ok(())
    }
}
