//! The command line of `farput run`.

use std::ffi::OsString;
use std::time::Duration;

use farput::Backend;
use farput::command::{self, Parsed};
use farput_bench::launch::Cores;

#[derive(clap::Args)]
pub struct Options {
    /// How many PEs to start (also -np)
    #[arg(short = 'n', long = "np", value_name = "N", value_parser = pe_count)]
    pub pes: usize,

    /// What carries data between the PEs, such as ipc or tcp; `farput info` lists all
    #[arg(long, value_name = "NAME")]
    pub backend: Option<Backend>,

    /// Bind each PE to its own share of the cores
    #[arg(long)]
    pub bind: bool,

    /// Bind as --bind does, to these cores only, such as 2,4-6
    #[arg(long, value_name = "LIST", value_parser = command::cores)]
    pub cores: Option<Cores>,

    /// Start each line of output with its PE's number
    #[arg(short, long)]
    pub label: bool,

    /// How long the others may go on after a PE fails, and the PEs' children after all have
    /// succeeded, or "forever"
    #[arg(long, value_name = "TIME", default_value = "3s", value_parser = time_limit)]
    pub grace: Duration,

    /// After this long, show what the PEs are waiting for, and end the job with status 124
    #[arg(long, value_name = "TIME", value_parser = time_limit)]
    pub timeout: Option<Duration>,

    /// The launcher for ro-mpi: that of the MPI library which the program was built with
    #[arg(long, value_name = "PROGRAM", default_value = "mpirun")]
    pub mpirun: OsString,

    /// Set when `mpirun` has started this command as one PE.
    #[arg(long, hide = true)]
    pub as_rank: bool,

    /// The program, and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    pub program: Vec<OsString>,
}

pub fn pe_count(text: &str) -> Parsed<usize> {
    command::count(text, 1..=farput_core::MAX_PES)
}

pub fn time_limit(text: &str) -> Parsed<Duration> {
    Ok(command::limit(text)?.unwrap_or(Duration::MAX))
}

/// Respells mpirun's `-np`, which clap would read as `-n p`. The count comes before the program,
/// so the program's own arguments stay as they are.
pub fn accept_np(mut arguments: Vec<OsString>) -> Vec<OsString> {
    if arguments.get(1).is_some_and(|command| command == "run") {
        let is_count = |text: &str| ["-n", "-ln", "--np"].iter().any(|name| text.starts_with(name));
        let count = arguments.iter_mut().find(|argument| argument.to_str().is_some_and(is_count));
        if let Some(count) = count
            && let Some(rest) = count.to_str().and_then(|text| text.strip_prefix("-np"))
        {
            *count = format!("-n{rest}").into();
        }
    }
    arguments
}
