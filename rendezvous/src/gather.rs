//! The all-gather of a job whose PEs each have a link to every other. It has no leader, and it
//! ends as soon as a PE that it needs has gone.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, PoisonError};

use farput_core::{Awaited, Bootstrap, Error, Result, Wait};

use crate::deadline::Deadline;
use crate::liveness::{Departure, Liveness, Notice, Pause, lock};
use crate::{Config, Membership, Network};

/// The most bytes in one part. Longer contributions take several rounds.
pub(crate) const LONGEST_PART: usize = 32 << 10;

/// How a PE's parts reach its peers' mailboxes.
pub(crate) trait Links: Send {
    /// Gives up in silence when `pe` has gone or the deadline passes: the wait that follows tells.
    fn send(&self, pe: usize, part: &[u8], deadline: &Deadline);
}

/// Where news from a PE's peers arrives.
#[derive(Debug)]
pub(crate) struct Mailbox {
    pub rank: usize,
    pub liveness: Arc<Liveness>,
    slots: Mutex<Vec<Slot>>,
    news: Condvar,
}

/// What has come from one PE.
#[derive(Clone, Debug, Default)]
struct Slot {
    parts: VecDeque<Vec<u8>>,
    /// No more will. Another PE's word that this one has failed can overtake its last part.
    is_closed: bool,
}

impl Mailbox {
    pub fn new(rank: usize, size: usize, liveness: Liveness) -> Self {
        let slots = Mutex::new(vec![Slot::default(); size]);
        Self { rank, liveness: Arc::new(liveness), slots, news: Condvar::new() }
    }

    pub fn deliver(&self, from: usize, part: Vec<u8>) {
        let mut slots = lock(&self.slots);
        slots[from].parts.push_back(part);
        if slots.iter().all(|slot| !slot.parts.is_empty()) {
            self.news.notify_all();
        }
    }

    /// Takes in what `from` has announced. What it says of this PE is no news.
    pub fn hear(&self, from: usize, notice: Notice) {
        if notice.pe() != self.rank {
            self.liveness.hear(from, notice);
        }
    }

    /// Records that `pe` has gone, and first the failure that it knew of, so that errors name the
    /// PE that died and not one that left because of it.
    pub fn depart(&self, pe: usize, departure: Departure) {
        if let Some(status) = departure.exit {
            self.liveness.record_exit(status);
        }
        self.liveness.adopt_cause(pe);
        if let Some(cause) = departure.cause {
            self.hear(pe, Notice::Cause { pe: cause });
            self.liveness.adopt_cause(pe);
        }
        self.liveness.record(pe, departure.state);
        lock(&self.slots)[pe].is_closed = true;
        self.news.notify_all();
    }

    /// Takes one part from every PE.
    fn collect(&self, deadline: &Deadline) -> Result<Vec<Vec<u8>>> {
        let mut slots = lock(&self.slots);
        loop {
            let awaited = || (0..slots.len()).filter(|pe| slots[*pe].parts.is_empty());
            let Some(late) = awaited().next() else {
                return Ok(slots.iter_mut().filter_map(|slot| slot.parts.pop_front()).collect());
            };
            if let Some(pe) = awaited().find(|pe| slots[*pe].is_closed) {
                return Err(match self.liveness.first_failure() {
                    Some(pe) => Error::PeerFailed { pe },
                    None => Error::PeerFinished { pe },
                });
            }
            if deadline.has_passed() {
                let awaited = Awaited::Collective { pe: late };
                return Err(Error::Timeout { awaited, after: deadline.limit });
            }
            let woken = self.news.wait_timeout(slots, deadline.next_look());
            slots = woken.unwrap_or_else(PoisonError::into_inner).0;
        }
    }
}

/// The [`Bootstrap`] that a job keeps.
pub(crate) struct Gather<L> {
    pub mailbox: Arc<Mailbox>,
    pub links: L,
    pub size: usize,
    pub deadline: Deadline,
    /// After an error the PEs are out of step, so every later call gives it again.
    pub broken: Option<Error>,
}

/// The PEs on this machine.
#[derive(Clone, Copy)]
pub(crate) struct Neighbours {
    pub count: usize,
    /// This PE's number among them.
    pub rank: usize,
    /// How many cores they have between them.
    pub cores: usize,
}

impl Neighbours {
    pub fn mailbox(self, rank: usize, size: usize, config: &Config) -> Arc<Mailbox> {
        let pause = Pause::new(config.spin, self.count, self.cores);
        Arc::new(Mailbox::new(rank, size, Liveness::new(size, pause)))
    }
}

impl<L: Links + 'static> Gather<L> {
    pub fn membership(
        mailbox: Arc<Mailbox>,
        links: L,
        size: usize,
        neighbours: Neighbours,
        config: &Config,
        network: Network,
    ) -> Membership {
        let (liveness, deadline) = (mailbox.liveness.clone(), Deadline::of_start(config));
        let bootstrap = Box::new(Self { mailbox, links, size, deadline, broken: None });
        Membership {
            bootstrap,
            liveness,
            local_pes: neighbours.count,
            local_rank: neighbours.rank,
            network,
        }
    }
}

impl<L: Links> Gather<L> {
    fn exchange(&self, mine: &[u8], all: &mut [u8]) -> Result<()> {
        let deadline = &self.deadline.renewed();
        let rank = self.mailbox.rank;
        // The last part is always short, perhaps empty, so PEs that differ in length find out.
        for start in (0..=mine.len()).step_by(LONGEST_PART) {
            let part = &mine[start..mine.len().min(start + LONGEST_PART)];
            self.mailbox.deliver(rank, part.into());
            for step in 1..self.size {
                self.links.send((rank + step) % self.size, part, deadline);
            }
            for (pe, theirs) in self.mailbox.collect(deadline)?.iter().enumerate() {
                if theirs.len() != part.len() {
                    return Err(Error::CallMismatch { pe });
                }
                all[pe * mine.len() + start..][..part.len()].copy_from_slice(theirs);
            }
        }
        Ok(())
    }
}

impl<L: Links> Bootstrap for Gather<L> {
    fn rank(&self) -> usize {
        self.mailbox.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn all_gather(&mut self, mine: &[u8], all: &mut [u8]) -> Result<()> {
        if all.len() != mine.len() * self.size {
            return Err(Error::OutOfBounds { need: mine.len() * self.size, len: all.len() });
        }
        if self.mailbox.liveness.is_forked() {
            return Err(Error::Invalid { rule: "a forked child cannot use its parent's job" });
        }
        if self.broken.is_none() {
            self.broken = self.exchange(mine, all).err();
        }
        self.broken.map_or(Ok(()), Err)
    }
}

#[test]
fn a_last_part_still_counts_after_word_of_its_senders_failure() {
    let pause = Pause::new(None, 0, 0);
    let mailbox = Mailbox::new(0, 3, Liveness::new(3, pause));
    (0..2).for_each(|pe| mailbox.deliver(pe, vec![pe as u8]));
    mailbox.depart(1, Departure { cause: Some(2), ..Departure::DIED });
    assert!(matches!(mailbox.collect(&Deadline::now()), Err(Error::Timeout { .. })));
    mailbox.deliver(2, vec![2]);
    assert_eq!(mailbox.collect(&Deadline::now()), Ok(vec![vec![0], vec![1], vec![2]]));
}
