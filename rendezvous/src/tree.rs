//! The all-gather of start-up. Contributions go up the tree of the [roster](crate::roster) to PE 0,
//! and the whole comes down, so a PE sends one message on each of its links.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use farput_core::{Awaited, Bootstrap, Error, PeerState, Result, Wait};

use crate::deadline::Deadline;
use crate::liveness::Liveness;
use crate::wire::frame::{Abort, Frame};
use crate::wire::{Connection, Poll};

/// How long a PE whose deadline has passed waits to be told who is late.
const PATIENCE: Duration = Duration::from_secs(1);

/// How long the result may still take once a failure is known. The PE that failed may have given
/// its part, and the others can then complete this all-gather.
const AFTER_FAILURE: Duration = Duration::from_millis(500);

/// The link to a PE's parent or to one of its children.
pub(crate) struct Branch {
    pe: usize,
    /// `None` once the peer has gone or has given up.
    connection: Option<Connection>,
    /// Whether it has no children, so that it waits only for this PE.
    is_leaf: bool,
    /// The parts of its next message that have come.
    partial: Vec<u8>,
    messages: VecDeque<Vec<u8>>,
    abort: Option<Abort>,
    /// Its latest [`Frame::WhoIsLate`].
    question: Option<(u32, Duration, Duration)>,
}

impl Branch {
    pub fn new(pe: usize, connection: Option<Connection>, is_leaf: bool) -> Self {
        let (partial, messages) = Default::default();
        let mut branch =
            Self { pe, connection, is_leaf, partial, messages, abort: None, question: None };
        // The handshake may have read past its own last frame.
        branch.read();
        branch
    }

    fn read(&mut self) {
        while let Some(connection) = &mut self.connection {
            match connection.receive() {
                Ok(None) => return,
                Ok(Some(Frame::Part { bytes, is_last })) => {
                    self.partial.extend(bytes);
                    self.messages.extend(is_last.then(|| std::mem::take(&mut self.partial)));
                }
                Ok(Some(Frame::WhoIsLate { round, after, patience })) => {
                    self.question = Some((round, after, patience));
                }
                Ok(Some(Frame::Abort(abort))) => {
                    (self.abort, self.connection) = (Some(abort), None)
                }
                _ => self.connection = None,
            }
        }
    }

    /// A failure is ignored, since the next wait for this peer tells of it.
    fn send(&self, frames: &[u8], deadline: &Deadline) {
        self.connection.iter().for_each(|connection| _ = connection.send_encoded(frames, deadline));
    }
}

pub(crate) struct Tree {
    rank: usize,
    size: usize,
    /// The children, and then the parent if there is one.
    branches: Vec<Branch>,
    children: usize,
    liveness: Arc<Liveness>,
    /// Each all-gather gets this long.
    deadline: Deadline,
    round: u32,
    /// After an error the PEs are out of step, so every later call gives it again.
    error: Option<Error>,
}

impl Tree {
    pub fn new(
        (rank, size): (usize, usize),
        mut branches: Vec<Branch>,
        parent: Option<Branch>,
        liveness: Arc<Liveness>,
        deadline: Deadline,
    ) -> Self {
        let children = branches.len();
        branches.extend(parent);
        Self { rank, size, branches, children, liveness, deadline, round: 0, error: None }
    }

    /// A message that goes up is the length of a contribution, and then a rank and a contribution
    /// for each PE of the subtree.
    fn exchange(&mut self, mine: &[u8], all: &mut [u8]) -> Result<(), Abort> {
        let (deadline, len) = (&self.deadline.renewed(), mine.len().to_le_bytes());
        self.round += 1;
        let mut up = [&len[..], &(self.rank as u32).to_le_bytes(), mine].concat();
        for (pe, theirs) in self.receive(0..self.children, deadline)? {
            up.extend(theirs.strip_prefix(&len).ok_or(Abort::Mismatch([self.rank, pe]))?);
        }
        if let Some(parent) = self.branches.get(self.children) {
            parent.send(&Frame::parts_of(&up), deadline);
            let (pe, whole) = self.receive(self.children..self.children + 1, deadline)?.remove(0);
            if whole.len() != all.len() {
                return Err(Abort::Mismatch([self.rank, pe]));
            }
            all.copy_from_slice(&whole);
        } else {
            let entries = up[len.len()..].chunks(size_of::<u32>() + mine.len());
            for (rank, bytes) in entries.filter_map(<[u8]>::split_first_chunk) {
                let start = u32::from_le_bytes(*rank) as usize * mine.len();
                all[start..][..bytes.len()].copy_from_slice(bytes);
            }
        }
        if self.children > 0 {
            let frames = Frame::parts_of(all);
            self.branches[..self.children].iter().for_each(|child| child.send(&frames, deadline));
        }
        Ok(())
    }

