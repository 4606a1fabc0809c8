//! Contexts that own their endpoints.

use std::marker::PhantomData;
use std::sync::Arc;

use farput_core::queue::{Encode, Queues, RingEndpoint, Shape};
use farput_core::{Buffers, Context, ContextOptions, ContextState, Endpoint, Wait};
use farput_gpu::HostMemory;

use crate::Result;
use crate::instance::Instance;
use crate::proxy_threads::ProxyThread;
use crate::stable::Stable;

/// A context beside the job's own, with its own fence and quiet. Dropping it does a quiet.
pub struct OwnedContext<'job> {
    state: ContextState<'static>,
    _endpoint: Stable<dyn Endpoint>,
    /// A ring's proxy, and then the ring.
    _ring: Option<(ProxyThread, Box<dyn Send + Sync>)>,
    instance: Arc<Instance>,
    job: PhantomData<&'job ()>,
}

impl OwnedContext<'_> {
    pub(crate) fn new(instance: &Arc<Instance>, options: ContextOptions) -> Result<Self> {
        // SAFETY: the fields drop the state, then the endpoint, then the instance.
        let (state, endpoint) = unsafe {
            let (world, mut endpoint) = instance.connect()?;
            (
                ContextState::new(world, endpoint.lend_mut(), with_defaults(instance, options)),
                endpoint,
            )
        };
        Ok(Self {
            state,
            _endpoint: endpoint,
            _ring: None,
            instance: instance.clone(),
            job: PhantomData,
        })
    }

    pub(crate) fn through_ring<F: Encode + 'static>(
        instance: &Arc<Instance>,
        format: F,
        options: ContextOptions,
    ) -> Result<Self> {
        if !format.reads_back() {
            let rule = "this ring format was made for kernels: give a ring context its default one";
            return Err(farput_core::Error::Invalid { rule }.into());
        }
        let shape = Shape::within::<F>(1, instance.settings.ring_size);
        let queues = Stable::new(Queues::<_, F>::new(HostMemory, shape)?);
        // SAFETY: the fields drop the state, the endpoint, the proxy, the ring and the instance, in
        // that order. The ring's only producer is the endpoint, so its buffers can be trusted.
        let (state, endpoint, proxy) = unsafe {
            let (ring, wait): (_, &'static dyn Wait) =
                (queues.lend(), &*Arc::as_ptr(&instance.liveness));
            let proxy =
                ProxyThread::for_ring(instance, 0, ring.consumer(0, format)?, Buffers::Trusted)?;
            let producer = ring.sole_producer(0)?.waking(proxy.waker());
            let endpoint: Box<dyn Endpoint> = Box::new(RingEndpoint::new(producer, wait)?);
            let mut endpoint = Stable::from(endpoint);
            let options = with_defaults(instance, options);
            (
                ContextState::through_ring(instance.lend_world(), endpoint.lend_mut(), options),
                endpoint,
                proxy,
            )
        };
        let ring = Some((proxy, Box::new(queues) as _));
        Ok(Self {
            state,
            _endpoint: endpoint,
            _ring: ring,
            instance: instance.clone(),
            job: PhantomData,
        })
    }

    /// The handle through which it is used.
    #[inline]
    pub fn context(&self) -> Context<'_> {
        self.state.context()
    }
}

fn with_defaults(instance: &Instance, mut options: ContextOptions) -> ContextOptions {
    options.timeout = options.timeout.or(instance.settings.timeout);
    options
}

impl Drop for OwnedContext<'_> {
    fn drop(&mut self) {
        if self.instance.liveness.is_forked() && self._ring.is_some() {
            // The endpoint would wait for a proxy thread that the child does not have.
            self._endpoint.leak();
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
