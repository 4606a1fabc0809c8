//! Collectives in which every member sends to every other: collect, fcollect and all-to-all.

use super::payload::Payload;
use super::{Arrays, Call, Fold, Run, Span};
use crate::context::task::Task;
use crate::error::{require, span};
use crate::memory::{load, store};
use crate::{Context, Element, Result, Slice, Team};

/// The size of the header of a member's block in a collect. It holds the member's length, and the
/// longest result that the member has room for.
const HEADER: usize = 16;
/// How much of a member's data may follow the header. With a message's word, that fills two cache
/// lines.
const AFTER_HEADER: usize = 104;

impl Context<'_> {
    /// Joins every member's `from`, in rank order, at the start of every member's `to`. All `from`
    /// have the same length.
    pub fn fcollect<'s, T: Element>(
        &self,
        team: &Team<'_>,
        to: impl Into<Slice<'s, T>>,
        from: impl Into<Slice<'s, T>>,
    ) -> Result<()> {
        match Arrays::of(self.world, to.into(), from.into()) {
            Ok(arrays) => self.fcollect_arrays(team, arrays),
            refused => self.in_full(async |task| task.fcollect(team, refused).await),
        }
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
        match self.even_blocks(team, to.into(), from.into()) {
            (Ok(arrays), count) => self.alltoall_arrays(team, arrays, [1, 1], count),
            (refused, count) => {
                self.in_full(async |task| task.alltoall(team, refused, [1, 1], count).await)
            }
        }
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
                && let Some(block_of) = run.gather_if_small(from).await?
            {
                for rank in 0..team.size() {
                    let place = to.offset + (rank * from.len) as u64;
                    run.copy_locally(block_of(rank), place, from.len).await?;
                }
                return Ok(());
            }
            let arrays = run.sync(arrays).await?;
            run.send_blocks(arrays, (team.rank() * arrays.from.len) as u64).await
        })
        .await
    }

    /// [`Context::collect`] as a future.
    pub async fn collect(&self, team: &Team<'_>, arrays: Result<Arrays>) -> Result<usize> {
        let (place, len) =
            arrays.map_or((0, 0), |arrays| (arrays.to.offset, arrays.from.len as u64));
        Run::perform(self, team, Call::Collect, [place], async |run| {
            let rides = run.inline_buffer(HEADER + AFTER_HEADER).is_some();
            let block = if rides { HEADER + AFTER_HEADER } else { HEADER };
            if let Ok(arrays) = arrays
                && let Some(buffer) = run.gathering_buffer(block).await?
            {
                return run.collect_with_headers(arrays, buffer, block).await;
            }
            let arrays = if team.machines.is_some() { Ok(run.meet(arrays).await?) } else { arrays };
            let (end, arrays) = run.fold(arrays, Fold::RunningSum, len).await?;
            let (total, ()) = run.fold(Ok(()), Fold::Max, end).await?;
            run.sync(arrays.needing(total as usize, false)).await?;
            run.share_blocks(arrays, end as usize, total as usize).await?;
            Ok(total as usize / arrays.unit)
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
        let shape = Arrays::shape(strides[0], count);
        Run::perform(self, team, Call::AllToAll, Arrays::signature(&arrays, shape), async |run| {
            let (rank, is_dense) = (team.rank(), strides == [1, 1]);
            if let Ok(Arrays { to, from, unit }) = arrays
                && let Some(buffer) = run.inline_buffer(from.len).filter(|_| is_dense)
            {
                let (array_of, len) = (run.gather(from, buffer).await?, count * unit);
                for other in 0..team.size() {
                    let block = array_of(other) + (rank * len) as u64;
                    run.copy_locally(block, to.offset + (other * len) as u64, len).await?;
                }
                return Ok(());
            }
            if let Ok(arrays) = arrays
                && let Some(passes) = run.plan_relay(count * arrays.unit)
                && run.relay_strided(passes, arrays, strides, count).await?
            {
                return Ok(());
            }
            let Arrays { to, from, unit } = run.sync(arrays).await?;
            let [to_step, from_step] = strides.map(|stride| stride.saturating_mul(unit));
            let target = |block: usize| to.offset + (block * count * to_step) as u64;
            let source = |block: usize| from.offset + (block * count * from_step) as u64;
            run.conclude(async {
                for other in run.ranks() {
                    if is_dense {
                        run.push(source(other), other, target(rank), count * unit).await?;
                    } else {
                        // A get can fetch many elements with the gaps between them, but a put cannot.
                        let (from, to) = ((source(rank), from_step), (target(other), to_step));
                        run.pull_strided(other, from, to, (unit, count)).await?;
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
    /// Whether an element of `to` overlaps an element of `from`, given their `strides`.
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
    /// The buffer in which one exchange can gather `block` bytes from every member, if it can.
    #[inline(always)]
    pub(super) fn gathering_buffer(
        &self,
        block: usize,
    ) -> impl Future<Output = Result<Option<u64>>> {
        self.buffer_for(Payload::Gather { block })
    }

    /// Like `gathering_buffer`, but only if the blocks fit in the messages, so that gathering costs
    /// no more than a bare exchange.
    #[inline(always)]
    pub(super) fn inline_buffer(&self, block: usize) -> Option<u64> {
        let fits = self.team.machines.is_none() && self.is_inline(Payload::Gather { block });
        fits.then(|| self.next_scratch())
    }

    /// Gathers every member's `from` with one exchange, if all fit in the scratch, and returns where
    /// each rank's block is.
    #[inline(always)]
    pub(super) async fn gather_if_small(
        &self,
        from: Span,
    ) -> Result<Option<impl Fn(usize) -> u64>> {
        let machines = self.machines();
        let buffer = match &machines {
            Some(machines) => self.gather_by_machine(machines, from).await?,
            None => self.gathering_buffer(from.len).await?,
        };
        let Some(buffer) = buffer else { return Ok(None) };
        if machines.is_none() {
            let _ = self.gather(from, buffer).await?;
        }
        Ok(Some(move |rank| match &machines {
            Some(machines) => buffer + (machines.gathered_at(self.team, rank) * from.len) as u64,
            None => self.blocks_in(buffer, from.len)(rank),
        }))
    }

    /// Gathers every member's `from` in `buffer`, and returns where each rank's block is.
    #[inline(always)]
    pub(super) async fn gather(
        &self,
        from: Span,
        buffer: u64,
    ) -> Result<impl Fn(usize) -> u64 + use<>> {
        let loaded = self.copy_locally(from.offset, buffer, from.len).await;
        self.carry(loaded, Payload::Gather { block: from.len }).await?;
        Ok(self.blocks_in(buffer, from.len))
    }

    #[inline(always)]
    pub(super) fn blocks_in(&self, buffer: u64, block: usize) -> impl Fn(usize) -> u64 + use<> {
        let (me, size) = (self.team.rank(), self.team.size());
        move |rank| buffer + (if rank <= me { me - rank } else { me + size - rank } * block) as u64
    }

    /// A collect that first gathers a `block` from each member, with its [`HEADER`] and, if that
    /// fits, its data. Returns the number of elements in all.
    async fn collect_with_headers(
        &self,
        arrays: Arrays,
        buffer: u64,
        block: usize,
    ) -> Result<usize> {
        let Arrays { to, from, unit } = arrays;
        let fits = |len: u64| len <= (block - HEADER) as u64;
        // If the source lies after the destination's start, the result must end before the source
        // begins.
        let is_clear = from.len == 0 || from.offset + from.len as u64 <= to.offset;
        let before_source = if is_clear { u64::MAX } else { from.offset.saturating_sub(to.offset) };
        for (place, word) in [(0, from.len as u64), (8, before_source.min(to.len as u64))] {
            // SAFETY: a block is whole, aligned words of the control segment.
            unsafe { store(self.world.control_address(buffer + place), word, 8) };
        }
        let riding = if fits(from.len as u64) { from.len } else { 0 };
        let loaded = self.copy_locally(from.offset, buffer + HEADER as u64, riding).await;
        self.carry(loaded, Payload::Gather { block }).await?;

        let (block_of, ranks) = (self.blocks_in(buffer, block), 0..self.team.size());
        // SAFETY: as above.
        let word =
            |rank, place| unsafe { load(self.world.control_address(block_of(rank) + place), 8) };
        let start_of = |rank: usize| (0..rank).map(|lower| word(lower, 0)).sum::<u64>();
        let (start, total) = (start_of(self.team.rank()), start_of(self.team.size()));
        let has_room = ranks.clone().all(|rank| total <= word(rank, 8));
        if has_room && ranks.clone().all(|rank| fits(word(rank, 0))) {
            let mut place = to.offset;
            for (block, len) in ranks.map(|rank| (block_of(rank), word(rank, 0))) {
                self.copy_locally(block + HEADER as u64, place, len as usize).await?;
                place += len;
            }
        } else {
            if !has_room {
                self.sync(arrays.needing(total as usize, false)).await?;
            }
            self.share_blocks(arrays, start as usize + from.len, total as usize).await?;
        }
        Ok(total as usize / unit)
    }

    /// Ends a collect of `total` bytes, in which this member's block ends at `end`.
    async fn share_blocks(&self, arrays: Arrays, end: usize, total: usize) -> Result<()> {
        if self.team.is_wide()
            && let Some(scratch) = self.flat_scratch_for(total.saturating_mul(2)).await?
        {
            return self.relay_collect(arrays, scratch, (end, total)).await;
        }
        let arrays = Arrays { to: Span { len: total, ..arrays.to }, ..arrays };
        self.send_blocks(arrays, (end - arrays.from.len) as u64).await
    }

    /// Ends a large collect whose result is `to`, in which this member's block starts at `start`.
    async fn send_blocks(&self, arrays: Arrays, start: u64) -> Result<()> {
        if let Some(machines) = self.machines() {
            return self.collect_by_machine(&machines, arrays, start).await;
        }
        let Arrays { to, from, .. } = arrays;
        self.conclude(async {
            for rank in self.ranks() {
                self.push(from.offset, rank, to.offset + start, from.len).await?;
            }
            Ok(())
        })
        .await
    }
}
