//! The PEs' parent: starts them, reports the first failure, and leaves none behind. Over MPI its
//! one child is `mpirun`, which does the first two itself.

use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitCode, ExitStatus};
use std::sync::mpsc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::Result;
use farput::command::Overseer;
use nix::sys::signal::{Signal, kill};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Pid, Resource, Rlimit, getrlimit};
use rustix::thread::CpuSet;

use super::front::{Link, Received, next_signal};
use super::options::Options;
use super::{family, start};
use crate::output::{self, say};

/// How long a PE has between SIGTERM and SIGKILL.
const TIME_TO_EXIT: Duration = Duration::from_secs(2);

/// How long the report of `--timeout` may take before the job is stopped without it.
const TIME_TO_REPORT: Duration = Duration::from_secs(30);

/// How long a PE's own children, such as a `tee`, may outlive a job that has failed.
const CHILDREN_GRACE: Duration = Duration::from_millis(200);

/// How often the launcher polls for events that raise no signal, such as the end of a PE's output.
const TICK: Duration = Duration::from_millis(5);

/// The descriptors that the supervisor needs beside the pipes of `--label`.
const OWN_DESCRIPTORS: usize = 8;

/// A signal that repeats within this time counts once, since `timeout` and others send each twice.
const REPEAT_WINDOW: Duration = Duration::from_millis(500);

/// The exit status after `--timeout`, as that of the `timeout` command.
const TIMED_OUT: u8 = 124;

struct Pe {
    pid: Pid,
    status: Option<ExitStatus>,
    /// Once the job has failed, the next signal to send to this PE, and when to send it.
    due: Option<(Signal, Instant)>,
}

struct Job {
    pes: Vec<Pe>,
    overseer: Overseer,
    /// Whether `pes` holds `mpirun` in place of the PEs.
    is_over_mpi: bool,
    grace: Duration,
    /// The `--timeout`, and when it is over, until it has been acted on.
    deadline: Option<(Duration, Instant)>,
    /// The first PE to end badly.
    first_failed: Option<usize>,
    /// The status of the failure that was reported.
    exit_status: Option<u8>,
    has_stopped_any: bool,
    has_timed_out: bool,
    interrupted: Option<Instant>,
}

pub fn supervise(
    options: &Options,
    shares: &[CpuSet],
    mpirun: Option<Command>,
    mut link: Link,
) -> Result<ExitCode> {
    family::adopt_orphans()?;
    let open_files = getrlimit(Resource::Nofile);
    let pipes = if options.label { 2 * options.pes } else { 0 };
    farput_os::descriptor::make_room(pipes + OWN_DESCRIPTORS)?;
    let mut job = Job {
        pes: Vec::new(),
        overseer: Overseer::new(&farput::command::outer_tags())?,
        is_over_mpi: mpirun.is_some(),
        grace: options.grace,
        deadline: options
            .timeout
            .filter(|limit| !limit.is_zero())
            .and_then(|limit| Some((limit, Instant::now().checked_add(limit)?))),
        first_failed: None,
        exit_status: None,
        has_stopped_any: false,
        has_timed_out: false,
        interrupted: None,
    };
    let outcome = match job.start(options, shares, mpirun, &link, open_files) {
        Ok(relays) => job.watch(&mut link).and_then(|()| job.finish(relays, &mut link)),
        Err(error) => {
            let program = if job.is_over_mpi { &options.mpirun } else { &options.program[0] };
            job.exit_status = Some(start::refuse(program, &error));
            Ok(())
        }
    };
    family::kill_all(&[]);
    job.exit_status.map_or(outcome.map(|()| ExitCode::SUCCESS), |code| Ok(code.into()))
}

type Relays = Vec<JoinHandle<io::Result<()>>>;

