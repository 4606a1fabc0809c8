//! A stream and its graphs, on a GPU or on CPU threads.

use std::ffi::{CStr, c_void};
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};

use cudarc::driver::{CudaContext, sys};
use farput::gpu::cuda::Stream;
use farput::gpu::{CompileError, Grid, Kernels};
use farput::{OnStream, StreamKernels, farput_core};
use libloading::Library;

use crate::Outcome;
use crate::form::{Form, Rig};

/// Compiles source as plain C++, and loads it.
pub fn compile_for_cpu(source: &str, options: &[&str]) -> Outcome<Library> {
    let folder = tempfile::tempdir()?;
    std::fs::write(folder.path().join("source.cpp"), source)?;
    let built = Command::new("g++")
        .args("-std=c++17 -Wall -Wextra -Werror -shared -fPIC source.cpp -o built.so".split(' '))
        .arg(concat!("-I", env!("CARGO_MANIFEST_DIR"), "/../../gpu/include"))
        .args(options)
        .current_dir(&folder)
        .status()?;
    crate::ensure(built.success(), "g++ compiles it")?;
    // SAFETY: it is this project's source, which does nothing as it loads.
    Ok(unsafe { Library::new(folder.path().join("built.so")) }?)
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Place(u64, u64);

/// A kernel on CPU threads, with its blocks and arguments.
struct Launch(extern "C" fn(*const u64, Place), u64, Vec<u64>);

impl Launch {
    fn run_in_turn(&self) {
        let Self(kernel, blocks, arguments) = self;
        (0..*blocks).rev().for_each(|block| kernel(arguments.as_ptr(), Place(block, *blocks)));
    }

    fn run(&self) {
        let Self(kernel, blocks, arguments) = self;
        std::thread::scope(|scope| {
            for block in 0..*blocks {
                scope.spawn(move || kernel(arguments.as_ptr(), Place(block, *blocks)));
            }
        });
    }
}

/// A stand-in for a stream: a list of launches, which run when the host waits for them.
type Launches = Mutex<Vec<Launch>>;

#[derive(Clone, Debug)]
pub struct OnCpu(pub Arc<Library>);

impl Kernels for OnCpu {
    unsafe fn complete(
        &self,
        name: &CStr,
        grid: Grid,
        arguments: &[u64],
    ) -> farput_core::Result<()> {
        let launches = Launches::default();
        // SAFETY: the caller's promise is passed on, and the stream is one of launches.
        unsafe { self.enqueue((&raw const launches).cast_mut().cast(), name, grid, arguments) }?;
        launches.into_inner().unwrap().iter().for_each(Launch::run);
        Ok(())
    }

    fn load_now(&self, _: &CStr) -> farput_core::Result<()> {
        Ok(())
    }

    unsafe fn enqueue(
        &self,
        stream: *mut c_void,
        name: &CStr,
        grid: Grid,
        arguments: &[u64],
    ) -> farput_core::Result<()> {
        // SAFETY: this is the kernels' type, and `Queue` gives its launches as the stream.
        let (kernel, launches) =
            unsafe { (self.0.get(name.to_bytes()), &*stream.cast::<Launches>()) };
        let kernel = *kernel.expect("each kernel is in its part");
        launches.lock().unwrap().push(Launch(kernel, grid.block_count(), arguments.into()));
        Ok(())
    }
}

/// The first PE to ask compiles them for the whole run, which has one form and one ring format.
fn kernels(rig: &Rig<'_>) -> Outcome<&'static StreamKernels> {
    static KERNELS: OnceLock<farput::Result<StreamKernels>> = OnceLock::new();
    let options = rig.device.compiler_options();
    let for_cpu =
        |source: &str, part: &str| match compile_for_cpu(source, &[options, &[part]].concat()) {
            Ok(library) => Ok(Box::new(OnCpu(library.into())) as Box<dyn Kernels>),
            Err(error) => Err(CompileError::Rejected(error.to_string())),
        };
    let compile = || match rig.form {
        Form::Gpu(..) => rig.device.stream_kernels(),
        Form::Cpu(_) => StreamKernels::from_parts(StreamKernels::compile_parts(for_cpu)?),
    };
    Ok(KERNELS.get_or_init(compile).as_ref().map_err(ToString::to_string)?)
}

/// One PE's stream.
pub struct Queue<'a> {
    rig: &'a Rig<'a>,
    kernels: Option<&'static StreamKernels>,
    stream: Option<Stream>,
    launches: Launches,
    is_in_turn: AtomicBool,
}

impl<'a> Queue<'a> {
    /// It ends with a barrier, so a case makes its allocations before this.
    pub fn new(rig: &'a Rig<'a>) -> Outcome<Self> {
        let kernels = Some(kernels(rig)?);
        Ok(Self { kernels, ..Self::bare(rig)? })
    }

    /// The same for a case that brings its own kernels.
    pub fn bare(rig: &'a Rig<'a>) -> Outcome<Self> {
        let stream = match rig.form {
            Form::Gpu(cuda, _) => Some(cuda.stream()?),
            Form::Cpu(_) => None,
        };
        let queue = Self {
            rig,
            kernels: None,
            stream,
            launches: Mutex::default(),
            is_in_turn: false.into(),
        };
        rig.job.context().within(None).barrier_all()?;
        Ok(queue)
    }

    pub fn raw(&self) -> *mut c_void {
        self.stream.as_ref().map_or((&raw const self.launches).cast_mut().cast(), Stream::as_raw)
    }

    pub fn on(&self) -> OnStream<'_> {
        // SAFETY: each case waits for its operations before it drops anything.
        unsafe { self.rig.device.on_stream(self.kernels.expect("it is not bare"), self.raw()) }
    }

    /// From now on, CPU blocks run one after another, last first, on the thread that waits for them.
    pub fn run_blocks_in_turn(&self) {
        self.is_in_turn.store(true, Relaxed);
    }

    fn take(&self) -> Vec<Launch> {
        std::mem::take(&mut self.launches.lock().unwrap())
    }

    /// Waits for this PE's stream.
    pub fn synchronize(&self) -> Outcome {
        let run = if self.is_in_turn.load(Relaxed) { Launch::run_in_turn } else { Launch::run };
        self.take().iter().for_each(run);
        Ok(self.stream.as_ref().map_or(Ok(()), Stream::synchronize)?)
    }

    /// Waits for every PE's stream. It does no quiet, since each operation completes itself.
    pub fn finish(&self) -> Outcome {
        self.synchronize()?;
        self.rig.device.check()?;
        Ok(self.rig.job.context().barrier_all()?)
    }

    /// Captures what `body` queues, runs that `times` times, and finishes.
    pub fn replay(&self, times: usize, body: impl FnOnce() -> Outcome) -> Outcome {
        self.replay_after(times, body, || Ok(()))
    }

    /// The same, with a call of `meanwhile` once the graph is ready to run.
    pub fn replay_after(
        &self,
        times: usize,
        body: impl FnOnce() -> Outcome,
        meanwhile: impl FnOnce() -> Outcome,
    ) -> Outcome {
        let Form::Gpu(cuda, _) = self.rig.form else {
            body()?;
            let graph = self.take();
            meanwhile()?;
            (0..times).for_each(|_| graph.iter().for_each(Launch::run));
            return self.finish();
        };
        let (context, stream) = (CudaContext::new(cuda.ordinal())?, self.raw().cast());
        let (mut graph, mut runnable) = (std::ptr::null_mut(), std::ptr::null_mut());
        context.bind_to_thread()?;
        // SAFETY: each handle comes from the call before, and is destroyed after its last use.
        unsafe {
            let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
            sys::cuStreamBeginCapture_v2(stream, mode).result()?;
            let queued = body();
            sys::cuStreamEndCapture(stream, &mut graph).result()?;
            queued?;
            sys::cuGraphInstantiateWithFlags(&mut runnable, graph, 0).result()?;
            sys::cuGraphUpload(runnable, stream).result()?;
            self.finish()?;
            meanwhile()?;
            self.finish()?;
            (0..times).try_for_each(|_| sys::cuGraphLaunch(runnable, stream).result())?;
            self.finish()?;
            sys::cuGraphExecDestroy(runnable).result()?;
            Ok(sys::cuGraphDestroy(graph).result()?)
        }
    }
}
