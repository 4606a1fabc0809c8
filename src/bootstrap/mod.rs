//! How a PE finds its peers and joins them.
//!
//! Processes first trade cards, at a meeting or through the application's own all-gather. With the
//! cards each connects to every other, and from then on no PE is special: those links carry the
//! job's all-gathers, and a link that closes tells of a death.

mod card;
mod deadline;
mod gather;
pub(crate) mod launched;
pub(crate) mod launcher;
mod machine;
mod meeting;
#[cfg(test)]
mod meeting_tests;
mod mesh;
mod monitor;
pub(crate) mod overseer;
mod place;
pub(crate) mod program_mpi;
#[cfg(test)]
mod tests;
mod threads;
mod unique_id;
mod wire;

use std::sync::Arc;

use bytemuck::Zeroable;
use card::{Caller, Card};
use deadline::Deadline;
use farput_core::{Bootstrap, MAX_PES, PeerState};
pub(crate) use gather::Patience;
use gather::{Gather, Links, Mailbox};
use launched::Launched;
use meeting::{Meeting, Roster};
use mesh::Mesh;
use place::Place;
pub use threads::ThreadSeat;
pub use unique_id::UniqueId;
use wire::Key;

use crate::liveness::{Liveness, Pause};
use crate::settings::Settings;
use crate::{Error, Result};

/// What a PE needs beside its links: two descriptors to watch them, up to four for shared memory,
/// and three while it passes those to its peers.
const OTHER_DESCRIPTORS: usize = 9;

/// Where a PE learns its rank and finds its peers.
pub(crate) enum Rendezvous {
    /// From a launcher; with none, the PE is alone. See [`Launched`] for the fields.
    Environment {
        name: String,
        own_transport: bool,
        can_pause: bool,
    },
    UniqueId {
        id: UniqueId,
        rank: usize,
        size: usize,
    },
    Threads(ThreadSeat),
    /// Used for up to three all-gathers, and dropped before [`join`] returns.
    Custom(Box<dyn Bootstrap + Send>),
    #[cfg(feature = "ro-mpi")]
    Mpi(Communicator),
}

#[cfg(feature = "ro-mpi")]
type Communicator = farput_backend_ro_mpi::Communicator;

/// Whether a job's PEs are MPI ranks.
#[cfg_attr(not(feature = "ro-mpi"), allow(dead_code))]
pub(crate) enum MpiRanks {
    /// They are not, or farput cannot use them as such. The text says why, and what to change.
    Unavailable(String),
    /// They should be the ranks of `MPI_COMM_WORLD`, which may not have been initialised yet.
    World { launcher: &'static str },
    /// They have met through this communicator.
    #[cfg(feature = "ro-mpi")]
    Met(Communicator),
}

impl MpiRanks {
    pub fn obstacle(&self) -> Option<&str> {
        if let Self::Unavailable(why) = self { Some(why) } else { None }
    }
}

/// A PE's place in a job. Its owner must call [`Liveness::leave`], also when start-up fails.
pub(crate) struct Membership {
    pub bootstrap: Box<dyn Bootstrap + Send>,
    pub liveness: Arc<Liveness>,
    /// How many PEs are on this machine.
    pub local_pes: usize,
    /// This PE's number among them.
    pub local_rank: usize,
    /// Set it to the job's timeout once start-up is over.
    pub patience: Patience,
    pub mpi: MpiRanks,
}

/// The PEs on this machine.
#[derive(Clone, Copy)]
struct Neighbours {
    count: usize,
    /// This PE's number among them.
    rank: usize,
    /// How many cores they have between them.
    cores: usize,
}

impl Neighbours {
    fn mailbox(self, rank: usize, size: usize, settings: &Settings) -> Arc<Mailbox> {
        let pause = Pause::new(settings.spin, self.count, self.cores);
        Arc::new(Mailbox::new(rank, size, Liveness::new(size, pause)))
    }
}

impl Membership {
    fn new(
        mailbox: Arc<Mailbox>,
        links: impl Links + 'static,
        size: usize,
        neighbours: Neighbours,
        settings: &Settings,
    ) -> Self {
        let liveness = mailbox.liveness.clone();
        let patience = Patience::new(settings.start_timeout);
        let gather = Gather { mailbox, links, size, patience: patience.clone(), broken: None };
        Self {
            bootstrap: Box::new(gather),
            liveness,
            local_pes: neighbours.count,
            local_rank: neighbours.rank,
            patience,
            mpi: MpiRanks::Unavailable(
                "the PEs are not MPI ranks: run the program with mpirun, and let the job take its \
                 ranks from that launcher"
                    .into(),
            ),
        }
    }
}

/// Finds the job's other PEs, and starts to watch them.
pub(crate) fn join(how: Rendezvous, settings: &Settings) -> Result<Membership> {
    let deadline = Deadline::after(settings.start_timeout);
    let joiner = |rank, size| Joiner::new(rank, size, settings, deadline);
    match how {
        Rendezvous::Threads(seat) => {
            joiner(seat.rank(), seat.size())?;
            Ok(seat.take(settings))
        }
        Rendezvous::UniqueId { id, rank, size } => joiner(rank, size)?.meet(|| id.place(settings)),
        Rendezvous::Custom(mut own) => joiner(own.rank(), own.size())?.trade_cards(&mut *own),
        #[cfg(feature = "ro-mpi")]
        Rendezvous::Mpi(mut ranks) => {
            let membership = joiner(ranks.rank(), ranks.size())?.trade_cards(&mut ranks)?;
            Ok(Membership { mpi: MpiRanks::Met(ranks), ..membership })
        }
        Rendezvous::Environment { name, own_transport, can_pause } => {
            Launched { name: &name, own_transport, can_pause, settings, deadline }.join()
        }
    }
}

fn alone(settings: &Settings) -> Membership {
    ThreadSeat::group(1).remove(0).take(settings)
}

pub(crate) fn check_size(size: usize) -> Result<()> {
    match size {
        1..=MAX_PES => Ok(()),
        _ => Err(Error::Start(format!("a job cannot have {size} PEs: use from 1 to {MAX_PES}"))),
    }
}

/// Refuses `values`, one for each PE in rank order, unless they are all the same.
pub(crate) fn require_same(what: &str, values: impl IntoIterator<Item = String>) -> Result<()> {
    let mut values = values.into_iter().enumerate();
    let Some(one) = values.next() else { return Ok(()) };
    match values.find(|(_, value)| *value != one.1) {
        Some(other) => Err(Error::Disagreement { what: what.into(), one, other }),
        None => Ok(()),
    }
}

/// A PE that knows its rank and has yet to find its peers.
struct Joiner<'a> {
    rank: usize,
    size: usize,
    settings: &'a Settings,
    deadline: Deadline,
    /// The job's name, if `farput run` oversees it.
    overseen: Option<String>,
}

