//! All of one PE's libfabric objects and operations. The transport keeps it behind one lock, so any
//! endpoint's poll moves every endpoint's operations on.

use std::ffi::c_void;
use std::ops::Range;
use std::rc::Rc;

use farput_core::{Completion, Error, Operation, Peers, Result, Segment, Start, Ticket, Transfer};

use crate::lane::{Lane, Posted, Request, Route};
use crate::ledger::{Account, Health, Pending};
use crate::port::{Attached, IN_PLACE, MAIN, NO_DESCRIPTOR, PER_PEER, Port, Target};
use crate::provider::Traits;
use crate::raw::Domain;
use crate::sys::{FI_MR_ENDPOINT, FI_MR_LOCAL};
use crate::{Gpu, Options};

/// Longer puts and gets use the caller's buffer in place where they can. Shorter ones are copied, so
/// that a put returns without waiting for the target.
const LONGEST_COPY: usize = 32 << 10;

/// The core's own segment and the heap are detached only as the job ends, so they share a port.
const SHARING_WINDOWS: usize = 2;

#[derive(Debug)]
pub(crate) struct Engine {
    /// Each with the first window that it serves, which names it.
    ports: Vec<(usize, Port)>,
    domain: Rc<Domain>,
    traits: Traits,
    gpu: Option<Gpu>,
    pes: usize,
    /// One for each open farput endpoint, at that endpoint's number.
    accounts: Vec<Option<Account>>,
    health: Health,
}

// SAFETY: the engine owns the domain and all that holds a count of it, so they change threads together.
// libfabric lets any thread use a domain, one at a time.
unsafe impl Send for Engine {}

fn port_name(segment: &Segment) -> usize {
    Some(Segment::window_of(segment.start)).filter(|&it| it >= SHARING_WINDOWS).unwrap_or(0)
}

#[inline]
fn account(accounts: &mut [Option<Account>], owner: usize) -> &mut Account {
    accounts[owner].as_mut().expect("an endpoint's account is open until it is dropped")
}

impl Engine {
    /// `domain` must be the only count of its `Rc`.
    pub(crate) fn new(domain: Rc<Domain>, pe: usize, pes: usize, options: &Options) -> Self {
        assert_eq!(Rc::strong_count(&domain), 1);
        let (traits, health) =
            (domain.provider().traits(), Health::new(pe, pes, options.link_timeout));
        Self {
            ports: Vec::new(),
            domain,
            traits,
            gpu: options.gpu,
            pes,
            accounts: Vec::new(),
            health,
        }
    }

    /// Lets peers reach a segment, and returns what they need for that. Even after an error, it must
    /// be [detached](Self::detach).
    ///
    /// # Safety
    ///
    /// The segment's memory stays valid, and is not behind a reference, until it is detached.
    pub(crate) unsafe fn attach(&mut self, segment: &Segment) -> Result<Target> {
        let name = port_name(segment);
        let index = self.ports.iter().position(|port| port.0 == name).unwrap_or(self.ports.len());
        if index == self.ports.len() {
            self.ports.push((name, Port::open(&self.domain, self.pes)?));
        }
        // SAFETY: the caller's promise is passed on, and `detach` drops the port.
        unsafe { self.ports[index].1.add(segment, self.gpu) }
    }

    pub(crate) fn set_targets(&mut self, segment: &Segment, targets: Vec<Target>) {
        let mut attached = self.ports.iter_mut().flat_map(|(_, port)| &mut port.segments);
        if let Some(attached) = attached.find(|it| it.segment == *segment) {
            attached.targets = targets;
        }
    }

    pub(crate) fn detach(&mut self, segment: &Segment) {
        let Some(index) = self.ports.iter().position(|port| port.0 == port_name(segment)) else {
            return;
        };
        let (_, mut port) = self.ports.remove(index);
        let error =
            Error::Invalid { rule: "a segment was removed while operations on it were in flight" };
        for lane in port.lanes.iter_mut().flatten() {
            end_requests(lane, error, &mut self.accounts, &mut self.health);
        }
    }

    pub(crate) fn open_account(&mut self) -> usize {
        let owner = self.accounts.iter().position(Option::is_none).unwrap_or(self.accounts.len());
        self.accounts.resize_with(self.accounts.len().max(owner + 1), || None);
        self.accounts[owner] = Some(Account::default());
        owner
    }

    /// All its operations must have been abandoned.
    pub(crate) fn close_account(&mut self, owner: usize) {
        self.accounts[owner] = None;
    }

