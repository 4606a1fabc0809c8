//! `farput run`.
//!
//! It is two processes, so that whichever is killed, the other ends the job: the *front*, which
//! the user started and which takes signals, and its child the *supervisor*, which starts the PEs.

mod family;
mod front;
mod mpirun;
mod options;
mod start;
mod supervisor;

use std::process::ExitCode;

use anyhow::Result;
use farput::command;
pub use options::{Options, accept_np, pe_count, time_limit};

use crate::output::say;

/// Runs the job. It forks, so the process must have no other thread.
pub fn run(options: &Options) -> Result<ExitCode> {
    if options.as_rank {
        return mpirun::become_program(options, &start::core_shares(options)?);
    }
    // A wrong setting is reported once here, and not by every PE.
    let mut replaced = start::OWN_VARIABLES.to_vec();
    replaced.extend(options.backend.map(|_| "FARPUT_BACKEND"));
    for name in command::check_settings(&replaced)? {
        say(format_args!("{name:?} is not a setting: `farput info` lists them"));
    }
    let shares = start::core_shares(options)?;
    let mpirun = mpirun::is_wanted(options).then(|| mpirun::launcher(options)).transpose()?;
    front::run(|link| supervisor::supervise(options, &shares, mpirun, link))
}
