//! The contexts that a PE's kernels use.

mod context;
mod gpu;
mod kernel_memory;
mod mlx5;
mod of_job;
mod offload;
mod stream;
mod waits;

use std::marker::PhantomData;
use std::sync::Arc;

use context::OwnedDeviceContext;
use farput_backend_ro_mpi::format::ReverseOffload;
use farput_core::queue::Native;
use farput_core::{Buffers, Element, Slice, Team};
use farput_gpu::{Handle, KernelWait, Platform, TeamId};
pub(crate) use gpu::Gpu;
use kernel_memory::Subscription;
pub(crate) use kernel_memory::{Area, KernelMemory};
use mlx5::WatchedPosting;
use offload::Offload;

use crate::instance::Instance;
use crate::proxy_threads::ProxyThread;
use crate::{Job, Result, RingFormat};

/// A context for kernels: rings, the proxy threads that drain them, and a [`Handle`] to pass.
///
/// Kernels that have its handle must end before it is dropped. PEs that share a process all open
/// theirs before any launches a kernel that waits, and drop them after all kernels have ended: the
/// driver may make allocating and freeing wait for running kernels.
#[derive(Debug)]
pub struct Device<'job> {
    _watch: farput_status::KernelWatch,
    mlx5: Option<WatchedPosting>,
    proxies: Vec<ProxyThread>,
    _subscription: Subscription,
    context: AnyContext,
    pub(crate) instance: Arc<Instance>,
    pub(crate) platform: Arc<dyn Platform>,
    job: PhantomData<&'job ()>,
}

#[derive(Debug)]
enum AnyContext {
    Native(Arc<OwnedDeviceContext<Native>>),
    ReverseOffload(Arc<OwnedDeviceContext<ReverseOffload<'static>>>, Arc<Offload>),
}

/// Makes the same call on a device's rings and tables, whatever their format.
macro_rules! on_context {
    ($device:ident.$($call:tt)*) => {
        match &$device.context {
            AnyContext::Native(context) => context.get().$($call)*,
            AnyContext::ReverseOffload(context, _) => context.get().$($call)*,
        }
    };
}

impl Job {
    /// Opens a context for kernels on this PE's GPU. Peers take no part. The first one registers the
    /// host heaps that kernels may reach, as far as they are in use, and allocations extend that.
    pub fn device(&self) -> Result<Device<'_>> {
        self.device_on(&self.gpu()?)
    }

    /// The same on another platform, such as [`Cpu`](farput_gpu::Cpu) for threads that run the device
    /// header as plain C++.
    pub fn device_on(&self, platform: &Arc<dyn Platform>) -> Result<Device<'_>> {
        let (instance, settings) = (&self.instance, &self.instance.settings);
        instance.liveness.expect_kernels();
        let memory = Arc::downgrade(&instance.kernel_memory);
        instance.liveness.on_acknowledgement(Box::new(move || {
            memory.upgrade().inspect(|memory| memory.pass_on_acknowledgements());
        }));
        let rings = 0..settings.proxy_threads;
        let (context, mlx5, proxies) = match settings.ring_format {
            RingFormat::Native => {
                let (context, mlx5) =
                    WatchedPosting::share(platform, context::open(instance, platform)?)?;
                let proxies = rings.map(|ring| serve_native(&context, ring));
                let proxies = proxies.collect::<Result<_>>()?;
                (AnyContext::Native(context), mlx5, proxies)
            }
            RingFormat::ReverseOffload => {
                let (context, mlx5) =
                    WatchedPosting::share(platform, context::open(instance, platform)?)?;
                let offload = Offload::new(instance, platform);
                let proxies = rings.map(|ring| offload.serve(&context, ring));
                let proxies = proxies.collect::<Result<_>>()?;
                (AnyContext::ReverseOffload(context, offload), mlx5, proxies)
            }
            RingFormat::Aql | RingFormat::Nvshmem => {
                let remedy = "set FARPUT_RING_FORMAT to native or reverse-offload";
                return Err(unsupported("this ring format in a kernel of farput's", remedy));
            }
        };
        let table: Arc<dyn kernel_memory::SegmentTable> = match &context {
            AnyContext::Native(context) => context.clone(),
            AnyContext::ReverseOffload(context, _) => context.clone(),
        };
        let watch = match &context {
            AnyContext::Native(context) => waits::watch(context),
            AnyContext::ReverseOffload(context, _) => waits::watch(context),
        };
        Ok(Device {
            _watch: watch,
            _subscription: instance.kernel_memory.subscribe(table, platform, settings.direct)?,
            mlx5,
            proxies,
            context,
            instance: instance.clone(),
            platform: platform.clone(),
            job: PhantomData,
        })
    }
}

/// Starts the thread that drains `ring`.
fn serve_native(context: &Arc<OwnedDeviceContext<Native>>, ring: usize) -> Result<ProxyThread> {
    let shared = context.clone();
    ProxyThread::for_ring(context.owner(), ring, move |server| {
        let context = shared.get();
        let consumer = context.rings().consumer(ring, Native)?;
        // SAFETY: the buffers are the device context's own and the heap. Neither is behind a plain reference.
        unsafe { server.drain(consumer, Buffers::Within(context.buffers()), |proxy| proxy) }
    })
}

