//! Moving data between members' symmetric memory.

use super::Run;
use crate::link::Work;
use crate::{Completion, Peers, Result, Strided, Transfer};

impl Run<'_> {
    /// Starts a put of this PE's bytes at `from` to `to` on the member `rank`.
    pub(super) async fn push(&self, from: u64, rank: usize, to: u64, len: usize) -> Result<()> {
        self.copy((self.world.pe, from), (self.team.pe_of(rank), to), len).await
    }

    /// Starts a get of the bytes at `from` on the member `rank` to `to` on this PE.
    pub(crate) async fn pull(&self, rank: usize, from: u64, to: u64, len: usize) -> Result<()> {
        self.copy((self.team.pe_of(rank), from), (self.world.pe, to), len).await
    }

    /// Gets `count` elements of `unit` bytes from the member `rank`. Each side is an offset, and how
    /// far apart its elements lie.
    pub(super) async fn pull_strided(
        &self,
        rank: usize,
        (from, remote_step): (u64, usize),
        (to, local_step): (u64, usize),
        (unit, count): (usize, usize),
    ) -> Result<()> {
        let extent = count.saturating_sub(1) * local_step + unit.min(count * unit);
        let Some(local) = self.world.routes.mapped(self.world.pe, to, extent) else {
            for nth in 0..count as u64 {
                let (from, to) = (from + nth * remote_step as u64, to + nth * local_step as u64);
                self.pull(rank, from, to, unit).await?;
            }
            return Ok(());
        };
        let pe = self.team.pe_of(rank);
        let blocks = Strided { pe, offset: from, remote_step, local, local_step, len: unit, count };
        let bounce = (self.world.control_address(self.area.work), self.world.control.work());
        // SAFETY: the local side is symmetric memory, and the work area is this run's alone.
        unsafe { self.task.get_strided(&blocks, bounce) }.await
    }

    /// Copies within this PE, and completes that.
    #[inline(always)]
    pub(crate) async fn copy_locally(&self, from: u64, to: u64, len: usize) -> Result<()> {
        let (me, routes) = (self.world.pe, &self.world.routes);
        if let (Some(source), Some(destination)) =
            (routes.mapped(me, from, len), routes.mapped(me, to, len))
        {
            // SAFETY: both are this PE's symmetric memory.
            unsafe { crate::memory::copy(source, destination, len) };
            return Ok(());
        }
        self.copy((me, from), (me, to), len).await?;
        self.settle(Completion::Remote).await
    }

    /// Copies within this PE's control segment, between buffers that nobody else is using.
    pub(super) fn copy_control(&self, from: u64, to: u64, len: usize) {
        let [from, to] = [from, to].map(|offset| self.world.control_address(offset));
        // SAFETY: both are `len` bytes of this run's buffers.
        unsafe { crate::memory::copy(from, to, len) };
    }

    /// Starts a copy between two places, at least one of them on this PE.
    async fn copy(
        &self,
        (from_pe, from): (usize, u64),
        (to_pe, to): (usize, u64),
        len: usize,
    ) -> Result<()> {
        let local = |pe: usize, offset: u64| {
            self.world.routes.mapped(pe, offset, len).filter(|_| pe == self.world.pe)
        };
        if len == 0 {
            return Ok(());
        }
        if let Some(source) = local(from_pe, from) {
            return self.start(to_pe, to, Transfer::Put { source, len }).await;
        }
        if let Some(destination) = local(to_pe, to) {
            return self.start(from_pe, from, Transfer::Get { destination, len }).await;
        }
        // This PE's side is device memory, so the bytes may have to go through the work area.
        let bounce = (self.world.control_address(self.area.work), self.world.control.work());
        // SAFETY: the work area is this run's alone, and lasts as long as the world.
        unsafe { self.task.copy_unmapped((from_pe, from), (to_pe, to), len, bounce) }.await
    }

    /// Starts a put or get whose buffer is this PE's symmetric memory.
    async fn start(&self, pe: usize, offset: u64, transfer: Transfer) -> Result<()> {
        // SAFETY: symmetric memory stays valid while an operation on it is in flight.
        unsafe { self.task.start(Work::new(pe, offset, transfer), true) }.await.map(drop)
    }

    /// Waits until all that was started has reached `level`.
    pub(super) async fn settle(&self, level: Completion) -> Result<()> {
        self.task.flush(Peers::All, level).await?;
        // A flush also succeeds for operations that were lost with a member, so check the members.
        match self.world.gone_count() {
            0 => Ok(()),
            _ => self.team.pes().try_for_each(|pe| self.world.check_pe(pe)),
        }
    }

    /// Runs `moves`, completes what it started, and then shares the outcome with every member.
    pub(crate) async fn conclude(&self, moves: impl Future<Output = Result<()>>) -> Result<()> {
        let moved = moves.await;
        let settled = self.settle(Completion::Remote).await;
        self.sync(moved.and(settled)).await
    }

    /// Fills this PE's bytes at `offset` with zeros.
    pub(crate) async fn zero(&self, offset: u64, len: usize) -> Result<()> {
        let most = self.world.control.work();
        // SAFETY: the work area is this run's alone, and nothing on it is in flight.
        unsafe { self.world.control_address(self.area.work).write_bytes(0, most.min(len)) };
        let mut done = 0;
        while done < len {
            let (me, end) = (self.world.pe, offset + done as u64);
            // In device memory each copy doubles the zeroed part, since a driver call costs more
            // than its bytes.
            let doubled = done.min(len - done);
            if done > 0 && self.task.context.copy_by_transport((me, offset), (me, end), doubled)? {
                done += doubled;
            } else {
                self.copy_locally(self.area.work, end, most.min(len - done)).await?;
                done += most;
            }
        }
        Ok(())
    }
}

/// Part `index` of `len` bytes cut into `parts` at multiples of `unit`, as its start and length.
/// Parts are whole cache lines where they can be, so the last ones may be empty.
pub(super) fn share(len: usize, unit: usize, parts: usize, index: usize) -> (u64, usize) {
    let each = len.div_ceil(parts).next_multiple_of(64).next_multiple_of(unit);
    let start = len.min(each * index);
    (start as u64, each.min(len - start))
}
