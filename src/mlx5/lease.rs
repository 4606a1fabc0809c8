//! One device context's hold on a lane, and the thread that watches it for failures.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use farput_core::queue::Format;
use farput_core::queue::status::Status;
use farput_core::{Awaited, PeerState, Wait};
use farput_gpu::mlx5::{Lane, Posting};
use farput_gpu::{Channel, Platform};

use crate::instance::Instance;
use crate::liveness::{Liveness, lock};
use crate::stable::Stable;
use crate::{Error, Result};

/// How late a kernel may hear that an entry has failed.
const PERIOD: Duration = Duration::from_millis(5);

/// The fields drop in this order.
#[derive(Debug)]
pub(crate) struct Lease {
    _watcher: Watcher,
    pub posting: Arc<Posting>,
    loan: Loan,
}

/// A lane that goes back to its instance.
struct Loan(Arc<dyn Lane>, Arc<Instance>);

impl Drop for Loan {
    fn drop(&mut self) {
        lock(&self.1.mlx5.free).push(self.0.clone());
    }
}

impl std::fmt::Debug for Loan {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.pairs().fmt(f)
    }
}

impl Lease {
    /// Gives the channel's kernels a lane, if the settings ask for that.
    ///
    /// # Safety
    ///
    /// The channel is this instance's and this platform's, is not lent yet, and outlives the lease.
    pub unsafe fn new<F: Format + 'static>(
        instance: &Arc<Instance>,
        platform: &Arc<dyn Platform>,
        channel: &mut Stable<Channel<'static, F>>,
    ) -> Result<Option<Self>> {
        let Some(lane) = instance.mlx5.take()? else { return Ok(None) };
        let loan = Loan(lane.clone(), instance.clone());
        // SAFETY: the lane is idle, and lent to nobody else until the posting has been dropped. The
        // caller vouches for the channel.
        let (posting, channel): (_, &'static Channel<'static, F>) = unsafe {
            (Posting::new(instance.world(), platform, lane, channel.lend_mut())?, channel.lend())
        };
        let posting = Arc::new(posting);
        let rings =
            (0..channel.rings().shape().rings).map(|ring| Ok(channel.rings().ring(ring)?.status));
        let watcher = Watcher::start(&instance.liveness, &posting, rings.collect::<Result<_>>()?)?;
        Ok(Some(Self { _watcher: watcher, posting, loan }))
    }

    /// A kernel reports a wait for the NIC as one for its proxy. This names the peer instead.
    pub fn blame(&self, error: farput_core::Error) -> farput_core::Error {
        use farput_core::Error::Timeout;
        match (error, self.posting.pending()) {
            (Timeout { awaited: Awaited::Proxy, after }, Some(pe)) => {
                Timeout { awaited: Awaited::Completion { pe }, after }
            }
            _ => error,
        }
    }

    /// Waits until the NIC has completed or failed all that it was told of.
    pub fn quiet(&self) -> farput_core::Result<()> {
        self.loan.1.wait_for(|| Ok(self.posting.pending().map(|pe| Awaited::Completion { pe })))?;
        self.posting.check()
    }
}

/// A kernel that only waits for an answer polls no completion, so without this it would never learn
/// that its question was lost.
#[derive(Debug)]
struct Watcher {
    thread: Option<JoinHandle<()>>,
    stop: Arc<AtomicBool>,
    liveness: Arc<Liveness>,
}

impl Watcher {
    fn start(
        liveness: &Arc<Liveness>,
        posting: &Arc<Posting>,
        rings: Vec<&'static Status>,
    ) -> Result<Self> {
        let stop = Arc::new(AtomicBool::new(false));
        let (stopped, peers, posting) = (stop.clone(), liveness.clone(), posting.clone());
        let watch = move || {
            while !stopped.load(Relaxed) {
                posting.watch(|pe, is_lost| {
                    if is_lost {
                        peers.record(pe, PeerState::Failed);
                    }
                    // A kernel that hears of a failure here must find it in the proxy's news too.
                    let state = peers.peer(pe);
                    if has_told(rings[0], peers.failures()) { state } else { PeerState::Running }
                });
                if posting.check().is_err() {
                    // Every wait in a kernel ends once its proxy has stopped.
                    rings.iter().for_each(|ring| ring.halt.store(1, Release));
                }
                thread::park_timeout(PERIOD);
            }
        };
        let thread = farput_os::thread::spawn("farput-mlx5", watch);
        let thread = Some(thread.map_err(Error::os("start the thread that watches the NIC"))?);
        Ok(Self { thread, stop, liveness: liveness.clone() })
    }
}

/// Whether a ring's proxy has told its kernels of so many failures, or never will.
fn has_told(ring: &Status, failures: usize) -> bool {
    let is_alarmed = ring.completed.load(Acquire) & 1 == 1;
    let is_current =
        ring.failures.load(Acquire) >= failures as u64 || ring.fault.load(Acquire) != 0;
    failures == 0 || (is_alarmed && is_current)
}

impl Drop for Watcher {
    fn drop(&mut self) {
        self.stop.store(true, Relaxed);
        crate::proxy_threads::end(self.thread.take(), &self.liveness);
    }
}
