//! `farput check`.

mod fixture;

use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use clap::builder::PossibleValue;
use farput::{Backend, Builder, Job, RingFormat, command};
use farput_conformance::{Outcome, Report, Suite, Verdict};
use serde_json::{Value, json};

use fixture::Route;

#[derive(clap::Args)]
pub struct Options {
    /// Run only the cases whose names contain one of these, such as atomic or order/fence
    #[arg(value_name = "CASE", value_delimiter = ',')]
    cases: Vec<String>,

    /// How many PEs to start on this machine, if no launcher has started a job
    #[arg(short = 'n', long = "np", value_name = "N", default_value = "3", value_parser = crate::run::pe_count)]
    pes: usize,

    /// What carries data between the PEs: ipc, ro-mpi or ibverbs
    #[arg(long, value_name = "NAME")]
    backend: Option<Backend>,

    /// Check only this route [default: both]
    #[arg(long, ignore_case = true)]
    route: Option<Route>,

    /// The format of the ring route: native, reverse-offload, aql or nvshmem
    #[arg(long, value_name = "NAME")]
    ring_format: Option<RingFormat>,

    /// Use shared memory beside a network backend, which then carries only data between machines
    #[arg(long)]
    shared_memory: bool,

    /// Use fewer rounds and less data, for a very slow network
    #[arg(long)]
    quick: bool,

    /// How long any one call may wait before its case fails
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = crate::run::time_limit)]
    timeout: Duration,

    /// Print only JSON, and show progress on standard error
    #[arg(long)]
    json: bool,

    /// Name the cases, and run none
    #[arg(long)]
    list: bool,
}

// Here and not derived, since tests that have no clap include `fixture.rs`.
impl Route {
    const ALL: &[Self] = &[Self::Host, Self::Ring];

    fn name(self) -> &'static str {
        match self {
            Self::Host => "host",
            Self::Ring => "ring",
        }
    }
}

impl clap::ValueEnum for Route {
    fn value_variants<'a>() -> &'a [Self] {
        Self::ALL
    }

    fn to_possible_value(&self) -> Option<PossibleValue> {
        Some(PossibleValue::new(self.name()))
    }
}

pub fn run(options: &Options) -> Result<ExitCode> {
    let suite = suite(options)?;
    if options.list {
        let names: Vec<&str> = suite.cases().collect();
        let text = if options.json { json!(names).to_string() } else { names.join("\n") };
        writeln!(io::stdout(), "{text}")?;
        return Ok(ExitCode::SUCCESS);
    }
    if !command::is_launched()? {
        return Err(launch(options)).context("cannot start the PEs");
    }
    let builder = options.backend.into_iter().fold(Builder::new(), Builder::backend);
    let builder = options.ring_format.into_iter().fold(builder, Builder::ring_format);
    let job = builder.shared_memory(options.shared_memory).timeout(options.timeout).start()?;
    let reports = check_routes(&job, &suite, options)?;
    let mut total = Report::default();
    total.outcomes.extend(reports.iter().flat_map(|(_, report)| report.outcomes.clone()));
    if job.context().pe() == 0 {
        let text = if options.json {
            to_json(&job, &reports, &total).to_string()
        } else {
            total.summary()
        };
        writeln!(io::stdout(), "{text}")?;
    }
    // The others wait for PE 0 to print, since a launcher may end the job at the first failure.
    let finished = job.finish();
    if total.failed() > 0 {
        return Ok(ExitCode::FAILURE);
    }
    Ok(finished.map(|()| ExitCode::SUCCESS)?)
}

fn suite(options: &Options) -> Result<Suite> {
    for part in &options.cases {
        let matches = Suite::new().only([part]).cases().len();
        ensure!(matches > 0, "no case's name contains {part:?}: `farput check --list` names them");
    }
    let suite = Suite::new().quick(options.quick).deadline(options.timeout);
    Ok(if options.cases.is_empty() { suite } else { suite.only(&options.cases) })
}

/// Becomes `farput run`, with this command as its program. It returns only if that fails.
fn launch(options: &Options) -> io::Error {
    let backend = options.backend.map(|backend| format!("--backend={backend}"));
    crate::run::of_itself(options.pes, backend.as_deref().as_slice())
        .map_or_else(|error| error, |mut run| run.args(std::env::args_os().skip(1)).exec())
}

fn check_routes(job: &Job, suite: &Suite, options: &Options) -> Result<Vec<(Route, Report)>> {
    let (pe, size) = (job.context().pe(), job.context().size());
    // A reader that has gone is noticed at the summary, so that the PEs stay in step until then.
    let show = |line: String| {
        let _ = match (pe, options.json) {
            (0, false) => writeln!(io::stdout(), "{line}"),
            (0, true) => writeln!(io::stderr(), "{line}"),
            _ => Ok(()),
        };
    };
    let backend = job.backend().map(|backend| backend.to_string()).unwrap_or_default();
    let mapped = job.context().team_shared().size() - 1;
    show(format!("backend {backend}, PEs {size}, peers in shared memory with PE 0: {mapped}"));
    let routes = options.route.as_ref().map_or(Route::ALL, std::slice::from_ref);
    let (mut done, total) = (0, routes.len() * suite.cases().len());
    let check = |&route: &Route| {
        let report = fixture::check(job, route, suite, |outcome| {
            done += 1;
            show(format!("[{done:3}/{total}] {}  {outcome}", route.name()));
        });
        Ok((route, report.with_context(|| format!("cannot check the {} route", route.name()))?))
    };
    routes.iter().map(check).collect()
}

fn to_json(job: &Job, reports: &[(Route, Report)], total: &Report) -> Value {
    let case = |route: Route, outcome: &Outcome| {
        let (verdict, reason) = match &outcome.verdict {
            Verdict::Failed(cause) => ("failed", Some(cause)),
            Verdict::Skipped(reason) => ("skipped", Some(reason)),
            _ => ("passed", None),
        };
        json!({ "case": outcome.case, "route": route.name(), "verdict": verdict, "reason": reason })
    };
    let cases = reports
        .iter()
        .flat_map(|(route, report)| report.outcomes.iter().map(|outcome| case(*route, outcome)));
    json!({
        "backend": job.backend().map(|backend| backend.to_string()),
        "ring_format": job.ring_format().to_string(),
        "pes": job.context().size(),
        "unmapped_peers": reports.first().map(|(_, report)| report.unmapped_peers),
        "passed": total.passed(),
        "failed": total.failed(),
        "skipped": total.skipped(),
        "cases": cases.collect::<Vec<Value>>(),
    })
}
