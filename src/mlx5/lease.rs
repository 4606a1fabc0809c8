//! One device context's hold on a lane, and the thread that watches it for failures.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use farput_core::queue::Format;
use farput_core::queue::status::Status;
use farput_core::{Awaited, PeerState, Wait};
use farput_gpu::Platform;
use farput_gpu::mlx5::{Lane, Posting};

use crate::device::OwnedChannel;
use crate::error::could_not;
use crate::instance::Instance;
use crate::liveness::{Liveness, lock};
use crate::owned::{Owned, borrower};
use crate::{Loss, Result};

/// How late a kernel may hear that an entry has failed.
const PERIOD: Duration = Duration::from_millis(5);

#[derive(Debug)]
pub(crate) struct Lease {
    _watcher: Watcher,
    posting: Arc<OwnedPosting>,
}

/// A posting, which must end before its lane is lent again and before its channel is freed.
type OwnedPosting = Owned<Posting, (Loan, Arc<dyn Send + Sync>)>;

borrower!(Posting => Posting);

/// A lane that goes back to its instance.
struct Loan(Arc<dyn Lane>, Arc<Instance>);

impl Drop for Loan {
    fn drop(&mut self) {
        lock(&self.1.mlx5.free).push(self.0.clone());
    }
}

impl Lease {
    /// Makes a new channel shareable. Before that it gives the channel's kernels a lane, if the
    /// settings ask for one.
    pub fn share<F: Format + 'static>(
        platform: &Arc<dyn Platform>,
        mut channel: OwnedChannel<F>,
    ) -> Result<(Arc<OwnedChannel<F>>, Option<Self>)> {
        let Some(lane) = channel.owner().mlx5.take()? else { return Ok((Arc::new(channel), None)) };
        let loan = Loan(lane.clone(), channel.owner().clone());
        let posting = channel.with_mut(|instance, channel| {
            // SAFETY: the lane is idle. It and the channel are this instance's, and the posting
            // owns both from here on.
            unsafe { Posting::new(instance.world(), platform, lane, channel) }
        })?;
        let channel = Arc::new(channel);
        let posting =
            Arc::new(Owned::new(Arc::new((loan, channel.clone() as _)), |_| Ok(posting))?);
        let watcher = Watcher::start(posting.clone(), channel.clone())?;
        Ok((channel, Some(Self { _watcher: watcher, posting })))
    }

    pub fn posting(&self) -> &Posting {
        self.posting.get()
    }

    /// A kernel reports a wait for the NIC as one for its proxy. This names the peer instead.
    pub fn blame(&self, error: farput_core::Error) -> farput_core::Error {
        use farput_core::Error::Timeout;
        match (error, self.posting().pending()) {
            (Timeout { awaited: Awaited::Proxy, after }, Some(pe)) => {
                Timeout { awaited: Awaited::Completion { pe }, after }
            }
            _ => error,
        }
    }

    /// Waits until the NIC has completed or failed all that it was told of.
    pub fn quiet(&self) -> farput_core::Result<()> {
        let Loan(_, instance) = &self.posting.owner().0;
        instance.wait_for(|| Ok(self.posting().pending().map(|pe| Awaited::Completion { pe })))?;
        self.posting().check()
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
    fn start<F: Format + 'static>(
        posting: Arc<OwnedPosting>,
        channel: Arc<OwnedChannel<F>>,
    ) -> Result<Self> {
        let (stop, liveness) = (Arc::new(AtomicBool::new(false)), channel.owner().liveness.clone());
        let stopped = stop.clone();
        let watch = move || {
            let (posting, peers) = (posting.get(), &channel.owner().liveness);
            let queues = channel.get().rings();
            let rings: Vec<_> =
                (0..queues.shape().rings).flat_map(|nth| queues.ring(nth)).collect();
            while !stopped.load(Relaxed) {
                posting.watch(|pe, is_lost| {
                    if is_lost {
                        peers.record(pe, PeerState::Failed);
                    }
                    // A kernel that hears of a failure here must find it in the proxy's news too.
                    let state = peers.peer(pe);
                    if has_told(rings[0].status, peers.failures()) {
                        state
                    } else {
                        PeerState::Running
                    }
                });
                if posting.check().is_err() {
                    // Every wait in a kernel ends once its proxy has stopped.
                    rings.iter().for_each(|ring| ring.status.halt.store(1, Release));
                }
                thread::park_timeout(PERIOD);
            }
        };
        let thread = farput_os::thread::spawn("farput-mlx5", watch);
        let thread =
            Some(thread.map_err(could_not("start the thread that watches the NIC", Loss::Call))?);
        Ok(Self { thread, stop, liveness })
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
