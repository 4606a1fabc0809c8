//! Carries news between groups.
//!
//! Each PE keeps links to a few PEs of other groups, and sends on each of them all that appears on
//! its board, in the board's order. So news of a death reaches every PE before news of what that
//! death has caused. A link that closes without a goodbye tells of a death too.
//!
//! In a small job a PE calls every PE of the other groups. In a large one it calls its counterparts
//! in the next group and in groups a power of two further on, so news needs few hops. It replaces a
//! link to a PE that has gone or is stopped by a link to the next that has not.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use super::reader::Reader;
use crate::Result;
use crate::call::{Answer, Call, Directory, FOR_NEWS};
use crate::deadline::Deadline;
use crate::liveness::News;
use crate::wire::frame::{Frame, Record};
use crate::wire::{Connection, Poll, Ready};

/// A PE calls all the PEs of other groups if there are at most this many.
const ALL_UP_TO: usize = 16;

/// It makes no more calls while it has this many links.
const MOST_LINKS: usize = 128;

/// A peer that does not answer a ping within this time is taken to be stopped.
pub(super) const PING_PERIOD: Duration = Duration::from_secs(2);

/// How long a PE waits before it replaces a link. At a job's end it will have left by then.
const BEFORE_REPAIR: Duration = Duration::from_millis(100);

struct Link {
    pe: usize,
    connection: Connection,
    /// The frames for which the socket has had no room yet.
    outbox: Vec<u8>,
    /// Whether the peer is known to use this link. A caller that leaves may abandon its call.
    is_confirmed: bool,
}

pub(super) struct Links {
    directory: Arc<Directory>,
    /// How many groups on to start looking for peers, and how many to link to from there.
    directions: Vec<(usize, usize)>,
    /// Whether that makes a link to every PE of the other groups.
    pub is_complete: bool,
    links: Vec<Link>,
    pub calls: Vec<Call>,
    /// The peers that this PE relies on, each with the number of ping periods since it last answered.
    relied_on: BTreeMap<usize, u32>,
    /// PEs that have refused a call. Each has died unless its goodbye comes by that time.
    suspects: BTreeMap<usize, Deadline>,
    /// How long a suspect's goodbye may take.
    pub grace: Duration,
    /// All the board's records so far, as frames. A new link starts with them.
    history: Vec<u8>,
    next_repair: Option<Deadline>,
    next_ping: Deadline,
    /// Whether this PE's own goodbye is in `history`, after which it sends no more news.
    has_left: bool,
    /// Whether a PE that is staying has taken that goodbye, and so will pass it on.
    pub is_goodbye_taken: bool,
}

impl Links {
    pub fn new(directory: Arc<Directory>, grace: Duration) -> Self {
        let (roster, rank) = (&directory.roster, directory.rank);
        let local_pes = roster.group(rank).pes.len();
        let is_complete = roster.pes.len() - local_pes <= ALL_UP_TO;
        let mut directions = vec![(1, if is_complete { ALL_UP_TO } else { 2 })];
        // The PEs of a group share out the longer distances.
        let distances: Vec<usize> =
            (1..).map(|power| 1 << power).take_while(|far| *far < roster.groups.len()).collect();
        let sharers = local_pes.min(distances.len()).max(1);
        let share = distances.into_iter().skip(roster.local_rank(rank) % sharers).step_by(sharers);
        directions.extend(share.map(|distance| (distance, 1)));
        let next_ping = Deadline::after(roster.group(rank).stretch(PING_PERIOD));
        Self {
            directory,
            directions,
            is_complete,
            links: Vec::new(),
            calls: Vec::new(),
            relied_on: BTreeMap::new(),
            suspects: BTreeMap::new(),
            grace,
            history: Vec::new(),
            next_repair: Some(Deadline::now()),
            next_ping,
            has_left: false,
            is_goodbye_taken: false,
        }
    }

