//! What the PEs of one job share in one process: the thread that answers `farput status`, and the
//! profiles that are yet to be printed.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use farput_core::{PeerState, Wait};
use farput_os::descriptor::{self, Unforked};
use farput_os::thread::with_signals_blocked;
use farput_os::{PerProcess, machine};
use farput_rendezvous::{Liveness, Network};
use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::net::{self, SendFlags, Shutdown, SocketFlags};

use crate::profile::Profile;
use crate::recorder::Recorder;
use crate::{socket, survey};

const STACK_BYTES: usize = 512 << 10;

/// For how many seconds a caller may leave its answer unread.
const SLOWEST_READER: i64 = 5;

static JOBS: PerProcess<BTreeMap<u64, Shared>> = PerProcess::new();

struct Shared {
    /// How many PEs of the job are in this process.
    pes: usize,
    server: Option<Server>,
    profiles: Vec<Profile>,
}

/// A PE's part in its job's reports, from its start until it [leaves](Self::leave) or is dropped.
#[derive(Debug)]
pub struct Membership {
    recorder: Arc<Recorder>,
    process: u32,
    has_left: AtomicBool,
}

impl Membership {
    /// Makes the recorder of PE `pe` of `size`, and has `liveness` hand it to the core.
    pub fn join(
        (pe, size): (usize, usize),
        liveness: &Arc<Liveness>,
        network: &Network,
        backend: String,
        is_profiled: bool,
    ) -> Self {
        let (job, requests) = (network.job_number(), network.requests.clone());
        let recorder =
            Arc::new(Recorder::new((pe, size), job, backend, liveness, requests, is_profiled));
        liveness.set_observer(recorder.clone());
        with_signals_blocked(|| {
            recorder.enrol();
            let first = || {
                // A job that cannot be asked about is still better than none.
                let warn = |error: &io::Error| {
                    log::warn!("`farput status` will not find PE {pe}: {error}")
                };
                Shared {
                    pes: 0,
                    server: Server::start(job).inspect_err(warn).ok(),
                    profiles: Vec::new(),
                }
            };
            JOBS.lock().entry(job).or_insert_with(first).pes += 1;
        });
        Self { recorder, process: std::process::id(), has_left: AtomicBool::new(false) }
    }

    /// Brings the PEs' profiles to PE 0, so that the job prints one table. Each PE calls it once all
    /// are finishing.
    pub fn gather_profiles(&self) {
        let Some(liveness) = self.liveness.upgrade().filter(|_| self.counters.is_some()) else {
            return;
        };
        if self.pe == 0 {
            return with_signals_blocked(|| {
                let profiles = self.collect_profiles();
                JOBS.lock().entry(self.job).and_modify(|shared| shared.profiles.extend(profiles));
            });
        }
        let since = Instant::now();
        while !self.is_collected.load(Relaxed)
            && liveness.peer(0) == PeerState::Running
            && since.elapsed() < survey::PROFILE_PATIENCE
        {
            thread::sleep(Duration::from_millis(1) + since.elapsed() / 8);
        }
    }

    /// Takes this PE out of the reports. The last of its job in this process ends the thread, and
    /// prints the profiles that no other process has taken. Only the first call counts.
    pub fn leave(&self) {
        if self.process != std::process::id() || self.has_left.swap(true, Relaxed) {
            return;
        }
        let last = with_signals_blocked(|| {
            self.withdraw();
            let mut jobs = JOBS.lock();
            let shared = jobs.get_mut(&self.job)?;
            shared.profiles.extend(self.profile().filter(|_| !self.is_collected.load(Relaxed)));
            shared.pes -= 1;
            if shared.pes == 0 { jobs.remove(&self.job) } else { None }
        });
        let Some(Shared { server, profiles, .. }) = last else { return };
        drop(server);
        if let Some(profile) = Profile::sum(profiles).filter(|profile| !profile.is_empty()) {
            // One write, so that the tables of several processes do not mingle.
            let _ = io::stderr().write_all(format!("farput: {profile}\n").as_bytes());
        }
    }
}

impl Deref for Membership {
    type Target = Arc<Recorder>;

    fn deref(&self) -> &Arc<Recorder> {
        &self.recorder
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        self.leave();
    }
}

/// The thread that answers `farput status`. It sleeps until somebody calls. Dropping this ends it.
struct Server {
    listener: Arc<(Unforked, AtomicBool)>,
    thread: Option<JoinHandle<()>>,
}

impl Server {
    fn start(job: u64) -> io::Result<Self> {
        let listener = Arc::new((socket::listen(job)?, AtomicBool::new(false)));
        let shared = listener.clone();
        let builder = thread::Builder::new().name("farput-status".into()).stack_size(STACK_BYTES);
        let thread = farput_os::thread::spawn_with(builder, move || {
            let (listener, is_closed) = &*shared;
            while socket::await_event(listener, PollFlags::IN, None).is_ok()
                && !is_closed.load(Acquire)
            {
                if let Err(error) = answer(listener, job) {
                    log::debug!("`farput status` got no answer: {error}");
                    // The cause may be a lack of descriptors, which would come back at once.
                    thread::park_timeout(Duration::from_millis(100));
                }
            }
        })?;
        Ok(Self { listener, thread: Some(thread) })
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let (listener, is_closed) = &*self.listener;
        is_closed.store(true, Release);
        // This ends the thread's poll.
        let _ = net::shutdown(listener, Shutdown::Both);
        drop(self.thread.take().inspect(|thread| thread.thread().unpark()).map(JoinHandle::join));
    }
}

fn answer(listener: &Unforked, job: u64) -> io::Result<()> {
    let accept = || net::accept_with(listener, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK);
    let caller = Unforked::new(|| descriptor::open(accept))?;
    let Some(recorder) = survey::any_of(job).filter(|_| machine::is_this_users(&caller)) else {
        return Ok(());
    };
    let answer = postcard::to_extend(&recorder.status(), Vec::from(socket::VERSION));
    let answer = answer.expect("each type has a known length");
    let mut rest = &answer[..];
    while !rest.is_empty() {
        match net::send(&caller, rest, SendFlags::NOSIGNAL) {
            Err(Errno::AGAIN | Errno::INTR) => {
                socket::await_event(&caller, PollFlags::OUT, Some(SLOWEST_READER))?
            }
            sent => rest = &rest[sent?..],
        }
    }
    Ok(())
}
