//! The thread that learns what becomes of the other PEs.
//!
//! All news goes through the [`board`] that a group's PEs share. PEs write their own farewells
//! there. Deaths within the group come from [`neighbours`], and news of other groups from [`links`].
//! Each PE's monitor reads the board, passes it on, and tells its own PE's [`Liveness`].

mod board;
mod links;
mod neighbours;
mod reader;

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

pub(crate) use board::Board;
use board::Entry;
use farput_core::Wait;
use farput_os::descriptor;
use links::{Links, PING_PERIOD};
use neighbours::Neighbours;
use reader::Reader;
use rustix::buffer::spare_capacity;
use rustix::event::{Timespec, epoll};

use crate::call::{Call, Directory, FOR_NEWS, FOR_REQUEST};
use crate::deadline::{Deadline, TICK};
use crate::liveness::{Liveness, News};
use crate::request::Requests;
use crate::wire::frame::Record;
use crate::wire::{Arrival, Door, Poll, Socket};
use crate::{Error, Result, overseer};

/// How long the goodbye of a PE that has stopped listening may take to arrive by another way, before
/// that PE counts as dead. While the PEs first connect, none leaves unless the job has failed.
const GRACE_AT_START: Duration = Duration::from_millis(500);
const GRACE: Duration = Duration::from_secs(5);

/// How long a PE that leaves tries to deliver its goodbye to other groups, and how often it looks.
const LINGER: Duration = Duration::from_secs(3);
const LINGER_STEP: Duration = Duration::from_millis(5);

/// After news, a monitor rests for this long for each PE beyond the first few. Otherwise the end of
/// a job would wake each of its PEs once for every other.
const REST_PER_PE: Duration = Duration::from_micros(100);
const PES_WITHOUT_REST: usize = 8;
const LONGEST_REST: Duration = Duration::from_millis(100);

pub(crate) struct Monitor {
    directory: Arc<Directory>,
    liveness: Arc<Liveness>,
    reader: Reader,
    /// Holds only the board's bell, edge-triggered, so that each PE hears each ring.
    bell: OwnedFd,
    neighbours: Neighbours,
    /// `None` if the job is one group.
    links: Option<Links>,
    door: Door,
    requests: Requests,
    _presence: Socket,
    /// The PE that handed out the roster on this machine.
    host: usize,
    /// The job's name, until `farput run` has been told of a failure.
    overseen: Option<String>,
}

/// What a [`Monitor`] is made from.
pub(crate) struct Parts {
    pub directory: Arc<Directory>,
    pub liveness: Arc<Liveness>,
    pub requests: Requests,
    pub board: Board,
    /// Whether the leader ended before it could share the group's board, so that `board` is this
    /// PE's own. Its neighbours' goodbyes are then not on it.
    pub has_lost_leader: bool,
    pub door: Door,
    pub presence: Socket,
    pub host: usize,
    pub overseen: Option<String>,
}

impl Monitor {
    pub fn new(parts: Parts) -> io::Result<Self> {
        let Parts {
            directory,
            liveness,
            requests,
            board,
            has_lost_leader,
            door,
            presence,
            host,
            overseen,
        } = parts;
        let (roster, rank) = (&directory.roster, directory.rank);
        let bell = descriptor::open(|| epoll::create(epoll::CreateFlags::CLOEXEC))?;
        let on_each_ring = epoll::EventFlags::IN | epoll::EventFlags::ET;
        epoll::add(&bell, board.bell(), epoll::EventData::new_u64(0), on_each_ring)?;
        let mut ended = Vec::from_iter(has_lost_leader.then(|| roster.leader(rank)));
        let mut monitor = Self {
            reader: Reader::new(Arc::new(board), roster.pes.len()),
            neighbours: match has_lost_leader {
                true => Neighbours::default(),
                false => Neighbours::watch(roster, rank, &mut ended)?,
            },
            links: (roster.groups.len() > 1).then(|| Links::new(directory.clone(), GRACE_AT_START)),
            directory,
            liveness,
            bell,
            door,
            requests,
            _presence: presence,
            host,
            overseen,
        };
        monitor.add_ends(ended);
        monitor.pass_on();
        Ok(monitor)
    }