impl<'a> Joiner<'a> {
    fn new(rank: usize, size: usize, settings: &'a Settings, deadline: Deadline) -> Result<Self> {
        check_size(size)?;
        if rank >= size {
            return Err(farput_core::Error::BadPe { pe: rank, size }.into());
        }
        Ok(Self { rank, size, settings, deadline, overseen: None })
    }

    fn caller(&self) -> Result<Caller> {
        farput_os::descriptor::make_room(self.size - 1 + OTHER_DESCRIPTORS)?;
        Caller::new()
    }

    fn meet(&self, place: impl FnOnce() -> Result<Place>) -> Result<Membership> {
        if self.size == 1 {
            return Ok(alone(self.settings));
        }
        let place = &place()?;
        let mut caller = self.caller()?;
        if let Some(root) = &place.root {
            caller.open_port(self.settings, root.addresses.first().copied())?;
        }
        let Self { rank, size, deadline, .. } = *self;
        let roster = Meeting { place, rank, size, card: caller.card, deadline }.attend()?;
        self.connect(caller, &roster, &place.key, deadline)
    }

    /// A PE that fails on the way still takes part, with a blank card, so that the others are not
    /// left in an all-gather that may have no deadline.
    fn trade_cards(&self, own: &mut dyn Bootstrap) -> Result<Membership> {
        if self.size == 1 {
            return Ok(alone(self.settings));
        }
        let mut gather = |mine: &[u8]| {
            let mut all = vec![0; mine.len() * self.size];
            own.all_gather(mine, &mut all).map(|()| all)
        };
        let share = wire::random::<32>().map_err(Error::os("get random bytes"));
        let key = Key::new(&gather(share.as_ref().unwrap_or(&[0; 32]))?, true);
        let mut trade = |caller: Result<Caller>| -> Result<(Caller, Vec<Card>)> {
            let card = caller.as_ref().map_or(Card::zeroed(), |caller| caller.card);
            let roster: Vec<Card> =
                bytemuck::cast_slice(&gather(bytemuck::bytes_of(&card))?).into();
            let caller = caller?;
            card::check(&roster)?;
            Ok((caller, roster))
        };
        let (mut caller, mut roster) = trade(share.and_then(|_| self.caller()))?;
        if card::spans(&roster) {
            (caller, roster) = trade(caller.open_port(self.settings, None).map(|()| caller))?;
        }
        // How long the application's all-gather waits is its own affair.
        self.connect(
            caller,
            &Roster { cards: roster, host: None },
            &key,
            Deadline::after(self.deadline.limit),
        )
    }

    fn connect(
        &self,
        caller: Caller,
        Roster { cards: roster, host }: &Roster,
        key: &Key,
        deadline: Deadline,
    ) -> Result<Membership> {
        card::check(roster)?;
        let links = Mesh::new(roster, self.rank, key, deadline)?.connect(caller.listeners)?;
        let neighbours = card::neighbours(roster, self.rank, &links);
        let mailbox = neighbours.mailbox(self.rank, self.size, self.settings);
        // A host that dies while it hands out the roster makes those still without one leave.
        if let Some(host) = host.filter(|host| links.get(*host).is_some_and(Option::is_none)) {
            mailbox.liveness.record(host, PeerState::Failed);
        }
        let sockets = monitor::watch(&mailbox, links, self.overseen.clone())
            .map_err(Error::os("watch the other PEs"))?;
        log::debug!("PE {} is connected to its peers", self.rank);
        Ok(Membership::new(mailbox, sockets, self.size, neighbours, self.settings))
    }
}
