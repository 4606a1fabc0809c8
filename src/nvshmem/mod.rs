//! Kernels that were built against NVSHMEM, served by farput. It needs the feature `nvshmem-compat`.
//!
//! Their module is compiled with NVSHMEM's own headers and device library, and with farput's
//! `farput/nvshmem.cuh`. [`Job::nvshmem`] then takes the place of `nvshmem_init`. A PE with several
//! modules, or with none yet, uses a [`Runtime`].
//!
//! ```no_run
//! use farput::gpu::Grid;
//! use farput::nvshmem::Options;
//!
//! let (job, image) = (farput::Job::start()?, std::fs::read("shift.cubin")?);
//! // SAFETY: the file is nvcc's output.
//! let nvshmem = job.nvshmem(unsafe { job.cuda()?.load(&image) }?, Options::default())?;
//! let inbox = job.context().alloc::<i32>(1)?;
//! let address = nvshmem.address(&inbox)?;
//! // SAFETY: the kernel takes the address of one symmetric int.
//! unsafe { nvshmem.launch("shift", Grid::new(1, 1), &[&address.to_ne_bytes()]) }?;
//! nvshmem.synchronize()?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod runtime;
mod served;
#[cfg(test)]
mod tests;

use std::ffi::c_void;
use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use farput_backend_nvshmem_compat::attach::Module;
pub use farput_backend_nvshmem_compat::{self as format, Version};
use farput_core::queue::Ring;
use farput_core::{Awaited, Element, Error as CoreError, Slice};
use farput_gpu::Grid;
use farput_gpu::cuda::{Program, Stream};

use crate::ending::Ending;
use crate::{Error, Job, PeerState, Result};
pub use runtime::Runtime;
pub use served::Options;

/// How long kernels get to end after an error has let them out of their waits.
const GRACE: Duration = Duration::from_secs(2);

/// A module of NVSHMEM kernels that is attached to a PE, with its ring, its proxy and a stream.
///
/// NVSHMEM's calls return no errors, and its waits have no deadline. So a bad request or a peer's
/// failure stops the module for good, and [`synchronize`](Self::synchronize) reports it.
#[derive(Debug)]
pub struct Nvshmem<'job> {
    job: &'job Job,
    /// Freeing any of it would wait for a kernel that cannot end, so it is then leaked.
    parts: ManuallyDrop<Parts<'job>>,
    /// Whether a kernel was still running when `synchronize` gave up.
    stuck: AtomicBool,
}

#[derive(Debug)]
struct Parts<'job> {
    stream: Stream,
    module: Arc<Module>,
    runtime: Runtime<'job>,
}

impl Job {
    /// Attaches a module that was built against NVSHMEM, with `farput/nvshmem.cuh`, to this PE. All
    /// PEs call it together, with modules of one version. PEs that share a process each load their own.
    ///
    /// It takes about 22 MiB of the symmetric heap, for NVSHMEM's collectives, and runs the header's
    /// kernel. So the program must have been loaded, and not compiled from source by farput.
    pub fn nvshmem(&self, program: Program, options: Options) -> Result<Nvshmem<'_>> {
        let (pe, stream) = (self.context(), program.gpu().stream()?);
        let module = Module::open(program, pe.size())?;
        let runtime = Runtime::new(self, options, Some(&module))?;
        let module = runtime.attach(module)?;
        let parts = ManuallyDrop::new(Parts { stream, module, runtime });
        let attached = Nvshmem { job: self, parts, stuck: false.into() };
        // No PE launches while another of its process still allocates.
        pe.barrier_all()?;
        Ok(attached)
    }
}

