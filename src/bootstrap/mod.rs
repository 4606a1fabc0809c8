//! How a PE finds its peers and joins them.

mod deadline;
mod gather;
#[cfg(test)]
mod tests;
mod threads;

use std::sync::Arc;

use farput_core::Bootstrap;
pub(crate) use gather::Patience;
use gather::{Gather, Links, Mailbox};
pub use threads::ThreadSeat;

use crate::liveness::{Liveness, Pause};
use crate::settings::Settings;
use crate::{Error, Result};

/// Where a PE learns its rank and finds its peers.
pub(crate) enum Rendezvous {
    /// From a launcher; with none, the PE is alone.
    Environment,
    Threads(ThreadSeat),
    Custom(Box<dyn Bootstrap + Send>),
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
        }
    }
}

/// Finds the job's other PEs, and starts to watch them.
pub(crate) fn join(how: Rendezvous, settings: &Settings) -> Result<Membership> {
    let alone = || ThreadSeat::group(1).remove(0).take(settings);
    match how {
        Rendezvous::Threads(seat) => seat.take(settings),
        Rendezvous::Environment if settings.size.unwrap_or(1) == 1 => alone(),
        Rendezvous::Custom(bootstrap) if bootstrap.size() == 1 => alone(),
        _ => Err(Error::Start("only PEs that are threads can form a job so far".into())),
    }
}
