//! The dispatch and combine steps of a mixture-of-experts layer, driven by kernels. moe.cu has them.
//!
//! It runs them on each path, beside a version in which the host copies the same rows to the same
//! memory, and checks every result against a serial one. The PEs are threads that share GPU 0. With
//! no GPU or no NVRTC, CPU threads run the same kernels.
//!
//! `moe [PES [HIDDEN [LAYERS]]]`

mod cpu;
mod gpu;
mod layer;
mod problem;
mod stream;

use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, bail, ensure};
use farput::gpu::Buffer;
use farput::gpu::cuda::Cuda;
use farput::{Builder, HeapKind, Job, RingFormat};

use layer::{Board, Handover, Inputs, Layer};
use problem::{Batch, MAX_PES, Routing, TOKENS};
use stream::{Arguments, Machine, Work};

/// Layers take these by turns, so a row that is left from the last layer is a wrong one. The first
/// is only checked, and the rest are timed too.
const BATCHES: [Routing; 4] =
    [Routing::Lopsided, Routing::Uneven, Routing::Uneven, Routing::Uneven];

/// Each path's name, heap, and whether kernels may store straight into a peer's heap.
const PATHS: [(&str, HeapKind, bool); 3] = [
    ("direct", HeapKind::Device, true),
    ("proxy signals", HeapKind::Host, true),
    ("proxy", HeapKind::Host, false),
];

#[derive(Clone, Copy)]
enum Method {
    Kernels,
    Graph,
    Host(Handover),
}

const METHODS: [Method; 4] = [
    Method::Kernels,
    Method::Graph,
    Method::Host(Handover::Synchronize),
    Method::Host(Handover::Events),
];

#[derive(Clone, Copy)]
struct Size {
    pes: usize,
    hidden: usize,
    layers: usize,
}

/// Runs `passes` times through `batches`, checks the outputs, and returns the seconds of a layer.
fn trial(
    job: &Job,
    layer: &Layer<'_>,
    method: Method,
    batches: &[(Inputs, Vec<u16>)],
    passes: usize,
) -> Result<f64> {
    let (pe, gpu) = (job.context(), job.gpu()?);
    let outputs = batches.iter().map(|(_, expected)| Buffer::zeroed(&gpu, expected.len()));
    let outputs = outputs.collect::<Result<Vec<_>, _>>()?;
    let arguments: Vec<Arguments> =
        batches.iter().zip(&outputs).map(|(batch, out)| layer.arguments(&batch.0, out)).collect();
    let pass: Work<'_> = Box::new(|| {
        // SAFETY: the stream is awaited below, before any buffer is dropped.
        arguments.iter().try_for_each(|&arguments| unsafe {
            match method {
                Method::Kernels | Method::Graph => layer.by_kernels(arguments),
                Method::Host(handover) => layer.by_host(arguments, handover),
            }
        })
    });
    let pass = if let Method::Graph = method { layer.stream.capture(pass)? } else { pass };

    // PEs that share a GPU all allocate before any launches, and free after all have ended.
    pe.barrier_all()?;
    let start = Instant::now();
    let queued = (0..passes).try_for_each(|_| pass());
    let ended = layer.stream.synchronize(matches!(method, Method::Host(_))).and(queued);
    let seconds = start.elapsed().as_secs_f64();
    // Said now, since freeing memory on the way out waits until the other PEs' kernels give up too.
    ended.and_then(|()| Ok(layer.device.quiet()?)).inspect_err(|error| {
        let waits: String = layer.device.waits().iter().map(|wait| format!("\n  {wait}")).collect();
        eprintln!("moe: PE {}: {error:#}{waits}", pe.pe());
    })?;
    pe.barrier_all()?;

    for (output, (_, expected)) in outputs.iter().zip(batches) {
        let wrong = output.to_vec()?.iter().zip(expected).filter(|(a, b)| a != b).count();
        ensure!(wrong == 0, "MISMATCH: {wrong} values of PE {} differ from the serial", pe.pe());
    }
    Ok(seconds / (passes * batches.len()) as f64)
}

/// For each of several interleaved rounds, the seconds of a layer by each method.
fn measure(job: &Job, layer: &Layer<'_>, size: Size) -> Result<Vec<Vec<f64>>> {
    let batch = |(nth, routing)| {
        let batch = Batch::new(routing, nth, job.context().pe(), size.pes, size.hidden);
        Ok((Inputs::new(&job.gpu()?, &batch)?, batch.solve_serially()))
    };
    let batches = BATCHES.into_iter().enumerate().map(batch).collect::<Result<Vec<_>>>()?;
    let round = |batches, passes| -> Result<Vec<f64>> {
        METHODS.iter().map(|&method| trial(job, layer, method, batches, passes)).collect()
    };
    round(&batches, 1)?;
    let timed = &batches[1..];
    (0..3).map(|_| round(timed, size.layers.div_ceil(timed.len()))).collect()
}

