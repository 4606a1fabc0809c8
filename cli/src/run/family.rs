//! This process's descendants. As their subreaper it inherits every orphan among them.

use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use rustix::io::retry_on_intr;
use rustix::process::{self, Pid, Signal, WaitOptions};

pub fn adopt_orphans() -> io::Result<()> {
    Ok(process::set_child_subreaper(Some(process::getpid()))?)
}

/// A child that has ended, if there is one.
pub fn reap() -> Option<(Pid, ExitStatus)> {
    let (pid, status) = retry_on_intr(|| process::wait(WaitOptions::NOHANG)).ok()??;
    Some((pid, ExitStatus::from_raw(status.as_raw())))
}

/// Whether any child is still running. Those that have ended are forgotten.
pub fn has_children() -> bool {
    while reap().is_some() {}
    retry_on_intr(|| process::wait(WaitOptions::NOHANG)).is_ok()
}

pub fn children() -> Vec<Pid> {
    if !has_children() {
        return Vec::new();
    }
    let me = std::process::id();
    let child = |entry: std::fs::DirEntry| {
        let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
        (farput_os::machine::parent_of(pid.as_raw_pid() as u32)? == me).then_some(pid)
    };
    std::fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(child).collect()
}

/// Kills every descendant but the `spared` children, a generation at a time.
pub fn kill_all(spared: &[Pid]) {
    loop {
        let mut killed = children();
        killed.retain(|pid| {
            !spared.contains(pid) && process::kill_process(*pid, Signal::KILL).is_ok()
        });
        if killed.is_empty() {
            return;
        }
        for pid in killed {
            let _ = retry_on_intr(|| process::waitpid(Some(pid), WaitOptions::empty()));
        }
    }
}

/// The status as a shell reports it.
pub fn code(status: ExitStatus) -> u8 {
    status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8
}
