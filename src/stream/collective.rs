//! Collectives on a stream. Each is one block, and takes its turn with those that kernels call on
//! the same team.

use farput_core::checks::require;
use farput_core::{Element, Reduction, Scalar, Slice, Team};
use farput_gpu::REDUCTIONS;
use farput_gpu::stream_calls::{ElementType, Members, ReduceArguments};
use farput_gpu::stream_calls::{TeamArguments, TeamCallKind as Kind};

use super::{BYTES, GpuArray, Kernel, LONE, Located, OnStream, type_of, wide};
use crate::Result;

/// A float of 16 bits, which Rust holds as a `u16`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Float16 {
    /// IEEE's, with 5 bits of exponent.
    Half,
    /// The upper half of an `f32`.
    Bfloat16,
}

impl Float16 {
    fn element(self) -> ElementType {
        if self == Self::Half { ElementType::Half } else { ElementType::Bfloat16 }
    }
}

/// The number that `farput::Reduction` gives it.
fn operator(reduction: Reduction, element: ElementType) -> Result<u64> {
    let known = if element >= ElementType::F32 { &REDUCTIONS[..4] } else { &REDUCTIONS };
    let number = known.iter().position(|&other| other == reduction);
    require(number.is_some(), "and, or and xor reduce integers only")?;
    Ok(number.unwrap_or(0) as u64)
}

/// The kernel that reduces a type.
fn reducer(element: ElementType) -> Kernel {
    match element {
        _ if element >= ElementType::F32 => Kernel::REDUCE_FLOATS,
        _ if element >= ElementType::I8 => Kernel::REDUCE_SIGNED,
        _ => Kernel::REDUCE_UNSIGNED,
    }
}

impl OnStream<'_> {
    fn members(&self, team: &Team<'_>) -> Result<Members> {
        Ok(bytemuck::cast(self.device.team(team)?.to_words()))
    }

    fn meet(&self, team: &Team<'_>, kind: Kind) -> Result<()> {
        let (team, kind) = (self.members(team)?, kind as u64);
        let call = TeamArguments { team, kind, to: 0, from: 0, bytes: 0, root: 0 };
        self.enqueue(Kernel::TEAM, BYTES, LONE, call)
    }

    fn exchange(
        &self,
        team: &Team<'_>,
        kind: Kind,
        [to, from, block]: [Located; 3],
        root: usize,
    ) -> Result<()> {
        let call = TeamArguments {
            team: self.members(team)?,
            kind: kind as u64,
            to: to.address,
            from: from.address,
            bytes: block.bytes() as u64,
            root: root as u64,
        };
        self.enqueue(Kernel::TEAM, BYTES, wide(0), call)
    }

    /// Holds the stream back until every member's has reached its own call.
    pub fn sync(&self, team: &Team<'_>) -> Result<()> {
        self.meet(team, Kind::Sync)
    }

    /// A [`quiet`](Self::quiet), and then a [`sync`](Self::sync).
    pub fn barrier(&self, team: &Team<'_>) -> Result<()> {
        self.meet(team, Kind::Barrier)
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
        self.exchange(team, Kind::Broadcast, [to, from, from], root)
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
        self.exchange(team, Kind::Fcollect, [to, from, from], 0)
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
        self.exchange(team, Kind::Alltoall, [to, from, from.block(0, team.size())?], 0)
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
        let call = ReduceArguments {
            team: self.members(team)?,
            scatters: scatters.into(),
            to: to.address,
            from: from.address,
            count: own.len as u64,
            reduction: operator(reduction, element)?,
        };
        self.enqueue(reducer(element), element, wide(0), call)
    }

    /// Sets element `i` of every member's `to` to the reduction of element `i` of all members'
    /// `from`. The two may be the same array.
    pub fn reduce<'s, T: Scalar>(
        &self,
        team: &Team<'_>,
        to: impl Into<Slice<'s, T>>,
        from: impl Into<Slice<'s, T>>,
        reduction: Reduction,
    ) -> Result<()> {
        let arrays = [self.symmetric(to)?, self.symmetric(from)?];
        self.combine(team, false, arrays, reduction, type_of::<T>())
    }

    /// Cuts `from` into one block for each member, and leaves the reduction of block `i` in `to` on
    /// rank `i`. `to` may be that very block of `from`.
    pub fn reduce_scatter<'s, T: Scalar>(
        &self,
        team: &Team<'_>,
        to: impl Into<GpuArray<'s, T>>,
        from: impl Into<Slice<'s, T>>,
        reduction: Reduction,
    ) -> Result<()> {
        let arrays = [self.local(to)?, self.symmetric(from)?];
        self.combine(team, true, arrays, reduction, type_of::<T>())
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
