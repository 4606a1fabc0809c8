//! `farput status`.

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use farput::status::{Status, of_process};

#[derive(clap::Args)]
pub struct Options {
    /// The process of any PE, or of a launcher that has PEs on this machine
    #[arg(value_name = "PID", value_parser = clap::value_parser!(u32).range(1..))]
    process: u32,

    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(options: &Options) -> Result<ExitCode> {
    let jobs = of_process(options.process)?;
    let text =
        if options.json { serde_json::json!({ "jobs": jobs }).to_string() } else { show(&jobs) };
    writeln!(io::stdout(), "{text}")?;
    Ok(ExitCode::SUCCESS)
}

pub fn show(jobs: &[Status]) -> String {
    jobs.iter().map(Status::to_string).collect::<Vec<_>>().join("\n\n")
}
