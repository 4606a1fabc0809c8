//! Reductions. Elements are combined in rank order, or [machine by machine](super::by_machine). Either
//! way every member gets the same bits.
//!
//! Small data is gathered everywhere, and each member combines it all. For large data each member
//! reads and combines one share, and sends that to the others.

use core::ptr::NonNull;

use super::combiner::{Closure, Combiner};
use super::machines::Group;
use super::movement::share;
use super::{Arrays, Call, Run, Span};
use crate::context::task::Task;
use crate::element::{Combine, Merge};
use crate::error::require;
use crate::number::Widening;
use crate::{
    Completion, Context, Element, Error, Number, NumberKind, Reduction, Result, Slice, Team,
};

/// How to combine elements of one type.
#[derive(Clone, Copy, Debug)]
pub struct Reducer {
    operator: Operator,
    pub(super) unit: usize,
    /// Identifies the operator in the signature that members compare.
    code: u64,
    /// What a transport needs to know of a built-in operator.
    built_in: Option<(NumberKind, Reduction)>,
}

/// One member's share of a reduction, for a transport to do.
#[derive(Clone, Copy, Debug)]
pub struct UnmappedReduction<'t> {
    /// The members whose data is combined.
    pub team: &'t Team<'t>,
    /// The `len` bytes at `from` on every member are combined in rank order.
    pub from: u64,
    /// The size of the share in bytes.
    pub len: usize,
    /// The symmetric offset of the result.
    pub to: u64,
    /// Whether the result goes to every member, or only to this one.
    pub is_for_everyone: bool,
    /// What the elements' bits mean.
    pub kind: NumberKind,
    /// The size of an element in bytes.
    pub unit: usize,
    /// How elements are combined.
    pub reduction: Reduction,
    /// How long it may take.
    pub limit: Option<core::time::Duration>,
}

#[derive(Clone, Copy, Debug)]
pub enum Operator {
    BuiltIn(Merge),
    /// Like `Custom`, but its totals are twice the size of its elements.
    Widened(Widening),
    /// An operator that works only on aligned copies, which no peer can change.
    Custom(Combine),
    /// Like `Custom`, but calls the user's closure.
    Closure(Closure),
}

impl Reducer {
    /// The reducer of a built-in operator.
    pub fn of<T: Number>(reduction: Reduction) -> Result<Self> {
        let operator = T::operator(reduction)
            .ok_or(Error::Invalid { rule: "and, or and xor reduce integers only" })?;
        let code = (reduction as u64) << 8 | T::kind() as u64;
        Ok(Self { operator, unit: size_of::<T>(), code, built_in: Some((T::kind(), reduction)) })
    }

    /// A reducer of elements of `unit` bytes, up to 64. Members compare `code`.
    ///
    /// # Safety
    ///
    /// `combine` is sound on any two disjoint arrays of such elements, whatever bytes they hold,
    /// if each element is at a multiple of `unit` from a 64-byte boundary.
    pub unsafe fn new(combine: Combine, unit: usize, code: u64) -> Self {
        assert!((1..=64).contains(&unit));
        Self { operator: Operator::Custom(combine), unit, code, built_in: None }
    }

    /// A reducer that calls `function` with the total of lower ranks and a value of higher ones.
    ///
    /// # Safety
    ///
    /// It is used only while `function` is borrowed, and by one thread at a time. A `T` has at
    /// least one byte, and no more than the scratch.
    pub(crate) unsafe fn calling<T: Element, F: Fn(T, T) -> T>(function: &F) -> Self {
        let operator = Operator::Closure(Closure::new(function));
        Self { operator, unit: size_of::<T>(), code: u64::MAX, built_in: None }
    }
}

