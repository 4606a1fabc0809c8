//! A team's collectives on a stream. They are in the same sequence as those that kernels call on
//! the team.

use bytemuck::Zeroable;
use farput_core::{Element, Number, Reduction, Result, Slice, Team};

use super::array::Float16;
use super::{BYTES, GpuArray, Kernel, Located, ONE_THREAD, OnStream, grid_for};
use crate::Grid;
use crate::layout::Members;
use crate::layout::collective::Collective;
use crate::layout::stream::{ElementType, MeetingArguments, TeamArguments};
use crate::layout::stream::{STAGE_CLOSE, STAGE_MOVE, STAGE_OPEN, STREAM_BYTES_PER_BLOCK};
use crate::layout::stream::{STREAM_BYTES_PER_WARP, STREAM_THREADS};

/// A call that moves `block`s between these arrays.
fn between(collective: Collective, [to, from, block]: [Located; 3]) -> TeamArguments {
    let (to, from, bytes) = (to.address, from.address, block.bytes() as u64);
    TeamArguments { collective: collective as u64, to, from, bytes, ..Zeroable::zeroed() }
}

impl OnStream<'_> {
    fn members(&self, team: &Team<'_>) -> Result<Members> {
        Ok(bytemuck::cast(self.device.team(team)?.to_words()))
    }

    fn meet(&self, team: &Team<'_>, quiets: bool) -> Result<()> {
        let call = MeetingArguments { team: self.members(team)?, quiets: quiets.into() };
        self.enqueue(Kernel::MEETING, BYTES, ONE_THREAD, call)
    }

    /// A call that needs several blocks takes three launches, since only the end of a launch
    /// synchronises all its blocks.
    fn in_stages(&self, team: &Team<'_>, call: TeamArguments) -> Result<()> {
        let team = self.members(team)?;
        let launch = |stages: u64, grid: Grid| {
            self.enqueue(Kernel::TEAM, BYTES, grid, TeamArguments { team, stages, ..call })
        };
        let one_block = |bytes: u64| {
            Grid::new(1, (32 * (1 + bytes / STREAM_BYTES_PER_WARP)).min(STREAM_THREADS) as u32)
        };
        if call.bytes <= STREAM_BYTES_PER_BLOCK {
            return launch(STAGE_OPEN | STAGE_MOVE | STAGE_CLOSE, one_block(call.bytes));
        }
        launch(STAGE_OPEN, one_block(0))?;
        launch(STAGE_MOVE, grid_for(call.bytes))?;
        launch(STAGE_CLOSE, one_block(0))
    }

    /// Blocks the stream until every member's stream has reached its own call.
    pub fn sync(&self, team: &Team<'_>) -> Result<()> {
        self.meet(team, false)
    }

    /// A [`quiet`](Self::quiet), and then a [`sync`](Self::sync).
    pub fn barrier(&self, team: &Team<'_>) -> Result<()> {
        self.meet(team, true)
    }

    /// Copies `from` on the member with rank `root` to the start of `to` on every member. The two
    /// may be the same array.
    pub fn broadcast<'s, T: Element>(
        &self,
        team: &Team<'_>,
        to: impl Into<Slice<'s, T>>,
        from: impl Into<GpuArray<'s, T>>,
        root: usize,
    ) -> Result<()> {
        team.pe(root)?;
        let from = self.local(from)?;
        let to = self.symmetric(to)?.first(from.len)?;
        if to != from {
            to.apart_from(from)?;
        }
        let call = between(Collective::Broadcast, [to, from, from]);
        self.in_stages(team, TeamArguments { root: root as u64, ..call })
    }

    /// Joins every member's `from`, in rank order, at the start of every member's `to`. `from` may
    /// be this member's block of `to`.
    pub fn fcollect<'s, T: Element>(
        &self,
        team: &Team<'_>,
        to: impl Into<Slice<'s, T>>,
        from: impl Into<GpuArray<'s, T>>,
    ) -> Result<()> {
        let from = self.local(from)?;
        let to = self.symmetric(to)?.first(from.len.saturating_mul(team.size()))?;
        if to.block(team.rank(), team.size())? != from {
            to.apart_from(from)?;
        }
        self.in_stages(team, between(Collective::AllGather, [to, from, from]))
    }

    /// Cuts `from` into one block for each member, and sends block `j` of rank `i` to block `i` of
    /// `to` on rank `j`.
    pub fn alltoall<'s, T: Element>(
        &self,
        team: &Team<'_>,
        to: impl Into<Slice<'s, T>>,
        from: impl Into<GpuArray<'s, T>>,
    ) -> Result<()> {
        let from = self.local(from)?;
        let to = self.symmetric(to)?.first(from.len)?;
        to.apart_from(from)?;
        self.in_stages(team, between(Collective::AllToAll, [to, from, from.block(0, team.size())?]))
    }

    fn combine(
        &self,
        team: &Team<'_>,
        scatters: bool,
        [to, from]: [Located; 2],
        reduction: Reduction,
        element: ElementType,
    ) -> Result<()> {
        let own = if scatters { from.block(team.rank(), team.size())? } else { from };
        let to = to.first(own.len)?;
        if to != own {
            to.apart_from(from)?;
        }
        let collective = if scatters { Collective::ReduceScatter } else { Collective::AllReduce };
        let (element, reduction) = (element as u64, element.operator(reduction)?);
        self.in_stages(
            team,
            TeamArguments { element, reduction, ..between(collective, [to, from, own]) },
        )
    }

    /// Sets element `i` of every member's `to` to the reduction of element `i` of all members'
    /// `from`. The two may be the same array.
    pub fn reduce<'s, T: Number>(
        &self,
        team: &Team<'_>,
        to: impl Into<Slice<'s, T>>,
        from: impl Into<Slice<'s, T>>,
        reduction: Reduction,
    ) -> Result<()> {
        let arrays = [self.symmetric(to)?, self.symmetric(from)?];
        self.combine(team, false, arrays, reduction, ElementType::of::<T>())
    }

    /// Cuts `from` into one block for each member, and leaves the reduction of block `i` in `to` on
    /// rank `i`. `to` may be that very block of `from`.
    pub fn reduce_scatter<'s, T: Number>(
        &self,
        team: &Team<'_>,
        to: impl Into<GpuArray<'s, T>>,
        from: impl Into<Slice<'s, T>>,
        reduction: Reduction,
    ) -> Result<()> {
        let arrays = [self.local(to)?, self.symmetric(from)?];
        self.combine(team, true, arrays, reduction, ElementType::of::<T>())
    }

    /// A [`reduce`](Self::reduce) of 16-bit floats, which are rounded once, at the end.
    pub fn reduce_float16<'s>(
        &self,
        team: &Team<'_>,
        to: impl Into<Slice<'s, u16>>,
        from: impl Into<Slice<'s, u16>>,
        reduction: Reduction,
        format: Float16,
    ) -> Result<()> {
        let arrays = [self.symmetric(to)?, self.symmetric(from)?];
        self.combine(team, false, arrays, reduction, format.element())
    }

    /// A [`reduce_scatter`](Self::reduce_scatter) of 16-bit floats.
    pub fn reduce_scatter_float16<'s>(
        &self,
        team: &Team<'_>,
        to: impl Into<GpuArray<'s, u16>>,
        from: impl Into<Slice<'s, u16>>,
        reduction: Reduction,
        format: Float16,
    ) -> Result<()> {
        let arrays = [self.local(to)?, self.symmetric(from)?];
        self.combine(team, true, arrays, reduction, format.element())
    }
}
