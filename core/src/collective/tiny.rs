//! Blocking collectives whose data fits in the messages, among mapped members.
//!
//! Such a call costs one cache miss, and building its future would cost as much again. So these
//! build one only if they have to wait. They send the same messages as the futures, so members may
//! mix the two. Any unusual or invalid call falls back to its future.

use core::pin::pin;
use core::ptr::NonNull;

use super::exchange::Exchange;
use super::payload::Payload;
use super::{Arrays, Call, Fold, Reducer, Run};
use crate::context::task::Task;
use crate::memory::copy;
use crate::{Context, Result, Team};

impl Context<'_> {
    /// Runs `body` as a collective that blocks. It waits by [`Run::exchange_now`] or [`Run::block`].
    #[inline(always)]
    pub(crate) fn collective_now<T, const N: usize>(
        &self,
        team: &Team<'_>,
        call: Call,
        arguments: [u64; N],
        body: impl FnOnce(&Run<'_>) -> Result<T>,
    ) -> Result<T> {
        let task = Task::blocking(*self);
        let run =
            Run::begin(&task, team, call, arguments).map_err(|error| self.world.report(error))?;
        let outcome = body(&run);
        run.end();
        outcome
    }

    /// Runs a collective on checked `arrays`, or returns `None` if it is not tiny. `extra`
    /// completes its signature. `deliver` is given the exchange's buffer and the destination.
    #[inline(always)]
    fn tiny(
        &self,
        team: &Team<'_>,
        (call, arrays, extra): (Call, Arrays, u64),
        payload: Payload,
        deliver: impl FnOnce(&Run<'_>, u64, NonNull<u8>),
    ) -> Option<Result<()>> {
        let Arrays { to, from, .. } = arrays;
        let is_usual = self.is_idle() && !self.world.is_networked() && team.machines.is_none();
        (is_usual && payload.is_inline(self.world, team.size())).then_some(())?;
        let source = self.mapped(self.pe(), from.offset, from.len)?;
        let destination = self.mapped(self.pe(), to.offset, to.len)?;
        Some(self.collective_now(team, call, Arrays::signature(&Ok(arrays), extra), |run| {
            let buffer = run.next_scratch();
            if !matches!(payload, Payload::Spread { root, .. } if root != team.rank()) {
                // SAFETY: the source is mapped, and inline data fits in the scratch.
                unsafe { copy(source, self.world.control_address(buffer), from.len) };
            }
            run.exchange_now(Fold::Max, 0, payload).map(|_| deliver(run, buffer, destination))
        }))
    }

    /// [`broadcast`](Self::broadcast) on untyped arrays.
    pub fn broadcast_arrays(&self, team: &Team<'_>, arrays: Arrays, root: usize) -> Result<()> {
        let len = arrays.from.len;
        let tiny = || {
            let arrays = arrays.needing(len, true).ok().filter(|_| root < team.size())?;
            let payload = Payload::Spread { root, len };
            self.tiny(team, (Call::Broadcast, arrays, root as u64), payload, |_, buffer, to| {
                if team.rank() != root || !team.is_active_set() {
                    // SAFETY: both have `len` bytes.
                    unsafe { copy(self.world.control_address(buffer), to, len) };
                }
            })
        };
        tiny().unwrap_or_else(|| {
            self.in_full(async |task| task.broadcast(team, Ok(arrays), root).await)
        })
    }

    /// [`fcollect`](Self::fcollect) on untyped arrays.
    pub fn fcollect_arrays(&self, team: &Team<'_>, arrays: Arrays) -> Result<()> {
        let block = arrays.from.len;
        let tiny = || {
            let arrays = arrays.needing(block.saturating_mul(team.size()), false).ok()?;
            self.tiny(
                team,
                (Call::FixedCollect, arrays, 0),
                Payload::Gather { block },
                |run, buffer, to| {
                    // SAFETY: the destination has a block for each member.
                    unsafe { run.join(run.blocks_in(buffer, block), to, block) }
                },
            )
        };
        tiny().unwrap_or_else(|| self.in_full(async |task| task.fcollect(team, Ok(arrays)).await))
    }

    /// [`alltoall_strided`](Self::alltoall_strided) on untyped arrays. The strides are those of the
    /// destination and of the source.
    pub fn alltoall_arrays(
        &self,
        team: &Team<'_>,
        arrays: Arrays,
        strides: [usize; 2],
        count: usize,
    ) -> Result<()> {
        let (len, block) = (count.saturating_mul(arrays.unit), arrays.from.len);
        let tiny = || {
            (strides == [1, 1] && len.checked_mul(team.size()) == Some(block)).then_some(())?;
            let call =
                (Call::AllToAll, arrays.needing(block, false).ok()?, Arrays::shape(1, count));
            self.tiny(team, call, Payload::Gather { block }, |run, buffer, to| {
                let (array_of, skipped) =
                    (run.blocks_in(buffer, block), (team.rank() * len) as u64);
                // SAFETY: the destination has `len` bytes for each member.
                unsafe { run.join(|rank| array_of(rank) + skipped, to, len) }
            })
        };
        tiny().unwrap_or_else(|| {
            self.in_full(async |task| task.alltoall(team, Ok(arrays), strides, count).await)
        })
    }

    /// [`reduce`](Self::reduce) on untyped arrays.
    pub fn reduce_arrays(&self, team: &Team<'_>, arrays: Arrays, reducer: &Reducer) -> Result<()> {
        let block = arrays.from.len;
        let tiny = || {
            let arrays =
                arrays.needing(block, true).ok().filter(|_| block.is_multiple_of(reducer.unit))?;
            let call = (Call::Reduce, arrays, reducer.signature());
            self.tiny(team, call, Payload::Gather { block }, |run, buffer, to| {
                let total = run.total(run.blocks_in(buffer, block), team.size(), reducer, block);
                // SAFETY: both have a block's bytes.
                unsafe { copy(self.world.control_address(total), to, block) };
            })
        };
        tiny().unwrap_or_else(|| {
            self.in_full(async |task| task.reduce(team, Ok((arrays, *reducer))).await)
        })
    }

    /// Runs a collective's future. A separate function keeps that large future out of the caller's
    /// frame.
    #[inline(never)]
    pub(super) fn in_full(&self, body: impl AsyncFnOnce(&Task<'_>) -> Result<()>) -> Result<()> {
        self.block_on_team(body)
    }
}

impl Run<'_> {
    /// A blocking exchange by a member that has no error. With a payload, all members must be
    /// mapped.
    #[inline(always)]
    pub(super) fn exchange_now(&self, fold: Fold, number: u64, payload: Payload) -> Result<u64> {
        let mut exchange = self.open(None, fold, number, payload);
        if self.spin_through_rounds(&mut exchange) {
            self.verdict(&exchange)
        } else {
            self.wait_for(exchange)
        }
    }

    #[cold]
    fn wait_for(&self, mut exchange: Exchange) -> Result<u64> {
        self.block(self.finish(&mut exchange))?;
        self.verdict(&exchange)
    }

    /// Waits for some of this run's steps. A timeout leaves the members out of step.
    #[inline(never)]
    pub(crate) fn block<T>(&self, steps: impl Future<Output = Result<T>>) -> Result<T> {
        let ended = self.task.block_on(pin!(async { Ok(steps.await) }));
        let outcome = ended.inspect_err(|_| self.in_step.set(false));
        let outcome = outcome.and_then(|it| it.map_err(|error| self.world.report(error)));
        outcome.map_err(|error| self.task.context.name_collective_timeout(error))
    }

    /// Copies each member's `len` bytes in the control segment to `to`, in rank order.
    ///
    /// # Safety
    ///
    /// `to` is valid for them all.
    #[inline(always)]
    unsafe fn join(&self, block_of: impl Fn(usize) -> u64, to: NonNull<u8>, len: usize) {
        for rank in 0..self.team.size() {
            // SAFETY: the caller's promise.
            unsafe { copy(self.world.control_address(block_of(rank)), to.add(rank * len), len) };
        }
    }
}
