//! The all-gather and all-to-all of start-up. Contributions go up the tree of the
//! [roster](crate::roster) to PE 0, and the result comes down, so a PE sends one message on each of its links.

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

/// The contributions of a PE's subtree, and what its parent has answered.
struct Collected {
    /// This PE's first, and then those from each child in turn.
    entries: Vec<u8>,
    len: usize,
    subtree_sizes: Vec<usize>,
    from_parent: Option<(usize, Vec<u8>)>,
}

impl Collected {
    fn each(&self) -> impl Iterator<Item = (usize, &[u8])> {
        let entries = self.entries.chunks(size_of::<u32>() + self.len);
        let split = entries.filter_map(<[u8]>::split_first_chunk);
        split.map(|(rank, bytes)| (u32::from_le_bytes(*rank) as usize, bytes))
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

    /// Sends `mine` up. A message that goes up is the length of a contribution, and then a rank and
    /// a contribution for each PE of the subtree.
    fn collect(&mut self, mine: &[u8], deadline: &Deadline) -> Result<Collected, Abort> {
        self.round += 1;
        let len = mine.len().to_le_bytes();
        let mut up = [&len[..], &(self.rank as u32).to_le_bytes(), mine].concat();
        let mut subtree_sizes = Vec::new();
        for (pe, theirs) in self.receive(0..self.children, deadline)? {
            let entries = theirs.strip_prefix(&len).ok_or(Abort::Mismatch([self.rank, pe]))?;
            subtree_sizes.push(entries.len() / (size_of::<u32>() + mine.len()));
            up.extend(entries);
        }
        let mut from_parent = None;
        if let Some(parent) = self.branches.get(self.children) {
            parent.send(&Frame::parts_of(&up), deadline);
            from_parent = self.receive(self.children..self.children + 1, deadline)?.pop();
        }
        up.drain(..len.len());
        Ok(Collected { entries: up, len: mine.len(), subtree_sizes, from_parent })
    }

    fn gather(&mut self, mine: &[u8], all: &mut [u8], deadline: &Deadline) -> Result<(), Abort> {
        let collected = self.collect(mine, deadline)?;
        match &collected.from_parent {
            Some((_, whole)) if whole.len() == all.len() => all.copy_from_slice(whole),
            Some((parent, _)) => return Err(Abort::Mismatch([self.rank, *parent])),
            None => {
                for (pe, bytes) in collected.each() {
                    all[pe * bytes.len()..][..bytes.len()].copy_from_slice(bytes);
                }
            }
        }
        if self.children > 0 {
            let frames = Frame::parts_of(all);
            self.branches[..self.children].iter().for_each(|child| child.send(&frames, deadline));
        }
        Ok(())
    }

    /// A message that comes down has the new blocks of the subtree's PEs, in the order in which
    /// their old ones went up. So only PE 0 ever holds those of all.
    fn transpose(&mut self, blocks: &mut [u8], deadline: &Deadline) -> Result<(), Abort> {
        let (row, len) = (blocks.len(), blocks.len() / self.size);
        let mut collected = self.collect(blocks, deadline)?;
        let rows = match collected.from_parent.take() {
            Some((_, rows)) if rows.len() == collected.each().count() * row => rows,
            Some((parent, _)) => return Err(Abort::Mismatch([self.rank, parent])),
            None => {
                let mut rows = vec![0; self.size * row];
                for (nth, (to, _)) in collected.each().enumerate() {
                    for (from, theirs) in collected.each() {
                        rows[nth * row + from * len..][..len]
                            .copy_from_slice(&theirs[to * len..][..len]);
                    }
                }
                rows
            }
        };
        let (own, mut rest) = rows.split_at(row);
        blocks.copy_from_slice(own);
        for (child, pes) in self.branches.iter().zip(collected.subtree_sizes) {
            let theirs;
            (theirs, rest) = rest.split_at(pes * row);
            child.send(&Frame::parts_of(theirs), deadline);
        }
        Ok(())
    }

    fn run(&mut self, step: impl FnOnce(&mut Self, &Deadline) -> Result<(), Abort>) -> Result<()> {
        if self.error.is_none() {
            let deadline = self.deadline.renewed();
            self.error = step(self, &deadline).err().map(|abort| self.abort(abort));
        }
        self.error.map_or(Ok(()), Err)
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
            // A leader that hears of a failure ends its children's waits, so they seldom look.
            let look = if self.children > 0 { AFTER_FAILURE / 2 } else { 4 * AFTER_FAILURE };
            let Ok(ready) = poll.wait(limit.min(look)) else { continue };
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
        self.run(|tree, deadline| tree.gather(mine, all, deadline))
    }

    fn all_to_all(&mut self, blocks: &mut [u8], scratch: &mut [u8]) -> Result<()> {
        self.liveness.check_all_gather(&blocks[..blocks.len() / self.size], scratch)?;
        self.run(|tree, deadline| tree.transpose(blocks, deadline))
    }
}