impl Context<'_> {
    /// Sets element `i` of every member's `to` to the reduction of element `i` of all members'
    /// `from`. The two may be the same array.
    pub fn reduce<'s, T: Element>(
        &self,
        team: &Team<'_>,
        to: impl Into<Slice<'s, T>>,
        from: impl Into<Slice<'s, T>>,
        by: impl Combiner<T>,
    ) -> Result<()> {
        // SAFETY: `by` outlives the call.
        match unsafe { self.reduction(to.into(), from.into(), &by) } {
            Ok((arrays, reducer)) => self.reduce_arrays(team, arrays, &reducer),
            refused => self.in_full(async |task| task.reduce(team, refused).await),
        }
    }

    /// Cuts `from` into one block for each member, and leaves the reduction of block `i` in `to` on
    /// rank `i`. `to` may be that very block of `from`, but must not overlap another.
    pub fn reduce_scatter<'s, T: Element>(
        &self,
        team: &Team<'_>,
        to: impl Into<Slice<'s, T>>,
        from: impl Into<Slice<'s, T>>,
        by: impl Combiner<T>,
    ) -> Result<()> {
        // SAFETY: `by` outlives the call.
        let call = unsafe { self.reduction(to.into(), from.into(), &by) };
        self.block_on_team(async |task| task.reduce_scatter(team, call).await)
    }

    /// # Safety
    ///
    /// The reducer is used only while `by` is borrowed, and by one thread at a time.
    pub(super) unsafe fn reduction<T: Element>(
        &self,
        to: Slice<'_, T>,
        from: Slice<'_, T>,
        by: &impl Combiner<T>,
    ) -> Result<(Arrays, Reducer)> {
        // SAFETY: the caller's promise is passed on.
        Ok((Arrays::of(self.world, to, from)?, unsafe { by.reducer(self.world) }?))
    }
}

impl Task<'_> {
    /// [`Context::reduce_scatter`] as a future.
    pub async fn reduce_scatter(
        &self,
        team: &Team<'_>,
        call: Result<(Arrays, Reducer)>,
    ) -> Result<()> {
        let call = call.and_then(|(arrays, reducer)| {
            let even = arrays.from.len.is_multiple_of(team.size() * arrays.unit);
            require(even, "a reduce-scatter needs an equal block for each member")?;
            let len = arrays.from.len / team.size();
            let block = Span { offset: arrays.from.offset + (team.rank() * len) as u64, len };
            if arrays.to.first(len, arrays.unit)? != block {
                arrays.needing(len, false)?;
            }
            Ok((arrays, block, reducer))
        });
        let signature = call.map_or([0; 3], |(Arrays { from, .. }, _, reducer)| {
            [from.offset, from.len as u64, reducer.signature()]
        });
        Run::perform(self, team, Call::ReduceScatter, signature, async |run| {
            if let Ok((Arrays { to, from, .. }, block, reducer)) = call
                && let Some(buffer) = run.inline_buffer(from.len)
            {
                let (array_of, skipped) =
                    (run.gather(from, buffer).await?, block.offset - from.offset);
                let block_of = |rank| array_of(rank) + skipped;
                return run
                    .reduce_gathered(block_of, team.size(), &reducer, to.offset, block.len)
                    .await;
            }
            if let Ok((Arrays { to, from, .. }, Span { len, .. }, reducer)) = call
                && from.len <= run.world.control.scratch
                && let Some(passes) = run.plan_relay(len)
            {
                // The relay leaves this part of the work area alone.
                let offset = run.area.work + run.world.control.work() as u64 / 2;
                let gathered = Arrays { to: Span { offset, ..from }, from, unit: len };
                if run.relay_strided(passes, gathered, [1, 1], 1).await? {
                    let block_of = |rank| gathered.to.offset + (rank * len) as u64;
                    return run
                        .reduce_gathered(block_of, team.size(), &reducer, to.offset, len)
                        .await;
                }
            }
            if let (Ok((arrays, _, reducer)), Some(machines)) = (call, run.machines())
                && reducer.may_regroup(machines.are_in_rank_order)
                && run.reduce_scatter_by_machine(&machines, arrays, &reducer).await?
            {
                return Ok(());
            }
            let (Arrays { to, .. }, block, reducer) = run.sync(call).await?;
            run.conclude(run.reduce_share(Group::whole(team), block, to.offset, &reducer, false))
                .await
        })
        .await
    }

    /// [`Context::reduce`] as a future.
    pub async fn reduce(&self, team: &Team<'_>, call: Result<(Arrays, Reducer)>) -> Result<()> {
        let (call, signature) = Reducer::check(call);
        Run::perform(self, team, Call::Reduce, signature, async |run| {
            if let (Ok((arrays, reducer)), Some(machines)) = (call, run.machines())
                && arrays.from.len > 0
                && reducer.may_regroup(machines.are_in_rank_order)
            {
                return run.reduce_by_machine(&machines, arrays, &reducer).await;
            }
            if let Ok((Arrays { to, from, .. }, reducer)) = call
                && let Some(block_of) = run.gather_if_small(from).await?
            {
                return run
                    .reduce_gathered(block_of, team.size(), &reducer, to.offset, from.len)
                    .await;
            }
            let (Arrays { to, from, .. }, reducer) = run.sync(call).await?;
            let (start, len) = share(from.len, reducer.unit, team.size(), team.rank());
            run.conclude(run.reduce_share(
                Group::whole(team),
                Span { offset: from.offset + start, len },
                to.offset + start,
                &reducer,
                true,
            ))
            .await
        })
        .await
    }
}

