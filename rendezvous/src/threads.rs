//! PEs that are threads of one process. They need no sockets and no monitor.

use std::sync::{Arc, Condvar, Mutex, OnceLock, PoisonError};

use farput_core::{Awaited, Bootstrap, Error as Core, Wait};

use crate::deadline::Deadline;
use crate::liveness::{Liveness, News, Pause, lock};
use crate::{Config, Error, Membership, Network, Result, check_size, wire};

/// One thread's place in a job whose PEs are all threads of this process.
///
/// A seat that is dropped unused counts as a failed PE, so the others do not wait for it.
///
/// ```
/// let seats = farput_rendezvous::ThreadSeat::group(2);
/// assert_eq!((seats[1].rank(), seats[1].size()), (1, 2));
/// ```
#[derive(Debug)]
pub struct ThreadSeat {
    rank: usize,
    group: Arc<Group>,
    taken: bool,
}

#[derive(Debug)]
struct Group {
    size: usize,
    /// One lock for all, so that every PE hears news before any news that it has caused.
    inboxes: Mutex<Vec<Inbox>>,
    contributions: Mutex<Vec<Contributions>>,
    /// Signalled when an all-gather is complete, and when a PE goes.
    changed: Condvar,
    cores: usize,
    secret: OnceLock<[u8; 32]>,
}

/// A PE's [`Liveness`] depends on its settings, so news that comes before the PE does is kept.
#[derive(Debug)]
enum Inbox {
    Early(Vec<(usize, News)>),
    Open(Arc<Liveness>),
}

/// What one PE has given to all-gathers.
#[derive(Clone, Debug, Default)]
struct Contributions {
    count: usize,
    /// The last two, by their numbers modulo 2. No PE gets more than one ahead of another.
    latest: [Vec<u8>; 2],
    has_gone: bool,
}

impl Group {
    fn tell_others(&self, from: usize, news: &News) {
        for (_, inbox) in lock(&self.inboxes).iter_mut().enumerate().filter(|(to, _)| *to != from) {
            match inbox {
                Inbox::Early(kept) => kept.push((from, news.clone())),
                Inbox::Open(liveness) => liveness.hear(from, news.clone()),
            }
        }
        if matches!(news, News::Left { .. } | News::Died) {
            lock(&self.contributions)[from].has_gone = true;
            self.changed.notify_all();
        }
    }
}

impl ThreadSeat {
    /// The seats of a job with `size` PEs, in rank order. Give each to its own thread.
    pub fn group(size: usize) -> Vec<Self> {
        let group = Arc::new(Group {
            size,
            inboxes: Mutex::new((0..size).map(|_| Inbox::Early(Vec::new())).collect()),
            contributions: Mutex::new(vec![Contributions::default(); size]),
            changed: Condvar::new(),
            cores: std::thread::available_parallelism().map_or(1, usize::from),
            secret: OnceLock::new(),
        });
        (0..size).map(|rank| Self { rank, group: group.clone(), taken: false }).collect()
    }

    /// The number of the PE that takes this seat.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// How many seats the group has.
    pub fn size(&self) -> usize {
        self.group.size
    }

    /// Joins the job as this seat's PE. `farput`'s users call `Builder::start_in_seat` instead.
    pub fn take(mut self, config: &Config) -> Result<Membership> {
        let (rank, size, group) = (self.rank, self.size(), self.group.clone());
        check_size(size)?;
        let secret = wire::random().map_err(Error::os("get random bytes"))?;
        let network = Network::on_one_machine(*group.secret.get_or_init(|| secret));
        let liveness = Liveness::new(rank, size, Pause::new(config.spin, size, group.cores));
        let hearers = group.clone();
        liveness.connect(Box::new(move |news| hearers.tell_others(rank, &news)), Box::new(|| ()));
        self.taken = true;

        let mut inboxes = lock(&group.inboxes);
        if let Inbox::Early(kept) =
            std::mem::replace(&mut inboxes[rank], Inbox::Open(liveness.clone()))
        {
            kept.into_iter().for_each(|(from, news)| liveness.hear(from, news));
        }
        drop(inboxes);
        let deadline = Deadline::of_start(config);
        let bootstrap = Gather { seat: self, liveness: liveness.clone(), deadline, error: None };
        let (bootstrap, local_pes, local_rank) = (Box::new(bootstrap), size, rank);
        Ok(Membership { bootstrap, liveness, local_pes, local_rank, network })
    }
}

impl Drop for ThreadSeat {
    fn drop(&mut self) {
        if !self.taken {
            self.group.tell_others(self.rank, &News::Died);
        }
    }
}

struct Gather {
    seat: ThreadSeat,
    liveness: Arc<Liveness>,
    /// Each all-gather gets this long.
    deadline: Deadline,
    /// After an error the PEs are out of step, so every later call gives it again.
    error: Option<Core>,
}

impl Gather {
    fn exchange(&self, mine: &[u8], all: &mut [u8]) -> Result<(), Core> {
        let (ThreadSeat { rank, group, .. }, deadline) = (&self.seat, self.deadline.renewed());
        let mut pes = lock(&group.contributions);
        let round = pes[*rank].count;
        pes[*rank].latest[round % 2] = mine.into();
        pes[*rank].count += 1;
        if pes.iter().all(|pe| pe.count > round) {
            group.changed.notify_all();
        }
        while let Some(late) = pes.iter().position(|pe| pe.count == round) {
            if let Some(pe) = pes.iter().position(|pe| pe.count == round && pe.has_gone) {
                let failed = self.liveness.first_failure().map(|pe| Core::PeerFailed { pe });
                return Err(failed.unwrap_or(Core::PeerFinished { pe }));
            }
            if deadline.has_passed() {
                let awaited = Awaited::Collective { pe: late };
                return Err(Core::Timeout { awaited, after: deadline.limit });
            }
            let woken = group.changed.wait_timeout(pes, deadline.next_look());
            pes = woken.unwrap_or_else(PoisonError::into_inner).0;
        }
        for (pe, theirs) in pes.iter().map(|pe| &pe.latest[round % 2]).enumerate() {
            if theirs.len() != mine.len() {
                return Err(Core::CallMismatch { pe });
            }
            all[pe * mine.len()..][..mine.len()].copy_from_slice(theirs);
        }
        Ok(())
    }
}

impl Bootstrap for Gather {
    fn rank(&self) -> usize {
        self.seat.rank
    }

    fn size(&self) -> usize {
        self.seat.size()
    }

    fn all_gather(&mut self, mine: &[u8], all: &mut [u8]) -> Result<(), Core> {
        self.liveness.check_all_gather(mine, all)?;
        if self.error.is_none() {
            self.error = self.exchange(mine, all).err();
        }
        self.error.map_or(Ok(()), Err)
    }
}
