//! Timing one case on one PE, with farput and with NCCL.

use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context as _, Result, ensure};
use cudarc::driver::{CudaContext, CudaStream, sys};
use farput::gpu::{Buffer, Platform};
use farput::{Communicator, GpuArray, Job, Number, Reduction, Symmetric, Team, bf16};

use super::case::{Arrays, Call, Case, Type};
use super::nccl::Rank;

pub struct Rig<'a> {
    job: &'a Job,
    gpu: Arc<dyn Platform>,
    pub stream: Arc<CudaStream>,
    communicator: Communicator<'a>,
    /// A destination and a source of each kind.
    ordinary: [Buffer<u8>; 2],
    symmetric: [Symmetric<'a, u8>; 2],
    rounds: usize,
}

impl<'a> Rig<'a> {
    /// For arrays of up to `bytes`. It makes this thread's current GPU the job's.
    pub fn new(job: &'a Job, world: &'a Team<'a>, bytes: usize, rounds: usize) -> Result<Self> {
        let (pe, gpu) = (job.context(), job.gpu()?);
        Ok(Self {
            job,
            stream: CudaContext::new(job.cuda()?.ordinal())?.new_stream()?,
            communicator: job.communicator(world)?,
            ordinary: [Buffer::zeroed(&gpu, bytes)?, Buffer::zeroed(&gpu, bytes)?],
            symmetric: [pe.alloc(bytes)?, pe.alloc(bytes)?],
            gpu,
            rounds,
        })
    }

    fn addresses(&self, case: &Case) -> Result<[u64; 2]> {
        let on_heap = |nth: usize| {
            self.job
                .device_address(&self.symmetric[nth], self.communicator.rank())?
                .context("it is mapped")
        };
        Ok(match case.arrays {
            Arrays::Ordinary => self.ordinary.each_ref().map(Buffer::address),
            Arrays::Symmetric => [on_heap(0)?, on_heap(1)?],
            Arrays::SymmetricInPlace => [on_heap(1)?; 2],
        })
    }

    fn enqueue<T: Number>(&self, case: &Case, [to, from]: [u64; 2]) -> Result<()> {
        let (rank, size) = (self.communicator.rank(), self.communicator.size());
        let [to_len, from_len] = case.lengths(size);
        // SAFETY: the rig's arrays are that long, and it waits for its stream after each case.
        let (on, to, from) = unsafe {
            let on = self.communicator.on_stream(self.stream.cu_stream().cast());
            (on, GpuArray::<T>::from_raw(to, to_len), GpuArray::from_raw(from, from_len))
        };
        Ok(match case.call {
            Call::AllReduce => on.all_reduce(to, from, Reduction::Sum),
            Call::Reduce => on.reduce(to, from, Reduction::Sum, 0),
            Call::ReduceScatter => on.reduce_scatter(to, from, Reduction::Sum),
            Call::AllGather => on.all_gather(to, from),
            Call::Broadcast => on.broadcast(to, from, 0),
            Call::AllToAll => on.all_to_all(to, from),
            Call::SendReceive => {
                on.send_receive(from, (rank + 1) % size, to, (rank + size - 1) % size)
            }
        }?)
    }

    /// The microseconds of one call of farput's.
    pub fn time_farput(&self, case: &Case) -> Result<f64> {
        let enqueue = match case.element {
            Type::Bfloat16 => Self::enqueue::<bf16>,
            Type::F32 => Self::enqueue::<f32>,
            Type::U8 => Self::enqueue::<u8>,
        };
        let time = self.time(case, |arrays| enqueue(self, case, arrays));
        self.communicator.check()?;
        time
    }

    /// The microseconds of one call of NCCL's.
    pub fn time_nccl(&self, case: &Case, nccl: &Rank<'_>) -> Result<f64> {
        // SAFETY: the rig's arrays are long enough, and it waits for its stream after each case.
        self.time(case, |arrays| unsafe {
            nccl.enqueue(case, arrays, self.stream.cu_stream().cast())
        })
    }