/// Waits for up to `limit` for a child to end or a signal to come, and gives that signal.
fn wait_for_event(link: &mut Link, limit: Option<Duration>) -> Result<Option<Received>> {
    let mut news =
        [PollFd::new(&link.pipe, PollFlags::IN), PollFd::new(&link.endings, PollFlags::IN)];
    let limit = limit.and_then(|limit| limit.try_into().ok());
    rustix::io::retry_on_intr(|| poll(&mut news, limit.as_ref()))?;
    let has_signal = !news[0].revents().is_empty();
    next_signal(&link.endings)?;
    // If the front has been killed, the job ends with an error that is not printed.
    let take = || link.take().ok_or(io::Error::from(io::ErrorKind::BrokenPipe));
    Ok(has_signal.then(take).transpose()?)
}

impl Job {
    fn start(
        &mut self,
        options: &Options,
        shares: &[CpuSet],
        mpirun: Option<Command>,
        link: &Link,
        open_files: Rlimit,
    ) -> io::Result<Relays> {
        let mut relays = Vec::new();
        let own = 0..if self.is_over_mpi { 0 } else { options.pes };
        let own = own
            .map(|pe| (start::command(options, self.overseer.job(), pe), shares.get(pe).copied()));
        for (pe, (command, cores)) in own.chain(mpirun.map(|mpirun| (mpirun, None))).enumerate() {
            let mut child = start::spawn(command, cores, link.mask, open_files)?;
            self.pes.push(Pe { pid: Pid::from_child(&child), status: None, due: None });
            relays.extend(output::relay_labelled(pe, &mut child)?);
        }
        Ok(relays)
    }

    fn running(&self) -> impl Iterator<Item = &Pe> {
        self.pes.iter().filter(|pe| pe.status.is_none())
    }

    fn watch(&mut self, link: &mut Link) -> Result<()> {
        while self.running().next().is_some() {
            let next = self.running().filter_map(|pe| pe.due).map(|(_, at)| at);
            let next = next.chain(self.deadline.map(|(_, at)| at)).min();
            let left = next.map(|at| at.saturating_duration_since(Instant::now()));
            if let Some(taken) = wait_for_event(link, left)? {
                self.forward(taken);
            }
            while let Some((pid, status)) = family::reap() {
                self.note_end(pid, status)?;
            }
            self.report_failure(false);
            if self.running().next().is_some() {
                self.time_out_if_due();
            }
            (0..self.pes.len()).for_each(|pe| self.stop_if_due(pe));
        }
        Ok(())
    }

    /// Ends what the PEs left running, once it has had its time, and passes on the last of their
    /// output. A request to stop cuts both short.
    fn finish(&mut self, relays: Relays, link: &mut Link) -> Result<()> {
        let ended = Instant::now();
        let allowed = if self.first_failed.is_none() { self.grace } else { CHILDREN_GRACE };
        while family::has_children() || !relays.iter().all(JoinHandle::is_finished) {
            self.time_out_if_due();
            if ended.elapsed() >= allowed || self.has_timed_out {
                family::kill_all(&[]);
            }
            if self.has_timed_out && ended.elapsed() >= TIME_TO_EXIT {
                return Ok(());
            }
            if let Some(Received { signal, .. }) = wait_for_event(link, Some(TICK))?
                && !matches!(signal, Signal::SIGUSR1 | Signal::SIGUSR2)
                && self.interrupted.is_none_or(|first| first.elapsed() > REPEAT_WINDOW)
            {
                self.exit_status.get_or_insert(128 + signal as u8);
                return Ok(());
            }
        }
        let copied: Vec<_> = relays.into_iter().filter_map(|relay| relay.join().ok()).collect();
        Ok(copied.into_iter().collect::<io::Result<()>>()?)
    }

    fn signal_all(&self, signal: Signal) {
        for pe in self.running() {
            let _ = kill(nix::unistd::Pid::from_raw(pe.pid.as_raw_pid()), signal);
        }
    }

