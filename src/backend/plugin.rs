//! The trait through which a backend describes itself, and what a job tells it.

use std::sync::{Arc, Weak};
use std::time::Duration;

use farput_core::{Bootstrap, PeerState, Region, Transport, Wait, World};
use farput_gpu::mlx5::QueueSet;
use farput_gpu::{DeviceHeap, Platform};

use crate::device::Gpu;
use crate::liveness::Liveness;
use crate::membership::Membership;
use crate::settings::Settings;
use crate::{HeapKind, Result};

/// A backend: all that a job needs to choose, open and close one kind of [`Transport`].
///
/// The built-in backends implement it, and [`register`](super::register) adds another.
pub trait Plugin: Sync + 'static {
    /// What carries one PE's data.
    type Transport: Transport + 'static;

    /// What `FARPUT_BACKEND` calls it: up to 32 lower-case letters, digits and hyphens.
    const NAME: &'static str;

    /// Its own environment variables.
    const SETTINGS: &'static [Setting] = &[];

    /// Whether its traffic leaves the machine. If so, PEs on one machine use shared memory beside it.
    const IS_NETWORK: bool = true;

    /// Whether it can serve this job from this PE, or else why not and what to change.
    ///
    /// `farput info` calls this too, so it must not wait for other PEs.
    fn fits(&self, plan: &Plan<'_>) -> Result<(), String>;

    /// Opens this PE's transport. All PEs call it together, once they have agreed on the backend.
    fn open(&self, plan: &Plan<'_>, members: &mut Members<'_>) -> Result<Self::Transport>;

    /// Whether it pins symmetric memory for a device. The job then backs that memory as it allocates
    /// it, so that a heap which does not fit is an error and not a killed process.
    fn pins_memory(&self, _transport: &Self::Transport) -> bool {
        false
    }

    /// Runs as the job ends, after this PE's own operations are complete and before the transport
    /// is dropped. It may serve peers until `give_up` returns true for the time that it has waited.
    ///
    /// An error means that peers may still write to this PE's memory. The job then leaks that memory
    /// and the transport. In a forked child it leaks a network's transport, without this call.
    fn close(
        &self,
        _transport: &Self::Transport,
        _give_up: &dyn Fn(Duration) -> bool,
    ) -> farput_core::Result<()> {
        Ok(())
    }

    /// Whether peers may still write to a segment that has been detached. Its memory then stays in
    /// use until the job ends.
    fn still_reaches(&self, _transport: &Self::Transport, _region: &Region) -> bool {
        false
    }

    /// Connects queue pairs of an mlx5 NIC that kernels post to themselves. All PEs call it together,
    /// as many times as `FARPUT_MLX5` says.
    fn connect_mlx5(
        &self,
        _transport: &Self::Transport,
        _world: &World<'_>,
        _pes: &mut dyn Bootstrap,
    ) -> farput_core::Result<Arc<dyn QueueSet>> {
        Err(NO_MLX5)
    }

    /// Its lines in `farput info`, each a subject and a fact, such as a library and its version.
    fn describe(&self, _plan: &Plan<'_>) -> Vec<(String, String)> {
        Vec::new()
    }
}

pub(super) const NO_MLX5: farput_core::Error = farput_core::Error::Unsupported {
    what: "posting from kernels on a backend other than ibverbs",
    remedy: "set FARPUT_BACKEND=ibverbs, or FARPUT_MLX5=off",
};

/// An environment variable that belongs to one backend. Like farput's own, it is checked when a job
/// starts, shown by `farput info`, and suggested for a misspelt name.
#[derive(Clone, Copy, Debug)]
pub struct Setting {
    /// The variable, such as `FARPUT_WIRE_SPEED`.
    pub name: &'static str,
    /// What it decides.
    pub meaning: &'static str,
    /// What it takes, worded to follow "use", such as "a number from 1 to 8".
    pub form: &'static str,
    /// The default, as it would be typed.
    pub default: &'static str,
    /// Refuses a wrong value with words that follow it, such as "is not a number". The functions in
    /// [`parse`](super::parse) word their errors so.
    pub check: fn(&str) -> Result<(), String>,
}

