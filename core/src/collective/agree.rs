//! Decisions that a team takes together.

use core::ptr::NonNull;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::{AcqRel, Acquire, Release};

use super::payload::Payload;
use super::{Call, Fold, MAX_FOLDED, Run};
use crate::error::require;
use crate::memory::copy;
use crate::{Bootstrap, Completion, Context, Error, Result, Team};

/// A request for `count` consecutive numbers below `limit` that are free on every member.
#[derive(Debug)]
pub(crate) struct Claim<'c> {
    /// A bit for each number that this PE has in use.
    pub(crate) used: &'c AtomicU64,
    pub(crate) limit: usize,
    pub(crate) count: usize,
    pub(crate) what: &'static str,
}

impl Claim<'_> {
    pub(crate) fn bits(&self, first: usize) -> u64 {
        u64::MAX >> (64 - self.count) << first
    }
}

impl Run<'_> {
    /// A [`sync`](Self::sync) that also fails on every member unless all give the same `number`.
    pub(crate) async fn agree<T>(
        &self,
        outcome: Result<T>,
        what: &'static str,
        number: u64,
    ) -> Result<T> {
        let (same, value) = self.fold(outcome, Fold::Same, number).await?;
        if same != MAX_FOLDED {
            return Ok(value);
        }
        let (one, ()) = self.fold(Ok(()), Fold::Min, number).await?;
        let (other, ()) = self.fold(Ok(()), Fold::Max, number).await?;
        if one == other { Ok(value) } else { Err(Error::Mismatch { what, one, other }) }
    }

    /// Whether every member is ready and gives the same `number`. It blocks.
    #[inline]
    pub(crate) fn all_ready(&self, is_ready: bool, number: u64) -> Result<bool> {
        let number = if is_ready { number } else { MAX_FOLDED };
        Ok(self.exchange_now(Fold::Same, number, Payload::None)? != MAX_FOLDED)
    }

    /// A [`sync`](Self::sync) by a member that has no error. It blocks.
    #[inline]
    pub(crate) fn sync_now(&self) -> Result<()> {
        self.exchange_now(Fold::Max, 0, Payload::None).map(drop)
    }

    /// Agrees on the lowest range that is free on the members that `want` it, marks it used there,
    /// and returns its first number.
    pub(crate) async fn claim(&self, claim: &Claim<'_>, want: bool) -> Result<usize> {
        loop {
            let mine = if want { !claim.used.load(Acquire) } else { u64::MAX };
            let first_in = |free: u64| {
                let mut starts = 0..(claim.limit + 1).saturating_sub(claim.count);
                starts.find(|&first| claim.bits(first) & !free == 0)
            };
            // An exchange carries only the low numbers, which mostly have room.
            let (mut free, ()) = self.fold(Ok(()), Fold::And, mine & MAX_FOLDED).await?;
            if first_in(free).is_none() {
                let low_bits = MAX_FOLDED.count_ones();
                free |= self.fold(Ok(()), Fold::And, mine >> low_bits).await?.0 << low_bits;
            }
            let Some(first) = first_in(free) else {
                let limit = claim.limit as u64;
                let need = limit + claim.count as u64;
                return Err(Error::Limit {
                    what: claim.what,
                    need,
                    limit,
                    remedy: "give up some that are no longer used",
                });
            };
            // Another thread of this PE, in another team, may have taken them meanwhile.
            let bits = if want { claim.bits(first) } else { 0 };
            let taken = claim
                .used
                .fetch_update(AcqRel, Acquire, |used| (used & bits == 0).then_some(used | bits))
                .is_ok();
            let verdict = self.fold(Ok(()), Fold::And, taken.into()).await;
            if verdict == Ok((1, ())) {
                return Ok(first);
            }
            if taken {
                claim.used.fetch_and(!bits, Release);
            }
            verdict?;
        }
    }
}

/// A team as a [`Bootstrap`], for starting something else among its members.
#[derive(Clone, Copy, Debug)]
pub struct TeamBootstrap<'t> {
    context: Context<'t>,
    team: &'t Team<'t>,
}

impl<'a> Context<'a> {
    /// A [`Bootstrap`] among `team`'s members.
    pub fn bootstrap<'t>(&self, team: &'t Team<'t>) -> TeamBootstrap<'t>
    where
        'a: 't,
    {
        TeamBootstrap { context: *self, team }
    }
}

impl Bootstrap for TeamBootstrap<'_> {
    fn rank(&self) -> usize {
        self.team.rank()
    }

    fn size(&self) -> usize {
        self.team.size()
    }

    fn pe(&self, rank: usize) -> usize {
        self.team.pe_of(rank % self.size())
    }

    fn all_gather(&mut self, mine: &[u8], all: &mut [u8]) -> Result<()> {
        let sized = require(
            Some(all.len()) == mine.len().checked_mul(self.size()),
            "an all-gather needs room for exactly one block from each member",
        );
        self.context.collective(self.team, Call::AllGather, [mine.len() as u64], async |run| {
            run.sync(self.team.check_not_keyed().and(sized)).await?;
            // Each member puts a piece in one half of its work area, and reads the others' pieces
            // into the other half.
            let half = run.world.control.work() / 2;
            let (shown, read) = (run.area.work, run.area.work + half as u64);
            for (nth, piece) in mine.chunks(half).enumerate() {
                // SAFETY: the piece fits in half of the work area.
                unsafe {
                    copy(NonNull::from(piece).cast(), run.world.control_address(shown), piece.len())
                };
                run.sync(Ok(())).await?;
                run.conclude(async {
                    for rank in run.ranks() {
                        let theirs = run.offset_on(self.team.pe_of(rank), shown);
                        run.pull(rank, theirs, read, piece.len()).await?;
                        run.settle(Completion::Local).await?;
                        let place = &mut all[rank * mine.len() + nth * half..][..piece.len()];
                        // SAFETY: `place` is as long as the piece.
                        unsafe {
                            copy(
                                run.world.control_address(read),
                                NonNull::from(place).cast(),
                                piece.len(),
                            )
                        };
                    }
                    Ok(())
                })
                .await?;
            }
            Ok(())
        })
    }
}
