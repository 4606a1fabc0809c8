//! The benchmarks that `farput bench` runs.
//!
//! Each benchmark is a *section*: a function that times its trials with `Bench::best`, checks the
//! data that they moved, and adds `Row`s to the report, each beside a floor or a peer measured in
//! the same run. To add one, give it a file and an entry in `SECTIONS`. Start reading at [`run`],
//! then `transfers.rs`.
//!
//! This crate uses farput's public API, and a backend's crate where it measures that backend alone.
//! Some sections start the running executable again, which must therefore be the `farput` command.

mod bench;
mod collectives;
pub mod columns;
#[cfg(feature = "cuda")]
mod communicator;
mod cores;
#[cfg(feature = "cuda")]
mod direct;
mod formats;
#[cfg(feature = "cuda")]
mod gpu;
pub mod launch;
#[cfg(feature = "libfabric")]
mod libfabric;
mod lists;
mod memory;
#[cfg(feature = "ro-mpi")]
mod mpi;
mod pair;
mod proxy;
mod report;
mod ring;
mod startup;
#[cfg(feature = "tcp")]
mod tcp;
mod timing;
mod transfers;
#[cfg(feature = "ibverbs")]
mod verbs;

use std::process::ExitCode;

use anyhow::{Context as _, Result};
use clap::builder::PossibleValue;
use farput::{Backend, Builder, Job};

use bench::Bench;
use report::{Outcome, Report};
pub use startup::{Role, play};

#[rustfmt::skip]
const SECTIONS: &[Section] = &[
    // First, before the others have allocated anything.
    Section::in_job("footprint", "Memory that each PE of this job holds", memory::footprint),
    Section::in_job("latency", "One operation at a time, from the host", transfers::latency),
    Section::in_job("rate", "Streams of small puts, from the host", transfers::rate),
    Section::in_job("bandwidth", "Streams of large puts and gets, from the host", transfers::bandwidth),
    Section::in_job("collectives", "Ping-pong and collectives, from the host", collectives::run),
    Section::in_job("lists", "Gather, scatter and scatter-add, beside single calls and packing by hand", lists::run),
    Section::in_job("formats", "The ring formats side by side, from the host through a proxy", formats::run),
    #[cfg(feature = "ro-mpi")]
    Section::in_job("mpi", "The MPI transport, beside plain one-sided MPI", mpi::run),
    #[cfg(feature = "libfabric")]
    Section::in_job("libfabric", "The libfabric transport, beside plain libfabric calls", libfabric::run),
    Section::alone("memory", "Memory of each PE as a job on this machine grows", memory::growth),
    Section::alone("ring", "The ring between two CPU threads, beside other queues", ring::run),
    Section::alone("proxy", "A proxy thread, busy and idle", proxy::run),
    Section::alone("startup", "Starting and ending a job, and noticing a death", startup::run),
    #[cfg(feature = "tcp")]
    Section::alone("tcp", "Two PEs over TCP on loopback, beside a bare socket and MPI", tcp::run),
    #[cfg(feature = "cuda")]
    Section::alone("gpu", "From a kernel, through the proxy, to a peer's host heap", gpu::run),
    #[cfg(feature = "nvshmem-compat")]
    Section::alone("nvshmem", "NVSHMEM's kernels on farput, beside its ideal and farput's own", gpu::nvshmem::run),
    #[cfg(feature = "cuda")]
    Section::alone("direct", "From a kernel to a peer's device heap, beside NVSHMEM", direct::run),
    #[cfg(feature = "cuda")]
    Section::alone("nccl", "A communicator's collectives on one shared GPU, beside NCCL's", communicator::collectives),
    #[cfg(feature = "cuda")]
    Section::alone("nccl-pairs", "The same for all-to-all, and for send and receive", communicator::pairs),
    #[cfg(feature = "cuda")]
    Section::alone("nccl-sweep", "The same at other sizes and types, and without a graph", communicator::sweep),
    #[cfg(feature = "cuda")]
    Section::alone("host-link", "A communicator's all-reduce through pinned host memory", communicator::through_host),
    #[cfg(feature = "ibverbs")]
    Section::alone("verbs", "Two PEs through this machine's NIC, beside perftest", verbs::run),
    #[cfg(feature = "ibverbs")]
    Section::alone("verbs-cost", "The verbs transport on a NIC that does nothing", verbs::cost),
];

/// The command line of `farput bench`.
#[derive(Debug, clap::Args)]
pub struct Options {
    /// What to measure [default: everything; under a launcher, all that uses its PEs]
    #[arg(value_name = "SECTION", ignore_case = true, value_delimiter = ',')]
    sections: Vec<Section>,

    /// Print only JSON
    #[arg(long)]
    json: bool,

    /// Only check that each benchmark runs and moves the right data
    #[arg(long)]
    quick: bool,

