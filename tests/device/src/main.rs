//! The device header against the real proxy. Each case runs in each configuration.

mod arrays;
mod calls;
mod cases;
mod communicator;
mod faults;
mod flushed;
mod form;
mod memory;
mod mlx5;
mod network;
mod offload;
mod streams;
mod teams;

use std::process::ExitCode;
use std::sync::Arc;
use std::time::{Duration, Instant};

use farput::gpu::cuda::Cuda;
use farput::gpu::{Cpu, Platform};
use farput::{Builder, HeapKind, Job, RingFormat};
use farput_test_support::mixed;
use faults::Obstruction;
use form::{Bench, Form, source};

const USAGE: &str =
    "usage: farput-device-tests FORM [reverse-offload] [mlx5 [rate]] [launched] [WORD...]
  FORM      cpu=LIBRARY, nvrtc or cubin=FILE; or compile, to try NVRTC with no GPU
  reverse-offload
            use that ring format, for which FORM was built with -DFARPUT_REVERSE_OFFLOAD
  mlx5      post to a model of that NIC, for which FORM was built with -DFARPUT_MLX5
  rate      measure how fast, and test nothing else
  launched  join the launcher's job, and do not start PEs as threads
  WORD      run only the cases whose names have one of these; direct-only adds the
            case for a FORM that was built with -DFARPUT_DIRECT_ONLY";

