//! Connecting a queue pair when it is first used, so that a large job has only those that it needs.
//!
//! The sender makes a queue pair, and gives its number to the target over a [`SideChannel`]. The
//! target makes one to match, which only ever receives, and answers with its number. So two PEs that
//! start to send to each other at the same moment need not agree on anything.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::{Arc, Mutex};

use farput_core::{Error, Result};

use crate::lock;
use crate::nic::{Path, Queues};
use crate::options::{PendingAnswer, SideChannel};

/// The way to a given PE's queue pair with a given number.
pub(crate) type PathTo = Arc<dyn Fn(usize, u32) -> Path + Send + Sync>;

/// The sending side of one queue set.
pub(crate) struct Connector {
    channel: Arc<dyn SideChannel>,
    path_to: PathTo,
    pending: HashMap<usize, PendingAnswer>,
}

impl Connector {
    pub(crate) fn new(channel: Arc<dyn SideChannel>, path_to: PathTo) -> Self {
        Self { channel, path_to, pending: HashMap::new() }
    }

    /// Takes the connection to `pe` as far as it can without waiting, and says whether it is made.
    pub(crate) fn advance(&mut self, queues: &mut dyn Queues, pe: usize) -> Result<bool> {
        let pending = match self.pending.entry(pe) {
            Entry::Occupied(pending) => pending.into_mut(),
            Entry::Vacant(none) => {
                none.insert(self.channel.request(pe, &queues.create(pe)?.to_le_bytes()))
            }
        };
        let Some(answer) = pending().transpose() else { return Ok(false) };
        self.pending.remove(&pe);
        // A target that could not make its queue pair answers with nothing, and logs why.
        let number = answer?.try_into().or(Err(Error::PeerFailed { pe }))?;
        queues.connect(pe, &(self.path_to)(pe, u32::from_le_bytes(number))).map(|()| true)
    }
}

/// The queue pairs that peers send to, which last until this is dropped.
pub(crate) struct Acceptor(Arc<Mutex<Option<Box<dyn Queues>>>>);

impl Acceptor {
    /// Starts to answer peers' requests, with queue pairs among `queues`.
    pub(crate) fn start(
        channel: &dyn SideChannel,
        path_to: PathTo,
        queues: Box<dyn Queues>,
    ) -> Self {
        let shared = Arc::new(Mutex::new(Some(queues)));
        let (queues, count) = (shared.clone(), Mutex::new(0));
        channel.serve(Box::new(move |pe, request| {
            let (mut queues, mut count) = (lock(&queues), lock(&count));
            let (Some(queues), Ok(theirs)) = (&mut *queues, request.try_into()) else {
                return Vec::new();
            };
            let path = path_to(pe, u32::from_le_bytes(theirs));
            match queues.create(*count).and_then(|own| queues.connect(*count, &path).map(|()| own))
            {
                Ok(own) => {
                    *count += 1;
                    own.to_le_bytes().into()
                }
                Err(error) => {
                    log::error!("could not make a queue pair for PE {pe}: {error}");
                    Vec::new()
                }
            }
        }));
        Self(shared)
    }
}

impl Drop for Acceptor {
    fn drop(&mut self) {
        lock(&self.0).take();
    }
}
