//! Tests of the device header against the real proxy, on a GPU or on CPU threads.
//!
//! The kernels are in `kernels.cu` and the files that it includes. Start reading at `plan.rs`, which
//! says which cases run in which configurations, and then `cases.rs`.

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
mod plan;
mod streams;
mod suite;
mod teams;

use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use farput::gpu::cuda::Cuda;
use farput::{Builder, RingFormat};
use form::{Form, Rig, source};
use libtest_mimic::Arguments;
use suite::Suite;

const USAGE: &str =
    "usage: farput-device-tests FORM [reverse-offload] [mlx5 [rate]] [launched] [WORD...] [OPTION...]
  FORM      cpu=LIBRARY, nvrtc or cubin=FILE; or compile, to try NVRTC with no GPU
  reverse-offload
            use that ring format, for which FORM was built with -DFARPUT_REVERSE_OFFLOAD
  mlx5      post to a model of that NIC, for which FORM was built with -DFARPUT_MLX5
  rate      measure how fast, and test nothing else
  launched  join the launcher's job, and do not start PEs as threads
  WORD      run only the cases whose names have one of these; direct-only adds the
            case for a FORM that was built with -DFARPUT_DIRECT_ONLY
  OPTION    as for any Rust test program, such as --list or --skip WORD";

type Outcome<T = ()> = Result<T, Box<dyn std::error::Error + Send + Sync>>;
type Case = fn(&Rig<'_>) -> Outcome;

fn ensure(holds: bool, claim: &str) -> Outcome {
    if holds { Ok(()) } else { Err(format!("expected that {claim}").into()) }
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
    let on_mlx5 = arguments.next_if_eq("mlx5").is_some();
    let options = &[options, if on_mlx5 { &["-DFARPUT_MLX5"] } else { &[] }].concat();
    if form == "compile" {
        let source = if on_mlx5 { mlx5::FEW_KERNELS.into() } else { source() };
        // nvcc compiles these for the H100, so NVRTC takes the oldest and newest GPUs that it knows.
        let gpu = if format == RingFormat::Native { 75 } else { 120 };
        println!("NVRTC made {} bytes", Cuda::compile_for(gpu, &source, options)?.len());
        if format == RingFormat::Native && !on_mlx5 {
            println!("and {} for operations on streams", streams::compile()?);
        }
        return Ok(true);
    }
    let launched = arguments.next_if_eq("launched").is_some();
    let words: Vec<_> = std::iter::from_fn(|| arguments.next_if(|a| !a.starts_with('-'))).collect();
    let mut harness = Arguments::from_iter(std::env::args().take(1).chain(arguments));
    // Cases share the GPU, and the PEs of a launched job must run them in the same order.
    harness.test_threads = Some(1);
    let mut suite = Suite::new(open(&form, options)?, format);
    // This is also the time limit of every wait in a kernel.
    let limit = Duration::from_secs(if form.starts_with("cpu") { 120 } else { 15 });
    let base = Builder::new().heap_size(8 << 20).timeout(limit).ring_format(format);
    let job = launched.then(|| base.start()).transpose()?.map(Arc::new);
    if let Some(job) = &job {
        plan::launched(&mut suite, job);
        harness.logfile = (job.context().pe() != 0).then(|| "/dev/null".into());
    } else if on_mlx5 && words == ["rate"] {
        suite.with_builder("rate", &network::between_all(&base), mlx5::rate::measure);
    } else if on_mlx5 {
        let runs_all = words.is_empty() && harness.filter.is_none() && harness.skip.is_empty();
        mlx5::add(&mut suite, &base, runs_all);
    } else {
        plan::on_threads(&mut suite, &base);
        if words.iter().any(|word| word == "direct-only") {
            plan::direct_only(&mut suite, &base);
        }
    }

    // The harness takes only one filter.
    let mut trials = suite.trials;
    trials.retain(|trial| words.is_empty() || words.iter().any(|word| trial.name().contains(word)));
    ensure(
        trials.iter().any(|trial| !harness.is_filtered_out(trial)),
        "some case has such a name",
    )?;
    let conclusion = libtest_mimic::run(&harness, trials);
    job.and_then(Arc::into_inner).map_or(Ok(()), farput::Job::finish)?;
    Ok(!conclusion.has_failed())
}

fn main() -> ExitCode {
    // If two PEs' streams shared a hardware queue, a kernel that waits for the other PE would block it.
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