impl<'job> Nvshmem<'job> {
    /// What serves the module. It takes teams, and further modules.
    pub fn runtime(&self) -> &Runtime<'job> {
        &self.parts.runtime
    }

    fn served(&self) -> &served::Served {
        self.runtime().served().expect("a module is attached")
    }

    /// The version of NVSHMEM that the module was built with.
    pub fn version(&self) -> Version {
        self.parts.module.version()
    }

    /// The module.
    pub fn program(&self) -> &Program {
        self.parts.module.program()
    }

    /// The address by which kernels name an array on the heap: what `nvshmem_malloc` would give.
    pub fn address<'s, T: Element>(&self, array: impl Into<Slice<'s, T>>) -> Result<u64> {
        self.served().address(array.into())
    }

    /// Queues the module's `extern "C"` kernel `name`.
    ///
    /// # Safety
    ///
    /// `arguments` are the bytes of the kernel's parameters, and the kernel is sound with them. All
    /// that they name outlives the kernel.
    pub unsafe fn launch(&self, name: &str, grid: Grid, arguments: &[&[u8]]) -> Result<()> {
        self.check()?;
        // SAFETY: the caller vouches for the arguments, and dropping `self` waits or leaks.
        unsafe { self.parts.stream.launch_grid(self.program(), name, grid, arguments) }
    }

    /// Waits for the kernels that were [launched](Self::launch), and completes all that they sent.
    /// The job's [timeout](crate::Builder::timeout) limits the whole wait.
    ///
    /// After an error the kernels' results are void. They are let out of NVSHMEM's own waits, and
    /// given two seconds to end. See [`is_stuck`](Self::is_stuck) for one that does not.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is ours.
        unsafe { self.synchronize_stream(self.parts.stream.as_raw()) }
    }

    /// The same for kernels on a stream of the caller's.
    ///
    /// # Safety
    ///
    /// `stream` is a `CUstream` of this GPU's primary context, or null for the default one.
    pub unsafe fn synchronize_stream(&self, stream: *mut c_void) -> Result<()> {
        let (served, instance) = (self.served(), &self.job.instance);
        // SAFETY: the caller vouches for the stream.
        let has_ended = || unsafe { self.program().gpu().has_ended(stream) };
        let running = || Ok((!has_ended()?).then_some(Awaited::Kernel));
        match instance.wait_for(|| Ok(running()?.filter(|_| served.check().is_ok()))) {
            Err(timeout @ CoreError::Timeout { .. }) => served.state.stop(timeout),
            // A kernel that is refused a call says why, and then ends itself with a fault.
            Err(fault) => return served.check().and(Err(fault)),
            Ok(()) => {}
        }
        let outcome = served.check().and_then(|()| served.quiet());
        if let Err(error) = &outcome {
            if let Error::GlobalExit { status } = *error {
                Ending::of(self.job).announce(status);
            }
            let grace = if self.is_stuck() { Duration::ZERO } else { GRACE };
            let waited = instance.wait_within(Some(grace), running);
            self.stuck.fetch_or(matches!(waited, Err(CoreError::Timeout { .. })), Relaxed);
        }
        outcome
    }

    /// Why the module has stopped, if it has: a bad request, a peer's failure, a wait that
    /// timed out, or a call of `nvshmem_global_exit`.
    pub fn check(&self) -> Result<()> {
        self.served().check()
    }

    /// Whether a kernel was still running when [`synchronize`](Self::synchronize) gave an error.
    /// It spins on a variable of its own or in `nvshmem_global_exit`, and only the end of the
    /// process ends it. Dropping this value is then quick, but freeing other GPU memory never returns.
    pub fn is_stuck(&self) -> bool {
        self.stuck.load(Relaxed)
    }

    /// Waits for every PE's kernels, and gives back the module's part of the heap, as
    /// `nvshmem_finalize` does. All PEs call it together. Merely dropping it keeps that part.
    pub fn detach(mut self) -> Result<()> {
        self.synchronize()?;
        let pe = self.job.context();
        pe.barrier_all()?;
        let sync = self.parts.runtime.take_sync();
        // The proxy may write to the array until it has ended.
        drop(self);
        sync.map_or(Ok(()), |sync| pe.free(sync))
    }

    /// Its ring's memory, for a caller that has set [`Options::unserved`].
    pub fn ring(&self) -> Ring<'_> {
        self.served().state.ring()
    }
}

impl Drop for Nvshmem<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            // Peers' kernels may be waiting for this PE, and its own for theirs.
            self.job.instance.liveness.leave(PeerState::Failed);
            self.stuck.store(true, Relaxed);
        } else if let Err(error) = self.synchronize() {
            log::warn!("a module of NVSHMEM kernels was dropped with an error: {error}");
        }
        if self.is_stuck() {
            self.parts.runtime.end_proxy();
        } else {
            // SAFETY: it is not used again.
            unsafe { ManuallyDrop::drop(&mut self.parts) };
        }
    }
}
