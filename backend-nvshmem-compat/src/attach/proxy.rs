//! The proxy for NVSHMEM's kernels.

use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::time::{Duration, Instant};

use farput_core::queue::Ring;
use farput_core::{Error, Proxy, Result, RingProxy, Step, World};

use crate::{Counters, Nvshmem};

/// A counter value that ends any wait, yet is far from overflowing when a kernel adds to it.
const PASSED: u64 = 1 << 61;
/// How often `release` is repeated, since a kernel's or a peer's store may undo it.
const RELEASE_PERIOD: Duration = Duration::from_millis(50);

/// Any reason to stop a module, other than a bad request. A kernel's notice is returned as
/// [`Error::Stopped`].
#[inline]
pub(super) fn reason_to_stop(world: &World<'_>, ring: &Ring<'_>) -> Option<Error> {
    let notice = Counters::of(ring).notice().map(|_| Error::Stopped);
    let failure = notice.or_else(|| world.check_acknowledged().err());
    failure.or_else(|| ring.status.loss())
}

/// A proxy for kernels that cannot be told of errors. It stops at the first one, and then ends their
/// waits so that they can return. [`SharedState::proxy_parts`](super::SharedState::proxy_parts) makes one.
#[derive(Debug)]
pub struct StoppingProxy<'a> {
    proxy: RingProxy<'a, Nvshmem>,
    ring: Ring<'a>,
    world: &'a World<'a>,
    cause: &'a OnceLock<Error>,
    /// The words that collectives wait on. It is `None` if ending kernels' waits would be unsafe.
    sync: Option<&'a [AtomicU64]>,
    /// When the next release is due, once the proxy has stopped.
    release_at: Option<Instant>,
}

impl<'a> StoppingProxy<'a> {
    pub(super) fn new(
        mut proxy: RingProxy<'a, Nvshmem>,
        world: &'a World<'a>,
        cause: &'a OnceLock<Error>,
        sync: Option<&'a [AtomicU64]>,
    ) -> Self {
        Self { ring: *proxy.format().1, proxy, world, cause, sync, release_at: None }
    }

    /// Ends every wait for space, a quiet, a fetched value or a collective. Nothing is sent any more.
    #[cold]
    fn release(&self) {
        let Some(sync) = self.sync else { return };
        let counters = [Counters::COMPLETE, Counters::QUIET_ACK, Counters::CONSISTENCY_ACK]
            .map(|counter| Counters::of(&self.ring).word(counter));
        let flags = self.ring.replies.iter().skip(1).step_by(2);
        counters.into_iter().chain(flags).chain(sync).for_each(|word| word.store(PASSED, Relaxed));
    }
}

impl Proxy for StoppingProxy<'_> {
    #[inline]
    fn step(&mut self) -> Result<Step> {
        let Some(release_at) = self.release_at else {
            if let Some(cause) = reason_to_stop(self.world, &self.ring) {
                let _ = self.cause.set(cause);
            }
            if self.cause.get().is_some() {
                self.ring.status.halt.store(1, Release);
            }
            return self.proxy.step().or_else(|error| {
                let cause = self.cause.get_or_init(|| error);
                log::error!("NVSHMEM's kernels are stopped: {cause}");
                self.release_at = Some(Instant::now());
                Ok(Step::Worked)
            });
        };
        if Instant::now() >= release_at {
            self.release();
            self.release_at = Some(Instant::now() + RELEASE_PERIOD);
        }
        Ok(Step::Idle)
    }

    fn quiet(&mut self) -> Result<bool> {
        // After an error here, the next step records it.
        Ok(self.release_at.is_some() || self.proxy.quiet().unwrap_or(false))
    }
}