    /// # Safety
    ///
    /// As for [`Endpoint::start`](farput_core::Endpoint::start).
    #[inline]
    pub(crate) unsafe fn start(&mut self, owner: usize, operation: &Operation) -> Result<Start> {
        let &Operation { pe, offset, transfer, ticket, .. } = operation;
        if self.health.has_failed(pe) {
            return Err(Error::PeerFailed { pe });
        }
        let nowhere = Error::NotSymmetric { pe, offset, len: transfer.bytes() as u64 };
        let (port_index, segment_index) = self.find(offset).ok_or(nowhere)?;
        let in_place = self.descriptor_for_use_in_place(&self.ports[port_index].1, &transfer);
        let (name, Port { segments, lanes }) = &mut self.ports[port_index];
        let Attached { segment, targets, .. } = &segments[segment_index];
        let target = targets.get(pe).filter(|it| it.is_attached == 1).ok_or(nowhere)?;
        let index = match in_place {
            Some(_) => IN_PLACE,
            None if self.traits.needs_endpoint_per_peer => PER_PEER + pe,
            None => MAIN,
        };

        let account = account(&mut self.accounts, owner);
        let fetches = matches!(transfer, Transfer::Atomic { atomic, result }
            if crate::atomics::encode(atomic.op, atomic.width, result.is_some()).is_some_and(|it| it.2 != 0));
        let path = (!fetches).then_some((*name, index));
        if !matches!(transfer, Transfer::Get { .. }) && account.could_overtake(pe, path) {
            return Ok(Start::Busy);
        }

        if lanes.len() <= index {
            lanes.resize_with(index + 1, || None);
        }
        let lane = match &mut lanes[index] {
            Some(lane) => lane,
            none => none.insert(Box::new(Lane::open(&self.domain, self.pes, index == IN_PLACE)?)),
        };
        let route = Route {
            name: &target.name,
            address: target.base + (offset - segment.start),
            key: target.key,
            in_place,
            // In a GPU's memory, an atomic in software would need a driver call at the target.
            stores_are_atomics: !self.traits.writes_words_whole && segment.region.host.is_some(),
        };
        // SAFETY: the buffer stays valid while the account or a request that is not abandoned names it.
        match unsafe { lane.post(owner, operation, route) } {
            Ok(Posted::Accepted { holds_buffer }) => {
                account.add(Pending { ticket, pe, path, holds_buffer });
                self.health.note_start(pe);
                Ok(Start::Started)
            }
            Ok(Posted::NoRoom) => Ok(Start::Busy),
            Ok(Posted::Refused) => {
                self.health.note_refusal(pe);
                // The provider may be connecting, on a lane that is otherwise idle.
                poll_lane(lane, &mut self.accounts, &mut self.health).map(|()| Start::Busy)
            }
            Err(error) if is_unreachable(error) && self.health.fail(pe, error) => {
                Err(Error::PeerFailed { pe })
            }
            Err(error) => Err(error),
        }
    }

    /// The indices of the port and of the segment that hold `offset`.
    #[inline]
    fn find(&self, offset: u64) -> Option<(usize, usize)> {
        let holds =
            |it: &Attached| offset.wrapping_sub(it.segment.start) < it.segment.region.len as u64;
        let mut ports = self.ports.iter().enumerate();
        ports.find_map(|(index, (_, port))| Some((index, port.segments.iter().position(holds)?)))
    }

    /// Registering a buffer takes longer than copying it. So a provider that needs registration uses
    /// only symmetric memory in place.
    #[inline]
    fn descriptor_for_use_in_place(&self, port: &Port, transfer: &Transfer) -> Option<*mut c_void> {
        let (Transfer::Put { source: buffer, len } | Transfer::Get { destination: buffer, len }) =
            *transfer
        else {
            return None;
        };
        let provider = self.domain.provider();
        if len <= LONGEST_COPY || !port.can_work_in_place() {
            None
        } else if !provider.needs(FI_MR_LOCAL) {
            Some(NO_DESCRIPTOR)
        } else if provider.needs(FI_MR_ENDPOINT) {
            // The segments' registrations are bound to another lane.
            None
        } else {
            // Only this port's registrations are sure to last as long as its operations.
            port.segments.iter().find_map(|attached| attached.descriptor_of(buffer, len))
        }
    }

