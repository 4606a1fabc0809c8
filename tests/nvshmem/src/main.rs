//! Kernels that were built against NVSHMEM, served by farput on a GPU.

mod faults;

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context as _, Result, bail};
use farput::gpu::cuda::Cuda;
use farput::gpu::{Buffer, Grid};
use farput::nvshmem::{Nvshmem, Options, Version};
use farput::{Builder, HeapKind, Job, Symmetric};

const USAGE: &str = "usage: farput-nvshmem-tests CUBIN [launched | ENDING]
  CUBIN     kernels.cu, built against NVSHMEM
  launched  join the launcher's job, and do not start PEs as threads
  ENDING    global_exit, endless_wait, strided or refused_atomic: a case that leaves the GPU unusable";

const SOURCE: &str = include_str!("../kernels.cu");

/// Each case's name, and how it went.
type Verdicts = Vec<(String, Result<()>)>;

fn options(direct: bool, has_atomics: bool) -> Options {
    let mut options = Options::default();
    (options.direct, options.without_peer_atomics) = (direct, !has_atomics);
    options
}

/// What one PE needs to run kernels.
struct Rig<'a> {
    job: &'a Job,
    nvshmem: Nvshmem<'a>,
}

impl<'a> Rig<'a> {
    fn new(job: &'a Job, image: &[u8], options: Options) -> Result<Self> {
        // SAFETY: the image is nvcc's output.
        Ok(Self { job, nvshmem: job.nvshmem(unsafe { job.cuda()?.load(image) }?, options)? })
    }