    pub fn board(&self) -> &Board {
        &self.reader.board
    }

    pub fn has_gone(&self, pe: usize) -> bool {
        self.reader.has_gone(pe)
    }

    /// Notes that `pe`, of another group, has refused a call.
    pub fn suspect(&mut self, pe: usize) {
        self.links.iter_mut().for_each(|links| links.suspect(pe));
    }

    /// A call for news that has not been answered yet.
    pub fn open_call(&self) -> Option<&Call> {
        self.links.as_ref()?.calls.first()
    }

    /// Waits for up to `limit`, for news or for `call`, and deals with the news. Adds to `others` the
    /// callers that have come for something else. An error leaves the monitor working.
    pub fn step(
        &mut self,
        mut limit: Duration,
        call: Option<&Call>,
        others: &mut Vec<Arrival>,
    ) -> Result<()> {
        let mut poll = Poll::default();
        poll.read([&self.bell]);
        self.door.add_to(&mut poll);
        limit = limit.min(self.neighbours.add_to(&mut poll));
        limit = self.links.iter().fold(limit, |limit, links| limit.min(links.add_to(&mut poll)));
        limit = call.iter().fold(limit, |limit, call| limit.min(call.add_to(&mut poll)));
        let ready = poll.wait(limit).map_err(Error::os("wait for the other PEs"))?;
        // The ring is taken before the board is read, so that a later one is not missed.
        if ready.has(&self.bell) {
            let events = &mut Vec::with_capacity(1);
            let _ = epoll::wait(&self.bell, spare_capacity(events), Some(&Timespec::default()));
        }
        self.reader.catch_up();
        let ended = self.neighbours.take_ended(&ready, &self.reader);
        self.add_ends(ended);

        let admitted = self.door.admit(&ready, others);
        let mut outcome = admitted.map_err(Error::os("admit the other PEs"));
        others.retain(|arrival| arrival.rank < self.directory.roster.pes.len());
        if let Some(links) = &mut self.links {
            links.receive(&ready, &mut self.reader);
            for arrival in others.extract_if(.., |arrival| arrival.body == FOR_NEWS) {
                links.add(arrival.rank, arrival.connection, false, &mut self.reader);
            }
            outcome = outcome.and(links.maintain(&mut self.reader));
        }
        self.pass_on();
        let requests = others.extract_if(.., |arrival| arrival.body.starts_with(FOR_REQUEST));
        requests.for_each(|request| self.requests.answer(request));
        outcome
    }

    /// These PEs of this group have ended. Those that have left no goodbye on the board have died.
    fn add_ends(&mut self, mut ended: Vec<usize>) {
        // During start-up, PEs give up when their host or their leader dies, and have no board yet
        // on which to say so. The leader comes first, since it gets the roster first.
        if !ended.is_empty() && !self.liveness.has_started() {
            let leader = self.directory.roster.leader(self.directory.rank);
            for cause in [self.host, leader] {
                ended.splice(..0, self.neighbours.ended_among(|pe| pe == cause));
            }
        }
        ended.into_iter().for_each(|pe| self.reader.add_death(pe));
    }

    /// The launcher and the peers hear of a failure before this PE's own threads do. Those may exit
    /// at once and without a goodbye, and their exit must not be taken for the cause.
    fn pass_on(&mut self) {
        if let Some((first, is_exit)) = self.first_fresh_failure() {
            self.overseen.take().inspect(|job| overseer::report_failure(job, first));
            if !is_exit {
                self.liveness.pass_on_failure(first);
                self.reader.catch_up();
            }
        }
        self.reader.ring_if_added();
        let records = std::mem::take(&mut self.reader.fresh);
        self.links.iter_mut().for_each(|links| links.send(&records, &self.reader));
        for Record { pe, news, .. } in records {
            // A PE whose peers count it as dead must end its own waits too.
            if pe != self.directory.rank || matches!(news, News::Died | News::NoteLost) {
                self.liveness.hear(pe, news);
            }
        }
    }

