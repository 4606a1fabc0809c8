//! Distributed locks: a ticket lock in one symmetric word.

use super::{Context, scatter};
use crate::error::require;
use crate::{Awaited, Error, PeerState, Result, Var};

/// From the top: the next ticket, the ticket being served, and the holder's PE plus 1. The next
/// ticket overflows out of the word; only the holder changes the other two.
#[derive(Clone, Copy)]
struct Word(u64);

impl Word {
    const HOLDER_BITS: u32 = 20;
    const TICKET_BITS: u32 = 22;
    const TICKETS: u64 = 1 << Self::TICKET_BITS;
    const TAKE_TICKET: u64 = Self::TICKETS << Self::HOLDER_BITS;

    fn next(self) -> u64 {
        self.0 / Self::TAKE_TICKET
    }

    fn serving(self) -> u64 {
        (self.0 >> Self::HOLDER_BITS) % Self::TICKETS
    }

    fn holder(self) -> Option<usize> {
        ((self.0 % (1 << Self::HOLDER_BITS)) as usize).checked_sub(1)
    }
}

/// A held lock. Dropping it releases the lock too, but loses any error.
#[derive(Debug)]
#[must_use = "the lock is released when the guard is dropped"]
pub struct LockGuard<'a> {
    context: Context<'a>,
    word: Var<'a, u64>,
    ticket: u64,
}

impl<'a> Context<'a> {
    /// The PE whose copy of the word is the lock. Locks are spread, so that no PE serves them all.
    fn lock_home(&self, word: Var<'_, u64>) -> Result<usize> {
        // Scrambled, since objects begin at multiples of 64.
        Ok(scatter(word.offset_in(self.world)? / 8, self.size()))
    }

    /// Takes the lock that `word` stands for. The word starts as 0 on every PE, and is used for
    /// nothing else.
    ///
    /// Callers are served in the order of arrival. One with a deadline cannot hold a place in that
    /// line, so it takes the lock only when it finds it free. Once any PE has failed, a caller that
    /// would have to wait gets an error, since that PE may be ahead of it.
    pub fn lock(&self, word: Var<'a, u64>) -> Result<LockGuard<'a>> {
        let home = self.lock_home(word)?;
        let queued = self.timeout.is_none() && self.failed_pes().next().is_none();
        let first =
            queued.then(|| self.fetch_add(word, Word::TAKE_TICKET, home).map(Word)).transpose()?;
        let ticket = match first {
            Some(first) if first.serving() == first.next() => first.next(),
            _ => self.block(async |task| {
                task.until(|| {
                    let seen = Word(self.fetch(word, home)?);
                    let ticket = first.unwrap_or(seen).next();
                    if seen.serving() == ticket && (queued || self.take_free(word, seen, home)?) {
                        return Ok(Some(ticket));
                    }
                    task.awaited.set(Awaited::Lock { holder: seen.holder() });
                    self.check_holder(word, seen, home).map(|()| None)
                })
                .await
            })?,
        };
        if queued {
            self.add(word, self.pe() as u64 + 1, home)?;
        }
        Ok(LockGuard { context: *self, word, ticket })
    }

    /// Takes the lock if it is free.
    pub fn try_lock(&self, word: Var<'a, u64>) -> Result<Option<LockGuard<'a>>> {
        let home = self.lock_home(word)?;
        let seen = Word(self.fetch(word, home)?);
        if seen.serving() == seen.next() && self.take_free(word, seen, home)? {
            return Ok(Some(LockGuard { context: *self, word, ticket: seen.next() }));
        }
        self.progress()?;
        self.check_holder(word, seen, home).map(|()| None)
    }

    /// Takes the ticket and names the holder at once, in case the answer never comes.
    fn take_free(&self, word: Var<'_, u64>, seen: Word, home: usize) -> Result<bool> {
        let held = seen.0.wrapping_add(Word::TAKE_TICKET + self.pe() as u64 + 1);
        Ok(self.compare_swap(word, seen.0, held, home)? == seen.0)
    }

    /// An error if the lock may never be released.
    fn check_holder(&self, word: Var<'_, u64>, seen: Word, home: usize) -> Result<()> {
        self.world.check_failures(|_| true)?;
        let Some(pe) = seen.holder() else { return Ok(()) };
        require(pe < self.size(), "a lock's word must start as 0 and be used for nothing else")?;
        // A holder releases before it finishes, so the word is read again after its state.
        if self.world.wait.peer(pe) == PeerState::Finished
            && Word(self.fetch(word, home)?).holder() == Some(pe)
        {
            return Err(Error::PeerFinished { pe });
        }
        Ok(())
    }
}

impl LockGuard<'_> {
    /// Completes the context's operations, and then releases the lock. If they do not complete by
    /// the deadline, the lock stays held for good, since the next holder would miss them.
    pub fn unlock(self) -> Result<()> {
        core::mem::ManuallyDrop::new(self).release()
    }

    fn release(&self) -> Result<()> {
        let context = self.context;
        let quiet = context.quiet();
        if let Err(error @ Error::Timeout { .. }) = quiet {
            // The next holder would miss writes that are still in flight.
            return Err(error);
        }
        let held = (self.ticket << Word::HOLDER_BITS) + context.pe() as u64 + 1;
        let released = ((self.ticket + 1) % Word::TICKETS) << Word::HOLDER_BITS;
        context.fetch_add(self.word, released.wrapping_sub(held), context.lock_home(self.word)?)?;
        quiet
    }
}

impl Drop for LockGuard<'_> {
    fn drop(&mut self) {
        let _ = self.release();
    }
}
