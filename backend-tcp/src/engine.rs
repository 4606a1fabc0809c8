//! All of one PE's connections, and what is done at each event.
//!
//! A write costs microseconds, so requests share one wherever that delays nobody much. A request is
//! sent at once, unless its caller has promised another, or it is part of a burst and a reply from
//! its peer is still to come. Whatever is held back leaves at the next poll, and that reply causes
//! one even if the PE has begun to compute.

use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::time::{Duration, Instant};

use farput_core::{Error, Operation, Result, Transfer};
use mio::{Events, Poll, Registry};

use crate::Options;
use crate::card::Card;
use crate::dial::{Callee, Dial};
use crate::handshake::Key;
use crate::limits::LARGEST_COPIED;
use crate::listener::Listener;
use crate::requester::{Owner, Requester};
use crate::segments::Segments;
use crate::socket::{Readiness, Socket, Source, os_error};

/// Requests that are held back leave once they fill this many bytes.
const BATCH_BYTES: usize = 48 << 10;

/// How many requests in a row are sent at once while replies are awaited. More make a burst.
const BURST: u32 = 4;

/// The most connections that one poll gives a turn.
const EVENTS: usize = 64;

/// A thread that keeps polling asks for all events once in this many polls.
const FULL_POLL_PERIOD: u32 = 8;

/// How often the time is checked while a connection is being opened.
const OPENING_PERIOD: Duration = Duration::from_millis(50);

enum Connection {
    Dialing(Box<Dial>),
    Open(Socket),
    /// It stays lost. Endpoints report `error` from `report_at` on.
    Lost {
        error: Error,
        report_at: Instant,
    },
}

/// A PE at which this one has aimed an operation.
pub struct Peer {
    pub requests: Requester,
    connection: Connection,
    /// Whether it is in the engine's list of peers with requests held back.
    is_listed: bool,
}

impl Peer {
    /// Whether its connection is lost; or the error that says so, once that is due.
    #[inline]
    pub fn is_lost(&self) -> Result<bool> {
        match self.connection {
            Connection::Lost { error, report_at } if Instant::now() >= report_at => Err(error),
            Connection::Lost { .. } => Ok(true),
            _ => Ok(false),
        }
    }

    /// Dials, receives and sends, as far as that goes without waiting. Says whether bytes moved.
    #[inline]
    fn advance(&mut self, registry: &Registry, readiness: Option<Readiness>) -> io::Result<bool> {
        if let Connection::Dialing(dial) = &mut self.connection
            && let Some(socket) = dial.advance(registry, readiness)?
        {
            self.connection = Connection::Open(socket);
        }
        let Connection::Open(socket) = &mut self.connection else { return Ok(false) };
        if let Some(readiness) = readiness {
            socket.note(readiness);
            self.requests.receive(socket)?;
        }
        self.requests.send(socket)?;
        socket.end_turn(registry)
    }
}

/// A request that has been queued.
pub struct Queued {
    pub number: u64,
    /// The number of the last request on its connection that is done.
    pub done: u64,
    /// Whether the connection keeps the operation's buffer.
    pub borrows: bool,
    pub is_held_back: bool,
}

pub struct Engine {
    options: Options,
    poll: Poll,
    /// `None` only while they are being handled.
    events: Option<Events>,
    listener: Listener,
    pub segments: Segments,
    pub own_pe: usize,
    /// Empty until the first segment is attached.
    cards: Vec<Card>,
    peers: Vec<Option<Box<Peer>>>,
    held_back: Vec<usize>,
    dialing: Vec<usize>,
    /// How many requests have been sent at once, with replies awaited, since a caller last waited.
    burst: u32,
    /// The PE that a request was last sent to at once, and the caller whose event came last.
    last_callee: Option<usize>,
    last_caller: Option<usize>,
    polls: u32,
    has_traffic: bool,
    /// Whether any connection has been lost.
    pub has_losses: bool,
    /// The PEs whose machines have fallen silent, in the order in which they did.
    pub cut: Vec<usize>,
    next_link_check: Instant,
    /// Whether [`check_time`](Self::check_time) is needed sooner than it last said.
    pub needs_check: bool,
}

impl Engine {
    pub fn new(options: Options, mut socket: Socket, key: Key) -> io::Result<Self> {
        let poll = Poll::new()?;
        socket.register(poll.registry(), Source::Listener.token())?;
        Ok(Self {
            poll,
            events: Some(Events::with_capacity(EVENTS)),
            listener: Listener::new(socket, key, options.link_timeout),
            options,
            segments: Segments::default(),
            own_pe: usize::MAX,
            cards: Vec::new(),
            peers: Vec::new(),
            held_back: Vec::new(),
            dialing: Vec::new(),
            burst: 0,
            last_callee: None,
            last_caller: None,
            polls: 0,
            has_traffic: false,
            has_losses: false,
            cut: Vec::new(),
            next_link_check: Instant::now(),
            needs_check: false,
        })
    }

