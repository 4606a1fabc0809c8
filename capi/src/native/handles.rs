//! What each opaque type of `farput.h` stands for. Each keeps alive all that it needs, so they may
//! be dropped in any order.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex, OnceLock};

use farput::untyped::Host;
use farput::{Owned, OwnedArray, OwnedContext, OwnedDevice, OwnedTeam, StreamKernels, ThreadSeat};

use super::error::Result;
use super::export::c_types;
use crate::Handle;
use crate::handle::{Handled, Handles, Kind, Registered};
use crate::shared_job::SharedJob;

/// A job, and all that C has opened in it.
pub struct Job {
    #[cfg(feature = "nvshmem-compat")]
    pub modules: Handles<Module>,
    pub communicators: Handles<Communicator>,
    pub expert_buffers: Handles<Ep>,
    pub devices: Handles<Device>,
    pub contexts: Handles<Context>,
    pub teams: Handles<Team>,
    /// What has been allocated on either heap, by address.
    pub objects: Mutex<BTreeMap<usize, OwnedArray<u8>>>,
    pub world: Registered<Team>,
    pub shared: Registered<Team>,
    pub default: Registered<Context>,
    /// A copy, since programs ask for it in their loops.
    pub rank: usize,
    pub job: SharedJob,
}

impl Job {
    /// Gives `job` to C, which owns the handle from then on.
    pub fn open(job: SharedJob) -> Result<Handle<Self>> {
        let team = |team| Registered::new(Arc::new(job.own_team(team)?));
        let job = Self {
            #[cfg(feature = "nvshmem-compat")]
            modules: Handles::new(),
            communicators: Handles::new(),
            expert_buffers: Handles::new(),
            devices: Handles::new(),
            contexts: Handles::new(),
            teams: Handles::new(),
            objects: Mutex::default(),
            world: team(job.context().team_world())?,
            shared: team(job.context().team_shared())?,
            default: Registered::new(context(&job, None)?)?,
            rank: job.context().pe(),
            job,
        };
        Ok(Registered::new(job)?.leak())
    }

    /// The operations of the job's own context.
    pub fn host(&self) -> &Host<'_> {
        self.default.get()
    }
}

/// A context that C has opened. The job's own has none.
type Opened = Option<Owned<OwnedContext<'static>, farput::Job>>;

pub type Context = Owned<Host<'static>, (Arc<farput::Job>, Opened)>;

pub fn context(job: &SharedJob, opened: Opened) -> farput::Result<Context> {
    Owned::new(Arc::new((job.owner(), opened)), |(job, opened)| {
        Ok(Host::new(job, opened.as_ref().map_or(job.context(), |own| own.get().context())))
    })
}

pub type Team = Arc<OwnedTeam>;

pub struct Device {
    pub device: OwnedDevice,
    /// Those of its operations on streams, once they are loaded.
    pub kernels: OnceLock<StreamKernels>,
}

pub type Communicator = Owned<farput::Communicator<'static>, (Arc<farput::Job>, Team)>;

#[cfg(feature = "nvshmem-compat")]
pub type Module = Owned<farput::nvshmem::Nvshmem<'static>, farput::Job>;

/// A buffer for expert parallelism.
pub struct Ep {
    pub buffer: Owned<farput_ep::Buffer<'static>, (Arc<farput::Job>, Team)>,
    /// The sends that await their receives, oldest first.
    pub sent: Mutex<VecDeque<farput_ep::Pending>>,
}

/// The seat of each rank that has not started yet.
pub struct Seats(pub Mutex<Vec<Option<ThreadSeat>>>);

/// The operations of the job that `handle` belongs to, on its own context.
pub fn host_of<H: farput::Borrower>(handle: &Owned<H, farput::Job>) -> Host<'_> {
    Host::new(handle.owner(), handle.owner().context())
}

macro_rules! kinds {
    ($($type:ident: $kind:ident = $name:literal),*) => {$(
        // SAFETY: each kind is named once below, and OpenSHMEM has kinds of its own.
        unsafe impl Handled for $type {
            const KIND: Kind = Kind::$kind;
        }

        c_types!(Handle<$type> = $name);
    )*};
}

kinds! {
    Job: Job = "farput_job*",
    Seats: Seats = "farput_seats*",
    Context: Context = "farput_context*",
    Team: Team = "farput_team*",
    Device: Device = "farput_device*",
    Ep: Ep = "farput_ep*",
    Communicator: Communicator = "farput_communicator*"
}

#[cfg(feature = "nvshmem-compat")]
kinds!(Module: NvshmemModule = "farput_nvshmem*");
