//! The simulated [`Transport`]. It delays, reorders and splits as far as the trait's rules allow.

use std::collections::BTreeMap;
use std::ptr::NonNull;

use farput_core::{
    Bootstrap, Capabilities, Completion, Endpoint, Error, Operation, Peers, Result, Segment, Start,
    Ticket, Transfer, Transport,
};

use super::fibers::yield_for;
use super::network::{Network, Packet, Queue, State, take_due};

/// How many operations an endpoint has in flight to one PE before it says "busy".
const WINDOW: usize = 16;

/// One PE's connection to the network.
#[derive(Clone, Copy, Debug)]
pub(super) struct Nic<'a> {
    pub(super) network: &'a Network,
    pub(super) pe: usize,
}

/// Whether this is the control segment or the heap, which every PE keeps until all are done.
fn lasts_the_whole_job(segment: &Segment) -> bool {
    Segment::window_of(segment.start) < 2
}

// SAFETY: packets reach only attached segments, and only lasting segments are mapped.
unsafe impl Transport for Nic<'_> {
    fn capabilities(&self) -> Capabilities {
        self.network.state().conditions.capabilities
    }

    fn open(&self) -> Result<impl Endpoint + '_> {
        let ledgers = &mut self.network.state().ledgers;
        ledgers.push(Ledger::default());
        Ok(Port { nic: *self, index: ledgers.len() - 1 })
    }

    unsafe fn attach(&self, segment: &Segment, members: &mut dyn Bootstrap) -> Result<()> {
        self.network.state().hosts[self.pe].segments.push(*segment);
        // The core asks what is mapped straight after this call, so all PEs must have attached.
        let gathered = match lasts_the_whole_job(segment) {
            true => members.all_gather(&[0], &mut vec![0; members.size()]),
            false => Ok(()),
        };
        gathered.inspect_err(|_| self.detach(segment))
    }

    fn detach(&self, segment: &Segment) {
        self.network.state().hosts[self.pe].segments.retain(|attached| attached != segment);
    }

    fn mapped(&self, segment: &Segment, pe: usize) -> Option<NonNull<u8>> {
        let state = self.network.state();
        let machine = |pe: usize| pe / state.conditions.pes_per_machine;
        let near = machine(pe) == machine(self.pe) && lasts_the_whole_job(segment);
        near.then(|| state.hosts[pe].address(segment.start, segment.region.len))?
    }
}

#[derive(Debug)]
enum Held {
    Packet(Packet),
    Fence(Peers),
}

#[derive(Debug)]
struct Flight {
    /// How many of its packets are still to be acknowledged.
    packets: usize,
    /// Whether its local buffer is in use until then.
    uses_buffer: bool,
}

/// What the network knows of one endpoint.
#[derive(Debug, Default)]
pub(super) struct Ledger {
    pub(super) replies: Queue,
    flights: BTreeMap<(usize, Ticket), Flight>,
    /// What waits for the end of a batch.
    held: Vec<Held>,
    /// For each PE, the tick at which the latest write arrives, and the tick at which the latest write
    /// before a fence does.
    writes: BTreeMap<usize, (u64, u64)>,
}

impl Ledger {
    pub(super) fn is_in_flight(&self, packet: &Packet) -> bool {
        self.flights.contains_key(&(packet.pe, packet.ticket))
    }

    fn flights_to(&self, peers: Peers) -> impl Iterator<Item = (&(usize, Ticket), &Flight)> {
        match peers {
            Peers::One(pe) => self.flights.range((pe, 0)..=(pe, Ticket::MAX)),
            Peers::All => self.flights.range(..),
        }
    }

