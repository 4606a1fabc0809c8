//! A block's `sync` in a kernel, beside a minimal barrier between the same PEs.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use cudarc::driver::{CudaContext, CudaModule};
use farput::{Builder, HeapKind, RingFormat};

use super::sides::{Farput, Launch, ONE_THREAD};
use crate::Bench;
use crate::report::Row;
use crate::report::Target::AtMost;

const BARRIERS: u64 = 4096;

pub fn run(
    bench: &mut Bench,
    gpu: &Arc<CudaContext>,
    module: &Arc<CudaModule>,
    pes: usize,
) -> Result<()> {
    // Streams that share one of the GPU's queues would wait behind each other's waiting kernels.
    if pes > 2 && std::env::var("CUDA_DEVICE_MAX_CONNECTIONS").as_deref() != Ok("32") {
        bench.skip(format!("a sync of {pes} PEs: set CUDA_DEVICE_MAX_CONNECTIONS=32"));
        return Ok(());
    }
    let rounds = if bench.quick { 1 } else { 7 };
    let builder = Builder::new().heap(HeapKind::Device).heap_size(2 << 20).gpu(0);
    let builder = builder.ring_format(RingFormat::Native).timeout(Duration::from_secs(10));
    let times = builder.spawn(pes, |job| {
        let (pe, device) = (job.context(), job.device()?);
        let counters = pe.alloc_zeroed::<u64>(pes)?;
        let (words, module, stream) =
            (device.address(&counters)?, module.clone(), gpu.new_stream()?);
        let farput = Farput { words, device, module, stream };
        let mut report = farput.stream.alloc_zeros(3)?;
        let mut least = [f64::INFINITY; 2];
        // The first round only loads the kernels, which may wait for running ones.
        for round in 0..=rounds {
            for (kernel, least) in ["team_syncs", "bare_meetings"].into_iter().zip(&mut least) {
                let (first, count) = (round << 32, if round == 0 { 0 } else { BARRIERS });
                let launch = Launch { kernel, grid: (1, 256), first, count, ..ONE_THREAD };
                pe.barrier_all()?;
                farput.queue(launch, &mut report)?;
                farput.stream.synchronize()?;
                let nanoseconds = farput.read(launch, &report, 0)?.nanoseconds;
                if round > 0 {
                    *least = least.min(nanoseconds / BARRIERS as f64);
                }
            }
        }
        pe.barrier_all()?;
        anyhow::Ok(least)
    })?;
    let [sync, bare] = times[0];
    let row = Row::new(format!("a block's sync, {pes} PEs"), sync, "ns");
    bench.add(row.beside("bare meeting", bare).target(AtMost(1.2)));
    Ok(())
}
