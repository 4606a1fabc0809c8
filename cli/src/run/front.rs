//! The process that the user started. It passes signals on to the supervisor, through a pipe whose
//! closing says that the front has been killed.

use std::io::{PipeReader, Read, Write};
use std::process::ExitCode;

use anyhow::{Context, Result};
use nix::sys::signal::{self, SigHandler, SigSet, SigmaskHow, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::{ForkResult, fork};

use super::family;

const FORWARDED: [Signal; 5] =
    [Signal::SIGHUP, Signal::SIGINT, Signal::SIGTERM, Signal::SIGUSR1, Signal::SIGUSR2];

/// The supervisor's link to the front.
pub struct Link {
    pub pipe: PipeReader,
    /// Readable when a child has ended.
    pub endings: SignalFd,
    /// The signal mask that the user gave, which the PEs get back.
    pub mask: SigSet,
}

/// A signal that the front received.
pub struct Received {
    pub signal: Signal,
    /// The terminal signals the whole process group, so such a signal must not be forwarded.
    pub from_terminal: bool,
}

impl Link {
    /// The next signal, or `None` if the front has been killed.
    pub fn take(&mut self) -> Option<Received> {
        let mut message = [0; 2];
        self.pipe.read_exact(&mut message).ok()?;
        let signal = Signal::try_from(i32::from(message[0])).ok()?;
        Some(Received { signal, from_terminal: message[1] != 0 })
    }
}

/// A signal from `signals`, unless none is there or the read is interrupted.
pub fn next_signal(signals: &SignalFd) -> nix::Result<Option<libc::signalfd_siginfo>> {
    match signals.read_signal() {
        Err(nix::Error::EINTR) => Ok(None),
        read => read,
    }
}

/// Whether the user has `signal` ignored, as `nohup` does.
fn is_ignored(signal: Signal) -> bool {
    let mut action = std::mem::MaybeUninit::<libc::sigaction>::zeroed();
    // SAFETY: with no new action this only fills in `action`, for which zeros are valid too.
    unsafe {
        libc::sigaction(signal as i32, std::ptr::null(), action.as_mut_ptr());
        action.assume_init().sa_sigaction == libc::SIG_IGN
    }
}

/// Runs `supervise` in a child, and gives its status.
pub fn run(supervise: impl FnOnce(Link) -> Result<ExitCode>) -> Result<ExitCode> {
    // SAFETY: no handler is installed. Were the signal ignored, children would leave no status.
    unsafe { signal::signal(Signal::SIGCHLD, SigHandler::SigDfl) }?;
    let mut taken: SigSet = FORWARDED.into_iter().filter(|signal| !is_ignored(*signal)).collect();
    taken.add(Signal::SIGCHLD);
    // This asks for a report, also of a job that a script has started with `&`, which ignores it.
    taken.add(Signal::SIGQUIT);
    let mask = taken.thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
    let signals = SignalFd::with_flags(&taken, SfdFlags::SFD_CLOEXEC)?;
    let (pipe, mut to_supervisor) = std::io::pipe()?;
    // A shell that ran this command with `exec` may have left it children that are not the job's.
    let strangers = family::children();
    family::adopt_orphans()?;

    // SAFETY: this process has one thread.
    let supervisor = match unsafe { fork() }.context("could not start a process")? {
        ForkResult::Parent { child } => child.as_raw(),
        ForkResult::Child => {
            drop((to_supervisor, signals));
            let flags = SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK;
            let endings = SignalFd::with_flags(&Signal::SIGCHLD.into(), flags)?;
            return supervise(Link { pipe, endings, mask });
        }
    };
    loop {
        let Some(info) = next_signal(&signals)? else { continue };
        if info.ssi_signo != Signal::SIGCHLD as u32 {
            // SIGHUP also comes from the kernel, but only the session's leader gets it, so it is
            // forwarded.
            let typed = info.ssi_code == libc::SI_KERNEL && info.ssi_signo != Signal::SIGHUP as u32;
            let _ = to_supervisor.write_all(&[info.ssi_signo as u8, typed.into()]);
        }
        let mut ended = std::iter::from_fn(family::reap);
        if let Some((_, status)) = ended.find(|(pid, _)| pid.as_raw_pid() == supervisor) {
            family::kill_all(&strangers);
            return Ok(family::code(status).into());
        }
    }
}
