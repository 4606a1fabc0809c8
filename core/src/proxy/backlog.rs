//! Commands that a proxy has taken but not finished with.
//!
//! They are kept in order, and each step retries them all. A command waits only for earlier ones to
//! the same PE, so a slow peer delays no other until the backlog is full.

use core::cell::{Cell, UnsafeCell};
use core::ptr::NonNull;

use super::check::Checked;
use crate::link::Link;
use crate::memory::load;
use crate::{Completion, Error, Peers, Result, Start, Ticket, World};

/// The most PEs that may refuse work at once before the proxy stops taking commands.
const STALLED_PES: usize = 32;

#[derive(Clone, Copy, Debug)]
pub(super) enum Stage {
    /// The command is not fully started. `fenced` says that a fence came after it.
    Starting { checked: Checked, fenced: bool },
    /// The command is in flight. Its reply is due once its buffer is free.
    Started { pe: usize, ticket: Ticket, fetches: usize },
    /// A quiet, which has its ticket once all that it covers has been started. `end` is the ring's
    /// index after it.
    Quiet { peers: Peers, ticket: Option<Ticket>, end: u64 },
}

/// Storage for one command that a proxy has not finished with. The embedder lends a slice of them.
#[derive(Debug, Default)]
pub struct Pending {
    /// Entry `i` holds the index of the `i`th oldest command. The entries past the last hold the
    /// free indices.
    order: Cell<usize>,
    command: Cell<Option<(Stage, Option<u64>)>>,
    /// Where a fetched value is written. It must not move, so commands are reordered through
    /// `order`.
    fetched: UnsafeCell<u64>,
}

impl Pending {
    fn cell(&self) -> NonNull<u8> {
        NonNull::from(&self.fetched).cast()
    }
}

/// A command that has ended.
#[derive(Debug)]
pub(super) struct Ended {
    pub(super) reply: Option<u64>,
    pub(super) outcome: Result<u64>,
    /// For a quiet of all peers, the ring index below which all commands are now complete.
    pub(super) completes: Option<u64>,
    /// Whether the producer waits for no value, so that an error must be reported as a loss.
    pub(super) reports_as_loss: bool,
}

pub(super) struct Backlog<'a> {
    entries: &'a [Pending],
    len: usize,
    /// Each PE with a command that is still starting, and the entry of its last such command.
    stalled: heapless::Vec<(usize, usize), STALLED_PES>,
}

// SAFETY: the entries were borrowed exclusively, so only the backlog's owner reaches the cells.
unsafe impl Send for Backlog<'_> {}

impl<'a> Backlog<'a> {
    pub(super) fn new(entries: &'a mut [Pending]) -> Self {
        entries.iter().enumerate().for_each(|(index, entry)| entry.order.set(index));
        Self { entries, len: 0, stalled: heapless::Vec::new() }
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.len == 0
    }

    #[inline]
    pub(super) fn has_room(&self) -> bool {
        self.len < self.entries.len() && !self.stalled.is_full()
    }

    /// Whether a command to any of `peers` is still to be started.
    #[inline]
    pub(super) fn has_unstarted(&self, peers: Peers) -> bool {
        self.stalled.iter().any(|&(pe, _)| peers.contains(pe))
    }

    /// Makes a fence cover the commands that are still to be started.
    pub(super) fn fence(&mut self, peers: Peers) {
        for &(_, index) in self.stalled.iter().filter(|&&(pe, _)| peers.contains(pe)) {
            let command = &self.entries[index].command;
            if let Some((Stage::Starting { checked, .. }, reply)) = command.get() {
                command.set(Some((Stage::Starting { checked, fenced: true }, reply)));
            }
        }
    }

    /// Starts as much of a command as it can, and keeps the command if it has not ended. There must
    /// be room.
    pub(super) fn admit(
        &mut self,
        world: &World<'_>,
        link: &mut Link,
        mut stage: Stage,
        reply: Option<u64>,
    ) -> Option<Ended> {
        let index = self.entries[self.len].order.get();
        if let Stage::Starting { checked, .. } = &mut stage {
            checked.fetch_into(self.entries[index].cell());
        }
        let ended = self.advance(world, link, index, stage, reply);
        self.len += usize::from(ended.is_none());
        ended
    }

