//! A transport over shared memory that behaves like a network, so that kernels take the paths that
//! they take on a cluster.

use std::collections::VecDeque;
use std::ptr::NonNull;

use farput::Builder;
use farput::farput_core::{
    Bootstrap, Capabilities, Completion, Endpoint, Operation, Peers, Result, Segment, Start,
    Ticket, Transport,
};
use farput_backend_ipc::Ipc;

/// `base`, with this network between every two PEs.
pub fn between_all(base: &Builder) -> Builder {
    base.clone().shared_memory(false).transport(|_| Ok(ReversingNetwork(Ipc::new(), None)))
}

/// The same, but PEs 0 and 1 map each other, 2 and 3 each other, and so on.
pub fn between_pairs(base: &Builder) -> Builder {
    between_all(base).transport(|pes| Ok(ReversingNetwork(Ipc::new(), Some(pes.rank() / 2))))
}

/// Maps only the pair of PEs that it names, and has no fence. It holds up to 16 operations, and
/// does the newest first.
struct ReversingNetwork(Ipc, Option<usize>);

struct DelayingEndpoint<E>(E, VecDeque<Operation>);

// SAFETY: `Ipc` does all the work.
unsafe impl Transport for ReversingNetwork {
    fn capabilities(&self) -> Capabilities {
        let mut capabilities = Capabilities::SHARED_MEMORY;
        (capabilities.fences, capabilities.max_transfer) = (false, 10_000);
        capabilities
    }

    fn open(&self) -> Result<impl Endpoint + '_> {
        Ok(DelayingEndpoint(self.0.open()?, VecDeque::new()))
    }

    unsafe fn attach(&self, segment: &Segment, members: &mut dyn Bootstrap) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.0.attach(segment, members) }
    }

    fn detach(&self, segment: &Segment) {
        self.0.detach(segment);
    }

    fn mapped(&self, segment: &Segment, pe: usize) -> Option<NonNull<u8>> {
        self.0.mapped(segment, pe).filter(|_| self.1 == Some(pe / 2))
    }
}

// SAFETY: an operation is either held, and then neither complete nor abandoned, or done.
unsafe impl<E: Endpoint> Endpoint for DelayingEndpoint<E> {
    unsafe fn start(&mut self, operation: &Operation) -> Result<Start> {
        if self.1.len() == 16 {
            return Ok(Start::Busy);
        }
        self.1.push_front(*operation);
        if !operation.more {
            self.progress()?;
        }
        Ok(Start::Started)
    }

    fn test(&mut self, peers: Peers, ticket: Ticket, _: Completion) -> Result<bool> {
        let held = self
            .1
            .iter()
            .any(|operation| peers.contains(operation.pe) && operation.ticket <= ticket);
        self.progress().map(|()| !held)
    }

    fn abandon(&mut self, peers: Peers) -> bool {
        self.1.retain(|operation| !peers.contains(operation.pe));
        true
    }

    fn progress(&mut self) -> Result<()> {
        // SAFETY: whoever started each operation vouched for it until now.
        self.1.drain(..).try_for_each(|operation| unsafe { self.0.start(&operation) }.map(drop))
    }
}
