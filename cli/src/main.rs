//! The `farput` command, which is also `oshrun`.
//!
//! Each subcommand has a module, but for `bench`, which is the crate `farput-bench`. They use the
//! library as any program does, and its `command` module. Start reading at `run`.

mod check;
mod info;
mod oshrun;
mod output;
mod run;
mod status;

use std::io;
use std::process::ExitCode;

use clap::Parser;
use output::say;

/// Starts, describes, checks and measures jobs that use farput.
#[derive(Parser)]
#[command(name = "farput", version)]
enum Command {
    /// Start a program as several PEs on this machine
    Run(run::Options),
    /// Show what every PE of a running job is waiting for
    Status(status::Options),
    /// Show this build, this machine and the settings, and which backends are usable
    Info(info::Options),
    /// Run the conformance suite on this machine or, under a launcher, on its PEs
    Check(check::Options),
    /// Measure speed and memory, each beside its floor or peer
    Bench(farput_bench::Options),
    #[command(hide = true, subcommand)]
    BenchPe(farput_bench::Role),
}

/// The exit status for `outcome`, whose error is shown unless the output's reader just went away.
fn conclude(outcome: anyhow::Result<ExitCode>) -> ExitCode {
    outcome.unwrap_or_else(|error| {
        if error.downcast_ref().map(io::Error::kind) != Some(io::ErrorKind::BrokenPipe) {
            say(format_args!("{error:#}"));
        }
        ExitCode::FAILURE
    })
}

fn main() -> ExitCode {
    let arguments: Vec<_> = std::env::args_os().collect();
    if arguments.first().is_some_and(|name| oshrun::is_called(name)) {
        return oshrun::run(arguments);
    }
    farput::log_to_stderr();
    conclude(match Command::parse_from(run::accept_np(arguments)) {
        Command::Run(options) => run::run(&options),
        Command::Status(options) => status::run(&options),
        Command::Info(options) => info::run(&options),
        Command::Check(options) => check::run(&options),
        Command::Bench(options) => {
            for (name, value) in farput_bench::missing_environment() {
                // SAFETY: there is no other thread yet.
                unsafe { std::env::set_var(name, value) };
            }
            farput_bench::run(&options)
        }
        Command::BenchPe(role) => farput_bench::play(&role),
    })
}