impl Reducer {
    /// Checks the arrays of a reduction or scan, and gives what members must agree on.
    pub(super) fn check(call: Result<(Arrays, Self)>) -> (Result<(Arrays, Self)>, [u64; 4]) {
        let call = call.and_then(|(arrays, reducer)| {
            require(
                arrays.from.len.is_multiple_of(reducer.unit),
                "a reduction takes whole elements",
            )?;
            Ok((arrays.needing(arrays.from.len, true)?, reducer))
        });
        let operator = call.map_or(0, |(_, reducer)| reducer.signature());
        (call, Arrays::signature(&call.map(|(arrays, _)| arrays), operator))
    }

    /// The size of a running total, as a multiple of the element size.
    pub(super) fn growth(&self) -> usize {
        if matches!(self.operator, Operator::Widened(_)) { 2 } else { 1 }
    }

    /// Whether members may be combined in groups first. A caller's operator need not be commutative,
    /// so it needs rank order.
    fn may_regroup(&self, keeps_rank_order: bool) -> bool {
        keeps_rank_order || self.built_in.is_some()
    }

    pub(super) fn signature(&self) -> u64 {
        self.code << 8 | self.unit as u64
    }
}

impl Run<'_> {
    /// Folds `len` bytes at `other` into those at `total`. Both are in the control segment.
    pub(super) fn combine(&self, reducer: &Reducer, total: u64, other: u64, len: usize) {
        let [total, other] = [total, other].map(|offset| self.world.control_address(offset));
        let count = len / reducer.unit;
        // SAFETY: both are this run's buffers, disjoint, whole elements from a 64-byte boundary,
        // and complete: nobody writes them until this member's next exchange or operation.
        unsafe {
            match reducer.operator {
                Operator::BuiltIn(routine) => routine(total, [total, other], count),
                Operator::Custom(combine) | Operator::Widened(Widening { combine, .. }) => {
                    combine(total, other, count)
                }
                Operator::Closure(closure) => closure.combine(total, other, count),
            }
        }
    }

    /// If the reducer's totals are wider than its elements, widens or narrows the start of a work
    /// area. `len` is the size of the elements in bytes.
    pub(super) fn convert(
        &self,
        reducer: &Reducer,
        work: u64,
        len: usize,
        convert: impl FnOnce(Widening) -> unsafe fn(NonNull<u8>, usize),
    ) {
        if let Operator::Widened(widening) = reducer.operator {
            let total = self.world.control_address(work);
            // SAFETY: the work area is aligned, is this run's alone, and has room for the totals.
            unsafe { convert(widening)(total, len / reducer.unit) }
        }
    }

    /// Leaves the reduction of the first `ranks` members' gathered blocks of `len` bytes in `to`.
    #[inline(always)]
    pub(super) async fn reduce_gathered(
        &self,
        block_of: impl Fn(usize) -> u64,
        ranks: usize,
        reducer: &Reducer,
        to: u64,
        len: usize,
    ) -> Result<()> {
        if ranks == 0 {
            return self.zero(to, len).await;
        }
        self.copy_locally(self.total(block_of, ranks, reducer, len), to, len).await
    }

    /// Combines the blocks of the first `ranks` members, which are in the control segment, and
    /// returns where the result is. There is at least one.
    #[inline]
    pub(super) fn total(
        &self,
        block_of: impl Fn(usize) -> u64,
        ranks: usize,
        reducer: &Reducer,
        len: usize,
    ) -> u64 {
        let [first, total] = [block_of(0), self.area.work];
        // SAFETY: a block fits in the scratch, and so in the work area.
        unsafe {
            crate::memory::copy(
                self.world.control_address(first),
                self.world.control_address(total),
                len,
            )
        };
        self.convert(reducer, total, len, |widening| widening.widen);
        (1..ranks).for_each(|rank| self.combine(reducer, total, block_of(rank), len));
        self.convert(reducer, total, len, |widening| widening.narrow);
        total
    }

    /// Reduces the bytes at `from` on all of `group` into `to`, on this member or on `everyone` in the
    /// group. No other member touches either range, so they may be the same.
    pub(super) async fn reduce_share(
        &self,
        group: Group<'_>,
        from: Span,
        to: u64,
        reducer: &Reducer,
        everyone: bool,
    ) -> Result<()> {
        if from.len > self.tile(reducer)
            && group.is_whole()
            && self.reduce_by_transport(from, to, reducer, everyone)?
        {
            return Ok(());
        }
        self.in_tiles(group, from, reducer, async |tiles| {
            for (done, len) in tiles.of(from.len) {
                let (source, target) = (Span { offset: from.offset + done, len }, to + done);
                let total = match self.reduce_mapped(group, source, target, reducer, tiles.work) {
                    Some(()) => target,
                    None => self.reduce_pulled(group, source, reducer, tiles.work).await?,
                };
                let others = everyone.then(|| group.others()).into_iter().flatten();
                for rank in others.chain((total != target).then_some(self.team.rank())) {
                    self.push(total, rank, target, len).await?;
                }
                self.settle(Completion::Local).await?;
            }
            Ok(())
        })
        .await
    }

    /// Has the transport reduce a share that the CPU cannot address, and returns whether it could.
    fn reduce_by_transport(
        &self,
        from: Span,
        to: u64,
        reducer: &Reducer,
        everyone: bool,
    ) -> Result<bool> {
        let Some((kind, reduction)) = reducer.built_in else { return Ok(false) };
        for (pe, offset) in self.team.pes().flat_map(|pe| [(pe, from.offset), (pe, to)]) {
            if self.world.locate(pe, offset, from.len as u64)?.is_some() {
                return Ok(false);
            }
        }
        let request = UnmappedReduction {
            team: self.team,
            from: from.offset,
            len: from.len,
            to,
            is_for_everyone: everyone,
            kind,
            unit: reducer.unit,
            reduction,
            limit: self.task.context.timeout,
        };
        // SAFETY: the ranges were just located, and the call's arrays have been checked for overlap.
        unsafe { self.world.transports().main.reduce_unmapped(&request) }
    }

    /// Reduces a tile straight from the members' memory to this member's `to`, if all are mapped.
    /// Only the last step writes there, so giving up leaves the sources as they were.
    fn reduce_mapped(
        &self,
        group: Group<'_>,
        Span { offset: from, len }: Span,
        to: u64,
        reducer: &Reducer,
        work: Span,
    ) -> Option<()> {
        let Operator::BuiltIn(routine) = reducer.operator else { return None };
        let mapped = |pe, offset| self.task.context.mapped(pe, offset, len);
        let last = group.size - 1;
        if last == 0 {
            return None;
        }
        let (target, work) = (mapped(self.world.pe, to)?, self.world.control_address(work.offset));
        let mut total = mapped(group.pe(0), from)?;
        for nth in 1..=last {
            let sources = [total, mapped(group.pe(nth), from)?];
            total = if nth == last { target } else { work };
            // SAFETY: each has `len` bytes. The work area is apart from the arrays, which have been
            // checked to be the same or disjoint.
            unsafe { routine(total, sources, len / reducer.unit) };
        }
        Some(())
    }

    /// Fetches and reduces a tile into a work area, and returns that area's offset. After the
    /// total, it buffers as many members' tiles at once as fit there.
    pub(super) async fn reduce_pulled(
        &self,
        group: Group<'_>,
        Span { offset: from, len }: Span,
        reducer: &Reducer,
        Span { offset: work, len: room }: Span,
    ) -> Result<u64> {
        let size = group.size;
        let at_once = room / len - reducer.growth();
        self.pull(group.rank(0), from, work, len).await?;
        for first in (1..size).step_by(at_once) {
            let batch = (first..size.min(first + at_once)).map(|nth| {
                (group.rank(nth), work + ((nth - first + reducer.growth()) * len) as u64)
            });
            for (rank, place) in batch.clone() {
                self.pull(rank, from, place, len).await?;
            }
            self.settle(Completion::Remote).await?;
            if first == 1 {
                self.convert(reducer, work, len, |widening| widening.widen);
            }
            batch.for_each(|(_, place)| self.combine(reducer, work, place, len));
        }
        if size > 1 {
            self.convert(reducer, work, len, |widening| widening.narrow);
        }
        self.settle(Completion::Remote).await.map(|()| work)
    }
}