    /// PEs may take their time over one request to stop, but a second kills them.
    fn forward(&mut self, Received { signal, from_terminal }: Received) {
        if signal == Signal::SIGQUIT {
            report_status();
        }
        let asks_to_stop = matches!(signal, Signal::SIGINT | Signal::SIGTERM);
        if asks_to_stop
            && self.interrupted.get_or_insert_with(Instant::now).elapsed() > REPEAT_WINDOW
        {
            self.signal_all(Signal::SIGKILL);
        } else if !from_terminal {
            self.signal_all(signal);
        }
    }

    /// Once `--timeout` has passed, says what the PEs are waiting for, and has them stopped.
    fn time_out_if_due(&mut self) {
        let Some((limit, _)) = self.deadline.take_if(|(_, at)| Instant::now() >= *at) else {
            return;
        };
        // What holds the job up may be the reader of its output, and then this cannot be printed.
        let (printed, on_printed) = mpsc::channel::<()>();
        let _ = farput_os::thread::spawn("farput-report", move || {
            say(format_args!("the job has not ended within {limit:?}, so it is being stopped"));
            report_status();
            drop(printed);
        });
        let _ = on_printed.recv_timeout(TIME_TO_REPORT);
        self.exit_status.get_or_insert(TIMED_OUT);
        (self.has_timed_out, self.has_stopped_any) = (true, true);
        self.pes.iter_mut().for_each(|pe| pe.due = Some((Signal::SIGTERM, Instant::now())));
    }

    fn note_end(&mut self, pid: Pid, status: ExitStatus) -> io::Result<()> {
        let is_it = |pe: &Pe| pe.pid == pid && pe.status.is_none();
        let Some(pe) = self.pes.iter().position(is_it) else { return Ok(()) };
        self.pes[pe].status = Some(status);
        if !status.success() && self.first_failed.is_none() {
            self.first_failed = Some(pe);
            let due = Instant::now().checked_add(self.grace).map(|at| (Signal::SIGTERM, at));
            self.pes.iter_mut().filter(|_| !self.has_timed_out).for_each(|pe| pe.due = due);
        }
        self.overseer.note_end(pe)
    }

    /// Reports the first failure. The PE that failed can exit after its peers do, so the PE that
    /// they name takes precedence over the order of exits. Unless `now`, this waits for that PE to
    /// exit.
    fn report_failure(&mut self, now: bool) {
        let (None, Some(first)) = (self.exit_status, self.first_failed) else { return };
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
        let Pe { pid, status: Some(status), .. } = self.pes[pe] else { return };
        if !self.is_over_mpi {
            say(format_args!("PE {pe} (process {pid}) {}", describe(status)));
        }
        self.exit_status = Some(family::code(status));
    }

    fn stop_if_due(&mut self, pe: usize) {
        let Pe { pid, status: None, due: Some((signal, at)) } = self.pes[pe] else { return };
        let now = Instant::now();
        if now < at {
            return;
        }
        // A PE may have asked for more time, as one does that is still flushing its output.
        if self.overseer.has_reprieve(pe) && !self.has_timed_out {
            self.pes[pe].due = Some((signal, now + TIME_TO_EXIT));
            return;
        }
        let _ = kill(nix::unistd::Pid::from_raw(pid.as_raw_pid()), signal);
        self.pes[pe].due =
            (signal == Signal::SIGTERM).then(|| (Signal::SIGKILL, now + TIME_TO_EXIT));
        if !std::mem::replace(&mut self.has_stopped_any, true) {
            self.report_failure(true);
            say("stopping the other PEs (--grace gives them longer)");
        }
    }
}

/// Shows what the PEs are waiting for.
fn report_status() {
    match farput::status::of_process(std::process::id()) {
        Ok(jobs) => say(crate::status::show(&jobs)),
        Err(error) => say(format_args!("there is no report: {error}")),
    }
}

fn describe(status: ExitStatus) -> String {
    match status.signal().map(|number| (number, Signal::try_from(number))) {
        Some((_, Ok(signal))) => format!("was killed by {signal}"),
        Some((number, Err(_))) => format!("was killed by signal {number}"),
        None => format!("exited with status {}", family::code(status)),
    }
}