    /// What carries data between the PEs, such as ipc or tcp; `farput info` lists all
    #[arg(long, value_name = "NAME")]
    backend: Option<Backend>,

    /// The cores to run on, in order, such as 2,4-6 [default: all that are allowed]
    #[arg(long, value_name = "LIST", value_parser = farput::command::cores)]
    cores: Option<launch::Cores>,

    /// For `direct`: the program that runs its kernels on NVSHMEM [default: nvshmem-peer, beside this one]
    #[cfg(feature = "cuda")]
    #[arg(long, value_name = "FILE")]
    nvshmem_peer: Option<std::path::PathBuf>,
}

#[derive(Clone, Copy, Debug)]
struct Section {
    name: &'static str,
    about: &'static str,
    body: Body,
}

#[derive(Clone, Copy, Debug)]
enum Body {
    InJob(fn(&mut Bench, &Job) -> Result<()>),
    Alone(fn(&mut Bench) -> Result<()>),
}

impl Section {
    /// A section that every PE of a job runs: the launcher's, or else two threads. Each is bound to
    /// a core, and PE 0's rows are shown.
    const fn in_job(
        name: &'static str,
        about: &'static str,
        body: fn(&mut Bench, &Job) -> Result<()>,
    ) -> Self {
        Self { name, about, body: Body::InJob(body) }
    }

    /// A section that one unbound thread runs, and that starts whatever it needs.
    const fn alone(
        name: &'static str,
        about: &'static str,
        body: fn(&mut Bench) -> Result<()>,
    ) -> Self {
        Self { name, about, body: Body::Alone(body) }
    }

    /// Runs it on this PE of `job`.
    fn run_in(&self, job: &Job, mut bench: Bench) -> Result<Outcome> {
        match self.body {
            Body::InJob(body) => {
                let _bound = cores::bind(bench.core(job.local_rank()))?;
                body(&mut bench, job)?;
            }
            Body::Alone(body) if job.context().pe() == 0 => body(&mut bench)?,
            Body::Alone(_) => {}
        }
        job.context().within(None).barrier_all()?;
        Ok(bench.outcome)
    }

    /// Runs it where no launcher has started a job.
    fn run_unlaunched(&self, builder: &Builder, mut bench: Bench) -> Result<Outcome> {
        match self.body {
            Body::Alone(body) => body(&mut bench).map(|()| bench.outcome),
            Body::InJob(_) => {
                Ok(builder.spawn(2, |job| self.run_in(job, bench.clone()))?.swap_remove(0))
            }
        }
    }
}

impl clap::ValueEnum for Section {
    fn value_variants<'a>() -> &'a [Self] {
        SECTIONS
    }

    fn to_possible_value(&self) -> Option<PossibleValue> {
        Some(PossibleValue::new(self.name).help(self.about))
    }
}

/// The environment variables that the GPU sections need, and that the user has not set. The caller
/// sets them before [`run`], while its process has only one thread.
pub fn missing_environment() -> Vec<(&'static str, &'static str)> {
    #[cfg(feature = "cuda")]
    return communicator::environment()
        .filter(|(name, _)| std::env::var_os(name).is_none())
        .collect();
    #[cfg(not(feature = "cuda"))]
    Vec::new()
}

/// Runs the chosen sections, and prints their report.
pub fn run(options: &Options) -> Result<ExitCode> {
    let cores = cores::choose(options.cores.as_deref())?;
    let builder = options.backend.into_iter().fold(Builder::new(), Builder::backend);
    let job = builder.start()?;
    let (backend, pe, size) = (job.backend(), job.context().pe(), job.context().size());
    let job = (size > 1).then_some(job);
    let (quick, launched) = (options.quick, job.is_some());
    let bench = Bench {
        quick,
        launched,
        cores,
        #[cfg(feature = "cuda")]
        nvshmem_peer: options.nvshmem_peer.clone(),
        outcome: Outcome::default(),
    };

    let by_default = |section: &&Section| !launched || matches!(section.body, Body::InJob(_));
    let sections: Vec<&Section> = match &options.sections[..] {
        [] => SECTIONS.iter().filter(by_default).collect(),
        named => named.iter().collect(),
    };
    let report =
        (pe == 0).then(|| Report::start(options.json, quick, backend, size.max(2), launched));
    let mut report = report.transpose()?;
    for section in sections {
        let outcome = match &job {
            Some(job) => section.run_in(job, bench.clone()),
            None => section.run_unlaunched(&builder, bench.clone()),
        };
        let outcome = outcome.with_context(|| format!("benchmark {}", section.name))?;
        report
            .iter_mut()
            .try_for_each(|report| report.add(section.name, section.about, &outcome))?;
    }
    report.map_or(Ok(()), Report::finish)?;
    job.map_or(Ok(()), Job::finish)?;
    Ok(ExitCode::SUCCESS)
}