    /// Waits for every PE's stream.
    fn synchronize_all(&self) -> Result<()> {
        self.stream.synchronize()?;
        Ok(self.job.context().barrier_all()?)
    }

    fn time(&self, case: &Case, call: impl Fn([u64; 2]) -> Result<()>) -> Result<f64> {
        let (rank, size) = (self.communicator.rank(), self.communicator.size());
        let (arrays @ [to, from], result) = (self.addresses(case)?, case.result(rank, size));
        let (input, poison) = (case.input(rank, size), vec![0xff; result.len()]);
        let checked = |run: &dyn Fn() -> Result<f64>| {
            for (address, data) in [(to, &poison), (from, &input)] {
                // SAFETY: the rig's arrays are long enough.
                unsafe { self.gpu.upload(address, NonNull::from(&data[..]).cast(), data.len()) }?;
            }
            self.synchronize_all()?;
            let time = run()?;
            self.synchronize_all()?;
            let mut got = vec![0_u8; result.len()];
            // SAFETY: as above.
            unsafe { self.gpu.download(NonNull::from(&mut got[..]).cast(), to, got.len()) }?;
            ensure!(got == result, "{case} gave a wrong result on rank {rank}");
            Ok(time)
        };
        let calls = ((1 << 28) / case.bytes).clamp(4, 200);
        let many = || (0..calls).try_for_each(|_| call(arrays));
        let timed = || {
            // This first call also makes NCCL connect, which it cannot do inside a graph.
            call(arrays)?;
            self.synchronize_all()?;
            let seconds = if case.is_eager { self.launch(many) } else { self.replay(many) };
            Ok(seconds? * 1e6 / calls as f64)
        };
        if case.arrays == Arrays::SymmetricInPlace {
            // Sums in place soon overflow, so one call is checked by itself.
            checked(&|| call(arrays).map(|()| 0.0))?;
            return timed();
        }
        checked(&timed)
    }

    /// The least seconds that it takes to launch `calls` and wait for them.
    fn launch(&self, calls: impl Fn() -> Result<()>) -> Result<f64> {
        (0..self.rounds).try_fold(f64::INFINITY, |best, _| {
            self.synchronize_all()?;
            let start = Instant::now();
            calls()?;
            self.stream.synchronize()?;
            Ok(best.min(start.elapsed().as_secs_f64()))
        })
    }

    /// The mean seconds of a graph of `calls`, among replays that follow each other.
    fn replay(&self, calls: impl Fn() -> Result<()>) -> Result<f64> {
        let (stream, timing) =
            (self.stream.cu_stream(), Some(sys::CUevent_flags::CU_EVENT_DEFAULT));
        let (mut graph, mut runnable) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: each handle comes from the call before, and is destroyed after its last use.
        unsafe {
            let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
            sys::cuStreamBeginCapture_v2(stream, mode).result()?;
            let queued = calls();
            sys::cuStreamEndCapture(stream, &mut graph).result()?;
            queued?;
            sys::cuGraphInstantiateWithFlags(&mut runnable, graph, 0).result()?;
            sys::cuGraphUpload(runnable, stream).result()?;
            let [start, end] = [(); 2].map(|()| self.stream.context().new_event(timing));
            let (start, end) = (start?, end?);
            self.synchronize_all()?;
            // The first replays bring the PEs into step.
            for (replays, event) in [(2, &start), (self.rounds, &end)] {
                (0..replays).try_for_each(|_| sys::cuGraphLaunch(runnable, stream).result())?;
                event.record(&self.stream)?;
            }
            self.synchronize_all()?;
            sys::cuGraphExecDestroy(runnable).result()?;
            sys::cuGraphDestroy(graph).result()?;
            Ok(f64::from(start.elapsed_ms(&end)?) / 1e3 / self.rounds as f64)
        }
    }
}
