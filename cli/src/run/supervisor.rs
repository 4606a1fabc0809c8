//! The PEs' parent: starts them, reports the first failure, and leaves none behind.

use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::{ExitCode, ExitStatus};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::Result;
use farput::command::Overseer;
use nix::sys::signal::{Signal, kill};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::Pid;
use rustix::thread::CpuSet;

use super::front::{Link, Taken};
use super::{Options, family, label, start};
use crate::say;

/// From asking the PEs to stop until killing them.
const LAST_WORDS: Duration = Duration::from_secs(2);

/// How long a PE's own children, such as a `tee`, may outlive the job.
const STRAGGLERS: Duration = Duration::from_millis(200);

/// A signal that comes again sooner is an echo: `timeout`, for one, sends each twice.
const ECHO: Duration = Duration::from_millis(500);

struct Pe {
    pid: Pid,
    status: Option<ExitStatus>,
}

struct Job {
    pes: Vec<Pe>,
    overseer: Overseer,
    grace: Duration,
    /// The first PE to end badly.
    first_failed: Option<usize>,
    /// The status of the failure that was reported.
    verdict: Option<u8>,
    /// The signal that the remaining PEs get next, and when.
    due: Option<(Signal, Instant)>,
    interrupted: Option<Instant>,
}

pub fn supervise(options: &Options, shares: &[CpuSet], mut link: Link) -> Result<ExitCode> {
    family::adopt_orphans()?;
    let mut job = Job {
        pes: Vec::new(),
        overseer: Overseer::new()?,
        grace: options.grace,
        first_failed: None,
        verdict: None,
        due: None,
        interrupted: None,
    };
    let outcome = match job.start(options, shares, &link) {
        Ok(relays) => job.watch(&mut link).and_then(|()| finish(relays)),
        Err(error) => {
            job.verdict = Some(start::refuse(&options.program[0], &error));
            Ok(())
        }
    };
    family::kill_all(&[]);
    job.verdict.map_or(outcome.map(|()| ExitCode::SUCCESS), |code| Ok(code.into()))
}

type Relays = Vec<JoinHandle<io::Result<()>>>;

/// Ends what the PEs left running, and passes on the last of their output.
fn finish(relays: Relays) -> Result<()> {
    let ended = Instant::now();
    while family::has_children() && ended.elapsed() < STRAGGLERS {
        std::thread::sleep(STRAGGLERS / 40);
    }
    family::kill_all(&[]);
    let copied: Vec<_> = relays.into_iter().filter_map(|relay| relay.join().ok()).collect();
    Ok(copied.into_iter().collect::<io::Result<()>>()?)
}

impl Job {
    fn start(&mut self, options: &Options, shares: &[CpuSet], link: &Link) -> io::Result<Relays> {
        let mut relays = Vec::new();
        for pe in 0..options.pes {
            let cores = shares.get(pe).copied();
            let mut child =
                start::command(options, self.overseer.job(), pe, cores, link.mask).spawn()?;
            self.pes.push(Pe { pid: Pid::from_child(&child), status: None });
            relays.extend(label::relay(pe, &mut child)?);
        }
        Ok(relays)
    }

    fn running(&self) -> impl Iterator<Item = &Pe> {
        self.pes.iter().filter(|pe| pe.status.is_none())
    }

    fn watch(&mut self, link: &mut Link) -> Result<()> {
        while self.running().next().is_some() {
            let left = self.due.map(|(_, at)| at.saturating_duration_since(Instant::now()));
            let mut news =
                [PollFd::new(&link.pipe, PollFlags::IN), PollFd::new(&link.endings, PollFlags::IN)];
            let left = left.and_then(|left| left.try_into().ok());
            rustix::io::retry_on_intr(|| poll(&mut news, left.as_ref()))?;
            if !news[0].revents().is_empty() {
                // With the front gone there is nobody to tell.
                self.forward(link.take().ok_or(io::Error::from(io::ErrorKind::BrokenPipe))?);
            }
            link.endings.read_signal()?;
            while let Some((pid, status)) = family::reap() {
                self.note_end(pid, status)?;
            }
            self.judge(false);
            if let Some((signal, _)) = self.due.filter(|(_, at)| *at <= Instant::now()) {
                self.stop_the_rest(signal);
            }
        }
        Ok(())
    }

    fn signal_all(&self, signal: Signal) {
        for pe in self.running() {
            let _ = kill(nix::unistd::Pid::from_raw(pe.pid.as_raw_pid()), signal);
        }
    }

    /// PEs may take their time over one request to stop, but a second kills them.
    fn forward(&mut self, Taken { signal, from_terminal }: Taken) {
        let asks_to_stop = matches!(signal, Signal::SIGINT | Signal::SIGTERM);
        if asks_to_stop && self.interrupted.get_or_insert_with(Instant::now).elapsed() > ECHO {
            self.signal_all(Signal::SIGKILL);
        } else if !from_terminal {
            self.signal_all(signal);
        }
    }

    fn note_end(&mut self, pid: Pid, status: ExitStatus) -> io::Result<()> {
        let is_it = |pe: &Pe| pe.pid == pid && pe.status.is_none();
        let Some(pe) = self.pes.iter().position(is_it) else { return Ok(()) };
        self.pes[pe].status = Some(status);
        if !status.success() && self.first_failed.is_none() {
            self.first_failed = Some(pe);
            self.due = Instant::now().checked_add(self.grace).map(|at| (Signal::SIGTERM, at));
        }
        self.overseer.note_end(pe)
    }

    /// Reports the first failure. Its peers can exit before the PE that failed does, so their
    /// word on it counts for more than the order of exits, and is waited for unless `now`.
    fn judge(&mut self, now: bool) {
        let (None, Some(first)) = (self.verdict, self.first_failed) else { return };
        let blamed = self.overseer.first_failure().filter(|pe| *pe < self.pes.len());
        let pe = match blamed.map(|pe| (pe, self.pes[pe].status)) {
            Some((_, None)) if !now => return,
            Some((pe, Some(status))) if !status.success() => pe,
            Some((pe, Some(_))) => {
                say(format_args!("PE {pe} exited while the others still needed it"));
                first
            }
            _ => first,
        };
        let Pe { pid, status: Some(status) } = self.pes[pe] else { return };
        say(format_args!("PE {pe} (process {pid}) {}", describe(status)));
        self.verdict = Some(family::code(status));
    }

    fn stop_the_rest(&mut self, signal: Signal) {
        self.judge(true);
        let is_first_call = signal == Signal::SIGTERM;
        if is_first_call && self.running().next().is_some() {
            say("stopping the other PEs (--grace gives them longer)");
        }
        self.signal_all(signal);
        self.due = is_first_call.then(|| (Signal::SIGKILL, Instant::now() + LAST_WORDS));
    }
}

fn describe(status: ExitStatus) -> String {
    match status.signal().map(|number| (number, Signal::try_from(number))) {
        Some((_, Ok(signal))) => format!("was killed by {signal}"),
        Some((number, Err(_))) => format!("was killed by signal {number}"),
        None => format!("exited with status {}", family::code(status)),
    }
}
