//! Solves a 2-D Jacobi problem on several PEs, which exchange halos by put-with-signal.
//!
//! Each PE runs one kernel from the first step to the last, and all its data goes through a ring and
//! a proxy. With no GPU or no NVRTC, a CPU thread takes the kernel's place on the same path.
//!
//! `halo [PES [WIDTH [STEPS [VICTIM]]]]` starts its own PEs, as threads. Under a launcher it joins
//! that job. The PE `VICTIM` fails half-way, and `survive.rs` shows how the others go on.

mod survive;

use std::ops::Range;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use farput::{Builder, Compare, ContextOptions, Job, Reduction, SignalOp, Symmetric};

type Outcome<T> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// A square grid whose surroundings are held at 0.
#[derive(Clone, Copy)]
struct Problem {
    width: usize,
    steps: usize,
}

impl Problem {
    fn initial(&self) -> Vec<f64> {
        (0..self.width * self.width).map(|cell| (cell * 7919 % 1009) as f64).collect()
    }

    /// The cells of the rows that this PE works on.
    fn share(&self, job: &Job) -> Outcome<Range<usize>> {
        let (pe, size, width) = (job.context().pe(), job.context().size(), self.width);
        if width < size {
            return Err(format!("{size} PEs need a width of at least as many rows").into());
        }
        Ok(pe * width / size * width..(pe + 1) * width / size * width)
    }

    /// One step on some rows, given the rows just `above` and `below` them.
    fn relax(&self, from: &[f64], above: &[f64], below: &[f64]) -> Vec<f64> {
        let rows: Vec<&[f64]> =
            [above].into_iter().chain(from.chunks(self.width)).chain([below]).collect();
        let mut to = Vec::with_capacity(from.len());
        for rows in rows.windows(3) {
            let beside = |column: usize| rows[1].get(column).copied().unwrap_or(0.0);
            to.extend((0..self.width).map(|c| {
                0.25 * ((rows[0][c] + rows[2][c]) + (beside(c.wrapping_sub(1)) + beside(c + 1)))
            }));
        }
        to
    }

    fn solve_serially(&self) -> Vec<f64> {
        let zeros = vec![0.0; self.width];
        (0..self.steps).fold(self.initial(), |grid, _| self.relax(&grid, &zeros, &zeros))
    }
}

/// A PE's symmetric memory. Side 0 is what comes from above, and side 1 what comes from below.
struct Layout<'a> {
    /// A row for each side, for even and for odd steps.
    halos: Symmetric<'a, f64>,
    /// For each side, how many rows have arrived.
    signals: Symmetric<'a, u64>,
}

impl<'a> Layout<'a> {
    fn new(job: &'a Job, problem: Problem) -> Outcome<Self> {
        let pe = job.context();
        Ok(Self { halos: pe.alloc_zeroed(4 * problem.width)?, signals: pe.alloc_zeroed(2)? })
    }
}

/// A PE's rows after the last step, and how long the steps took.
type Solved = (Vec<f64>, Duration);

#[cfg(feature = "cuda")]
fn solve_on_gpu(job: &Job, problem: Problem, layout: &Layout<'_>, rows: &[f64]) -> Outcome<Solved> {
    let (cuda, device) = (job.cuda()?, job.device()?);
    let (program, stream) =
        (cuda.compile(include_str!("jacobi.cu"), device.compiler_options())?, cuda.stream()?);
    let grids = farput::gpu::Buffer::from_slice(&job.gpu()?, &rows.repeat(2))?;
    let addresses =
        [grids.address(), device.address(&layout.halos)?, device.address(&layout.signals)?];
    let sizes = [rows.len() / problem.width, problem.width, problem.steps].map(|size| size as u64);
    let (handle, words) =
        (device.handle(), [addresses, sizes].map(|words| words.map(u64::to_ne_bytes)));
    let arguments: Vec<&[u8]> = [handle.as_bytes()]
        .into_iter()
        .chain(words.iter().flatten().map(|word| &word[..]))
        .collect();

    // PEs that share a GPU all load and allocate before any launches, and free after all have ended.
    program.prepare("jacobi")?;
    job.context().barrier_all()?;
    let start = Instant::now();
    // SAFETY: the arguments are the kernel's, and it ends before anything is dropped.
    unsafe { stream.launch(&program, "jacobi", (1, 512), &arguments) }?;
    stream.synchronize()?;
    let time = start.elapsed();
    device.quiet()?;
    job.context().barrier_all()?;
    Ok((grids.to_vec()?[problem.steps % 2 * rows.len()..][..rows.len()].to_vec(), time))
}

