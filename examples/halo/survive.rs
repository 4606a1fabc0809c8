//! The same solve, which goes on when PEs are lost.
//!
//! It runs in stages, and after each one every PE keeps a copy of the whole grid. When a stage fails,
//! the survivors shrink the job, share the rows out anew, and go back to the last copy. A solver
//! with a large grid would keep only a neighbour's rows, or write them to a file.

use farput::{Error, Job};

use crate::{Layout, Outcome, Problem, choose};

const STAGES: usize = 4;

/// The whole grid after some steps.
struct Checkpoint {
    steps: usize,
    grid: Vec<f64>,
}

/// Solves the problem while the PE `victim` fails half-way. Returns whether the result is right.
pub fn run(first: &Job, problem: Problem, expected: &[f64], victim: usize) -> Outcome<bool> {
    let mut saved = Checkpoint { steps: 0, grid: problem.initial() };
    let mut shrunk: Option<Job> = None;
    while saved.steps < problem.steps {
        let job = shrunk.as_ref().unwrap_or(first);
        if first.context().pe() == victim
            && saved.steps + problem.steps.div_ceil(STAGES) > problem.steps / 2
        {
            // To the others, this is the same as `kill -9`.
            job.fail();
            return Ok(true);
        }
        match run_stage(job, problem, &saved) {
            Ok(next) => saved = next,
            Err(error) if job.context().failed_pes().next().is_none() => return Err(error),
            Err(_) => shrunk = Some(shrink(job)?),
        }
    }

    let job = shrunk.ok_or("no PE was lost: VICTIM must be one of at least two PEs")?;
    let (is_right, survivors) = (saved.grid == expected, job.context().size());
    if job.context().pe() == 0 {
        let verdict = if is_right { "verified" } else { "MISMATCH" };
        println!(
            "{verdict}: {} steps, ended by {survivors} PEs without PE {victim}",
            problem.steps
        );
    }
    job.finish()?;
    Ok(is_right)
}

fn shrink(job: &Job) -> farput::Result<Job> {
    loop {
        match job.shrink(None) {
            // Another PE has died, or some had not yet heard of a death. All got this, and try again.
            Err(Error::PeerFailed { .. } | Error::PeerFinished { .. } | Error::Disagreement(_)) => {
            }
            outcome => return Ok(outcome?.job),
        }
    }
}

fn run_stage(job: &Job, problem: Problem, saved: &Checkpoint) -> Outcome<Checkpoint> {
    let (pe, world) = (job.context(), job.context().team_world());
    let (grid, done) = (pe.alloc::<f64>(saved.grid.len())?, pe.alloc::<usize>(1)?);

    // A death can end the last stage on some PEs and not on others, so all start from PE 0's copy.
    let mut start = saved.grid.clone();
    pe.write(&grid, &start)?;
    pe.write(&done, &[saved.steps])?;
    pe.broadcast(&world, &grid, &grid, 0)?;
    pe.broadcast(&world, &done, &done, 0)?;
    pe.read(&mut start, &grid)?;
    let before = pe.g(done.at(0), pe.pe())?;

    let steps = problem.steps.div_ceil(STAGES).min(problem.steps - before);
    let (layout, (solve, _)) = (Layout::new(job, problem)?, choose(job));
    let (rows, _) = solve(job, Problem { steps, ..problem }, &layout, &start[problem.share(job)?])?;

    let mine = pe.alloc::<f64>(start.len())?;
    pe.write(&mine, &rows)?;
    pe.collect(&world, &grid, mine.slice(..rows.len())?)?;
    pe.read(&mut start, &grid)?;
    [grid, mine, layout.halos].into_iter().try_for_each(|array| pe.free(array))?;
    pe.free(done).and(pe.free(layout.signals))?;
    Ok(Checkpoint { steps: before + steps, grid: start })
}
