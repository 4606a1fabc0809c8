//! A rank's buffer, stream and memory, on CPU threads or, with `TEST_ON_GPU` set, on GPU 0.

use std::cell::Cell;
use std::ffi::c_void;
use std::ptr::NonNull;
use std::sync::{Arc, Barrier};
use std::time::Duration;

use anyhow::Result;
use bytemuck::Pod;
use cudarc::driver::sys::{self, CUstreamCaptureMode};
use farput::gpu::cuda::{Cuda, Stream};
use farput::gpu::{self, Cpu, Platform};
use farput::{Backend, Builder, Job, Topology};
use farput_ep::{Address, Buffer, Options, Sizes};

/// What outputs hold before a call, and what follows every array.
const POISON: u8 = 0xa5;
const GAP: usize = 16;

pub fn is_on_gpu() -> bool {
    std::env::var_os("TEST_ON_GPU").is_some()
}

/// A job of threads.
#[derive(Clone, Copy, Debug)]
pub struct Setup {
    pub ranks: usize,
    pub topology: Topology,
    pub options: Options,
    pub is_over_tcp: bool,
    /// The device memory for each rank's arrays.
    pub arena_bytes: usize,
}

impl Setup {
    pub fn new(ranks: usize, topology: Topology, blocks: usize) -> Self {
        let mut options = Options::new(Sizes { message_bytes: 192 << 10, combine_bytes: 8 << 20 });
        options.multiprocessors = Some(blocks);
        options.timeout = Some(Duration::from_secs(if is_on_gpu() { 5 } else { 300 }));
        Self { ranks, topology, options, is_over_tcp: false, arena_bytes: 32 << 20 }
    }

    pub fn run(self, test: impl Fn(&Rig<'_>) -> Result<()> + Sync) {
        let gpu: Arc<dyn Platform> =
            if is_on_gpu() { Cuda::new(0).unwrap() } else { Arc::new(Cpu) };
        let mut builder = Builder::new().topology(self.topology).heap_size(1 << 20);
        if !is_on_gpu() {
            builder = builder.platform(gpu.clone());
        }
        if self.is_over_tcp {
            builder = builder.backend(Backend::Tcp).shared_memory(false);
        }
        let (meeting, ending) = (Barrier::new(self.ranks), Barrier::new(self.ranks));
        let rank = |job: &Job| {
            let world = job.context().team_world();
            let stream = is_on_gpu().then(|| job.cuda()?.stream()).transpose()?;
            let arena = gpu::Buffer::zeroed(&gpu, self.arena_bytes)?;
            let buffer = Buffer::new(job, &world, &self.options)?;
            let rig =
                Rig { job, buffer, gpu: &*gpu, stream, arena, used: 0.into(), meeting: &meeting };
            // Other ranks may be waiting for this one at a meeting, so a failure ends the process.
            // The test harness would then lose a panic's message, so that is printed here.
            let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| test(&rig)));
            if !matches!(outcome, Ok(Ok(()))) {
                use std::io::Write;
                let outcome = outcome.map_err(|panic| panic.downcast::<String>());
                let _ =
                    writeln!(std::io::stderr(), "rank {}: {outcome:?}, with {self:?}", rig.rank());
                std::process::abort();
            }
            ending.wait();
            anyhow::Ok(())
        };
        let outcome = builder.spawn(self.ranks, rank);
        // A test may have made a rank fail.
        let is_expected = |error: &anyhow::Error| {
            matches!(error.downcast_ref(), Some(farput::Error::PeerFailed { .. }))
        };
        assert!(outcome.as_ref().err().is_none_or(is_expected), "{outcome:?}");
    }
}

pub struct Rig<'a> {
    pub job: &'a Job,
    pub buffer: Buffer<'a>,
    gpu: &'a dyn Platform,
    stream: Option<Stream>,
    /// Ranks that share a GPU cannot allocate while kernels wait, so all arrays are cut from this.
    arena: gpu::Buffer<u8>,
    used: Cell<usize>,
    meeting: &'a Barrier,
}

impl Rig<'_> {
    pub fn rank(&self) -> usize {
        self.buffer.rank()
    }

    pub fn ranks(&self) -> usize {
        self.buffer.size()
    }

    pub fn stream(&self) -> *mut c_void {
        self.stream.as_ref().map_or(std::ptr::null_mut(), Stream::as_raw)
    }

    /// Waits for all threads, also those whose PEs have failed.
    pub fn meet(&self) {
        self.meeting.wait();
    }

    /// Waits for this rank's kernels, and returns what they have found.
    pub fn finish(&self) -> farput::Result<()> {
        self.stream.as_ref().map_or(Ok(()), Stream::synchronize)?;
        self.buffer.check()
    }

    /// Frees all arrays.
    pub fn clear(&self) {
        self.used.set(0);
    }

    pub fn write<T: Pod>(&self, to: Address, data: &[T]) {
        if !data.is_empty() {
            // SAFETY: tests write only within their arrays.
            unsafe { self.gpu.upload(to, NonNull::from(data).cast(), size_of_val(data)) }.unwrap();
        }
    }

    pub fn read<T: Pod>(&self, from: Address, len: usize) -> Vec<T> {
        let mut data = vec![T::zeroed(); len];
        let (bytes, to) = (size_of_val(&data[..]), NonNull::from(&mut data[..]).cast());
        if len > 0 {
            // SAFETY: tests read only within their arrays.
            unsafe { self.gpu.download(to, from, bytes) }.unwrap();
        }
        data
    }

    /// Reads a whole array, and checks that nothing was written past its end.
    pub fn whole<T: Pod>(&self, from: Address, len: usize) -> Vec<T> {
        let after = self.read::<u8>(from + (len * size_of::<T>()) as u64, GAP);
        assert_eq!(after, [POISON; GAP], "a kernel wrote past an array");
        self.read(from, len)
    }

    pub fn input<T: Pod>(&self, data: &[T]) -> Address {
        let address = self.output::<T>(data.len());
        self.write(address, data);
        address
    }

    pub fn output<T>(&self, len: usize) -> Address {
        let bytes = (len * size_of::<T>() + GAP).next_multiple_of(16);
        let start = self.used.replace(self.used.get() + bytes);
        assert!(start + bytes <= self.arena.len(), "the arena is full");
        self.write(self.arena.address() + start as u64, &vec![POISON; bytes]);
        self.arena.address() + start as u64
    }

    /// Returns a function that queues the calls of `queue` again. On a GPU that replays a graph.
    pub fn capture<'q>(&self, queue: impl Fn() -> Result<()> + 'q) -> Result<Replay<'q>> {
        if !is_on_gpu() {
            return Ok(Box::new(queue));
        }
        let context = cudarc::driver::CudaContext::new(0)?;
        let (stream, mut graph, mut runnable) = (self.stream().cast(), 0 as _, 0 as _);
        // SAFETY: the stream is this GPU's, and each call fills the handle that the next takes.
        unsafe {
            let mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
            sys::cuStreamBeginCapture_v2(stream, mode).result()?;
            queue()?;
            sys::cuStreamEndCapture(stream, &mut graph).result()?;
            sys::cuGraphInstantiateWithFlags(&mut runnable, graph, 0).result()?;
            sys::cuGraphUpload(runnable, stream).result()?;
        }
        self.meet();
        Ok(Box::new(move || {
            context.bind_to_thread()?;
            // SAFETY: the graph is never destroyed.
            Ok(unsafe { sys::cuGraphLaunch(runnable, stream) }.result()?)
        }))
    }
}

pub type Replay<'q> = Box<dyn Fn() -> Result<()> + 'q>;