fn solve_on_cpu(job: &Job, problem: Problem, layout: &Layout<'_>, rows: &[f64]) -> Outcome<Solved> {
    let ring = job.new_ring_context(ContextOptions::default())?;
    let (pe, width) = (ring.context(), problem.width);
    let neighbours = [pe.pe().checked_sub(1), Some(pe.pe() + 1).filter(|&below| below < pe.size())];
    let sides = || (0..2).filter_map(|side| Some((side, neighbours[side]?)));
    let (mut rows, mut halos) = (rows.to_vec(), [vec![0.0; width], vec![0.0; width]]);
    pe.barrier_all()?;
    let start = Instant::now();
    for step in 0..problem.steps {
        let halo = |side: usize| layout.halos.slice((step % 2 * 2 + side) * width..);
        for (side, neighbour) in sides() {
            let (edge, signal) =
                (&rows[side * (rows.len() - width)..][..width], layout.signals.at(1 - side));
            pe.put_signal(
                halo(1 - side)?,
                edge,
                signal,
                SignalOp::Set,
                step as u64 + 1,
                neighbour,
            )?;
        }
        for (side, _) in sides() {
            pe.wait_until(layout.signals.at(side), Compare::Gt, step as u64)?;
            job.context().read(&mut halos[side], halo(side)?)?;
        }
        rows = problem.relax(&rows, &halos[0], &halos[1]);
    }
    let time = start.elapsed();
    pe.barrier_all()?;
    Ok((rows, time))
}

type Solver = fn(&Job, Problem, &Layout<'_>, &[f64]) -> Outcome<Solved>;

/// The solver that this PE can use, and words for it.
#[cfg(feature = "cuda")]
fn choose(job: &Job) -> (Solver, String) {
    match job.cuda().and_then(|cuda| cuda.name()) {
        Ok(name) if farput::gpu::cuda::Cuda::has_compiler() => {
            (solve_on_gpu, format!("kernels on {name}"))
        }
        Ok(_) => (solve_on_cpu, "CPU threads (NVRTC was not found)".into()),
        Err(error) => (solve_on_cpu, format!("CPU threads ({error})")),
    }
}

#[cfg(not(feature = "cuda"))]
fn choose(_: &Job) -> (Solver, String) {
    (solve_on_cpu, "CPU threads (built without the feature \"cuda\")".into())
}

/// Returns whether every PE's rows match the serial solve.
fn run(job: &Job, problem: Problem, expected: &[f64]) -> Outcome<bool> {
    let (pe, Problem { width, steps }) = (job.context(), problem);
    let (mine, layout) = (problem.share(job)?, Layout::new(job, problem)?);
    let ((solve, words), backend) = (choose(job), job.backend().expect("it is one of farput's"));
    let (rows, time) = solve(job, problem, &layout, &problem.initial()[mine.clone()])?;

    // Both do the same operations in the same order, so they agree to the last bit.
    let wrong = pe.alloc::<usize>(1)?;
    pe.write(
        &wrong,
        &[rows.iter().zip(&expected[mine]).filter(|(ours, serial)| ours != serial).count()],
    )?;
    pe.reduce(&pe.team_world(), &wrong, &wrong, Reduction::Sum)?;
    let wrong = pe.g(wrong.at(0), pe.pe())?;
    if pe.pe() == 0 {
        println!(
            "{} PEs over {backend}, {width} x {width} cells, {steps} steps, by {words}",
            pe.size()
        );
        match wrong {
            0 => println!("verified: {:.1} us per step", time.as_secs_f64() * 1e6 / steps as f64),
            _ => println!("MISMATCH: {wrong} cells differ from the serial solve"),
        }
    }
    pe.barrier_all()?;
    Ok(wrong == 0)
}

fn start() -> Outcome<bool> {
    let usage =
        "usage: halo [PES [WIDTH [STEPS [VICTIM]]]], with 1 to 64 PEs and a width up to 8192";
    let mut numbers = [4, 128, 1000, usize::MAX];
    for (nth, text) in std::env::args().skip(1).enumerate() {
        *numbers.get_mut(nth).ok_or(usage)? = text.trim().parse().or(Err(usage))?;
    }
    let [pes @ 1..=64, width @ 1..=8192, steps @ (1..), victim] = numbers else {
        return Err(usage.into());
    };
    let problem = Problem { width, steps };
    let expected = problem.solve_serially();
    let loses_pe = victim != usize::MAX;
    let solve = |job: &Job| match loses_pe {
        true => survive::run(job, problem, &expected, victim),
        false => run(job, problem, &expected),
    };

    // A checkpoint takes two copies of the grid. The timeout also limits every wait in the kernel.
    let heap_size = (1 << 20) + if loses_pe { 2 * size_of_val(&expected[..]) } else { 0 };
    let builder =
        Builder::new().heap_size(heap_size).direct(false).timeout(Duration::from_secs(60));
    let job = builder.start()?;
    if job.context().size() > 1 || pes == 1 {
        let verified = solve(&job)?;
        // A job that has lost a PE cannot finish, so it is dropped.
        if !loses_pe {
            job.finish()?;
        }
        return Ok(verified);
    }
    drop(job);
    Ok(builder.spawn(pes, solve)?.into_iter().all(|verified| verified))
}

fn main() -> ExitCode {
    farput::log_to_stderr();
    let verified = start().unwrap_or_else(|error| {
        eprintln!("halo: {error}");
        false
    });
    if verified { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