    /// Polls the lanes that have operations in flight, and the main lanes too if `serves_peers`.
    #[inline]
    fn poll(&mut self, serves_peers: bool) -> Result<()> {
        // Even an idle lane may owe a peer an acknowledgement.
        let polls_all = self.health.tick();
        for (_, port) in &mut self.ports {
            for (index, slot) in port.lanes.iter_mut().enumerate() {
                let Some(lane) = slot else { continue };
                if polls_all || !lane.is_idle() || (serves_peers && index == MAIN) {
                    poll_lane(lane, &mut self.accounts, &mut self.health)?;
                }
            }
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn progress(&mut self, owner: usize) -> Result<()> {
        self.poll(true)?;
        account(&mut self.accounts, owner).check(&self.health)
    }

    #[inline]
    pub(crate) fn test(
        &mut self,
        owner: usize,
        peers: Peers,
        ticket: Ticket,
        level: Completion,
    ) -> Result<bool> {
        if account(&mut self.accounts, owner).has_reached(peers, ticket, level) {
            return Ok(true);
        }
        self.poll(false)?;
        let account = account(&mut self.accounts, owner);
        account.check(&self.health).map(|()| account.has_reached(peers, ticket, level))
    }

    pub(crate) fn fence(&mut self, owner: usize) {
        account(&mut self.accounts, owner).fence();
    }

    fn requests_of(
        ports: &mut [(usize, Port)],
        owner: usize,
    ) -> impl Iterator<Item = &mut Request> {
        let lanes = ports.iter_mut().flat_map(|(_, port)| &mut port.lanes).flatten();
        lanes.flat_map(|lane| lane.requests()).filter(move |request| request.owner == owner)
    }

    /// Staged operations just lose their buffers. Those that work in place let go only when they
    /// complete or their lane is closed, which waits until no operation that is wanted is left on it.
    pub(crate) fn abandon(&mut self, owner: usize, peers: Peers) -> bool {
        if let Peers::One(pe) = peers {
            self.health.fail(pe, "the job has given it up");
            for lane in self.ports.iter_mut().filter_map(|(_, port)| port.lanes[MAIN].as_mut()) {
                if let Err(error) = lane.write_off(pe) {
                    log::warn!("PE {pe} keeps its staging buffers, since {error}");
                }
            }
        }
        account(&mut self.accounts, owner).abandon(peers);
        for request in Self::requests_of(&mut self.ports, owner).filter(|it| peers.contains(it.pe))
        {
            request.is_abandoned = true;
            request.buffer.take_if(|_| !request.is_in_place);
        }
        // The core calls nothing else until this returns true, and peers may be waiting for this PE.
        let breakdown = self.poll(true).err();
        for (_, port) in &mut self.ports {
            let Some(lane) = &mut port.lanes[IN_PLACE] else { continue };
            let has_abandoned = lane.requests().any(|request| request.is_abandoned);
            lane.is_closing = has_abandoned;
            let is_wanted = |it: &mut Request| !it.is_abandoned && !self.health.has_failed(it.pe);
            if lane.is_closing && (breakdown.is_some() || !lane.requests().any(is_wanted)) {
                let error = breakdown.unwrap_or(Error::Stopped);
                end_requests(lane, error, &mut self.accounts, &mut self.health);
                port.lanes[IN_PLACE] = None;
            }
        }
        !Self::requests_of(&mut self.ports, owner).any(|it| it.is_in_place && peers.contains(it.pe))
    }

    pub(crate) fn release_buffer(&mut self, owner: usize, addresses: &Range<usize>) -> bool {
        let overlaps = |request: &&mut Request| {
            request.buffer.is_some_and(|(buffer, len)| {
                buffer.addr().get() < addresses.end && addresses.start < buffer.addr().get() + len
            })
        };
        let mut is_free = true;
        for request in Self::requests_of(&mut self.ports, owner).filter(overlaps) {
            is_free &= !request.is_in_place;
            if !request.is_in_place {
                request.buffer = None;
                account(&mut self.accounts, owner).release_buffer(request.ticket);
            }
        }
        is_free
    }
}

#[inline]
fn poll_lane(lane: &mut Lane, accounts: &mut [Option<Account>], health: &mut Health) -> Result<()> {
    lane.poll(|request, outcome| {
        health.note_end(request.pe);
        match outcome {
            _ if request.is_abandoned => {}
            Ok(()) => account(accounts, request.owner).complete(request.ticket),
            // Providers give many codes for a lost connection, so any error is put down to the peer.
            Err(error) if health.fail(request.pe, error) => {}
            Err(error) => account(accounts, request.owner).error = Some(error),
        }
    })
}

/// Settles the books for a lane that is about to be closed. Whoever still waits for it gets `error`.
fn end_requests(
    lane: &mut Lane,
    error: Error,
    accounts: &mut [Option<Account>],
    health: &mut Health,
) {
    for request in lane.requests() {
        health.note_end(request.pe);
        if !request.is_abandoned && !health.has_failed(request.pe) {
            account(accounts, request.owner).error = Some(error);
        }
    }
}

/// Whether a refused call means that the peer has gone, rather than a fault on this side.
fn is_unreachable(error: Error) -> bool {
    use libc::{ECONNABORTED, ECONNREFUSED, ECONNRESET, EHOSTDOWN, EHOSTUNREACH};
    use libc::{ENETUNREACH, ENOTCONN, ETIMEDOUT};
    let gone = [ECONNABORTED, ECONNREFUSED, ECONNRESET, EHOSTDOWN, EHOSTUNREACH];
    matches!(error, Error::System { code, .. }
        if gone.contains(&code) || [ENETUNREACH, ENOTCONN, ETIMEDOUT].contains(&code))
}
