//! The data that an exchange carries, and the buffers that hold it.

use core::sync::atomic::Ordering::Relaxed;

use super::messages::tagged;
use super::{Fold, MAX_FOLDED, Run};
use crate::{Completion, Peers, Result, World};

/// The data that an exchange carries from buffer to buffer. It travels inline in the messages if it
/// fits, and otherwise by puts to the team's scratch.
#[derive(Clone, Copy, Debug)]
pub(super) enum Payload {
    None,
    /// An all-gather. Each member starts with its own block at index 0, and ends with block `i`
    /// from the rank `i` below it.
    Gather {
        block: usize,
    },
    /// A broadcast. The root starts with the bytes, and every member ends with them.
    Spread {
        root: usize,
        len: usize,
    },
    /// For one round or stage: the bytes at `from` in the sender's control segment go to `place` in
    /// the receiver's buffer.
    Piece {
        from: u64,
        len: usize,
        place: usize,
    },
}

impl Payload {
    /// How many bytes a member ends with, and the most that one message carries.
    #[inline(always)]
    fn lens(self, size: usize) -> (usize, usize) {
        match self {
            Self::None => (0, 0),
            Self::Gather { block } => (block.saturating_mul(size), block.saturating_mul(size / 2)),
            Self::Spread { len, .. } | Self::Piece { len, .. } => (len, len),
        }
    }

    /// Whether it fits in the messages of a team of `size`.
    #[inline(always)]
    pub(super) fn is_inline(self, world: &World<'_>, size: usize) -> bool {
        let (inline_bytes, (whole, most)) = (world.control.inline_bytes, self.lens(size));
        let room =
            if world.has_unmapped_heaps() { tagged::capacity(inline_bytes) } else { inline_bytes };
        inline_bytes > 0 && most <= room && whole <= 3 * inline_bytes
    }

    /// For one round, how many bytes to send from the start of the sender's buffer, and their
    /// offset in the receiver's.
    #[inline(always)]
    pub(super) fn load(self, rank: usize, size: usize, distance: usize) -> Option<(usize, usize)> {
        match self {
            Self::None => None,
            Self::Gather { block } => {
                Some((distance.min(size - distance) * block, distance * block))
            }
            Self::Spread { root, len } => {
                let from_root = if rank >= root { rank - root } else { rank + size - root };
                (from_root < distance && from_root + distance < size).then_some((len, 0))
            }
            Self::Piece { len, place, .. } => (len > 0).then_some((len, place)),
        }
    }
}

impl Run<'_> {
    /// Whether `payload` fits in the messages themselves.
    #[inline(always)]
    pub(super) fn is_inline(&self, payload: Payload) -> bool {
        payload.is_inline(self.world, self.team.size())
    }

    /// The scratch buffer of the next exchange. A team alternates between two. An active set uses
    /// the end of its work area instead, since a PE outside the set may already be writing to those
    /// two.
    #[inline(always)]
    pub(super) fn next_scratch(&self) -> u64 {
        let (control, slot) = (&self.world.control, &self.world.slots[self.team.slot]);
        if self.team.is_active_set() {
            self.area.work + (control.work() - control.scratch) as u64
        } else {
            self.area.scratch + u64::from(slot.parity.load(Relaxed)) * control.scratch as u64
        }
    }

    /// The buffer of the next exchange, if that can carry `payload`.
    #[inline(always)]
    pub(super) async fn buffer_for(&self, payload: Payload) -> Result<Option<u64>> {
        let (len, is_inline) = (payload.lens(self.team.size()).0, self.is_inline(payload));
        if len > self.world.control.scratch {
            return Ok(None);
        }
        if self.team.machines.is_some() || (self.team.is_active_set() && !is_inline) {
            return self.flat_scratch_for(len).await;
        }
        Ok(Some(self.next_scratch()))
    }

    /// The scratch buffer of the next exchange, if that can carry `len` bytes.
    ///
    /// An active set first needs an extra exchange. That shows that no member is still using its
    /// work area for something else, and whether all have theirs at the same offset.
    pub(super) async fn scratch_for(&self, len: usize) -> Result<Option<u64>> {
        let is_set = self.team.is_active_set();
        let is_worth_it = !is_set
            || self.team.machines.is_some()
            || self.team.is_wide()
            || self.world.has_unmapped_heaps();
        if len > self.world.control.scratch || !is_worth_it {
            return Ok(None);
        }
        if is_set {
            let own = self.team.key.map_or(0, |_| self.team.slot as u64);
            let (common, ()) = self.fold(Ok(()), Fold::Same, own).await?;
            self.has_met.set(true);
            if common == MAX_FOLDED {
                return Ok(None);
            }
        }
        Ok(Some(self.next_scratch()))
    }

    /// Like `scratch_for`, for a flat exchange.
    pub(super) async fn flat_scratch_for(&self, len: usize) -> Result<Option<u64>> {
        if self.scratch_for(len).await?.is_none() {
            return Ok(None);
        }
        self.meet(Ok(())).await.map(|()| Some(self.next_scratch()))
    }

    /// Prepares for flat exchanges. A team that spans machines first needs one
    /// [`sync`](Self::sync).
    pub(super) async fn meet<T>(&self, outcome: Result<T>) -> Result<T> {
        if self.team.machines.is_none() || self.has_met.replace(true) {
            return outcome;
        }
        self.sync(outcome).await
    }

    /// Runs an exchange with `payload`. `loaded` is the result of filling its
    /// [buffer](Self::buffer_for).
    #[inline(always)]
    pub(super) async fn carry(&self, loaded: Result<()>, payload: Payload) -> Result<()> {
        let outcome = self.exchange(loaded.err(), Fold::Max, 0, payload).await;
        // A team alternates between two scratch buffers, so the next exchange protects this one.
        // But an active set has only one, and a team from a split may hand its slot on to another
        // team.
        if self.team.is_active_set() || self.team.is_split() {
            return outcome.and(self.release_buffers().await);
        }
        outcome.map(drop)
    }

    /// Waits until no put is still reading a buffer.
    #[inline(always)]
    pub(super) async fn release_buffers(&self) -> Result<()> {
        if self.task.context.is_idle() {
            return Ok(());
        }
        self.task.flush(Peers::All, Completion::Local).await
    }
}