    /// Tries every command again, oldest first.
    pub(super) fn retry(
        &mut self,
        world: &World<'_>,
        link: &mut Link,
        mut on_end: impl FnMut(&mut Link, Ended),
    ) {
        self.stalled.clear();
        let mut kept = 0;
        for position in 0..self.len {
            let index = self.entries[position].order.get();
            let (stage, reply) =
                self.entries[index].command.get().expect("a listed entry has a command");
            match self.advance(world, link, index, stage, reply) {
                Some(ended) => on_end(link, ended),
                None => {
                    self.entries[kept].order.swap(&self.entries[position].order);
                    kept += 1;
                }
            }
        }
        self.len = kept;
    }

    fn advance(
        &mut self,
        world: &World<'_>,
        link: &mut Link,
        index: usize,
        mut stage: Stage,
        reply: Option<u64>,
    ) -> Option<Ended> {
        let Some(outcome) = self.run(world, link, index, &mut stage, reply.is_some()).transpose()
        else {
            self.entries[index].command.set(Some((stage, reply)));
            return None;
        };
        let (completes, reports_as_loss) = match stage {
            Stage::Quiet { peers, end, .. } => ((peers == Peers::All).then_some(end), false),
            Stage::Starting { checked: Checked { fetches, .. }, .. }
            | Stage::Started { fetches, .. } => (None, fetches == 0),
        };
        Some(Ended { reply, outcome, completes, reports_as_loss })
    }

    /// Advances a command, and returns its value once it has ended. After an error, its buffer is
    /// free or the link has stopped.
    fn run(
        &mut self,
        world: &World<'_>,
        link: &mut Link,
        index: usize,
        stage: &mut Stage,
        replies: bool,
    ) -> Result<Option<u64>> {
        if let Stage::Starting { checked, fenced } = stage {
            let pe = checked.work.pe;
            let started = if self.has_unstarted(Peers::One(pe)) {
                Ok(Start::Busy)
            } else {
                // SAFETY: the work is checked. Its buffer is one that the proxy's maker vouched
                // for, or this entry's cell, which is not reused until `reached` says so.
                unsafe { link.start(world, &mut checked.work, true) }
            };
            match started {
                Ok(Start::Busy) => {
                    self.stall(pe, index);
                    return Ok(None);
                }
                Ok(Start::Started) if *fenced => link.fence(world, Peers::One(pe))?,
                Ok(Start::Started) => {}
                // The peer is gone, but a first part of the work may still hold the buffer.
                Err(Error::PeerFailed { .. } | Error::PeerFinished { .. }) => {}
                Err(error) => return Err(error),
            }
            if !replies && checked.fetches == 0 {
                return started.map(|_| Some(0));
            }
            *stage = Stage::Started { pe, ticket: link.last(), fetches: checked.fetches };
        }
        match stage {
            Stage::Started { pe, ticket, fetches } => {
                let free = link.reached(world, Peers::One(*pe), *ticket, Completion::Local)?;
                Ok(free.then(|| {
                    if *fetches == 0 {
                        0
                    } else {
                        // SAFETY: the cell is an aligned word, and the link has finished with it.
                        unsafe { load(self.entries[index].cell(), *fetches) }
                    }
                }))
            }
            Stage::Quiet { peers, ticket, .. }
                if ticket.is_some() || !self.has_unstarted(*peers) =>
            {
                let ticket = *ticket.get_or_insert(link.last());
                let finished = |pe| world.wait.farewell(pe).is_some();
                let reached = link.reached(world, *peers, ticket, Completion::Remote)?;
                Ok(reached.then(|| matches!(*peers, Peers::One(pe) if finished(pe)).into()))
            }
            Stage::Quiet { .. } | Stage::Starting { .. } => Ok(None),
        }
    }

    fn stall(&mut self, pe: usize, index: usize) {
        match self.stalled.iter_mut().find(|(stalled, _)| *stalled == pe) {
            Some((_, last)) => *last = index,
            None => self
                .stalled
                .push((pe, index))
                .expect("commands are admitted only while there is room"),
        }
    }
}
