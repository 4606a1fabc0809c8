//! PEs that are threads of one process.

use std::sync::{Arc, Mutex, OnceLock};

use crate::Config;
use crate::deadline::Deadline;
use crate::gather::{Gather, Links, Mailbox, Neighbours};
use crate::liveness::{Departure, Notice, lock};
use crate::{Error, Membership, Network, Result, check_size, wire};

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
    places: Vec<Mutex<Place>>,
    cores: usize,
    secret: OnceLock<[u8; 32]>,
}

/// A PE's mailbox depends on its settings, so news that comes before the PE does is kept.
#[derive(Debug)]
enum Place {
    Awaited(Vec<(usize, News)>),
    Taken(Arc<Mailbox>),
}

#[derive(Clone, Debug)]
enum News {
    Part(Vec<u8>),
    Notice(Notice),
    Gone(Departure),
}

impl News {
    fn deliver(self, from: usize, mailbox: &Mailbox) {
        match self {
            Self::Part(part) => mailbox.deliver(from, part),
            Self::Notice(notice) => mailbox.hear(from, notice),
            Self::Gone(departure) => mailbox.depart(from, departure),
        }
    }
}

impl Group {
    fn tell(&self, from: usize, to: usize, news: News) {
        match &mut *lock(&self.places[to]) {
            Place::Awaited(kept) => kept.push((from, news)),
            Place::Taken(mailbox) => news.deliver(from, mailbox),
        }
    }

    fn tell_others(&self, from: usize, news: &News) {
        for to in (0..self.places.len()).filter(|to| *to != from) {
            self.tell(from, to, news.clone());
        }
    }
}

impl ThreadSeat {
    /// The seats of a job with `size` PEs, in rank order. Give each to its own thread.
    pub fn group(size: usize) -> Vec<Self> {
        let places = (0..size).map(|_| Mutex::new(Place::Awaited(Vec::new()))).collect();
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let group = Arc::new(Group { places, cores, secret: OnceLock::new() });
        (0..size).map(|rank| Self { rank, group: group.clone(), taken: false }).collect()
    }

    /// The number of the PE that takes this seat.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// How many seats the group has.
    pub fn size(&self) -> usize {
        self.group.places.len()
    }

    /// Joins the job as this seat's PE.
    pub fn take(mut self, config: &Config) -> Result<Membership> {
        check_size(self.size())?;
        let secret = wire::random().map_err(Error::os("get random bytes"))?;
        let network = Network::on_one_machine(*self.group.secret.get_or_init(|| secret));
        let (rank, size) = (self.rank, self.size());
        let neighbours = Neighbours { count: size, rank, cores: self.group.cores };
        let mailbox = neighbours.mailbox(rank, size, config);
        let (hearers, group) = (self.group.clone(), self.group.clone());
        mailbox.liveness.connect(
            Box::new(move |notice| hearers.tell_others(rank, &News::Notice(notice))),
            Box::new(move |departure| group.tell_others(rank, &News::Gone(departure))),
        );
        self.taken = true;

        let mut place = lock(&self.group.places[rank]);
        if let Place::Awaited(kept) = std::mem::replace(&mut *place, Place::Taken(mailbox.clone()))
        {
            kept.into_iter().for_each(|(from, news)| news.deliver(from, &mailbox));
        }
        drop(place);
        Ok(Gather::membership(mailbox, self, size, neighbours, config, network))
    }
}

impl Links for ThreadSeat {
    fn send(&self, pe: usize, part: &[u8], _: &Deadline) {
        self.group.tell(self.rank, pe, News::Part(part.into()));
    }
}

impl Drop for ThreadSeat {
    fn drop(&mut self) {
        if !self.taken {
            self.group.tell_others(self.rank, &News::Gone(Departure::DIED));
        }
    }
}
