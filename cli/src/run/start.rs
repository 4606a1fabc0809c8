//! How one PE's process is set up.

use std::ffi::OsStr;
use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use anyhow::Result;
use nix::sys::signal::{SigHandler, SigSet, signal};
use rustix::process::{self, Resource, Rlimit, Signal};
use rustix::thread::{CpuSet, sched_setaffinity};

use super::options::Options;
use crate::output::say;

/// The settings that a PE never inherits from the user.
pub const OWN_VARIABLES: [&str; 4] =
    ["FARPUT_RANK", "FARPUT_SIZE", "FARPUT_JOB", "FARPUT_ROOT_ADDRESS"];

/// The cores of each PE, or none if they are not to be bound.
pub fn core_shares(options: &Options) -> Result<Vec<CpuSet>> {
    if !options.bind && options.cores.is_none() {
        return Ok(Vec::new());
    }
    let cores = &farput_bench::launch::usable_cores(options.cores.as_deref())?;
    let set_of = |pe| {
        let mut set = CpuSet::new();
        share(cores, pe, options.pes).iter().for_each(|core| set.set(*core));
        set
    };
    Ok((0..options.pes).map(set_of).collect())
}

/// An equal share of `cores` for `pe`. If there are more PEs than cores, they take one each in
/// turn.
fn share(cores: &[usize], pe: usize, pes: usize) -> &[usize] {
    let pes = pes.min(cores.len());
    let pe = pe % pes;
    &cores[pe * cores.len() / pes..(pe + 1) * cores.len() / pes]
}

/// The command that starts `pe`.
pub fn command(options: &Options, job: &str, pe: usize) -> Command {
    let mut command = Command::new(&options.program[0]);
    command.args(&options.program[1..]);
    let [rank, size, name, root] = OWN_VARIABLES;
    command.env(rank, pe.to_string()).env(size, options.pes.to_string());
    command.env(name, job).env_remove(root);
    command.envs(options.backend.map(|backend| ("FARPUT_BACKEND", backend.to_string())));
    if pe != 0 {
        command.stdin(Stdio::null());
    }
    if options.label {
        command.stdout(Stdio::piped()).stderr(Stdio::piped());
    }
    command
}

/// Starts a child of the supervisor. It restores the user's signal `mask` and limit on
/// `open_files`, which the launcher has changed for itself.
pub fn spawn(
    mut command: Command,
    cores: Option<CpuSet>,
    mask: SigSet,
    open_files: Rlimit,
) -> io::Result<Child> {
    let supervisor = process::getpid();
    let prepare = move || {
        // This ends the PE if the front and the supervisor are killed together.
        process::set_parent_process_death_signal(Some(Signal::KILL))?;
        if process::getppid() != Some(supervisor) {
            return Err(io::ErrorKind::Interrupted.into());
        }
        process::setrlimit(Resource::Nofile, open_files)?;
        cores.map_or(Ok(()), |cores| sched_setaffinity(None, &cores))?;
        // A terminal sends Ctrl-\ to the PEs too, and they must live to say what they wait for.
        // SAFETY: no handler is installed.
        unsafe { signal(nix::sys::signal::SIGQUIT, SigHandler::SigIgn) }?;
        Ok(mask.thread_set_mask()?)
    };
    // SAFETY: `prepare` makes only system calls, and neither allocates nor locks.
    unsafe { command.pre_exec(prepare) }.spawn()
}

/// Says that `program` could not be run, and gives the status that a shell would.
pub fn refuse(program: &OsStr, error: &io::Error) -> u8 {
    say(format_args!("could not run {program:?}: {error}"));
    if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 }
}

#[test]
fn cores_are_shared_evenly_or_in_turn() {
    let shares = |cores: &[usize], pes| -> Vec<Vec<usize>> {
        (0..pes).map(|pe| share(cores, pe, pes).to_vec()).collect()
    };
    assert_eq!(shares(&[0, 1, 4, 5, 6], 2), [vec![0, 1], vec![4, 5, 6]]);
    assert_eq!(shares(&[2, 3], 3), [[2], [3], [2]]);
}
