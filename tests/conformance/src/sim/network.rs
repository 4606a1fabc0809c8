//! The simulated network's state: its clock, its random numbers, and what is on its way to each PE.

use std::collections::BTreeMap;
use std::ptr::NonNull;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use farput_core::{Atomic, AtomicOp, Capabilities, Segment, Ticket, Transfer};

use super::Traffic;
use super::port::Ledger;

/// The simulated time in which each thread has one turn, and the least that a message takes.
pub(super) const TICK: Duration = Duration::from_millis(1);

/// What a [`Simulator`](super::Simulator) is set to.
#[derive(Clone, Copy, Debug)]
pub(super) struct Conditions {
    pub(super) pes: usize,
    pub(super) seed: u64,
    pub(super) capabilities: Capabilities,
    pub(super) pes_per_machine: usize,
    pub(super) steady: bool,
}

/// An operation, or a part of one, on its way to its target and back.
#[derive(Debug)]
pub(super) struct Packet {
    /// The sender's index in [`State::ledgers`].
    pub(super) port: usize,
    pub(super) pe: usize,
    pub(super) ticket: Ticket,
    pub(super) offset: u64,
    pub(super) transfer: Transfer,
    /// A put's source, if it was read at once; on the way back, what was fetched.
    pub(super) bytes: Option<Vec<u8>>,
}

/// Packets by the tick at which they are due, and then by the order of sending.
pub(super) type Queue = BTreeMap<(u64, u64), Packet>;

/// Takes the first packet that is due.
pub(super) fn take_due(queue: &mut Queue, now: u64) -> Option<Packet> {
    queue.first_entry().filter(|first| first.key().0 <= now).map(|first| first.remove())
}

#[derive(Debug, Default)]
pub(super) struct Host {
    pub(super) segments: Vec<Segment>,
    pub(super) inbox: Queue,
    pub(super) stalled: bool,
    pub(super) cut_off: bool,
    pub(super) sent: Traffic,
    /// An atomic that has read this old value and is yet to write. See [`State::deliver`].
    half_done: Option<(Packet, Atomic, u64)>,
}

impl Host {
    pub(super) fn address(&self, offset: u64, len: usize) -> Option<NonNull<u8>> {
        self.segments.iter().find_map(|segment| {
            let (base, start) = (segment.region.host?, offset.checked_sub(segment.start)? as usize);
            // SAFETY: the start is within the segment.
            (start + len <= segment.region.len).then(|| unsafe { base.add(start) })
        })
    }
}

#[derive(Debug)]
pub(super) struct State {
    pub(super) conditions: Conditions,
    pub(super) now: u64,
    pub(super) hosts: Vec<Host>,
    /// One for each endpoint that has ever been opened.
    pub(super) ledgers: Vec<Ledger>,
    random: fastrand::Rng,
    packets: u64,
}

#[derive(Debug)]
pub(super) struct Network(Mutex<State>);

impl Network {
    pub(super) fn new(conditions: Conditions) -> Self {
        let hosts = std::iter::repeat_with(Host::default).take(conditions.pes).collect();
        let random = fastrand::Rng::with_seed(conditions.seed);
        Self(Mutex::new(State {
            conditions,
            now: 0,
            hosts,
            ledgers: Vec::new(),
            random,
            packets: 0,
        }))
    }

    /// A fiber must not yield while it holds this lock, since all fibers share one thread.
    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Puts the fibers in a random order for the next tick, and returns the current tick.
    pub(super) fn shuffle<T>(&self, threads: &mut [T]) -> u64 {
        let mut state = self.state();
        state.random.shuffle(threads);
        state.now
    }

    /// How many ticks a pause lasts: more as a wait goes on, and now and then many.
    pub(super) fn pause_ticks(&self, rounds: u32) -> u64 {
        let mut state = self.state();
        let most = if state.one_in(64) { 40 } else { u64::from(rounds / 2).min(8) };
        state.up_to(most)
    }

    pub(super) fn tick(&self) {
        let mut state = self.state();
        state.now += 1;
        if !state.conditions.capabilities.target_progress {
            (0..state.hosts.len()).for_each(|pe| state.deliver_due(pe));
        }
    }
}

impl State {
    /// Returns true with a chance of 1 in `times`, or never if the network is steady.
    pub(super) fn one_in(&mut self, times: u32) -> bool {
        !self.conditions.steady && self.random.u32(..times) == 0
    }

    pub(super) fn up_to(&mut self, most: u64) -> u64 {
        if self.conditions.steady { 0 } else { self.random.u64(..=most) }
    }

    /// Picks the tick, no earlier than `floor`, at which a packet that leaves now arrives. The second
    /// number keeps the packets of one tick in the order of sending.
    pub(super) fn arrival(&mut self, floor: u64) -> (u64, u64) {
        let most = if self.one_in(8) { 40 } else { 3 };
        self.packets += 1;
        (floor.max(self.now + 1 + self.up_to(most)), self.packets)
    }

    pub(super) fn deliver_due(&mut self, pe: usize) {
        if self.hosts[pe].stalled || self.hosts[pe].cut_off {
            return;
        }
        self.finish_atomic(pe);
        while let Some(packet) = take_due(&mut self.hosts[pe].inbox, self.now) {
            self.finish_atomic(pe);
            // An abandoned operation is dropped here, so its buffer is not touched.
            if self.ledgers[packet.port].is_in_flight(&packet) {
                self.deliver(packet);
            }
        }
    }

    /// Executes a packet at its target. If atomics are not atomic with the CPU's, one reads its word
    /// now and writes it later, as a NIC does over a bus.
    fn deliver(&mut self, mut packet: Packet) {
        let (host, len) = (&mut self.hosts[packet.pe], packet.transfer.bytes());
        let Some(target) = host.address(packet.offset, len) else { return };
        let buffer = |bytes: &mut Vec<u8>| NonNull::from(&mut bytes[..]).cast();
        let transfer = match packet.transfer {
            Transfer::Put { source, len } => {
                Transfer::Put { source: packet.bytes.as_mut().map_or(source, buffer), len }
            }
            Transfer::Get { len, .. } => {
                Transfer::Get { destination: buffer(packet.bytes.insert(vec![0; len])), len }
            }
            Transfer::Atomic { atomic, .. } => {
                // SAFETY: the word is attached memory, and the core has checked its alignment.
                let old = unsafe { Atomic::new(AtomicOp::Fetch, atomic.width, 0).execute(target) };
                let pe = packet.pe;
                host.half_done = Some((packet, atomic, old));
                if self.conditions.capabilities.atomics_match_cpu {
                    self.finish_atomic(pe);
                }
                return;
            }
            store => store,
        };
        // SAFETY: the target is attached memory, and the buffer is the packet's or is still lent.
        unsafe { transfer.execute(target) };
        self.acknowledge(packet);
    }

    fn finish_atomic(&mut self, pe: usize) {
        let Some((mut packet, atomic, old)) = self.hosts[pe].half_done.take() else { return };
        let (value, len) = (atomic.apply(old), atomic.width.bytes());
        if let Some(target) = self.hosts[pe].address(packet.offset, len).filter(|_| value != old) {
            // SAFETY: the word is attached memory, and the core has checked its alignment.
            unsafe { Transfer::Store { value, len }.execute(target) };
        }
        packet.bytes = Some(old.to_ne_bytes().to_vec());
        self.acknowledge(packet);
    }

    fn acknowledge(&mut self, packet: Packet) {
        let arrival = self.arrival(0);
        self.ledgers[packet.port].replies.insert(arrival, packet);
    }
}
