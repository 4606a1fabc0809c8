//! Starting PEs as processes, for the benchmarks and for the `farput` command's other parts.

use std::io;
use std::process::Command;

use anyhow::{Context as _, Result, bail};
use rustix::thread::{CpuSet, sched_getaffinity};

/// A list of cores. The alias makes clap parse the whole list as one value.
pub type Cores = Vec<usize>;

/// The cores that were `asked` for, or else all that this thread may use.
pub fn usable_cores(asked: Option<&[usize]>) -> Result<Cores> {
    let set = sched_getaffinity(None).context("finding the allowed cores")?;
    let allowed: Cores = (0..CpuSet::MAX_CPU).filter(|&core| set.is_set(core)).collect();
    let Some(asked) = asked else { return Ok(allowed) };
    if let Some(core) = asked.iter().find(|core| !allowed.contains(core)) {
        bail!("--cores names core {core}, but this process may use only {allowed:?}");
    }
    Ok(asked.into())
}

/// The command `farput run -n PES OPTIONS... farput`, where `farput` is the running executable.
/// Arguments that the caller adds go to each PE.
pub fn run_own_executable(pes: usize, options: &[&str]) -> io::Result<Command> {
    let farput = std::env::current_exe()?;
    let mut command = Command::new(&farput);
    command.args(["run", "-n", &pes.to_string()]).args(options).arg(farput);
    Ok(command)
}
