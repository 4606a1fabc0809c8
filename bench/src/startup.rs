//! How long a job of processes takes to start and end, and to notice a death.

use std::process::{Command, ExitCode, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, ensure};
use farput::{Compare, CoreError, Job, Reduction};
use rustix::process::{Signal, getpid, kill_process};
use rustix::time::{ClockId, clock_gettime};

use super::Bench;
use super::report::{Row, Target};

/// What the processes that this section starts do.
#[derive(Debug, clap::Subcommand)]
pub enum Role {
    /// Exits without joining a job.
    Idle,
    /// Joins the job, passes so many barriers, and finishes.
    Barriers {
        /// How many barriers to pass.
        count: u64,
    },
    /// Passes 100 barriers, sums and finishes. The first and the last PE say what they hold.
    Scale,
    /// Some PEs are killed at once. The others shrink the job, and the first of them prints how many
    /// nanoseconds the slowest took to name all the dead.
    Death {
        /// The PEs that are killed.
        #[arg(default_value = "1")]
        victims: Vec<usize>,
    },
}

/// Runs this process as one PE of the start-up benchmark.
pub fn play(role: &Role) -> Result<ExitCode> {
    match role {
        Role::Idle => {}
        Role::Barriers { count } => barriers(Job::start()?, *count)?,
        Role::Scale => scale(Job::start()?)?,
        Role::Death { victims } => death(&Job::start()?, victims)?,
    }
    Ok(ExitCode::SUCCESS)
}

fn barriers(job: Job, count: u64) -> Result<()> {
    let pe = job.context();
    let passed = pe.alloc_zeroed::<u64>(1)?;
    for round in 1..=count {
        pe.inc(passed.at(0), (pe.pe() + 1) % pe.size())?;
        pe.barrier_all()?;
        ensure!(pe.fetch(passed.at(0), pe.pe())? >= round, "a barrier let a PE pass early");
    }
    Ok(job.finish()?)
}

fn scale(job: Job) -> Result<()> {
    let pe = job.context();
    (0..100).try_for_each(|_| pe.barrier_all())?;
    let sum = pe.reduce_value(&pe.team_world(), pe.pe() as u64, Reduction::Sum)?;
    ensure!(sum == (0..pe.size() as u64).sum::<u64>(), "the ranks' sum came out as {sum}");
    if [0, pe.size() - 1].contains(&pe.pe()) {
        let status = std::fs::read_to_string("/proc/self/status")?;
        let field = |name| status.lines().find_map(|line| line.strip_prefix(name)).map(str::trim);
        println!(
            "PE {}: {} descriptors, {} mappings, {} of private memory, {} of page tables",
            pe.pe(),
            std::fs::read_dir("/proc/self/fd")?.count() - 1,
            std::fs::read_to_string("/proc/self/maps")?.lines().count(),
            field("RssAnon:").context("reading /proc")?,
            field("VmPTE:").context("reading /proc")?,
        );
    }
    Ok(job.finish()?)
}

fn death(job: &Job, victims: &[usize]) -> Result<()> {
    let now = || Duration::try_from(clock_gettime(ClockId::Monotonic)).map(|t| t.as_nanos() as u64);
    let pe = job.context();
    let never_set = pe.alloc_zeroed::<u64>(1)?;
    // By the end of this pause, the survivors' waits have backed off to their longest sleep.
    let pause = 10_000_000 * pe.size().min(100) as u64;
    let moment = pe.reduce_value(&pe.team_world(), now()? + pause, Reduction::Max)?;
    if victims.contains(&pe.pe()) {
        std::thread::sleep(Duration::from_nanos(moment.saturating_sub(now()?)));
        kill_process(getpid(), Signal::KILL)?;
    }
    for _ in victims {
        match pe.wait_until(never_set.at(0), Compare::Ne, 0) {
            Err(CoreError::PeerFailed { pe: dead }) if victims.contains(&dead) => {
                pe.acknowledge_failure(dead)?;
            }
            outcome => anyhow::bail!("the wait gave {outcome:?}"),
        }
    }
    let late = now()? - moment;
    let survivors = job.shrink(None)?.job;
    let pe = survivors.context();
    let slowest = pe.reduce_value(&pe.team_world(), late, Reduction::Max)?;
    if pe.pe() == 0 {
        println!("{slowest}");
    }
    Ok(survivors.finish()?)
}

/// `farput run` of `pes` processes in a `role`, on two cores.
fn launch(bench: &Bench, pes: usize, role: &[&str]) -> Result<Command> {
    let cores = format!("{},{}", bench.core(0), bench.core(1));
    let mut command =
        crate::launch::run_own_executable(pes, &["--backend", "ipc", "--cores", &cores])?;
    command.arg("bench-pe").args(role).stdin(Stdio::null());
    Ok(command)
}

/// The seconds of the best of several runs of a job, and of as many processes that do nothing.
fn time(bench: &Bench, pes: usize, barriers: u64, runs: usize) -> Result<[f64; 2]> {
    let mut best = [f64::INFINITY; 2];
    for _ in 0..if bench.quick { 1 } else { runs } {
        let roles: [&[&str]; 2] = [&["barriers", &barriers.to_string()], &["idle"]];
        for (role, best) in roles.into_iter().zip(&mut best) {
            let (mut command, start) = (launch(bench, pes, role)?, Instant::now());
            let status = command.status().context("starting `farput run`")?;
            ensure!(status.success(), "a job of {pes} PEs ended with {status}");
            *best = best.min(start.elapsed().as_secs_f64());
        }
    }
    Ok(best)
}

pub fn run(bench: &mut Bench) -> Result<()> {
    let floor = "as many processes with no job";
    let [job, idle] = time(bench, 2, 0, 20)?.map(|seconds| seconds * 1e3);
    let row = Row::new("start and end 2 PEs", job, "ms");
    bench.add(row.beside(floor, idle).target(Target::Under(50.0)));

    let (pes, count) = if bench.quick { (4, 10) } else { (64, 1000) };
    let [job, idle] = time(bench, pes, count, 3)?;
    let row = Row::new(format!("start {pes} PEs on two cores, {count} barriers, end"), job, "s");
    bench.add(row.beside(floor, idle).target(Target::Under(10.0)));

    let mut slowest: f64 = 0.0;
    for _ in 0..if bench.quick { 1 } else { 20 } {
        let output = launch(bench, 2, &["death"])?.output()?;
        let nanoseconds = String::from_utf8_lossy(&output.stdout).trim().parse::<f64>();
        let said = String::from_utf8_lossy(&output.stderr);
        slowest = slowest.max(nanoseconds.with_context(|| format!("no PE survived: {said}"))?);
    }
    let row = Row::new("from a kill to a peer's error, slowest", slowest / 1e6, "ms");
    bench.add(row.target(Target::Under(1000.0)));
    Ok(())
}
