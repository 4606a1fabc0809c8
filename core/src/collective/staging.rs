//! Collectives on memory that is not symmetric.
//!
//! The data passes in pieces through the team's staging area, which is symmetric, and each piece is
//! an ordinary collective. Only this PE's CPU touches the caller's memory, and only during a poll,
//! so even a future may borrow it.

use core::ops::Range;
use core::ptr::NonNull;
use core::sync::atomic::Ordering::{Relaxed, Release};

use super::{Arrays, Call, Fold, Run, Span};
use crate::context::task::Task;
use crate::memory::copy;
use crate::team::Slot;
use crate::{Error, Result, Team};

/// A call's hold on its team's slot and staging area, from its first piece to its last.
pub(super) struct Staging<'t> {
    task: &'t Task<'t>,
    team: &'t Team<'t>,
    area: Span,
}

/// What a member sends in an exchange of blocks.
pub(super) enum Outgoing<'b, I> {
    /// The same bytes to every member.
    Same(&'b [u8]),
    /// One block to each member, in rank order.
    Each(I),
}

impl<'t> Staging<'t> {
    /// Takes the team's slot. Members compare `arguments` in every piece, which ensures that all
    /// run the same number of pieces.
    pub(super) fn begin(
        task: &'t Task<'t>,
        team: &'t Team<'t>,
        call: Call,
        arguments: [usize; 2],
    ) -> Result<Self> {
        team.check_not_keyed()?;
        if !team.has_same_slot() {
            return Err(Error::Unsupported {
                what: "a collective on slices, in a team that was made while no slot was free on all members,",
                remedy: "use symmetric arrays, or make this team before the members' others",
            });
        }
        let run = Run::begin(task, team, call, arguments.map(|argument| argument as u64))?;
        task.enclosing_call.set(run.signature | 1);
        core::mem::forget(run);
        Ok(Self { task, team, area: task.context.world.control.staging(team.slot) })
    }

    /// Copies `bytes` to `offset` in the staging area.
    fn load(&self, offset: u64, bytes: &[u8]) {
        // SAFETY: `address` has checked the range, and the area is never behind a reference.
        unsafe { copy(NonNull::from(bytes).cast(), self.address(offset, bytes.len()), bytes.len()) }
    }

    /// Fills `bytes` from `offset` in the staging area.
    pub(super) fn unload(&self, offset: u64, bytes: &mut [u8]) {
        let len = bytes.len();
        // SAFETY: `address` has checked the range, and the area is never behind a reference.
        unsafe { copy(self.address(offset, len), NonNull::from(bytes).cast(), len) }
    }

    fn address(&self, offset: u64, len: usize) -> NonNull<u8> {
        assert!(offset + len as u64 <= self.area.offset + self.area.len as u64);
        self.task.context.world.control_address(offset)
    }

    /// Cuts `len` bytes into pieces of whole elements that fit in the area. There is always at
    /// least one, so that members synchronise even if they have no data.
    pub(super) fn pieces(
        &self,
        len: usize,
        unit: usize,
    ) -> impl Iterator<Item = Range<usize>> + use<> {
        // An element that does not fit is refused by the first collective.
        let most =
            Some(self.area.len / unit * unit).filter(|&most| most > 0).unwrap_or(self.area.len);
        (0..len.max(1)).step_by(most).map(move |start| start..len.min(start + most))
    }

    /// Copies a piece into the area, and gives the arrays of a collective that works on it in place.
    pub(super) fn stage(&self, piece: &[u8], unit: usize) -> Arrays {
        self.load(self.area.offset, piece);
        let span = Span { len: piece.len(), ..self.area };
        Arrays { to: span, from: span, unit }
    }

    /// The greatest of the members' numbers. It fails on all of them if `checked` is an error on one.
    pub(super) async fn greatest(&self, checked: Result<()>, number: usize) -> Result<usize> {
        let fold = async |run: &Run<'_>| run.fold(checked, Fold::Max, number as u64).await;
        Ok(Run::perform(self.task, self.team, Call::Collect, [], fold).await?.0 as usize)
    }

    /// Sends blocks to all members, and joins the blocks received in `to`. Those have the given
    /// `lengths`, which must fit in `to` unless `checked` is an error. No member's block is longer
    /// than `longest`.
    pub(super) async fn exchange<'b>(
        &self,
        checked: Result<()>,
        outgoing: Outgoing<'b, impl Iterator<Item = &'b [u8]> + Clone>,
        (to, lengths): (&mut [u8], impl Iterator<Item = usize> + Clone),
        longest: usize,
    ) -> Result<()> {
        let (task, team, half) = (self.task, self.team, self.area.len / 2);
        let (outbox, inbox) = (self.area.offset, self.area.offset + half as u64);
        let most = half / team.size();
        for done in (0..longest.max(1)).step_by(most) {
            // Each member has a lane of the same size in both halves. Shorter blocks leave it unfilled.
            let lane = most.min(longest - done);
            let part = |len: usize| len.min(done)..len.min(done + lane);
            let lanes = |first: u64| (0..).map(move |rank: u64| first + rank * lane as u64);
            let arrays = |lanes_out: usize| {
                let to = Span { offset: inbox, len: team.size() * lane };
                checked.map(|()| Arrays {
                    to,
                    from: Span { offset: outbox, len: lanes_out * lane },
                    unit: 1,
                })
            };
            match &outgoing {
                Outgoing::Same(block) => {
                    self.load(outbox, &block[part(block.len())]);
                    task.fcollect(team, arrays(1)).await?;
                }
                Outgoing::Each(blocks) => {
                    for (offset, block) in
                        lanes(outbox).zip(blocks.clone()).filter(|_| checked.is_ok())
                    {
                        self.load(offset, &block[part(block.len())]);
                    }
                    task.alltoall(team, arrays(team.size()), [1, 1], lane).await?;
                }
            }
            let mut start = 0;
            for (offset, len) in lanes(inbox).zip(lengths.clone()) {
                self.unload(offset, &mut to[start..][part(len)]);
                start += len;
            }
        }
        Ok(())
    }
}

impl Drop for Staging<'_> {
    fn drop(&mut self) {
        self.task.enclosing_call.set(0);
        // Frees the slot only if it is still running. If a piece failed partway, it stays marked as
        // broken.
        let state = &self.task.context.world.slots[self.team.slot].state;
        let _ = state.compare_exchange(Slot::RUNNING, Slot::FREE, Release, Relaxed);
    }
}