/// The job that is about to start, as one PE sees it.
#[derive(Clone, Copy, Debug)]
pub struct Plan<'a> {
    pub(crate) settings: &'a Settings,
    pub(crate) spans_machines: bool,
    /// Why the PEs cannot act as MPI ranks, if they cannot.
    #[cfg_attr(not(feature = "ro-mpi"), expect(dead_code))]
    pub(crate) mpi_obstacle: Option<&'a str>,
}

impl<'a> Plan<'a> {
    /// Whether some PEs are on other machines.
    pub fn spans_machines(&self) -> bool {
        self.spans_machines
    }

    /// Whether the user has asked for this backend by name. If not, a backend should decline a job
    /// that a later one in the list serves better.
    pub fn is_named(&self) -> bool {
        self.settings.backend.is_some()
    }

    /// The value of one of the backend's settings, which has passed that setting's check.
    pub fn setting(&self, setting: &Setting) -> &'a str {
        self.settings.of_backends.get(setting.name).map_or(setting.default, String::as_str)
    }

    /// Where the symmetric heap lies, and its size in bytes.
    pub fn heap(&self) -> (HeapKind, usize) {
        (self.settings.heap, self.settings.heap_size)
    }

    /// How many proxy threads each device context has. Each opens an endpoint.
    pub fn proxy_threads(&self) -> usize {
        self.settings.proxy_threads
    }

    /// How long to try to reach a peer before it counts as failed (`FARPUT_LINK_TIMEOUT`).
    pub fn link_timeout(&self) -> Duration {
        self.settings.nic.link_timeout
    }

    /// How long start-up may wait for other PEs (`FARPUT_START_TIMEOUT`). It may be `Duration::MAX`.
    pub fn start_timeout(&self) -> Duration {
        self.settings.start_timeout
    }
}

/// The PEs that have met, and are now opening their transports.
pub struct Members<'a> {
    pub(super) membership: &'a mut Membership,
    pub(super) gpu: &'a Gpu,
    /// Maps the device memory of this machine's PEs.
    pub(super) device_heap: &'a DeviceHeap,
}

impl Members<'_> {
    /// Rank, size and an all-gather, with which to exchange addresses.
    pub fn bootstrap(&mut self) -> &mut dyn Bootstrap {
        &mut *self.membership.bootstrap
    }

    /// This PE's number among those on its machine.
    pub fn local_rank(&self) -> usize {
        self.membership.local_rank
    }

    /// The job's secret and this PE's addresses, for a transport that connects over sockets.
    pub fn network(&self) -> &farput_rendezvous::Network {
        &self.membership.network
    }

    /// What the job knows of its PEs' failures, now and later.
    pub fn peers(&self) -> PeerStates {
        PeerStates(Arc::downgrade(&self.membership.liveness))
    }

    /// This PE's GPU. The first call opens it, which is slow.
    pub fn gpu(&self) -> Result<Arc<dyn Platform>> {
        self.gpu.platform()
    }
}

impl std::fmt::Debug for Members<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Members").field("local_rank", &self.local_rank()).finish_non_exhaustive()
    }
}

/// What a job knows of its PEs' failures. It does not keep the job alive.
#[derive(Clone, Debug)]
pub struct PeerStates(Weak<Liveness>);

impl PeerStates {
    /// Whether `pe` is running, has finished or has failed. All have finished once the job is gone.
    pub fn state(&self, pe: usize) -> PeerState {
        self.0.upgrade().map_or(PeerState::Finished, |liveness| liveness.peer(pe))
    }

    /// The PE whose failure was heard of first.
    pub fn first_failure(&self) -> Option<usize> {
        self.0.upgrade()?.first_failure()
    }

    /// Calls `listener`, from any thread, whenever a PE's state changes. It must not wait, nor call
    /// this method.
    pub fn on_change(&self, listener: impl Fn() + Send + Sync + 'static) {
        if let Some(liveness) = self.0.upgrade() {
            liveness.on_change(Box::new(listener));
        }
    }

    /// Tells this PE's job that `pe` can no longer be reached, which ends every wait for it.
    pub fn report_failure(&self, pe: usize) {
        if let Some(liveness) = self.0.upgrade() {
            liveness.record(pe, PeerState::Failed);
        }
    }
}