    /// Runs a kernel on this PE. `scratch` has two words, and `data` as many as the kernel uses.
    fn run(
        &self,
        name: &str,
        grid: (u32, u32),
        (scratch, data): (&Buffer<u64>, &Symmetric<'_, u64>),
        count: u64,
    ) -> farput::Result<()> {
        let arguments = [scratch.address(), self.nvshmem.address(data)?, count];
        // SAFETY: every kernel takes these, and callers keep them until it has ended.
        unsafe {
            self.nvshmem.launch(name, Grid::new(grid.0, grid.1), &[bytemuck::bytes_of(&arguments)])
        }?;
        self.nvshmem.synchronize()
    }

    /// Runs kernel `name` on all PEs, and then `name_after` if there is one. The inner result is
    /// that of the kernels' checks, after which the job can go on.
    fn case(&self, name: &str, grid: (u32, u32), count: u64) -> Result<Result<()>> {
        let (pe, after) = (self.job.context(), format!("{name}_after"));
        let scratch = Buffer::zeroed(&self.job.gpu()?, 2)?;
        let data = pe.alloc_zeroed(3 * count as usize + (1 << 18))?;
        let has_after = SOURCE.contains(&format!("KERNEL({after})"));
        for kernel in [name].into_iter().chain(has_after.then_some(&*after)) {
            self.nvshmem.program().prepare(kernel)?;
            pe.barrier_all()?;
            self.run(kernel, grid, (&scratch, &data), count).context(kernel.to_owned())?;
            pe.barrier_all()?;
        }
        pe.free(data)?;
        let failed = (scratch.to_vec()?[0] as usize).checked_sub(1);
        Ok(failed.map_or(Ok(()), |line| {
            let text = SOURCE.lines().nth(line).unwrap_or_default().trim();
            bail!("PE {}, kernels.cu:{}: {text}", pe.pe(), line + 1)
        }))
    }

    /// Every case that applies. PEs that are processes take turns on the GPU, so they make few `rounds`.
    fn cases(self, rounds: u64, options: Options) -> Result<Verdicts> {
        let pe = self.job.context();
        let on_device = pe.world().heap().region.host.is_none();
        let mapped = options.direct || on_device || pe.size() == 1;
        let (block, full) = ((1, 64), (8 * self.job.cuda()?.multiprocessors()?, 256));
        let mut cases = vec![
            ("scalars", block, 0),
            ("transfers", block, rounds),
            ("signals", block, rounds),
            ("atomics", block, on_device.into()),
            ("fence_and_quiet", (1, 4), rounds),
            ("store_after_atomic", (1, 4), rounds.min(100)),
            ("barriers", block, rounds),
            ("collectives", (1, 128), 0),
        ];
        if self.nvshmem.version() != Version::V3_4_5 {
            let regions = ("regions", (16, 256), 3 << 16);
            cases.extend([("float_atomics", block, 0), ("queue_pairs", block, 0), regions]);
            cases.push(("uneven_warps", full, (full.0 * full.1).into()));
        }
        // About 40 bytes for each word, in a ring of 4 MiB.
        let words = if rounds < 100 { 1 << 20 } else { 1 << 22 };
        cases.extend([("laps", full, words), ("tickets", (128, 256), 1 << 15)]);
        cases.push(("jostled", (32, 256), 0));
        cases.extend(mapped.then_some(("strided", (1, 1), 0)));
        if options.without_peer_atomics {
            let need_none =
                ["scalars", "transfers", "fence_and_quiet", "barriers", "collectives", "strided"];
            cases.retain(|case| need_none.contains(&case.0));
        }
        let run =
            |(name, grid, count): (&str, _, _)| Ok((name.into(), self.case(name, grid, count)?));
        let verdicts = cases.into_iter().map(run).collect::<Result<_>>()?;
        self.nvshmem.detach()?;
        Ok(verdicts)
    }
}

/// Runs the cases on PEs that are threads. One fails if it does on any PE.
fn on_threads(builder: &Builder, pes: usize, image: &[u8], options: Options) -> Result<Verdicts> {
    let all = builder.spawn(pes, |job| {
        Rig::new(job, image, options)?.cases(if pes > 2 { 12_000 } else { 1200 }, options)
    })?;
    let merge = |ones: Verdicts, others: Verdicts| {
        ones.into_iter()
            .zip(others)
            .map(|((name, one), (_, other))| (name, one.and(other)))
            .collect()
    };
    Ok(all.into_iter().reduce(merge).unwrap_or_default())
}

fn in_every_configuration(base: &Builder, image: &[u8]) -> Verdicts {
    let mut verdicts = faults::survivable(base, image);
    let (usual, on_device) = (Options::default(), base.clone().heap(HeapKind::Device));
    for (configuration, builder, pes, options) in [
        ("three PEs", base, 3, usual),
        ("one PE", base, 1, usual),
        ("direct", base, 2, options(true, true)),
        ("device heap", &on_device, 2, usual),
        ("device heap without peer atomics", &on_device, 3, options(false, false)),
    ] {
        // The verdicts come only at the end, so this shows how far a run that is cut short has come.
        eprintln!("running [{configuration}]");
        let ran = on_threads(builder, pes, image, options);
        let ran = ran.unwrap_or_else(|error| vec![("all".into(), Err(error))]);
        verdicts.extend(ran.into_iter().map(|(name, v)| (format!("{name} [{configuration}]"), v)));
    }
    verdicts
}

/// Prints the verdicts, or only the failures if not `is_verbose`. Says whether all passed.
fn report(verdicts: &Verdicts, is_verbose: bool) -> bool {
    for (name, verdict) in verdicts {
        match verdict {
            Ok(()) if is_verbose => println!("{name}: ok"),
            Ok(()) => {}
            Err(error) => println!("{name}: FAILED: {error:#}"),
        }
    }
    let failed = verdicts.iter().filter(|(_, verdict)| verdict.is_err()).count();
    if is_verbose {
        println!("{} passed, {failed} failed, 0 skipped", verdicts.len() - failed);
    }
    failed == 0
}

fn main() -> Result<ExitCode> {
    let mut arguments = std::env::args().skip(1);
    let image = std::fs::read(arguments.next().context(USAGE)?)?;
    if let Err(error) = Cuda::new(0) {
        println!("skipped: {error}\n0 passed, 0 failed, 1 skipped");
        return Ok(ExitCode::SUCCESS);
    }
    // This is also the time limit of every kernel.
    let base = Builder::new().heap_size(128 << 20).timeout(Duration::from_secs(10));
    let passed = match arguments.next().as_deref() {
        None => report(&in_every_configuration(&base, &image), true),
        Some("launched") => {
            let job = base.timeout(Duration::from_secs(30)).start()?;
            let usual = Options::default();
            let passed =
                report(&Rig::new(&job, &image, usual)?.cases(12, usual)?, job.context().pe() == 0);
            job.finish().map(|()| passed)?
        }
        Some(ending) => faults::fatal(&base, &image, ending)?,
    };
    Ok(if passed { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