    /// A descriptor that is readable while events are waiting.
    pub fn descriptor(&self) -> RawFd {
        self.poll.as_raw_fd()
    }

    pub fn knows_peers(&self) -> bool {
        !self.cards.is_empty()
    }

    pub fn introduce(&mut self, own_pe: usize, cards: Vec<Card>) {
        self.peers.resize_with(cards.len(), || None);
        (self.own_pe, self.cards) = (own_pe, cards);
    }

    /// A peer for which a request has been queued.
    #[inline]
    pub fn peer(&mut self, pe: usize) -> &mut Peer {
        self.peers[pe].as_mut().expect("a request has been queued for it")
    }

    /// Queues an operation for another PE, and sends it unless it can wait for others. It returns
    /// `None` if the connection has no room.
    ///
    /// # Safety
    ///
    /// As for [`Requester::push`].
    #[inline]
    pub unsafe fn start(&mut self, operation: &Operation, owner: Owner) -> Result<Option<Queued>> {
        let pe = operation.pe;
        let peer = match self.peers.get_mut(pe) {
            Some(Some(peer)) => peer,
            _ => self.call(pe)?,
        };
        if peer.is_lost()? {
            return Ok(None);
        }
        // SAFETY: the caller's promise is passed on.
        let Some(number) = (unsafe { peer.requests.push(operation, owner) }) else {
            return Ok(None);
        };
        let (is_large, fetches) = match operation.transfer {
            Transfer::Put { len, .. } => (len > LARGEST_COPIED, false),
            Transfer::Get { .. } | Transfer::Atomic { result: Some(_), .. } => (false, true),
            _ => (false, false),
        };
        let (done, awaits_reply) = (peer.requests.done(), peer.requests.awaits_reply());
        let fills_write = is_large || peer.requests.unsent() >= BATCH_BYTES;
        let is_in_burst = awaits_reply && !fetches && self.burst >= BURST;
        let is_held_back = !fills_write && (operation.more || is_in_burst);
        if !is_held_back {
            self.burst = self.burst.saturating_add(awaits_reply.into());
            self.last_callee = Some(pe);
            self.advance(pe, None);
        } else if !std::mem::replace(&mut self.peer(pe).is_listed, true) {
            self.held_back.push(pe);
        }
        Ok(Some(Queued { number, done, borrows: is_large || fetches, is_held_back }))
    }

    /// Prepares the first connection to `pe`.
    #[cold]
    fn call(&mut self, pe: usize) -> Result<&mut Box<Peer>> {
        let card = self.cards.get(pe).ok_or(Error::BadPe { pe, size: self.cards.len() })?;
        let ips = (self.options.order)(&card.addresses());
        let callee = Callee {
            addresses: ips.into_iter().map(|ip| (ip, card.port()).into()).collect(),
            key: Key::new(&self.options.secret, &card.token),
            token: Source::Peer(pe).token(),
        };
        let dial = Dial::new(callee, self.own_pe, self.options.link_timeout);
        self.dialing.push(pe);
        self.needs_check = true;
        let (requests, connection) = (Requester::default(), Connection::Dialing(Box::new(dial)));
        Ok(self.peers[pe].insert(Box::new(Peer { requests, connection, is_listed: false })))
    }

    #[inline]
    fn advance(&mut self, pe: usize, readiness: Option<Readiness>) -> bool {
        let Some(peer) = &mut self.peers[pe] else { return false };
        let outcome = peer.advance(self.poll.registry(), readiness);
        outcome.inspect_err(|error| self.lose(pe, error)).unwrap_or(false)
    }

    /// Closes the connection to `pe` for good.
    #[cold]
    fn lose(&mut self, pe: usize, cause: &io::Error) {
        use io::ErrorKind::{BrokenPipe, ConnectionRefused, ConnectionReset, UnexpectedEof};
        let has_left = matches!(
            cause.kind(),
            BrokenPipe | ConnectionRefused | ConnectionReset | UnexpectedEof
        );
        let level = if has_left { log::Level::Debug } else { log::Level::Warn };
        log::log!(level, "PE {} has no connection to PE {pe}: {cause}", self.own_pe);
        let error = match cause.raw_os_error() {
            Some(libc::EMFILE) => os_error("connecting to a PE", cause),
            _ => Error::PeerFailed { pe },
        };
        let delay = if has_left { self.options.report_delay } else { Duration::ZERO };
        let connection = Connection::Lost { error, report_at: Instant::now() + delay };
        match &mut self.peers[pe] {
            Some(peer) => {
                peer.requests.discard();
                peer.connection = connection;
            }
            none => {
                let requests = Requester::default();
                *none = Some(Box::new(Peer { requests, connection, is_listed: false }));
            }
        }
        self.has_losses = true;
    }