type Outcome<T = ()> = Result<T, Box<dyn std::error::Error + Send + Sync>>;
type Case = fn(&Bench<'_>) -> Outcome;

fn ensure(holds: bool, claim: &str) -> Outcome {
    if holds { Ok(()) } else { Err(format!("it is not so that {claim}").into()) }
}

const CASES: &[(&str, Case)] = &[
    ("scalars", cases::scalars),
    ("atomics", cases::atomics),
    ("bulk", cases::bulk),
    ("signals", cases::signals),
    ("stress", |bench| cases::stress(bench, 1 << 16, 2)),
    ("timeout", faults::timeout),
];

struct Suite {
    form: Result<Form, String>,
    format: RingFormat,
    words: Vec<String>,
    /// Passed, failed and skipped.
    counts: [usize; 3],
    speaks: bool,
}

impl Suite {
    /// The cases that run in every configuration. A proxy runs no collectives on a device heap.
    fn cases(&self, heap: HeapKind) -> Vec<(&'static str, Case)> {
        let collectives = self.format == RingFormat::ReverseOffload && heap == HeapKind::Host;
        [CASES, calls::CASES, teams::CASES, if collectives { offload::CASES } else { &[] }].concat()
    }

    fn case(&mut self, name: &str, needs_gpu: bool, run: impl FnOnce(&Form) -> Outcome) {
        if !self.words.is_empty() && !self.words.iter().any(|word| name.contains(word.as_str())) {
            return;
        }
        let start = Instant::now();
        let (column, verdict) = match &self.form {
            Err(reason) => (2, format!("skipped: {reason}")),
            Ok(form) if needs_gpu && !form.is_gpu() => (2, "skipped: it needs a GPU".into()),
            Ok(form) => match run(form) {
                Ok(()) => (0, format!("ok ({:.1?})", start.elapsed())),
                Err(error) => (1, format!("FAILED: {error}")),
            },
        };
        self.counts[column] += 1;
        if self.speaks || column == 1 {
            println!("{name}: {verdict}");
        }
    }

    fn on_threads(
        &mut self,
        name: &str,
        needs_gpu: bool,
        builder: &Builder,
        pes: usize,
        case: impl Fn(&Bench<'_>) -> Outcome + Sync,
    ) {
        self.case(name, needs_gpu, |form| {
            builder.spawn(pes, |job| together(job, form, &case)).map(drop)
        });
    }

    fn run_on_threads(&mut self, base: &Builder) {
        let network = network::between_all(base);
        let mut on_device = base.clone().heap(HeapKind::Device);
        if self.form.as_ref().is_ok_and(|form| !form.is_gpu()) {
            on_device = on_device.platform(Arc::new(Cpu));
        }
        let platform: Arc<dyn Platform> = match &self.form {
            Ok(Form::Gpu(cuda, _)) => cuda.clone(),
            _ => Arc::new(Cpu),
        };
        let cluster = mixed::cluster(base, &platform);
        let configurations = [
            ("default", base.clone(), 2),
            ("one PE", base.clone(), 1),
            ("proxy only, small ring", base.clone().direct(false).ring_size(4096), 3),
            ("three rings", base.clone().proxy_threads(3), 2),
            ("network", network.clone(), 2),
            ("network, two rings", network.clone().proxy_threads(2), 2),
            ("device heap", on_device.clone(), 2),
            ("device heap, three PEs", on_device.clone().proxy_threads(2), 3),
            ("device heap, network, mapped in pairs", cluster.clone(), 3),
            ("device heap, network, all mapped", cluster.clone().proxy_threads(2), 2),
            ("device heap, network, none mapped", cluster.shared_memory(false), 2),
        ];
        streams::run(self, &configurations);
        // A communicator uses no ring, so one format is enough.
        if self.format == RingFormat::Native {
            communicator::run(self, base, &on_device);
        }
        for (configuration, builder, pes) in &configurations {
            let on_device = configuration.starts_with("device heap");
            for (name, case) in
                self.cases(if on_device { HeapKind::Device } else { HeapKind::Host })
            {
                self.on_threads(&format!("{name} [{configuration}]"), false, builder, *pes, case);
            }
        }
        self.run_on_flushed_rings(base);
        self.run_on_memory(base, &platform);
        // Enough for a second round of messages.
        self.on_threads("barriers of ten", false, base, 10, teams::barriers);
        self.on_threads("barriers of ten [device heap]", false, &on_device, 10, teams::barriers);
        self.on_threads("rounding", false, base, 1, teams::rounding);
        for (name, builder) in
            [("default", base), ("network", &network), ("device heap", &on_device)]
        {
            self.on_threads(&format!("team misuse [{name}]"), false, builder, 2, teams::misuse);
            self.on_threads(
                &format!("lone mistake [{name}]"),
                false,
                builder,
                10,
                teams::lone_mistake,
            );
            if self.format == RingFormat::Native {
                self.case(&format!("deserted [{name}]"), false, |form| {
                    teams::deserted(builder, form)
                });
            }
            self.case(&format!("dead member [{name}]"), false, |form| {
                teams::dead_member(builder, form)
            });
        }
        self.on_threads("allocators", false, base, 1, cases::allocators);
        self.on_threads("misuse", false, base, 1, faults::misuse);
        self.on_threads("misuse [device heap]", false, &on_device, 2, faults::misuse);
        self.on_threads("misuse [network]", false, &network, 2, faults::misuse);
        self.case("dead peer", false, |form| faults::dead_peer(base, form));
        self.case("dead peer [network]", false, |form| faults::dead_peer(&network, form));
        self.case("dead peer, direct", false, |form| faults::dead_mapped_peer(base, form));
        self.case("dead peer, direct [device heap]", false, |form| {
            faults::dead_mapped_peer(&on_device, form)
        });
        if self.words.iter().any(|word| word == "direct-only") {
            self.on_threads("direct-only on a host heap", false, base, 1, |bench| {
                faults::unfit(bench, "FARPUT_HEAP=device")
            });
        }
        for obstruction in [Obstruction::FirstLaunch, Obstruction::FullQueue, Obstruction::Free] {
            let name = format!("obstructed by {obstruction:?}");
            self.on_threads(&name, true, &base.clone().direct(false), 1, |bench| {
                faults::obstructed(bench, obstruction)
            });
        }
        // Far more warps than the ring holds, whose lanes diverge while they wait for room.
        self.on_threads("crowded ring", true, &base.clone().ring_size(4096), 2, |bench| {
            cases::stress(bench, 1 << 19, 4)
        });
        if self.format == RingFormat::ReverseOffload {
            self.on_threads("bad collectives", false, base, 1, offload::bad_collectives);
            let native = base.clone().ring_format(RingFormat::Native);
            return self.on_threads("wrong format", false, &native, 1, |bench| {
                faults::unfit(bench, "FARPUT_RING_FORMAT")
            });
        }
        let large = base.clone().heap_size(136 << 20).proxy_threads(6).direct(false);
        self.on_threads("a billion commands", true, &large, 2, |bench| {
            cases::stress(bench, 1 << 24, 32)
        });
    }

    fn run_launched(&mut self, job: &Job) {
        self.speaks = job.context().pe() == 0;
        let on_host = job.context().world().heap().region.host.is_some();
        let cases = self.cases(if on_host { HeapKind::Host } else { HeapKind::Device });
        let on_streams = if self.format == RingFormat::Native { streams::CASES } else { &[] };
        for (name, case) in
            cases.iter().chain(on_streams).chain(&[("misuse", faults::misuse as Case)])
        {
            self.case(name, false, |form| together(job, form, case));
        }
    }
}

/// No PE frees anything before all have finished with the GPU.
fn together(job: &Job, form: &Form, case: impl Fn(&Bench<'_>) -> Outcome) -> Outcome {
    let bench = Bench::new(job, form)?;
    job.context().barrier_all()?;
    case(&bench)?;
    Ok(job.context().barrier_all()?)
}

/// The form, or why this machine cannot run it.
fn open(form: &str, options: &[&str]) -> Outcome<Result<Form, String>> {
    let (kind, path) = form.split_once('=').unwrap_or((form, ""));
    if kind == "cpu" {
        // SAFETY: the library is kernels.cu, which does nothing as it loads.
        return Ok(Ok(Form::Cpu(unsafe { libloading::Library::new(path) }?)));
    }
    let cuda = match Cuda::new(0) {
        _ if !["nvrtc", "cubin"].contains(&kind) => return Err(USAGE.into()),
        Err(error) => return Ok(Err(error.to_string())),
        Ok(_) if !Cuda::has_compiler() => return Ok(Err("NVRTC was not found".into())),
        Ok(cuda) => cuda,
    };
    let program = if kind == "nvrtc" {
        cuda.compile(&source(), options)?
    } else {
        // SAFETY: the file is nvcc's output.
        unsafe { cuda.load(&std::fs::read(path)?) }?
    };
    Ok(Ok(Form::Gpu(cuda, program)))
}

fn run() -> Outcome<bool> {
    let mut arguments = std::env::args().skip(1).peekable();
    let form = arguments.next().ok_or(USAGE)?;
    let (format, options): (_, &[&str]) = match arguments.next_if_eq("reverse-offload") {
        Some(_) => (RingFormat::ReverseOffload, &["-DFARPUT_REVERSE_OFFLOAD"]),
        None => (RingFormat::Native, &[]),
    };
    let posts = arguments.next_if_eq("mlx5").is_some();
    let options = &[options, if posts { &["-DFARPUT_MLX5"] } else { &[] }].concat();
    if form == "compile" {
        let source = if posts { mlx5::FEW_KERNELS.into() } else { source() };
        // nvcc compiles these for the H100, so NVRTC takes the oldest and newest GPUs that it knows.
        let gpu = if format == RingFormat::Native { 75 } else { 120 };
        println!("NVRTC made {} bytes", Cuda::compile_for(gpu, &source, options)?.len());
        if format == RingFormat::Native && !posts {
            println!("and {} for operations on streams", streams::compile()?);
        }
        return Ok(true);
    }
    let launched = arguments.next_if_eq("launched").is_some();
    let mut suite = Suite {
        form: open(&form, options)?,
        format,
        words: arguments.collect(),
        counts: [0; 3],
        speaks: true,
    };
    // This is also the time limit of every wait in a kernel.
    let limit = Duration::from_secs(if form.starts_with("cpu") { 120 } else { 15 });
    let base = Builder::new().heap_size(8 << 20).timeout(limit).ring_format(format);
    if launched {
        let job = base.start()?;
        suite.run_launched(&job);
        job.finish()?;
    } else if posts {
        suite.run_on_mlx5(&base);
    } else {
        suite.run_on_threads(&base);
    }
    let [passed, failed, skipped] = suite.counts;
    if suite.speaks {
        println!("{passed} passed, {failed} failed, {skipped} skipped");
    }
    Ok(failed == 0 && passed + skipped > 0)
}

fn main() -> ExitCode {
    // PEs' streams that shared a hardware queue would wait behind each other's waiting kernels.
    if std::env::var_os("CUDA_DEVICE_MAX_CONNECTIONS").is_none() {
        // SAFETY: there is no other thread yet.
        unsafe { std::env::set_var("CUDA_DEVICE_MAX_CONNECTIONS", "32") };
    }
    let passed = run().unwrap_or_else(|error| {
        eprintln!("{error}");
        false
    });
    if passed { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
