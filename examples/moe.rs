//! Layers of a mixture of experts, on `farput-ep`: each token goes to its experts, and their rows come
//! back and are summed by weight. The experts here return their rows as they are.
//!
//! The PEs are threads that share GPU 0. With no GPU or no NVRTC, CPU threads run the same kernels.
//!
//! `moe [PES [HIDDEN [LAYERS]]]`

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, ensure};
use farput::gpu::cuda::{Cuda, Stream};
use farput::gpu::{self, Cpu};
use farput::{Builder, Job, bf16};
use farput_ep::{Buffer, LowLatencyCombine, LowLatencyDispatch, Options, Shape, Sizes};

const TOKENS: usize = 128;
const TOP_K: usize = 8;
const EXPERTS_ON_EACH: usize = 8;

/// Runs the layers on one PE, checks their result, and returns the time that one took.
fn run_layers(job: &Job, shape: Shape, layers: u32, is_on_gpu: bool) -> Result<Duration> {
    let (pe, gpu) = (job.context(), job.gpu()?);
    let (world, ranks, rows) = (pe.team_world(), pe.size(), shape.experts * TOKENS);
    let mut random = fastrand::Rng::with_seed(pe.pe() as u64);
    let tokens: Vec<bf16> = (0..TOKENS * shape.hidden).map(|_| random.i8(-16..16).into()).collect();
    let mut choose = |_| random.choose_multiple(0..shape.experts as i64, TOP_K);
    let choices: Vec<i64> = (0..TOKENS).flat_map(&mut choose).collect();

    let x = gpu::Buffer::from_slice(&gpu, &tokens)?;
    let choices = gpu::Buffer::from_slice(&gpu, &choices)?;
    let weights = gpu::Buffer::from_slice(&gpu, &[1.0 / TOP_K as f32; TOKENS * TOP_K])?;
    let expert_rows = gpu::Buffer::<bf16>::zeroed(&gpu, rows * shape.hidden)?;
    let counts = gpu::Buffer::<i32>::zeroed(&gpu, EXPERTS_ON_EACH)?;
    let source_tokens = gpu::Buffer::<i32>::zeroed(&gpu, rows)?;
    let source_ranges = gpu::Buffer::<i64>::zeroed(&gpu, shape.experts)?;
    let handle = gpu::Buffer::<u32>::zeroed(&gpu, shape.handle_words(ranks, TOP_K))?;
    let combined = gpu::Buffer::<bf16>::zeroed(&gpu, tokens.len())?;
    let dispatch = LowLatencyDispatch {
        shape,
        tokens: TOKENS,
        top_k: TOP_K,
        x: x.address(),
        choices: choices.address(),
        rows: expert_rows.address(),
        counts: counts.address(),
        source_tokens: source_tokens.address(),
        source_ranges: source_ranges.address(),
        handle: handle.address(),
        ..Default::default()
    };
    let combine = LowLatencyCombine {
        shape,
        tokens: TOKENS,
        top_k: TOP_K,
        rows: expert_rows.address(),
        choices: choices.address(),
        weights: weights.address(),
        handle: handle.address(),
        combined: combined.address(),
        ..Default::default()
    };

    // PEs that share a GPU all allocate before any launches, so the buffer, which they make
    // together, comes last.
    let stream = is_on_gpu.then(|| job.cuda()?.stream()).transpose()?;
    let buffer = Buffer::new(job, &world, &Options::new(Sizes::low_latency(shape, ranks)?))?;
    let (start, raw) =
        (Instant::now(), stream.as_ref().map_or(std::ptr::null_mut(), Stream::as_raw));
    // SAFETY: the arrays have these shapes, and the stream is awaited before any is dropped.
    let queued = (0..layers).try_for_each(|_| unsafe {
        buffer.low_latency_dispatch(&dispatch, raw)?;
        // A model's experts would run here, on the first `counts[e]` of each expert's rows.
        buffer.low_latency_combine(&combine, raw)
    });
    stream.as_ref().map_or(Ok(()), Stream::synchronize)?;
    let time = start.elapsed() / layers;
    queued.and_then(|()| buffer.check())?;
    buffer.close()?;

    ensure!(combined.to_vec()? == tokens, "MISMATCH: PE {} got other tokens back", pe.pe());
    Ok(time)
}

fn main() -> Result<()> {
    // With fewer queues than streams, one PE's kernel could queue behind another that waits for it.
    // SAFETY: there is no other thread yet.
    unsafe { std::env::set_var("CUDA_DEVICE_MAX_CONNECTIONS", "32") };
    let is_on_gpu = Cuda::new(0).is_ok() && Cuda::has_compiler();
    let mut numbers: [u32; 3] = if is_on_gpu { [4, 7168, 100] } else { [4, 128, 3] };
    for (nth, text) in std::env::args().skip(1).enumerate() {
        let usage = "usage: moe [PES [HIDDEN [LAYERS]]], with numbers above 0";
        let number = text.trim().parse().ok().filter(|&number| number > 0);
        *numbers.get_mut(nth).context(usage)? = number.context(usage)?;
    }
    let [pes, hidden, layers] = numbers.map(|number| number as usize);
    let shape = Shape { max_tokens: TOKENS, hidden, experts: EXPERTS_ON_EACH * pes };
    // This refuses a bad shape before anything is allocated for it.
    Sizes::low_latency(shape, pes)?;

    let builder = Builder::new().timeout(Duration::from_secs(300));
    let builder = if is_on_gpu { builder } else { builder.platform(Arc::new(Cpu)) };
    let times = builder.spawn(pes, |job| run_layers(job, shape, layers as u32, is_on_gpu))?;
    let place = if is_on_gpu { "GPU 0" } else { "CPU threads" };
    println!("{pes} PEs on {place}, {TOKENS} tokens each, hidden size {hidden}, top-{TOP_K}");
    println!("verified: {:.0?} a layer", times.into_iter().max().unwrap_or_default());
    Ok(())
}