    /// Notes that a caller is waiting, so that its next requests are no burst.
    #[inline]
    pub fn end_burst(&mut self) {
        self.burst = 0;
    }

    /// Sends all requests that were held back.
    #[inline]
    pub fn send_held_back(&mut self) {
        while let Some(pe) = self.held_back.pop() {
            self.peer(pe).is_listed = false;
            self.advance(pe, None);
        }
    }

    /// A [`poll`](Self::poll) by a thread that keeps polling. Mostly it only reads the connection that
    /// is the likeliest to be ready, which saves the system call that would have said so.
    #[inline]
    pub fn poll_eagerly(&mut self) -> Result<bool> {
        self.polls = self.polls.wrapping_add(1);
        let awaited = self.last_callee.filter(|&pe| self.peer(pe).requests.awaits_reply());
        if self.polls.is_multiple_of(FULL_POLL_PERIOD) || !self.held_back.is_empty() {
            return self.poll();
        }
        let (registry, guess) = (self.poll.registry(), Readiness::GUESSED);
        let has_moved = match (awaited, self.last_caller) {
            (Some(pe), caller) if caller.is_none() || self.polls % 2 == 1 => {
                self.advance(pe, Some(guess))
            }
            (_, Some(index)) => self.listener.serve(index, guess, &self.segments, registry),
            _ => return self.poll(),
        };
        self.has_traffic |= has_moved;
        Ok(has_moved)
    }

    /// Calls [`Options::on_traffic`] if any poll has moved bytes since the last time.
    #[inline]
    pub fn report_traffic(&mut self) {
        std::mem::take(&mut self.has_traffic).then(self.options.on_traffic);
    }

    /// Sends what was held back and gives each ready connection a turn. Says whether bytes moved.
    pub fn poll(&mut self) -> Result<bool> {
        self.send_held_back();
        let mut events = self.events.take().unwrap_or_else(|| Events::with_capacity(EVENTS));
        let mut outcome = self.poll.poll(&mut events, Some(Duration::ZERO));
        let mut has_moved = false;
        for event in &events {
            let (registry, readiness) = (self.poll.registry(), Readiness::of(event));
            match Source::of(event.token()) {
                Source::Listener => outcome = outcome.and(self.listener.accept(registry)),
                Source::Caller(index) => {
                    has_moved |= self.listener.serve(index, readiness, &self.segments, registry);
                    self.last_caller = Some(index);
                }
                Source::Peer(pe) => has_moved |= self.advance(pe, Some(readiness)),
            }
        }
        let was_ready = !events.is_empty();
        self.has_traffic |= has_moved;
        self.events = Some(events);
        if let Some(starved) = self.listener.starved_for() {
            self.needs_check |= was_ready;
            if starved >= self.options.link_timeout {
                let cause = io::Error::from_raw_os_error(libc::EMFILE);
                return Err(os_error("accepting a PE's connection", &cause));
            }
        }
        match outcome {
            Err(error) if error.kind() != io::ErrorKind::Interrupted => {
                Err(os_error("polling the TCP connections", &error))
            }
            _ => Ok(has_moved),
        }
    }

    /// Does what depends on time and not on events, and returns when to call it again.
    pub fn check_time(&mut self, now: Instant) -> Instant {
        for pe in std::mem::take(&mut self.dialing) {
            if matches!(self.peer(pe).connection, Connection::Dialing(_)) {
                self.advance(pe, None);
                self.dialing.push(pe);
            }
        }
        let is_starved = self.listener.starved_for().is_some();
        if is_starved {
            // An error shows again at the listener's next event.
            let _ = self.listener.accept(self.poll.registry());
        }
        if now >= self.next_link_check {
            // The limit is one period short, so that a cut is found within the link timeout.
            let period = (self.options.link_timeout / 8).min(Duration::from_secs(60));
            self.find_cut_links(self.options.link_timeout - period);
            self.next_link_check = now + period.max(Duration::from_millis(1));
        }
        self.needs_check = false;
        let is_opening = is_starved || !self.dialing.is_empty();
        if is_opening {
            self.next_link_check.min(now + OPENING_PERIOD)
        } else {
            self.next_link_check
        }
    }

    fn find_cut_links(&mut self, limit: Duration) {
        let mut cut = self.listener.drop_cut(limit);
        cut.extend(self.peers.iter().enumerate().filter_map(|(pe, peer)| {
            matches!(&peer.as_ref()?.connection, Connection::Open(socket) if socket.is_cut(limit))
                .then_some(pe)
        }));
        for pe in cut {
            if pe < self.peers.len() && !self.cut.contains(&pe) {
                let cause = format!("its machine has been silent for {limit:?}");
                self.lose(pe, &io::Error::new(io::ErrorKind::TimedOut, cause));
                self.cut.push(pe);
            }
        }
    }
}