    /// Adds its sockets to `poll`, and gives the longest that may be waited for them.
    pub fn add_to<'a>(&'a self, poll: &mut Poll<'a>) -> Duration {
        let unsent = self.links.iter().filter(|link| !link.outbox.is_empty());
        poll.read(self.links.iter().map(|link| &link.connection));
        poll.write(unsent.map(|link| &link.connection));
        let ping = Some(&self.next_ping).filter(|_| !self.is_complete);
        let timers = self.suspects.values().chain(&self.next_repair).chain(ping);
        let limits =
            timers.map(Deadline::next_look).chain(self.calls.iter().map(|c| c.add_to(poll)));
        limits.min().unwrap_or(Duration::MAX)
    }

    /// Takes on a new link. The side that has made the call confirms it to the other.
    pub fn add(&mut self, pe: usize, connection: Connection, is_caller: bool, reader: &mut Reader) {
        if reader.has_died(pe) {
            // It was cut off, and is told that the job has gone on without it.
            let verdict = Frame::News(Record { pe, number: 0, news: News::Died });
            return drop(connection.send(&verdict, &Deadline::now()));
        }
        let confirmation = if is_caller { Frame::Pong.encode() } else { Vec::new() };
        let outbox = [confirmation, self.history.clone()].concat();
        self.links.push(Link { pe, connection, outbox, is_confirmed: is_caller });
        self.suspects.remove(&pe);
        // The handshake may have read past its own last frame.
        let newest = self.links.len() - 1;
        self.read_where(|nth, _| nth == newest, reader);
    }

    /// Puts on the board what has come, and the deaths that closed links tell of.
    pub fn receive(&mut self, ready: &Ready, reader: &mut Reader) {
        self.read_where(|_, link| ready.has(&link.connection), reader);
    }

    fn read_where(&mut self, is_chosen: impl Fn(usize, &Link) -> bool, reader: &mut Reader) {
        let mut closed = Vec::new();
        for (nth, mut link) in std::mem::take(&mut self.links).into_iter().enumerate() {
            match if is_chosen(nth, &link) { self.read(&mut link, reader) } else { Ok(()) } {
                Ok(()) => self.links.push(link),
                Err(error) => closed.push((link, error)),
            }
        }
        // Only now, since another link may have brought a goodbye that a closed one had no room for.
        for (Link { pe, is_confirmed, .. }, error) in closed {
            reader.catch_up();
            self.repair_soon();
            if reader.has_gone(pe) || !is_confirmed {
                continue;
            }
            if reader.has_left(self.directory.rank) {
                self.is_goodbye_taken = true;
            } else if !reader.has_died(self.directory.rank) {
                log::warn!("PE {} lost PE {pe}: {error}", self.directory.rank);
                reader.add_death(pe);
            }
        }
    }

    fn read(&mut self, link: &mut Link, reader: &mut Reader) -> io::Result<()> {
        // A PE that counts as dead may only have been cut off, and then takes healthy ones for dead.
        while !reader.has_died(link.pe)
            && let Some(frame) = link.connection.receive()?
        {
            link.is_confirmed = true;
            match frame {
                Frame::News(record) => reader.add(&record),
                Frame::Ping => link.outbox.extend(Frame::Pong.encode()),
                Frame::Pong => _ = self.relied_on.entry(link.pe).and_modify(|periods| *periods = 0),
                _ => return Err(io::ErrorKind::InvalidData.into()),
            }
        }
        Ok(())
    }

    /// Sends `records`, which are the next ones on the board, and whatever else is waiting. Then
    /// closes the links to PEs that have gone. That tells one which has left that its goodbye is taken.
    pub fn send(&mut self, records: &[Record], reader: &Reader) {
        let start = self.history.len();
        for record in records {
            if !self.has_left {
                self.history.extend(Frame::News(record.clone()).encode());
                self.has_left =
                    record.pe == self.directory.rank && matches!(record.news, News::Left { .. });
            }
        }
        for link in &mut self.links {
            link.outbox.extend(&self.history[start..]);
            if !link.outbox.is_empty() {
                // After an error nothing more can be sent, and reading tells of it.
                let sent = link.connection.send_some(&link.outbox).unwrap_or(link.outbox.len());
                link.outbox.drain(..sent);
            }
        }
        self.links.retain(|link| !reader.has_gone(link.pe));
        if self.relied_on.keys().any(|pe| reader.has_gone(*pe)) {
            self.repair_soon();
        }
    }

    fn repair_soon(&mut self) {
        let wait = if self.has_left { Duration::ZERO } else { BEFORE_REPAIR };
        self.next_repair.get_or_insert_with(|| Deadline::after(wait));
    }

    /// Pings, replaces links, and takes calls further. It fails if a call cannot be made.
    pub fn maintain(&mut self, reader: &mut Reader) -> Result<()> {
        if self.next_ping.has_passed() && !self.is_complete {
            self.ping();
        }
        if self.next_repair.take_if(|repair| repair.has_passed()).is_some() {
            self.repair(reader);
        }
        for (pe, grace) in std::mem::take(&mut self.suspects) {
            if grace.has_passed() && !reader.has_died(self.directory.rank) {
                reader.add_death(pe);
            } else if !grace.has_passed() && !reader.has_gone(pe) {
                self.suspects.insert(pe, grace);
            }
        }
        let mut outcome = Ok(());
        for mut call in std::mem::take(&mut self.calls) {
            match call.advance() {
                _ if reader.has_gone(call.pe) => self.repair_soon(),
                Ok(Answer::Connected(connection)) => self.add(call.pe, connection, true, reader),
                Ok(Answer::NotYet) if !call.is_unreachable() => self.calls.push(call),
                Ok(Answer::NotYet | Answer::Refused) => self.suspect(call.pe),
                Err(error) => outcome = Err(error),
            }
        }
        outcome
    }

    /// `pe` is no longer listening. It may have left in good order, with its goodbye still under way.
    pub fn suspect(&mut self, pe: usize) {
        self.suspects.entry(pe).or_insert_with(|| Deadline::after(self.grace));
        self.relied_on.remove(&pe);
        // Many PEs in a row may refuse, so the next is called at once.
        self.next_repair = Some(Deadline::now());
    }

    fn ping(&mut self) {
        self.next_ping = self.next_ping.renewed();
        for (pe, periods) in &mut self.relied_on {
            // One ping is enough. More would in the end fill the socket of a stopped PE.
            let link = self.links.iter_mut().find(|link| link.pe == *pe && *periods == 0);
            link.into_iter().for_each(|link| link.outbox.extend(Frame::Ping.encode()));
            *periods = periods.saturating_add(1);
        }
        self.next_repair = Some(Deadline::now());
    }

    /// Chooses the peers to rely on, and calls those to which there is no link.
    fn repair(&mut self, reader: &Reader) {
        let before = std::mem::take(&mut self.relied_on);
        if reader.is_job_ending() || self.is_goodbye_taken || reader.has_died(self.directory.rank) {
            return;
        }
        let Directory { roster, rank, .. } = &*self.directory;
        for &(distance, mut wanted) in &self.directions {
            let is_in = |pe: &usize| !reader.has_gone(*pe) && !self.suspects.contains_key(pe);
            for pe in roster.others_from(*rank, distance).filter(is_in) {
                let is_reached = self.links.iter().any(|link| link.pe == pe)
                    || self.calls.iter().any(|call| call.pe == pe);
                if wanted == 0 || !is_reached && self.links.len() + self.calls.len() >= MOST_LINKS {
                    break;
                }
                if !is_reached {
                    self.calls.push(self.directory.call(pe, FOR_NEWS));
                }
                let periods = before.get(&pe).copied().unwrap_or(0);
                self.relied_on.insert(pe, periods);
                // Two take the place of one that is silent, to get past many stopped PEs quickly.
                wanted = if periods > 1 { wanted + 1 } else { wanted - 1 };
            }
        }
    }

    /// From now on the links only deliver this PE's goodbye, with pings every `ping_period`. If it
    /// `needs_taker`, calls go on until a PE that is staying has taken it.
    pub fn leave(&mut self, needs_taker: bool, ping_period: Duration) {
        self.is_goodbye_taken |= !needs_taker;
        self.next_ping = Deadline::after(ping_period);
        self.next_repair = Some(Deadline::now());
        // A PE that has left no longer judges others.
        self.grace = Duration::MAX;
        self.suspects.values_mut().for_each(|grace| *grace = Deadline::after(Duration::MAX));
    }

    /// Whether closing every link now would lose nothing.
    pub fn is_goodbye_delivered(&self) -> bool {
        let has_arrived =
            |link: &Link| link.outbox.is_empty() && link.connection.socket.is_drained();
        match self.is_goodbye_taken {
            true => self.links.iter().all(has_arrived),
            false => self.links.is_empty() && self.calls.is_empty() && self.next_repair.is_none(),
        }
    }
}
