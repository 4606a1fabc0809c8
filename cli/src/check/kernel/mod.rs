//! The kernel route of `farput check`, which tests the user's own GPUs, buses and NICs.

mod cases;
mod paths;
mod program;
#[cfg(test)]
mod tests;

use anyhow::Result;
pub use cases::{CASES, Case};
use cases::{Rig, Trial};
use farput::{CoreError, Job, Symmetric};
use farput_conformance::{Outcome, Report, Verdict};
use farput_core::Bootstrap;
use program::Program;

/// The longest error message, in bytes, that one PE sends to the others.
const CAUSE_BYTES: usize = 600;

/// Runs `cases` on this PE. All PEs call it together, and get the same verdicts. `show_paths` is first told
/// how kernels reach their peers. `on_cpu` says that the job's platform is CPU threads.
pub fn check(
    job: &Job,
    cases: &[Case],
    on_cpu: bool,
    show_paths: impl FnOnce(String),
    mut progress: impl FnMut(&Outcome),
) -> Report {
    let rig = Rig::open(job, on_cpu);
    show_paths(rig.as_ref().map_or("none".into(), |(_, paths)| paths.clone()));
    let mut report = Report::default();
    for &case in cases {
        let ended = rig.as_ref().map_err(Verdict::clone).and_then(|(rig, _)| rig.run(case));
        let outcome = Outcome::new(case.name, ended.err().unwrap_or(Verdict::Passed));
        progress(&outcome);
        report.outcomes.push(outcome);
    }
    report
}

impl<'a> Rig<'a> {
    fn open(job: &'a Job, on_cpu: bool) -> Result<(Self, String), Verdict> {
        let platform = job.gpu().map_err(|error| {
            Verdict::Skipped(format!("it has no GPU ({error}); --cpu-kernels uses CPU threads"))
        });
        let platform = agree(job, platform)?;
        let compile = || -> Result<_> {
            let device = job.device_on(&platform)?;
            let program = Program::compile(job, on_cpu, device.compiler_options())?;
            Ok((program, paths::count(job, &device)))
        };
        let (program, counts) = agree(job, compile().map_err(verdict_of))?;
        let paths = paths::describe(job, on_cpu, &gather(job, counts)?, refuses_atomics(job)?);
        Ok((Self { job, on_cpu, platform, program }, paths))
    }

    fn run(&self, case: Case) -> Result<(), Verdict> {
        with_words(self.job, case.words(self), |words| {
            // No PE launches before all have allocated, nor frees before all kernels have ended.
            let trial = agree(self.job, Trial::new(self, case, words).map_err(verdict_of))?;
            let fetched = agree(self.job, trial.run().map_err(verdict_of))?;
            trial.check(&gather(self.job, fetched)?).map_err(verdict_of)
        })
    }
}

/// Lends `action` zeroed symmetric memory. All PEs call it together.
fn with_words<T>(
    job: &Job,
    len: usize,
    action: impl FnOnce(&Symmetric<'_, u64>) -> Result<T, Verdict>,
) -> Result<T, Verdict> {
    let words = job.context().alloc_zeroed(len).map_err(failed)?;
    let outcome = action(&words);
    let freed = job.context().free(words).map_err(failed);
    outcome.and_then(|value| freed.map(|()| value))
}

fn refuses_atomics(job: &Job) -> Result<bool, Verdict> {
    let pe = job.context();
    with_words(job, 1, |word| {
        Ok(matches!(pe.fetch(word.at(0), pe.pe()), Err(CoreError::Unsupported { .. })))
    })
}

fn failed(error: CoreError) -> Verdict {
    Verdict::Failed(error.to_string())
}

/// An operation that this machine reports as unsupported counts as skipped, not as failed.
fn verdict_of(error: anyhow::Error) -> Verdict {
    let core_error = error
        .downcast_ref::<farput::Error>()
        .map(|&error| error.details::<farput::gpu::DeviceStop>().map_or(error, |stop| stop.cause));
    let is_refused = matches!(core_error, Some(CoreError::Unsupported { .. }))
        || matches!(error.downcast_ref(), Some(farput::gpu::CompileError::NoCompiler));
    let cause = format!("{error:#}");
    if is_refused { Verdict::Skipped(cause) } else { Verdict::Failed(cause) }
}

/// Gathers `mine` from every PE.
fn gather<T: bytemuck::Pod>(job: &Job, mine: T) -> Result<Vec<T>, Verdict> {
    let (pe, world) = (job.context(), job.context().team_world());
    let mut all = vec![T::zeroed(); pe.size()];
    let gathered = pe
        .bootstrap(&world)
        .all_gather(bytemuck::bytes_of(&mine), bytemuck::cast_slice_mut(&mut all));
    gathered.map(|()| all).map_err(failed)
}

/// Succeeds only if every PE has succeeded. If not, all get the first failure, or else the first
/// skip.
fn agree<T>(job: &Job, mine: Result<T, Verdict>) -> Result<T, Verdict> {
    const FAILED: u8 = 2;
    const SKIPPED: u8 = 1;
    let (kind, cause) = match &mine {
        Err(Verdict::Failed(cause)) => (FAILED, cause.as_str()),
        Err(Verdict::Skipped(cause)) => (SKIPPED, cause.as_str()),
        _ => (0, ""),
    };
    let mut note = [kind; 1 + CAUSE_BYTES];
    note[1..].fill_with({
        let mut bytes = cause.bytes();
        move || bytes.next().unwrap_or(0)
    });
    let notes = gather(job, note)?;
    let first = |kind: u8| {
        let pe = notes.iter().position(|note| note[0] == kind)?;
        let cause = String::from_utf8_lossy(&notes[pe][1..]);
        Some(format!("PE {pe}: {}", cause.trim_end_matches('\0')))
    };
    first(FAILED).map(Verdict::Failed).or(first(SKIPPED).map(Verdict::Skipped)).map_or(mine, Err)
}
