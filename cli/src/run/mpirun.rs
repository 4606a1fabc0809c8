//! `farput run --backend ro-mpi`, which has MPI's own launcher start the PEs.
//!
//! `mpirun` reads a program's arguments as its own where they are `:` or `--mca`, and each library
//! binds in its own way. So `mpirun` starts this command again, with each of the program's words
//! escaped by a prefix. That process binds itself, removes the prefixes, and executes the program.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result};
use farput::Backend;
use rustix::process::{Signal, geteuid, set_parent_process_death_signal};
use rustix::thread::{CpuSet, sched_setaffinity};

use super::options::Options;
use super::start;

/// What each word of the program's command line starts with on its way through `mpirun`.
const ESCAPE: &str = "+";

/// Whether the option, or else the environment, names the MPI backend.
pub fn is_wanted(options: &Options) -> bool {
    let named = || std::env::var("FARPUT_BACKEND").ok()?.parse().ok();
    options.backend.or_else(named) == Some(Backend::RoMpi)
}

/// The command that has `mpirun` run the job.
pub fn launcher(options: &Options) -> Result<Command> {
    let mpirun = &options.mpirun;
    let missing =
        || format!("could not run {mpirun:?}: install an MPI launcher, or name it with --mpirun");
    let version = Command::new(mpirun).arg("--version").output().with_context(missing)?.stdout;
    let mut command = Command::new(mpirun);
    command.args(launcher_options(&String::from_utf8_lossy(&version), options.label));
    let count = ["-n".into(), options.pes.to_string()];
    command.args(&count).arg(std::env::current_exe()?).args(["run", "--as-rank"]).args(&count);
    command.args(options.bind.then_some("--bind"));
    if let Some(cores) = &options.cores {
        let cores: Vec<_> = cores.iter().map(usize::to_string).collect();
        command.args(["--cores", &cores.join(",")]);
    }
    command
        .args(options.program.iter().map(|word| OsString::from_iter([ESCAPE.as_ref(), &**word])));
    command.env("FARPUT_BACKEND", Backend::RoMpi.to_string());
    for name in start::OWN_VARIABLES {
        command.env_remove(name);
    }
    Ok(command)
}

/// What makes the launcher with this `--version` act as `farput run` does: on this machine, with
/// any number of PEs, unbound, and for any user.
fn launcher_options(version: &str, label: bool) -> Vec<String> {
    // Open MPI's waits yield the core only where PEs outnumber the slots.
    let slots =
        format!("localhost:{}", std::thread::available_parallelism().map_or(1, usize::from));
    let mut chosen = Vec::new();
    if version.contains("Open MPI") || version.contains("OpenRTE") {
        chosen.extend(["--host", &slots, "--oversubscribe", "--bind-to", "none"]);
        chosen.extend(["--mca", "oob_tcp_if_include", "lo"]);
        chosen.extend(geteuid().is_root().then_some("--allow-run-as-root"));
        chosen.extend(label.then_some("--tag-output"));
    } else if version.contains("HYDRA") {
        chosen.extend(["-hosts", "localhost"]);
        chosen.extend(label.then_some("-prepend-rank"));
    }
    chosen.into_iter().map(String::from).collect()
}

/// Becomes one PE, under `mpirun`. It returns only if it cannot.
pub fn become_program(options: &Options, shares: &[CpuSet]) -> Result<ExitCode> {
    if !shares.is_empty() {
        let names = ["OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK"];
        let rank = names.iter().find_map(|name| std::env::var(name).ok()?.parse::<usize>().ok());
        let share = rank.and_then(|rank| shares.get(rank));
        sched_setaffinity(None, share.context("this mpirun gives no rank to bind by")?)?;
    }
    // This ends the PE if `mpirun` is killed before the program has joined MPI.
    set_parent_process_death_signal(Some(Signal::KILL))?;
    let mut words = options.program.iter().map(|word| {
        OsStr::from_bytes(
            word.as_bytes().strip_prefix(ESCAPE.as_bytes()).unwrap_or(word.as_bytes()),
        )
    });
    let program = words.next().context("no program")?;
    Ok(start::refuse(program, &Command::new(program).args(words).exec()).into())
}
