//! `farput check`.

mod kernel;

use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use farput::gpu::Cpu;
use farput::{Backend, Builder, Job, RingFormat, command};
use farput_conformance::{Outcome, Report, Suite, Verdict};
use farput_test_support::fixture;
use serde_json::{Value, json};

#[derive(clap::Args)]
pub struct Options {
    /// Run only the cases whose names contain one of these, such as atomic or order/fence
    #[arg(value_name = "CASE", value_delimiter = ',')]
    cases: Vec<String>,

    /// How many PEs to start on this machine, if no launcher has started a job
    #[arg(short = 'n', long = "np", value_name = "N", default_value = "3", value_parser = crate::run::pe_count)]
    pes: usize,

    /// What carries data between the PEs, such as ipc or tcp; `farput info` lists all
    #[arg(long, value_name = "NAME")]
    backend: Option<Backend>,

    /// Check only this route [default: all]
    #[arg(long, ignore_case = true)]
    route: Option<Route>,

    /// Run the kernel route on CPU threads, not on GPUs. It needs a C++ compiler
    #[arg(long)]
    cpu_kernels: bool,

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

/// Who makes the calls.
#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Route {
    Host,
    Ring,
    Kernel,
}

impl Route {
    fn name(self) -> &'static str {
        match self {
            Self::Host => "host",
            Self::Ring => "ring",
            Self::Kernel => "kernel",
        }
    }
}

type Reports = Vec<(Route, Report)>;

/// The selected cases, and the routes that have any.
struct Cases {
    /// The cases of the host route and the ring route.
    suite: Suite,
    kernel: Vec<kernel::Case>,
    routes: Vec<Route>,
}

impl Cases {
    fn select(options: &Options) -> Result<Self> {
        for part in &options.cases {
            let matches = Self::named(std::slice::from_ref(part), options).names().count();
            ensure!(
                matches > 0,
                "no case's name contains {part:?}: `farput check --list` names them"
            );
        }
        Ok(Self::named(&options.cases, options))
    }

    /// Those whose names contain one of `parts`, or all if there are none.
    fn named(parts: &[String], options: &Options) -> Self {
        let mut parts: Vec<String> = parts.iter().map(|part| part.trim().to_lowercase()).collect();
        parts.extend(parts.is_empty().then(String::new));
        let wants = |route| options.route.is_none_or(|only| only == route);
        let for_suite = if wants(Route::Host) || wants(Route::Ring) { &parts[..] } else { &[] };
        let suite = Suite::new().quick(options.quick).deadline(options.timeout).only(for_suite);
        let mut kernel = kernel::CASES.to_vec();
        kernel.retain(|case| {
            wants(Route::Kernel) && parts.iter().any(|part| case.name.contains(part))
        });
        let mut cases = Self { suite, kernel, routes: Vec::new() };
        let routes = [Route::Host, Route::Ring, Route::Kernel].into_iter();
        cases.routes = routes.filter(|&route| wants(route) && cases.count(route) > 0).collect();
        cases
    }

    fn count(&self, route: Route) -> usize {
        if route == Route::Kernel { self.kernel.len() } else { self.suite.cases().len() }
    }

    fn names(&self) -> impl Iterator<Item = &'static str> {
        self.suite.cases().chain(self.kernel.iter().map(|case| case.name))
    }
}

pub fn run(options: &Options) -> Result<ExitCode> {
    let cases = Cases::select(options)?;
    if options.list {
        let names: Vec<&str> = cases.names().collect();
        let text = if options.json { json!(names).to_string() } else { names.join("\n") };
        writeln!(io::stdout(), "{text}")?;
        return Ok(ExitCode::SUCCESS);
    }
    if !command::is_launched()? {
        return Err(launch(options)).context("cannot start the PEs");
    }
    let builder = options.backend.into_iter().fold(Builder::new(), Builder::backend);
    let builder = options.ring_format.into_iter().fold(builder, Builder::ring_format);
    let builder = if options.cpu_kernels { builder.platform(Arc::new(Cpu)) } else { builder };
    let job = builder.shared_memory(options.shared_memory).timeout(options.timeout).start()?;
    let (reports, paths) = check_routes(&job, &cases, options)?;
    let mut total = Report::default();
    total.outcomes.extend(reports.iter().flat_map(|(_, report)| report.outcomes.clone()));
    if job.context().pe() == 0 {
        let text = if options.json {
            to_json(&job, &reports, paths, &total).to_string()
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

/// Becomes `farput run`, with this command as its program. It returns only if that fails.
fn launch(options: &Options) -> io::Error {
    let backend = options.backend.map(|backend| format!("--backend={backend}"));
    farput_bench::launch::run_own_executable(options.pes, backend.as_deref().as_slice())
        .map_or_else(|error| error, |mut run| run.args(std::env::args_os().skip(1)).exec())
}

/// Returns each route's report, and the paths that kernels took.
fn check_routes(job: &Job, cases: &Cases, options: &Options) -> Result<(Reports, Option<String>)> {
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
    let total: usize = cases.routes.iter().map(|&route| cases.count(route)).sum();
    let (mut done, mut reports, mut paths) = (0, Vec::new(), None);
    for &route in &cases.routes {
        let progress = |outcome: &Outcome| {
            done += 1;
            show(format!("[{done:3}/{total}] {}  {outcome}", route.name()));
        };
        let show_paths = |line| show(format!("kernel paths: {}", paths.insert(line)));
        let report = match route {
            Route::Host => fixture::check(job, fixture::Route::Host, &cases.suite, progress),
            Route::Ring => fixture::check(job, fixture::Route::Ring, &cases.suite, progress),
            Route::Kernel => {
                Ok(kernel::check(job, &cases.kernel, options.cpu_kernels, show_paths, progress))
            }
        };
        reports.push((
            route,
            report.with_context(|| format!("cannot check the {} route", route.name()))?,
        ));
    }
    Ok((reports, paths))
}

fn to_json(job: &Job, reports: &[(Route, Report)], paths: Option<String>, total: &Report) -> Value {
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
        "unmapped_peers": job.context().size() - job.context().team_shared().size(),
        "kernel_paths": paths,
        "passed": total.passed(),
        "failed": total.failed(),
        "skipped": total.skipped(),
        "cases": cases.collect::<Vec<Value>>(),
    })
}