    /// Takes the replies that have come. Only now does fetched data reach its buffer.
    fn take_replies(&mut self, now: u64) {
        while let Some(Packet { pe, ticket, transfer, bytes, .. }) =
            take_due(&mut self.replies, now)
        {
            let Some(flight) = self.flights.get_mut(&(pe, ticket)) else { continue };
            match (transfer, bytes) {
                (Transfer::Get { destination, len }, Some(bytes)) => {
                    let source = NonNull::from(&bytes[..]).cast();
                    // SAFETY: the operation is in flight, so its buffer is lent; both have `len` bytes.
                    unsafe { Transfer::Put { source, len }.execute(destination) };
                }
                (Transfer::Atomic { atomic, result: Some(result) }, Some(bytes)) => {
                    let (value, len) = (bytemuck::pod_read_unaligned(&bytes), atomic.width.bytes());
                    // SAFETY: the operation is in flight, so its aligned result is lent.
                    unsafe { Transfer::Store { value, len }.execute(result) };
                }
                _ => {}
            }
            flight.packets -= 1;
            if flight.packets == 0 {
                self.flights.remove(&(pe, ticket));
            }
        }
    }
}

struct Port<'a> {
    nic: Nic<'a>,
    index: usize,
}

impl Port<'_> {
    /// Now and then lets other threads run, so that a loop which never pauses cannot stop time.
    fn sometimes_yield(&self) {
        let yields = self.nic.network.state().one_in(8);
        if yields {
            yield_for(0);
        }
    }

    /// Sends what was held back.
    fn send_held(&self, state: &mut State) {
        for held in std::mem::take(&mut state.ledgers[self.index].held) {
            match held {
                Held::Fence(peers) => {
                    let writes = state.ledgers[self.index].writes.iter_mut();
                    writes
                        .filter(|(pe, _)| peers.contains(**pe))
                        .for_each(|(_, due)| due.1 = due.0);
                }
                Held::Packet(packet) if matches!(packet.transfer, Transfer::Get { .. }) => {
                    let arrival = state.arrival(0);
                    state.hosts[packet.pe].inbox.insert(arrival, packet);
                }
                Held::Packet(packet) => {
                    let writes = &state.ledgers[self.index].writes;
                    let (last, fenced) = writes.get(&packet.pe).copied().unwrap_or_default();
                    let arrival = state.arrival(fenced);
                    state.ledgers[self.index]
                        .writes
                        .insert(packet.pe, (last.max(arrival.0), fenced));
                    state.hosts[packet.pe].inbox.insert(arrival, packet);
                }
            }
        }
    }

    /// Sends what was held back, takes replies, and reports a dead peer that owes one.
    fn poll(&self, state: &mut State) -> Result<()> {
        self.check_reach(state, self.nic.pe)?;
        self.send_held(state);
        state.ledgers[self.index].take_replies(state.now);
        let mut targets = state.ledgers[self.index].flights.keys();
        targets.try_for_each(|&(pe, _)| self.check_reach(state, pe))
    }

    fn check_reach(&self, state: &State, pe: usize) -> Result<()> {
        if state.hosts[self.nic.pe].cut_off {
            return Err(Error::System { what: "the link", source_name: "simulated", code: 1 });
        }
        if state.hosts[pe].cut_off { Err(Error::PeerFailed { pe }) } else { Ok(()) }
    }

    /// Cuts a put or get into up to three packets, at any bytes. A source is read now if `eager`.
    ///
    /// # Safety
    ///
    /// The operation's buffer is valid.
    unsafe fn packets(&self, state: &mut State, operation: &Operation, eager: bool) -> Vec<Held> {
        let &Operation { pe, ticket, offset, transfer, .. } = operation;
        let whole = transfer.bytes();
        let most =
            if matches!(transfer, Transfer::Put { .. } | Transfer::Get { .. }) { whole } else { 0 };
        let mut cuts =
            [0, state.up_to(most as u64) as usize, state.up_to(most as u64) as usize, whole];
        cuts.sort_unstable();
        let packet = |cut: &[usize]| {
            let (start, len, mut bytes) = (cut[0], cut[1] - cut[0], None);
            // SAFETY: each piece lies within the buffer, and a copy is as long as its piece.
            let transfer = unsafe {
                match transfer {
                    Transfer::Put { source, .. } => {
                        let piece = Transfer::Put { source: source.add(start), len };
                        if eager {
                            piece
                                .execute(NonNull::from(&mut bytes.insert(vec![0; len])[..]).cast());
                        }
                        piece
                    }
                    Transfer::Get { destination, .. } => {
                        Transfer::Get { destination: destination.add(start), len }
                    }
                    indivisible => indivisible,
                }
            };
            let offset = offset + start as u64;
            Held::Packet(Packet { port: self.index, pe, ticket, offset, transfer, bytes })
        };
        cuts.windows(2).filter(|cut| cut[0] < cut[1]).map(packet).collect()
    }
}