    /// If the fresh records tell of a failure: the PE to blame for it, and whether it is a request
    /// that all PEs exit.
    fn first_fresh_failure(&self) -> Option<(usize, bool)> {
        let of_peers =
            || self.reader.fresh.iter().filter(|record| record.pe != self.directory.rank);
        let (pe, cause, exit) = of_peers().find_map(|record| match record.news {
            News::Died => Some((record.pe, None, None)),
            News::Left { failed: true, cause, exit } => Some((record.pe, cause, exit)),
            _ => None,
        })?;
        let named = of_peers().filter(|record| record.pe == pe).find_map(|r| r.news.cause());
        let named = named.or(self.liveness.named_cause(pe)).or(cause);
        Some((self.liveness.first_failure().or(named).unwrap_or(pe), exit.is_some()))
    }

    /// Goes on in a thread of its own, until the PE [leaves](Liveness::leave).
    pub fn spawn(mut self) -> io::Result<()> {
        self.links.iter_mut().for_each(|links| links.grace = GRACE);
        let (board, liveness) = (self.reader.board.clone(), self.liveness.clone());
        let (pe, has_left) = (self.directory.rank, Arc::new(AtomicBool::new(false)));
        let is_told_to_stop = has_left.clone();
        let thread =
            farput_os::thread::spawn("farput-monitor", move || self.run(&is_told_to_stop))?;
        let (bell, mut last, mut number) = (board.clone(), Entry::START, 0);
        let announce = move |news| {
            number += 1;
            let Some(entry) = board.write(&Record { pe, number, news }) else { return };
            while let Err(next) = board.link(last, entry) {
                last = next;
            }
            board.ring();
        };
        let stop = move || {
            // Release: the thread then finds the goodbye on the board.
            has_left.store(true, Ordering::Release);
            bell.ring();
            thread.thread().unpark();
            let _ = thread.join();
        };
        liveness.connect(Box::new(announce), Box::new(stop));
        Ok(())
    }

    fn run(mut self, has_left: &AtomicBool) {
        let resting_pes = self.directory.roster.pes.len().saturating_sub(PES_WITHOUT_REST);
        let rest = (REST_PER_PE * resting_pes as u32).min(LONGEST_REST);
        let rest = self.directory.roster.group(self.directory.rank).stretch(rest);
        while !has_left.load(Ordering::Acquire) {
            let before = self.reader.count();
            self.step_despite_errors(Duration::MAX);
            if self.reader.count() > before && !rest.is_zero() {
                std::thread::park_timeout(rest);
            }
        }
        self.deliver_goodbye();
    }

    fn step_despite_errors(&mut self, limit: Duration) {
        if let Err(error) = self.step(limit, None, &mut Vec::new()) {
            log::warn!("PE {} {error}", self.directory.rank);
            // The likely cause is a lack of descriptors, which the program may yet free.
            std::thread::park_timeout(TICK);
        }
    }

    /// Other groups must learn that this PE left on purpose, or they would take it for dead.
    fn deliver_goodbye(&mut self) {
        let Some(links) = &mut self.links else { return };
        self.reader.catch_up();
        // A neighbour that is staying finds the goodbye on the board, and passes it on.
        let group = &self.directory.roster.group(self.directory.rank).pes;
        let is_last = group.iter().all(|pe| self.reader.has_gone(*pe));
        links.leave(is_last && !links.is_complete && !self.reader.is_job_ending(), PING_PERIOD / 8);
        self.pass_on();
        let linger = Deadline::after(LINGER);
        while !linger.has_passed() && !self.links.as_ref().is_some_and(Links::is_goodbye_delivered)
        {
            self.step_despite_errors(LINGER_STEP);
        }
    }
}
