//! A device context's use of an mlx5 NIC, and the thread that watches it for failures.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use farput_core::queue::Format;
use farput_core::{Awaited, PeerState};
use farput_gpu::Platform;
use farput_gpu::mlx5::Posting;

use super::context::OwnedDeviceContext;
use crate::error::could_not;
use crate::instance::Instance;
use crate::owned::{Owned, borrower};
use crate::{Loss, Result};

/// How late a kernel may hear that an entry has failed.
const PERIOD: Duration = Duration::from_millis(5);

#[derive(Debug)]
pub(super) struct WatchedPosting {
    thread: Option<JoinHandle<()>>,
    stop: Arc<AtomicBool>,
    /// It owns the device context, which must outlive it.
    posting: Arc<Owned<Posting, Arc<dyn Send + Sync>>>,
    instance: Arc<Instance>,
}

borrower!(Posting => Posting);

impl WatchedPosting {
    /// Makes a new device context shareable. Before that it gives the context's kernels a queue set,
    /// if the settings ask for one.
    pub fn share<F: Format + 'static>(
        platform: &Arc<dyn Platform>,
        mut context: OwnedDeviceContext<F>,
    ) -> Result<(Arc<OwnedDeviceContext<F>>, Option<Self>)> {
        let instance = context.owner().clone();
        let Some(lease) = instance.mlx5.lease()? else { return Ok((Arc::new(context), None)) };
        let posting = context.with_mut(|instance, context| {
            // SAFETY: the lease and the context are this instance's, and the posting owns both from
            // here on.
            unsafe { Posting::new(instance.world(), platform, lease, context) }
        })?;
        let context = Arc::new(context);
        let posting = Arc::new(Owned::new(Arc::new(context.clone() as _), |_| Ok(posting))?);
        let stop = Arc::new(AtomicBool::new(false));
        let shared = (posting.clone(), context.clone(), stop.clone());
        let watch = move || {
            let (posting, context, stop) = shared;
            let peers = &*context.owner().liveness;
            while !stop.load(Relaxed) {
                Posting::watch(posting.get(), context.get(), peers, |pe| {
                    peers.record(pe, PeerState::Failed)
                });
                thread::park_timeout(PERIOD);
            }
        };
        let thread = farput_os::thread::spawn("farput-mlx5", watch);
        let thread =
            thread.map_err(could_not("start the thread that watches the NIC", Loss::Call))?;
        Ok((context, Some(Self { thread: Some(thread), stop, posting, instance })))
    }

    pub fn posting(&self) -> &Posting {
        self.posting.get()
    }

    /// Waits until the NIC has completed or failed all that it was told of.
    pub fn quiet(&self) -> Result<()> {
        self.instance
            .wait_for(|| Ok(self.posting().pending().map(|pe| Awaited::Completion { pe })))?;
        self.posting().check()
    }
}

impl Drop for WatchedPosting {
    fn drop(&mut self) {
        self.stop.store(true, Relaxed);
        crate::proxy_threads::end(self.thread.take(), &self.instance.liveness);
    }
}
