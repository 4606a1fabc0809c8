//! Contexts that own their endpoints.

use std::marker::PhantomData;
use std::sync::Arc;

use farput_core::queue::{Encode, Queues, RingEndpoint, Shape};
use farput_core::{Buffers, Context, ContextOptions, ContextState, Error};
use farput_gpu::HostMemory;

use crate::Result;
use crate::instance::Instance;
use crate::owned::{Hidden, Owned, OwnedEndpoint};
use crate::proxy_threads::ProxyThread;

/// A context beside the job's own, with its own fence and quiet. Dropping it does a quiet.
pub struct OwnedContext<'job> {
    state: Owned<ContextState<'static>, Hidden>,
    has_ring: bool,
    instance: Arc<Instance>,
    job: PhantomData<&'job ()>,
}

/// What the endpoint of a ring context needs.
struct Ring<F> {
    queues: Arc<Queues<HostMemory, F>>,
    proxy: ProxyThread,
    instance: Arc<Instance>,
}

impl OwnedContext<'_> {
    pub(crate) fn new(instance: &Arc<Instance>, options: ContextOptions) -> Result<Self> {
        let endpoint = OwnedEndpoint::new(instance.clone(), |instance| {
            instance.transport().open_boxed().map_err(Error::losing_only_the_call)
        })?;
        let state = Owned::lending((instance.clone(), endpoint), |(instance, endpoint)| {
            let options = with_defaults(instance, options);
            // SAFETY: the endpoint is a new one of the world's transport, and keeps the world alive.
            Ok(unsafe { ContextState::new(instance.world(), endpoint.endpoint(), options) })
        })?;
        Ok(Self { state, has_ring: false, instance: instance.clone(), job: PhantomData })
    }

    pub(crate) fn through_ring<F: Encode + 'static>(
        instance: &Arc<Instance>,
        format: F,
        options: ContextOptions,
    ) -> Result<Self> {
        if !format.reads_back() {
            let rule = "this ring format was made for kernels: give a ring context its default one";
            return Err(Error::Invalid { rule });
        }
        let shape = Shape::within::<F>(1, instance.settings.ring_size);
        let queues = Arc::new(Queues::<_, F>::new(HostMemory, shape)?);
        let drained = queues.clone();
        let proxy = ProxyThread::for_ring(instance, 0, move |server| {
            // SAFETY: the ring's only producer is the endpoint below, so its buffers can be trusted.
            unsafe { server.drain(drained.consumer(0, format)?, Buffers::Trusted, |proxy| proxy) }
        })?;
        let ring = Arc::new(Ring { queues, proxy, instance: instance.clone() });
        let endpoint = OwnedEndpoint::new(ring, |ring| {
            let producer = ring.queues.sole_producer(0)?.waking(ring.proxy.waker());
            Ok(Box::new(RingEndpoint::new(producer, &*ring.instance.liveness)?) as _)
        })?;
        let state = Owned::lending((instance.clone(), endpoint), |(instance, endpoint)| {
            let (world, options) = (instance.world(), with_defaults(instance, options));
            // SAFETY: the endpoint is new, and keeps alive the world whose proxy drains its ring.
            Ok(unsafe { ContextState::through_ring(world, endpoint.endpoint(), options) })
        })?;
        Ok(Self { state, has_ring: true, instance: instance.clone(), job: PhantomData })
    }

    /// The handle through which it is used.
    #[inline]
    pub fn context(&self) -> Context<'_> {
        self.state.get().context()
    }
}

fn with_defaults(instance: &Instance, mut options: ContextOptions) -> ContextOptions {
    options.timeout = options.timeout.or(instance.settings.timeout);
    options
}

impl Drop for OwnedContext<'_> {
    fn drop(&mut self) {
        if self.instance.liveness.is_forked() && self.has_ring {
            // Dropping the endpoint would wait for a proxy thread that the child does not have.
            std::mem::forget(self.state.owner().clone());
        } else if !std::thread::panicking()
            && self.instance.liveness.is_member()
            && let Err(error) = self.context().quiet()
        {
            log::warn!("a context was dropped with operations that did not complete: {error}");
        }
    }
}

impl std::fmt::Debug for OwnedContext<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.state.fmt(f)
    }
}