fn compare(machine: &dyn Machine, size: Size) -> Result<()> {
    let cores = std::thread::available_parallelism()?.get();
    for (name, heap, direct) in PATHS {
        // The bus is full with a few blocks. More would only delay the first rows to cross it.
        let all_blocks = if heap == HeapKind::Device { u32::MAX } else { 64 };
        let share = all_blocks.min(machine.resident_blocks()) / size.pes as u32;
        let blocks = share.clamp(2, 2 * TOKENS as u32) & !1;
        let proxies = if direct { 1 } else { (cores / size.pes).clamp(1, 8) };

        let board = Board::new(machine.platform())?;
        let by_pe = Builder::new()
            .platform(machine.platform())
            .heap(heap)
            .heap_size(layer::symmetric_bytes(size.pes, size.hidden))
            .direct(direct)
            .proxy_threads(proxies)
            .ring_format(RingFormat::Native)
            // It is also the limit of every wait in a kernel.
            .timeout(Duration::from_secs(60))
            .spawn(size.pes, |job| {
                measure(job, &Layer::new(job, machine, &board, size.hidden, blocks)?, size)
            })
            .with_context(|| format!("{} PEs, path {name}", size.pes))?;

        // A round lasts until its slowest PE has ended, and the best round counts.
        let [kernels, graph, synchronized, events] = [0, 1, 2, 3].map(|method| {
            let round = |nth: usize| by_pe.iter().map(|pe| pe[nth][method]).fold(0.0, f64::max);
            (0..by_pe[0].len()).map(round).fold(f64::INFINITY, f64::min) * 1e6
        });
        let lead = synchronized.min(events) / kernels;
        println!(
            "{:3}  {name:13}  {kernels:8.0}  {graph:8.0}  {synchronized:13.0}  {events:12.0}  {lead:8.2}",
            size.pes
        );
    }
    Ok(())
}

fn start() -> Result<()> {
    let usage = "usage: moe [PES [HIDDEN [LAYERS]]], with 2 to 8 PEs and a hidden size that is a \
                 multiple of 8, up to 16384";
    let mut numbers = [None; 3];
    for (nth, text) in std::env::args().skip(1).enumerate() {
        let number = text.trim().parse::<usize>().ok().filter(|&number| number > 0);
        *numbers.get_mut(nth).context(usage)? = Some(number.context(usage)?);
    }
    let [pes @ (None | Some(2..=MAX_PES)), hidden @ (None | Some(..=16384)), layers] = numbers
    else {
        bail!(usage)
    };
    ensure!(hidden.is_none_or(|hidden| hidden % 8 == 0), usage);

    let (machine, usual_hidden, usual_layers): (Box<dyn Machine>, _, _) = match Cuda::new(0) {
        Ok(cuda) if Cuda::has_compiler() => (Box::new(gpu::Gpu::new(cuda)?), 7168, 30),
        Ok(_) => (Box::new(cpu::CpuThreads::new("NVRTC was not found".into())?), 64, 3),
        Err(error) => (Box::new(cpu::CpuThreads::new(error.to_string())?), 64, 3),
    };
    let (hidden, layers) = (hidden.unwrap_or(usual_hidden), layers.unwrap_or(usual_layers));
    println!("{TOKENS} tokens a PE, hidden size {hidden}, top-8, by {}", machine.name());
    println!("microseconds a layer, and the better host-driven time over the kernels':");
    println!("PEs  path            kernels     graph  host, waiting  host, events  speed-up");
    for pes in pes.map_or(vec![2, 4, 8], |pes| vec![pes]) {
        compare(&*machine, Size { pes, hidden, layers })?;
    }
    println!("verified: every output equals the serial result");
    Ok(())
}

fn main() -> ExitCode {
    // With fewer queues than streams, one PE's kernel could queue behind another that waits for it.
    // SAFETY: there is no other thread yet.
    unsafe { std::env::set_var("CUDA_DEVICE_MAX_CONNECTIONS", "32") };
    farput::log_to_stderr();
    start().map_or_else(
        |error| {
            eprintln!("moe: {error:#}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