    /// Waits for a message on each of these branches, and gives them with their senders.
    fn receive(
        &mut self,
        from: std::ops::Range<usize>,
        deadline: &Deadline,
    ) -> Result<Vec<(usize, Vec<u8>)>, Abort> {
        let (mut since_failure, mut inquiry) = (None, None);
        loop {
            let awaited = || self.branches[from.clone()].iter().filter(|b| b.messages.is_empty());
            let Some(first) = awaited().next() else {
                let take = |branch: &mut Branch| Some((branch.pe, branch.messages.pop_front()?));
                return Ok(self.branches[from].iter_mut().filter_map(take).collect());
            };
            if let Some(ended) = awaited().find(|branch| branch.connection.is_none()) {
                return Err(ended.abort.unwrap_or_else(|| self.why_gone(ended.pe)));
            }
            if let Some(pe) = self.liveness.first_failure()
                && since_failure.get_or_insert_with(|| Deadline::after(AFTER_FAILURE)).has_passed()
            {
                return Err(Abort::Failed { pe });
            }
            if inquiry.is_none() {
                inquiry = self.ask_who_is_late(first, deadline);
            }
            let limit = match &inquiry {
                Some((after, wait)) if wait.has_passed() => {
                    return Err(Abort::Late { pe: first.pe, after: *after });
                }
                Some((_, wait)) => wait.next_look(),
                None => deadline.next_look(),
            };
            let mut poll = Poll::default();
            poll.read(self.branches.iter().filter_map(|branch| branch.connection.as_ref()));
            let Ok(ready) = poll.wait(limit.min(AFTER_FAILURE / 2)) else { continue };
            for branch in &mut self.branches {
                if branch.connection.as_ref().is_some_and(|connection| ready.has(connection)) {
                    branch.read();
                }
            }
        }
    }

    /// If this PE or a neighbour has waited as long as it may, asks `awaited` whom it is waiting for
    /// in turn. Gives that time, and when `awaited` itself is to blame if it has not answered.
    fn ask_who_is_late(
        &self,
        awaited: &Branch,
        deadline: &Deadline,
    ) -> Option<(Duration, Deadline)> {
        let others = self.branches.iter().filter(|branch| branch.pe != awaited.pe);
        let asked = others.filter_map(|branch| branch.question).find(|asked| asked.0 == self.round);
        let (after, patience) = match asked {
            // The asker must get its answer before its own patience runs out.
            Some((_, after, patience)) => (after, patience * 3 / 4),
            None => deadline.has_passed().then_some((deadline.limit, PATIENCE))?,
        };
        if awaited.is_leaf {
            return Some((after, Deadline::now()));
        }
        awaited.send(&Frame::WhoIsLate { round: self.round, after, patience }.encode(), deadline);
        Some((after, Deadline::after(patience)))
    }

    fn why_gone(&self, pe: usize) -> Abort {
        match self.liveness.trace(pe) {
            None if self.liveness.peer(pe) == PeerState::Finished => Abort::Finished { pe },
            first => Abort::Failed { pe: first.unwrap_or(pe) },
        }
    }

    /// Ends the all-gather on the neighbours too, and gives this PE's own error.
    fn abort(&mut self, abort: Abort) -> Error {
        let (frame, neighbour) = (Frame::Abort(abort).encode(), self.branches.last().map(|b| b.pe));
        self.branches.drain(..).for_each(|branch| branch.send(&frame, &Deadline::now()));
        match abort {
            // The others have given up on this PE, and are leaving.
            Abort::Late { pe, .. } if pe == self.rank => {
                Error::PeerFailed { pe: neighbour.unwrap_or(pe) }
            }
            Abort::Late { pe, after } => {
                Error::Timeout { awaited: Awaited::Collective { pe }, after }
            }
            Abort::Failed { pe } => Error::PeerFailed { pe },
            Abort::Finished { pe } => Error::PeerFinished { pe },
            Abort::Mismatch([one, other]) => {
                Error::CallMismatch { pe: if other == self.rank { one } else { other } }
            }
        }
    }
}

impl Bootstrap for Tree {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn all_gather(&mut self, mine: &[u8], all: &mut [u8]) -> Result<()> {
        self.liveness.check_all_gather(mine, all)?;
        if self.error.is_none() {
            self.error = self.exchange(mine, all).err().map(|abort| self.abort(abort));
        }
        self.error.map_or(Ok(()), Err)
    }
}
