//! Kernels that were built against NVSHMEM, served by farput. It needs the feature `nvshmem-compat`.
//!
//! Their module is compiled with NVSHMEM's own headers and device library, and with farput's
//! [`HEADER`]. [`Job::nvshmem`] then takes the place of `nvshmem_init`.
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

mod served;
#[cfg(test)]
mod tests;

use std::ffi::c_void;
use std::mem::ManuallyDrop;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use farput_backend_nvshmem_compat::attach::{self, Module};
pub use farput_backend_nvshmem_compat::{self as format, HEADER, Version};
use farput_core::queue::Ring;
use farput_core::{Awaited, Element, Error as CoreError, Slice, Symmetric};
use farput_gpu::cuda::{Program, Stream};
use farput_gpu::{Buffer, Grid};

use crate::ending::Ending;
use crate::{Error, Job, PeerState, Result};
pub use served::Options;
use served::Served;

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
    parts: ManuallyDrop<Parts>,
    sync: Option<Symmetric<'job, u64>>,
    /// Whether a kernel was still running when `synchronize` gave up.
    stuck: AtomicBool,
}

#[derive(Debug)]
struct Parts {
    stream: Stream,
    module: Module,
    _tables: (Buffer<u8>, Buffer<i32>),
    served: Served,
}

impl Job {
    /// Attaches a module that was built against NVSHMEM, with `farput/nvshmem.cuh`, to this PE. All
    /// PEs call it together, with modules of one version. PEs that share a process each load their own.
    ///
    /// It takes about 22 MiB of the symmetric heap, for NVSHMEM's collectives, and runs the header's
    /// kernel. So the program must have been loaded, and not compiled from source by farput.
    pub fn nvshmem(&self, program: Program, options: Options) -> Result<Nvshmem<'_>> {
        let (pe, platform) = (self.context(), self.gpu()?);
        let (one, other) = (self.cuda()?.ordinal() as u64, program.gpu().ordinal() as u64);
        if one != other {
            let what = "the GPU of a PE and of its module";
            return Err(CoreError::Mismatch { what, one, other });
        }
        let (stream, mut module) = (program.gpu().stream()?, Module::open(program, pe.size())?);
        let node_ranks = attach::agree(pe, module.version(), options.direct)?;
        if pe.world().heap().region.host.is_none() {
            // All PEs refuse alike, and before they allocate.
            served::device_heaps(&self.instance)?;
        }
        let sync = pe.alloc_zeroed::<u64>(module.sync_words())?;
        let served =
            Served::new(&self.instance, &platform, module.version(), options, (&sync).into())?;
        let tables = Buffer::zeroed(&platform, module.table_bytes())?;
        let teams = Buffer::from_slice(
            &platform,
            &attach::team_rows(pe, &node_ranks, served.state.heaps()),
        )?;
        let resources = served.state.resources(pe.world(), &tables, &teams);
        // SAFETY: all that the resources name is dropped after the module, which then forgets them.
        unsafe { module.attach(&stream, &resources) }?;
        let parts = ManuallyDrop::new(Parts { stream, module, _tables: (tables, teams), served });
        let attached = Nvshmem { job: self, parts, sync: Some(sync), stuck: false.into() };
        // No PE launches while another of its process still allocates.
        pe.barrier_all()?;
        Ok(attached)
    }
}

impl Nvshmem<'_> {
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
        self.parts.served.address(array.into())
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
        let (served, instance) = (&self.parts.served, &self.job.instance);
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
        self.parts.served.check()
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
        let sync = self.sync.take();
        // The proxy may write to the array until it has ended.
        drop(self);
        sync.map_or(Ok(()), |sync| pe.free(sync))
    }

    /// Its ring's memory, for a caller that has set [`Options::unserved`].
    pub fn ring(&self) -> Ring<'_> {
        self.parts.served.state.ring()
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
            self.parts.served.end_proxy();
        } else {
            // SAFETY: it is not used again.
            unsafe { ManuallyDrop::drop(&mut self.parts) };
        }
    }
}
