//! Runs the kernels on GPU 0, through `cudarc`.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context as _, Result};
use cudarc::driver::sys::{CUevent_flags, CUfunction_attribute, CUgraphInstantiate_flags};
use cudarc::driver::{
    CudaContext, CudaEvent, CudaFunction, CudaStream, DeviceRepr, LaunchConfig, PushKernelArg, sys,
};
use cudarc::nvrtc::Ptx;
use farput::gpu::Platform;
use farput::gpu::cuda::Cuda;

use crate::problem::MAX_PES;
use crate::stream::{Arguments, Machine, SOURCES, Stream, Work};

const KERNELS: &str = "plan dispatch experts combine \
    publish_manifest pack_tokens read_manifests unpack_rows pack_rows sum_rows";

pub struct Gpu {
    cuda: Arc<Cuda>,
    context: Arc<CudaContext>,
    multiprocessors: u32,
    kernels: HashMap<&'static str, CudaFunction>,
    /// One for each PE. They are made together, so that the driver gives each a queue of its own.
    streams: Vec<Arc<CudaStream>>,
    /// Two for each PE.
    events: Vec<CudaEvent>,
}

impl Gpu {
    pub fn new(cuda: Arc<Cuda>) -> Result<Self> {
        let context = CudaContext::new(cuda.ordinal())?;
        let (major, minor) = context.compute_capability()?;
        let source = SOURCES[2..].iter().fold(SOURCES[1].1.to_owned(), |source, (name, text)| {
            source.replace(&format!("#include \"{name}\""), text)
        });
        let image = Cuda::compile_for((10 * major + minor) as u32, &source, &[])?;
        let module = context.load_module(Ptx::from_binary(image))?;
        // All are loaded now, since loading later could wait for another PE's running kernel. All
        // ask for the same split of the cache, so any can join any other on a multiprocessor.
        let load = |name: &'static str| {
            let kernel = module.load_function(name)?;
            let split = CUfunction_attribute::CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT;
            kernel.set_attribute(split, 10).map(|()| (name, kernel))
        };
        Ok(Self {
            multiprocessors: cuda.multiprocessors()?,
            kernels: KERNELS.split(' ').map(load).collect::<Result<_, _>>()?,
            streams: (0..MAX_PES).map(|_| context.new_stream()).collect::<Result<_, _>>()?,
            events: (0..2 * MAX_PES).map(|_| context.new_event(None)).collect::<Result<_, _>>()?,
            cuda,
            context,
        })
    }
}

impl Machine for Gpu {
    fn name(&self) -> String {
        format!("kernels on {}", self.cuda.name().unwrap_or_default())
    }

    fn platform(&self) -> Arc<dyn Platform> {
        self.cuda.clone()
    }

    fn resident_blocks(&self) -> u32 {
        // moe.cu's launch bounds. A PE's experts run in the share that its other kernels leave.
        4 * self.multiprocessors
    }

    fn stream(&self, pe: usize, pes: usize) -> Result<Box<dyn Stream + '_>> {
        let (stream, sleeps) = (self.streams[pe].clone(), CUevent_flags::CU_EVENT_BLOCKING_SYNC);
        let ended = self.context.new_event(Some(sleeps))?;
        Ok(Box::new(GpuStream { gpu: self, stream, ended, pe, pes }))
    }
}

struct GpuStream<'a> {
    gpu: &'a Gpu,
    stream: Arc<CudaStream>,
    ended: CudaEvent,
    pe: usize,
    pes: usize,
}

#[repr(transparent)]
struct Words<const N: usize>([u64; N]);

// SAFETY: they are plain words.
unsafe impl<const N: usize> DeviceRepr for Words<N> {}

impl Stream for GpuStream<'_> {
    unsafe fn launch(&self, kernel: &str, grid: (u32, u32), arguments: Arguments) -> Result<()> {
        let (grid_dim, block_dim) = ((grid.0, 1, 1), (grid.1, 1, 1));
        let (context, layer, staging) =
            (Words(arguments.0), Words(arguments.1), Words(arguments.2));
        let mut call = self.stream.launch_builder(&self.gpu.kernels[kernel]);
        call.arg(&context).arg(&layer).arg(&staging);
        // SAFETY: the caller vouches for the arguments. The driver reads only those that it needs.
        unsafe { call.launch(LaunchConfig { grid_dim, block_dim, shared_mem_bytes: 0 }) }?;
        Ok(())
    }

    unsafe fn copy(&self, to: u64, from: u64, bytes: u64) -> Result<()> {
        // SAFETY: the caller vouches for the ranges.
        Ok(unsafe { sys::cuMemcpyAsync(to, from, bytes as usize, self.stream.cu_stream()) }
            .result()?)
    }

    fn record(&self, event: usize) -> Result<()> {
        Ok(self.gpu.events[2 * self.pe + event].record(&self.stream)?)
    }

    fn follow(&self, event: usize) -> Result<()> {
        let mut peers = (0..self.pes).filter(|&pe| pe != self.pe);
        Ok(peers.try_for_each(|pe| self.stream.wait(&self.gpu.events[2 * pe + event]))?)
    }

    fn capture<'a>(&'a self, work: Work<'a>) -> Result<Work<'a>> {
        self.stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
        let (queued, graph) = (work(), self.stream.end_capture(CUgraphInstantiate_flags(0)));
        let graph = queued.and(Ok(graph?))?.context("the graph is empty")?;
        graph.upload()?;
        Ok(Box::new(move || Ok(graph.launch()?)))
    }

    fn synchronize(&self, spins: bool) -> Result<()> {
        if !spins {
            self.ended.record(&self.stream)?;
            self.ended.synchronize()?;
        }
        Ok(self.stream.synchronize()?)
    }
}
