//! A transport that delivers only what, and when, a test tells it to.

use std::ptr::NonNull;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use farput_core::{
    Bootstrap, Capabilities, Completion, Endpoint, Operation, PeerState, Peers, Region, Result,
    Segment, Start, Ticket, Transport, Wait,
};

use crate::rig::{HEAP, HEAP_BYTES, MAPPED, PES};

#[derive(Default)]
pub struct Traffic {
    /// Operations in flight, oldest first, each with the number of fences to its PE before it.
    flights: Vec<(Operation, u64)>,
    fences: Vec<u64>,
    /// Every operation that was started, as far as its capacity goes.
    pub started: Vec<Operation>,
    /// Bit `pe` makes the endpoint say "busy" for that PE.
    pub busy: u64,
    /// Bit `pe` says that the PE has failed.
    pub failed: u64,
    /// Whether the endpoint refuses to let go of buffers.
    pub clings: bool,
}

pub struct Network {
    capabilities: Capabilities,
    /// The heaps of PEs 1 and up.
    heaps: Vec<Region>,
    traffic: Mutex<Traffic>,
}

impl Network {
    pub fn new(capabilities: Capabilities, heaps: Vec<Region>) -> Self {
        let (flights, started) = (Vec::with_capacity(4096), Vec::with_capacity(4096));
        let traffic = Traffic { flights, started, fences: vec![0; PES], ..Traffic::default() };
        Self { capabilities, heaps, traffic: Mutex::new(traffic) }
    }

    pub fn traffic(&self) -> MutexGuard<'_, Traffic> {
        self.traffic.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn heap(&self, pe: usize) -> NonNull<u8> {
        self.heaps[pe - 1].host.unwrap()
    }

    /// Delivers the `choice`th of the operations that no fence holds back, if there are any.
    pub fn deliver(&self, choice: usize) -> bool {
        let flights = &mut self.traffic().flights;
        let Some(&(chosen, epoch)) = flights.get(choice % flights.len().max(1)) else {
            return false;
        };
        let first = flights.iter().position(|&(other, its_epoch)| {
            other.pe == chosen.pe && (its_epoch < epoch || other.ticket == chosen.ticket)
        });
        let (operation, _) = flights.remove(first.unwrap());
        let within = (operation.offset - HEAP) as usize;
        // SAFETY: `start` checked the range, and the core keeps the buffer valid until `test`.
        unsafe { operation.transfer.execute(self.heap(operation.pe).add(within)) };
        true
    }
}

// SAFETY: the heaps are aligned to 64 and outlive the network.
unsafe impl Transport for Network {
    fn capabilities(&self) -> Capabilities {
        self.capabilities
    }

    fn open(&self) -> Result<impl Endpoint + '_> {
        Ok(Port(self))
    }

    unsafe fn attach(&self, _: &Segment, _: &mut dyn Bootstrap) -> Result<()> {
        Ok(())
    }

    fn detach(&self, _: &Segment) {}

    fn mapped(&self, segment: &Segment, pe: usize) -> Option<NonNull<u8>> {
        (segment.start == HEAP && pe == MAPPED).then(|| self.heap(pe))
    }
}

struct Port<'a>(&'a Network);

// SAFETY: only operations among `flights` are touched, and nothing is delivered after a test ends.
unsafe impl Endpoint for Port<'_> {
    unsafe fn start(&mut self, operation: &Operation) -> Result<Start> {
        let (Operation { pe, offset, .. }, len) = (*operation, operation.transfer.bytes());
        assert!(offset >= HEAP && offset + len as u64 <= HEAP + HEAP_BYTES, "{operation:?}");
        assert!(pe < PES && len <= self.0.capabilities.max_transfer, "{operation:?}");
        let traffic = &mut *self.0.traffic();
        if traffic.busy >> pe & 1 == 1 {
            return Ok(Start::Busy);
        }
        traffic.flights.push((*operation, traffic.fences[pe]));
        if traffic.started.len() < traffic.started.capacity() {
            traffic.started.push(*operation);
        }
        Ok(Start::Started)
    }

    fn test(&mut self, peers: Peers, ticket: Ticket, _: Completion) -> Result<bool> {
        let flights = &self.0.traffic().flights;
        Ok(!flights.iter().any(|(flight, _)| peers.contains(flight.pe) && flight.ticket <= ticket))
    }

    fn abandon(&mut self, peers: Peers) -> bool {
        let traffic = &mut *self.0.traffic();
        let lets_go = !traffic.clings || std::thread::panicking();
        traffic.flights.retain(|(flight, _)| !(lets_go && peers.contains(flight.pe)));
        lets_go
    }

    fn fence(&mut self, peers: Peers) -> Result<()> {
        assert!(self.0.capabilities.fences);
        let fences = &mut self.0.traffic().fences;
        (0..PES).filter(|&pe| peers.contains(pe)).for_each(|pe| fences[pe] += 1);
        Ok(())
    }
}

impl Wait for Network {
    fn pause(&self, _: u32) {
        panic!("a proxy must never wait");
    }

    fn now(&self) -> Duration {
        Duration::ZERO
    }

    fn peer(&self, pe: usize) -> PeerState {
        if self.traffic().failed >> pe & 1 == 1 { PeerState::Failed } else { PeerState::Running }
    }

    fn failures(&self) -> usize {
        self.traffic().failed.count_ones() as usize
    }
}

/// PE 0 of a job whose other PEs always say the same as it does.
pub struct Echo;

impl Bootstrap for Echo {
    fn rank(&self) -> usize {
        0
    }

    fn size(&self) -> usize {
        PES
    }

    fn all_gather(&mut self, mine: &[u8], all: &mut [u8]) -> Result<()> {
        all.chunks_mut(mine.len()).for_each(|part| part.copy_from_slice(mine));
        Ok(())
    }
}
