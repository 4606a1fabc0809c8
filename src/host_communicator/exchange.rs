//! One step of a collective: each member sends one message to every other, and receives one.
//!
//! A member that has no data for another still sends a header. So all notice a member that has gone
//! or makes a different call, and none returns before all have begun.

use farput_core::{Awaited, LocalReducer};

use super::pipes::{Header, LINE, Pipes};
use crate::{Error, Result};

/// How much of a member's own block is copied between two looks at the rings.
const OWN_PIECE: usize = 256 << 10;

/// What becomes of the blocks that a member receives. If it sends itself an empty block, its own
/// part is in place already.
pub enum Destination<'a, 'b> {
    /// Each rank's is copied to its place in the list.
    Blocks(&'a mut [&'b mut [u8]]),
    /// They are combined, in rank order.
    Total(&'a mut [u8], LocalReducer),
}

impl Destination<'_, '_> {
    fn len(&self, rank: usize) -> usize {
        match self {
            Self::Blocks(blocks) => blocks[rank].len(),
            Self::Total(total, _) => total.len(),
        }
    }
}

/// How many bytes have gone to and come from one member. Each is `None` until the header has.
#[derive(Clone, Copy, Debug, Default)]
struct Progress {
    sent: Option<usize>,
    received: Option<usize>,
}

#[derive(Debug)]
pub struct Exchanger {
    pipes: Pipes,
    progress: Vec<Progress>,
    /// The error that left this member out of step with the others.
    failure: Option<Error>,
}

impl Exchanger {
    pub fn new(pipes: Pipes) -> Self {
        Self { progress: vec![Progress::default(); pipes.rings.pes.len()], pipes, failure: None }
    }

    /// Sends `from(rank)` to each rank, and receives into `to`. Members compare `label`.
    pub fn exchange<'s>(
        &mut self,
        label: u64,
        to: Destination<'_, '_>,
        from: &dyn Fn(usize) -> &'s [u8],
    ) -> Result<()> {
        self.failure.map_or(Ok(()), Err)?;
        self.run(label, to, from).inspect_err(|&error| {
            self.failure = Some(error);
            self.pipes.rings.stop(error);
        })
    }

    /// The other ranks, starting after this member's, so that members spread their load.
    fn others(&self) -> impl Iterator<Item = usize> + use<> {
        let rank = self.pipes.rings.rank;
        (rank + 1..self.progress.len()).chain(0..rank)
    }

    fn run<'s>(
        &mut self,
        label: u64,
        mut to: Destination<'_, '_>,
        from: &dyn Fn(usize) -> &'s [u8],
    ) -> Result<()> {
        self.progress.fill(Progress::default());
        let (own, mut copied) = (self.pipes.rings.rank, 0);
        loop {
            let seen = self.pipes.rings.news();
            let mut has_moved = false;
            for rank in self.others() {
                let (data, sent) = (from(rank), &mut self.progress[rank].sent);
                has_moved |=
                    *sent != Some(data.len()) && self.pipes.write(rank, label, data, sent)?;
            }
            for rank in self.others() {
                has_moved |= self.take_header(rank, Header { label, len: to.len(rank) })?;
            }
            has_moved |= match &mut to {
                Destination::Blocks(blocks) => {
                    let part = copied..from(own).len().min(copied + OWN_PIECE);
                    blocks[own][part.clone()].copy_from_slice(&from(own)[part.clone()]);
                    copied = part.end;
                    self.copy(blocks) || !part.is_empty()
                }
                Destination::Total(total, reducer) => self.reduce(total, from(own), reducer),
            };
            let is_sent = |rank: usize| self.progress[rank].sent == Some(from(rank).len());
            let is_received = |rank: usize| self.progress[rank].received == Some(to.len(rank));
            let is_copied = copied == from(own).len() || matches!(to, Destination::Total(..));
            if is_copied && self.others().all(|rank| is_sent(rank) && is_received(rank)) {
                return Ok(());
            }
            if has_moved {
                continue;
            }
            // A member may leave once all that it owes is in the ring.
            let lacks = |rank| !is_received(rank) && self.pipes.readable(rank).is_empty();
            let rings = &self.pipes.rings;
            rings.wait(rings.context(), seen, || {
                let mut late = self.others().filter(|&rank| !is_sent(rank) || lacks(rank));
                late.try_fold(None, |first, rank| {
                    rings.check(rank)?;
                    Ok(first.or(Some(Awaited::Collective { pe: rings.pes[rank] })))
                })
            })?;
        }
    }

    /// Takes the header from `rank` if it has just arrived, and says whether it had.
    fn take_header(&mut self, rank: usize, expected: Header) -> Result<bool> {
        if self.progress[rank].received.is_some() {
            return Ok(false);
        }
        let Some(header) = self.pipes.header(rank) else { return Ok(false) };
        if header != expected {
            return Err(Error::CallMismatch { pe: self.pipes.rings.pes[rank] });
        }
        self.pipes.consume(rank, LINE);
        self.progress[rank].received = Some(0);
        Ok(true)
    }

    /// Copies what has arrived, and says whether anything had.
    fn copy(&mut self, blocks: &mut [&mut [u8]]) -> bool {
        let mut has_moved = false;
        for rank in self.others() {
            if let Some(done) = &mut self.progress[rank].received {
                let len = self.pipes.read(rank, &mut blocks[rank][*done..]);
                *done += len;
                has_moved |= len > 0;
            }
        }
        has_moved
    }

    /// Reduces as much as has arrived from all, and says whether anything had. There is at least
    /// one other member.
    fn reduce(&mut self, total: &mut [u8], own: &[u8], reducer: &LocalReducer) -> bool {
        let least = self.others().map(|rank| self.progress[rank].received).min();
        let Some(done) = least.flatten() else { return false };
        let arrived = self.others().map(|rank| self.pipes.readable(rank).len());
        let len = arrived.fold(total.len() - done, usize::min);
        reducer.reduce(&mut total[done..][..len], self.progress.len(), |rank| {
            match rank == self.pipes.rings.rank {
                true => (!own.is_empty()).then(|| &own[done..]),
                false => Some(self.pipes.readable(rank)),
            }
        });
        for rank in self.others() {
            self.pipes.consume(rank, len);
            self.progress[rank].received = Some(done + len);
        }
        len > 0
    }
}