/// Panics if the core has asked for something that was not declared.
fn check_declared(capabilities: &Capabilities, transfer: &Transfer) {
    let declared = match transfer {
        Transfer::Atomic { atomic, .. } => capabilities.atomics(atomic.width).contains(atomic.op),
        _ => (1..=capabilities.max_transfer).contains(&transfer.bytes()),
    };
    assert!(declared, "the core started {transfer:?} on a transport with {capabilities:?}");
}

// SAFETY: a buffer is touched only while its operation is among the ledger's flights, which `test`
// reports and which `abandon` and `drop` clear.
unsafe impl Endpoint for Port<'_> {
    unsafe fn start(&mut self, operation: &Operation) -> Result<Start> {
        self.sometimes_yield();
        let (state, pe) = (&mut *self.nic.network.state(), operation.pe);
        check_declared(&state.conditions.capabilities, &operation.transfer);
        self.check_reach(state, pe)?;
        let full = state.ledgers[self.index].flights_to(Peers::One(pe)).nth(WINDOW - 1).is_some();
        if (full && !state.conditions.steady) || state.one_in(16) {
            return Ok(Start::Busy);
        }
        let eager = state.one_in(2);
        // SAFETY: the caller vouches for the buffer.
        let packets = unsafe { self.packets(state, operation, eager) };
        let uses_buffer = match operation.transfer {
            Transfer::Put { .. } => !eager,
            Transfer::Store { .. } | Transfer::Atomic { result: None, .. } => false,
            _ => true,
        };
        let ledger = &mut state.ledgers[self.index];
        ledger
            .flights
            .insert((pe, operation.ticket), Flight { packets: packets.len(), uses_buffer });
        ledger.held.extend(packets);
        let sent = &mut state.hosts[self.nic.pe].sent;
        sent.messages += 1;
        sent.bytes += operation.transfer.bytes() as u64;
        if !operation.more {
            self.send_held(state);
        }
        Ok(Start::Started)
    }

    fn test(&mut self, peers: Peers, ticket: Ticket, level: Completion) -> Result<bool> {
        let state = &mut *self.nic.network.state();
        self.poll(state)?;
        let mut flights = state.ledgers[self.index].flights_to(peers);
        Ok(!flights.any(|(&(_, own), flight)| {
            own <= ticket && (flight.uses_buffer || level == Completion::Remote)
        }))
    }

    fn abandon(&mut self, peers: Peers) -> bool {
        let ledger = &mut self.nic.network.state().ledgers[self.index];
        ledger.flights.retain(|&(pe, _), _| !peers.contains(pe));
        true
    }

    fn fence(&mut self, peers: Peers) -> Result<()> {
        let mut state = self.nic.network.state();
        assert!(
            state.conditions.capabilities.fences,
            "the core used a fence that was not declared"
        );
        state.ledgers[self.index].held.push(Held::Fence(peers));
        Ok(())
    }

    fn progress(&mut self) -> Result<()> {
        self.sometimes_yield();
        let state = &mut *self.nic.network.state();
        if state.conditions.capabilities.target_progress {
            state.deliver_due(self.nic.pe);
        }
        self.poll(state)
    }
}

impl Drop for Port<'_> {
    fn drop(&mut self) {
        self.nic.network.state().ledgers[self.index] = Ledger::default();
    }
}