fn unsupported(what: &'static str, remedy: &'static str) -> crate::Error {
    farput_core::Error::Unsupported { what, remedy }
}

impl Device<'_> {
    /// What a kernel takes, by value, as `farput::Context`.
    pub fn handle(&self) -> Handle {
        on_context!(self.handle())
    }

    /// The address by which kernels name an array on either heap or in an added segment, and reach
    /// this PE's part of it. The first call for an added host segment registers that with the GPU.
    pub fn address<'s, T: Element>(&self, array: impl Into<Slice<'s, T>>) -> Result<u64> {
        let array = array.into();
        let address = || on_context!(self.address(array));
        let add = |_| {
            self.instance.kernel_memory.publish_segment_at(array.offset()).and_then(|()| address())
        };
        address().or_else(add)
    }

    /// The options with which a kernel that includes `farput/device.hpp` produces this device's
    /// [format](crate::Builder::ring_format), and [posts to the NIC](crate::Builder::mlx5) if it may.
    pub fn compiler_options(&self) -> &'static [&'static str] {
        match (&self.context, &self.mlx5) {
            (AnyContext::Native(_), None) => &[],
            (AnyContext::Native(_), Some(_)) => &["-DFARPUT_MLX5"],
            (AnyContext::ReverseOffload(..), None) => &["-DFARPUT_REVERSE_OFFLOAD"],
            (AnyContext::ReverseOffload(..), Some(_)) => {
                &["-DFARPUT_REVERSE_OFFLOAD", "-DFARPUT_MLX5"]
            }
        }
    }

    /// The queue pairs that its kernels post to, if they do, with counts of what was posted.
    pub fn mlx5(&self) -> Option<&farput_gpu::mlx5::Posting> {
        self.mlx5.as_ref().map(WatchedPosting::posting)
    }

    /// Whether its kernels can load and store `pe`'s heap, so that they need no proxy for data.
    pub fn maps(&self, pe: usize) -> bool {
        on_context!(self.maps(pe))
    }

    /// What kernels pass to `farput::Team`, by value. Keep `team` while they use it. Peers take no
    /// part, and the world needs no such call.
    pub fn team(&self, team: &Team<'_>) -> Result<TeamId> {
        Ok(on_context!(self.team(team))?)
    }

    /// What its kernels are waiting for: each wait that has lasted 10 ms and is still going on, and
    /// each block's last wait that failed. It may be called while kernels run.
    pub fn waits(&self) -> Vec<KernelWait> {
        on_context!(self.waits())
    }

    /// Keeps `team` until the device is dropped, and returns what kernels pass to
    /// `farput::Collectives` for it. The world needs no such call: it is 0.
    pub fn communicator(&self, team: Team<'_>) -> Result<u64> {
        match &self.context {
            AnyContext::Native(_) => Err(unsupported(
                "a communicator with native rings",
                "use Device::team, or set FARPUT_RING_FORMAT to reverse-offload",
            )),
            AnyContext::ReverseOffload(_, offload) => offload.add(team),
        }
    }

    /// What has gone wrong in its kernels or proxies, if anything: a bad call, a timeout, or a
    /// kernel that was built with another version's header.
    pub fn check(&self) -> Result<()> {
        self.mlx5().map_or(Ok(()), |posting| posting.check())?;
        self.check_running()?;
        on_context!(self.check())
            .map_err(|error| self.name_awaited_peer(error))
            .inspect_err(|error| waits::explain_timeout(&self.instance, error, || self.waits()))
    }

    /// Fails if a kernel or a proxy has stopped it. This only reads host memory.
    pub(crate) fn check_running(&self) -> Result<()> {
        let of_proxy = self.proxies.iter().find_map(|proxy| proxy.check().err()).map(Into::into);
        let Some(mut stop) = of_proxy.or_else(|| on_context!(self.stop())) else { return Ok(()) };
        stop.cause = self.name_awaited_peer(stop.cause);
        Err(stop.into())
    }

    fn name_awaited_peer(&self, error: farput_core::Error) -> farput_core::Error {
        self.mlx5().map_or(error, |posting| posting.name_awaited_peer(error))
    }

    /// Completes all that kernels which have ended left in its rings, and then does a
    /// [`check`](Self::check). It fails too if commands were lost with a peer, or if a PE has failed
    /// and the host has not acknowledged that.
    pub fn quiet(&self) -> Result<()> {
        self.mlx5.iter().try_for_each(WatchedPosting::quiet)?;
        let drained = self.proxies.iter().try_for_each(ProxyThread::quiet);
        self.check()?;
        drained?;
        let posted = self.mlx5().map_or(Ok(()), |posting| posting.check_losses());
        posted.and(on_context!(self.check_losses()))
    }
}

impl Drop for Device<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            // Freeing its memory waits for all kernels on the GPU. Those of other PEs may be waiting
            // for this one, so they must hear of the failure first.
            self.instance.liveness.leave(crate::PeerState::Failed);
        } else if self.instance.liveness.is_member()
            && let Err(error) = self.quiet()
        {
            log::warn!("a device context was dropped with an error: {error}");
        }
    }
}
