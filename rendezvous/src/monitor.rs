//! The thread that listens to every peer. It sleeps until one speaks or its socket closes, which
//! the kernel sees to however the peer dies.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use farput_core::{PeerState, Wait};
use farput_os::descriptor;
use rustix::buffer::spare_capacity;
use rustix::event::{EventfdFlags, epoll, eventfd};

use crate::deadline::Deadline;
use crate::gather::{Links, Mailbox};
use crate::liveness::Departure;
use crate::overseer;
use crate::wire::frame::Frame;
use crate::wire::{Connection, Socket};

/// How long a PE that leaves waits for other machines to take its goodbye, which closing the
/// socket at once could lose.
const LINGER: Duration = Duration::from_secs(1);

/// The event that tells the thread to stop; the others are PE numbers.
const STOP: u64 = u64::MAX;

/// The sending side of each link.
#[derive(Clone)]
pub(crate) struct Sockets(Vec<Option<Arc<Socket>>>);

impl Links for Sockets {
    fn send(&self, pe: usize, part: &[u8], deadline: &Deadline) {
        if let Some(socket) = &self.0[pe] {
            let _ = socket.send(&Frame::Part(part.into()), deadline);
        }
    }
}

impl Sockets {
    fn say_goodbye(&self, Departure { state, cause, exit }: Departure) {
        let (failed, cause) = (state != PeerState::Finished, cause.map(|pe| pe as u32));
        let frame = match exit {
            Some(status) => Frame::Exit { status, cause },
            None => Frame::Goodbye { failed, cause },
        };
        self.tell_all(&frame);
    }

    fn tell_all(&self, frame: &Frame) {
        let deadline = &Deadline::after(LINGER);
        for socket in self.0.iter().flatten() {
            let _ = socket.send(frame, deadline);
        }
    }
}

struct Monitor {
    mailbox: Arc<Mailbox>,
    size: usize,
    links: BTreeMap<usize, Connection>,
    epoll: OwnedFd,
    stop: Arc<OwnedFd>,
    /// The job's name, until its launcher has been told of a failure.
    overseen: Option<String>,
}

/// Watches `links` until the PE leaves. A peer that has none has died.
pub(crate) fn watch(
    mailbox: &Arc<Mailbox>,
    links: Vec<Option<Connection>>,
    overseen: Option<String>,
) -> io::Result<Sockets> {
    let sockets = Sockets(links.iter().map(|link| Some(link.as_ref()?.socket.clone())).collect());
    let stop = Arc::new(descriptor::open(|| eventfd(0, EventfdFlags::CLOEXEC))?);
    let mut monitor = Monitor {
        mailbox: mailbox.clone(),
        size: links.len(),
        links: BTreeMap::new(),
        epoll: descriptor::open(|| epoll::create(epoll::CreateFlags::CLOEXEC))?,
        stop: stop.clone(),
        overseen,
    };
    monitor.listen_to(&stop, STOP)?;
    for (pe, link) in links.into_iter().enumerate().filter(|(pe, _)| *pe != mailbox.rank) {
        let Some(link) = link else {
            monitor.depart(pe, Departure::DIED);
            continue;
        };
        monitor.listen_to(&link.socket, pe as u64)?;
        monitor.links.insert(pe, link);
        // The handshake may have read past its own last frame.
        monitor.hear(pe);
    }
    let thread = farput_os::thread::spawn("farput-monitor", || monitor.run())?;
    let (hearers, peers) = (sockets.clone(), sockets.clone());
    let announce = move |notice| hearers.tell_all(&Frame::Notice(notice));
    let say_goodbye = move |departure| {
        peers.say_goodbye(departure);
        if rustix::io::retry_on_intr(|| rustix::io::write(&stop, &1_u64.to_ne_bytes())).is_ok() {
            let _ = thread.join();
        }
        peers.0.iter().flatten().for_each(|socket| socket.hang_up());
    };
    mailbox.liveness.connect(Box::new(announce), Box::new(say_goodbye));
    Ok(sockets)
}

impl Monitor {
    fn listen_to(&self, source: impl AsFd, event: u64) -> io::Result<()> {
        let event = epoll::EventData::new_u64(event);
        Ok(rustix::io::retry_on_intr(|| {
            epoll::add(&self.epoll, &source, event, epoll::EventFlags::IN)
        })?)
    }

    fn run(mut self) {
        let mut events = Vec::with_capacity(64);
        let mut leaving: Option<Deadline> = None;
        while leaving.as_ref().is_none_or(|linger| !linger.has_passed() && self.has_remote_links())
        {
            let limit = leaving.as_ref().and_then(|linger| linger.next_look().try_into().ok());
            // With descriptors that are valid, only a signal can interrupt this.
            let _ = epoll::wait(&self.epoll, spare_capacity(&mut events), limit.as_ref());
            for event in events.drain(..) {
                match event.data.u64() {
                    STOP => {
                        let _ = epoll::delete(&self.epoll, &self.stop);
                        leaving = Some(Deadline::after(LINGER));
                    }
                    pe => self.hear(pe as usize),
                }
            }
        }
    }

    fn has_remote_links(&self) -> bool {
        self.links.values().any(|link| link.socket.is_tcp)
    }

    fn hear(&mut self, pe: usize) {
        let Some(link) = self.links.get_mut(&pe) else { return };
        let known = |cause: Option<u32>| cause.map(|pe| pe as usize).filter(|pe| *pe < self.size);
        let departure = loop {
            match link.receive() {
                Ok(None) => return,
                Ok(Some(Frame::Part(part))) => self.mailbox.deliver(pe, part),
                Ok(Some(Frame::Notice(notice))) if notice.pe() < self.size => {
                    self.mailbox.hear(pe, notice);
                }
                Ok(Some(Frame::Goodbye { failed, cause })) => {
                    let state = if failed { PeerState::Failed } else { PeerState::Finished };
                    break Some(Departure { state, cause: known(cause), exit: None });
                }
                Ok(Some(Frame::Exit { status, cause })) => {
                    let (cause, exit) = (known(cause), Some(status));
                    break Some(Departure { state: PeerState::Failed, cause, exit });
                }
                // A peer on another machine hangs up to say that it has taken this PE's goodbye.
                _ if !self.mailbox.liveness.is_member() => break None,
                lost => {
                    log::warn!("PE {} lost PE {pe}: {lost:?}", self.mailbox.rank);
                    break Some(Departure::DIED);
                }
            }
        };
        let _ = epoll::delete(&self.epoll, &link.socket);
        if link.socket.is_tcp {
            link.socket.hang_up();
        }
        self.links.remove(&pe);
        if let Some(departure) = departure {
            self.depart(pe, departure);
        }
    }

    /// The launcher and the peers hear of the first failure before this PE's own threads do. Those
    /// may exit at once and without a goodbye, and their exit must not be taken for the cause.
    fn depart(&mut self, pe: usize, departure: Departure) {
        let liveness = &self.mailbox.liveness;
        if departure.state == PeerState::Failed {
            let named = liveness.named_cause(pe).or(departure.cause);
            let first = liveness.first_failure().or(named).unwrap_or(pe);
            if let Some(job) = self.overseen.take() {
                overseer::report_failure(&job, first);
            }
            if departure.exit.is_none() {
                liveness.pass_on_failure(first);
            }
        }
        self.mailbox.depart(pe, departure);
    }
}
