//! What a communicator is made from: its options, and the job that it belongs to.

use std::fmt::Debug;
use std::sync::Arc;
use std::time::Duration;

use farput_core::{Attachment, Context, Result, Slice, Team, Wait};

use super::topology::Topology;
use crate::{Kernels, Platform};

/// A communicator's kernels, and the GPU that they are on.
pub(super) type Loaded = (Arc<dyn Kernels>, Arc<dyn Platform>);

/// Who a [`Communicator`](super::Communicator)'s members are, and how much of their GPUs it may take.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CommunicatorOptions {
    /// Its members, as ranks of the team, in any order. The list must include this PE, and each
    /// member gives the same list. The default is `None`, for the whole team.
    pub ranks: Option<Vec<usize>>,
    /// The most blocks that a call uses, of 256 threads each. The smallest of the members' values
    /// applies. The default is `None`, for one block per multiprocessor, or fewer on a shared GPU.
    pub blocks: Option<usize>,
    /// The bytes of device memory that it uses, and of pinned host memory if some GPUs cannot map
    /// each other. The default is 32 MiB. It must be the same on all PEs of the team.
    pub workspace_bytes: usize,
}

impl Default for CommunicatorOptions {
    fn default() -> Self {
        Self { ranks: None, blocks: None, workspace_bytes: 32 << 20 }
    }
}

/// What a communicator needs of its job. `farput::Job` is one.
///
/// # Safety
///
/// Each address that a method gives is this PE's GPU's address for what was asked, and stays valid as
/// long as that memory is symmetric.
pub unsafe trait CommunicatorJob: Sync + Debug {
    /// The context on which members agree, as they make or close a communicator.
    fn context(&self) -> Context<'_>;

    /// The deadline of every wait in a kernel.
    fn timeout(&self) -> Option<Duration>;

    /// The fastest links that may be used.
    fn topology(&self) -> Topology;

    /// How many PEs are on this machine.
    fn local_pes(&self) -> usize;

    /// The address of each PE's device heap, or 0. It is empty if the heap is in host memory.
    fn device_heaps(&self) -> Vec<u64>;

    /// The address of this PE's part of an array in device memory.
    fn own_device_address(&self, array: Slice<'_, u8>) -> Result<u64>;

    /// Adds zeroed symmetric host memory among a team, whose members all call this.
    fn add_host_segment<'t>(&'t self, team: &'t Team<'t>, len: usize) -> Result<Attachment<'t>>;

    /// Removes such memory. All members call this.
    ///
    /// # Safety
    ///
    /// `segment` came from [`add_host_segment`](Self::add_host_segment) with this team.
    unsafe fn remove_host_segment<'t>(
        &'t self,
        team: &'t Team<'t>,
        segment: Attachment<'t>,
    ) -> Result<()>;

    /// Lets `gpu` reach `pe`'s part of a host segment until that is removed, and gives its address.
    fn register(&self, segment: &Attachment<'_>, pe: usize, gpu: &Arc<dyn Platform>)
    -> Result<u64>;

    /// Calls `listener` whenever a PE fails, leaves or starts to finish, and at once if one has.
    fn on_departure(&self, listener: DepartureListener);

    /// Includes what `reader` says in reports of what this PE waits for, until the result is dropped.
    fn report_waits(&self, reader: WaitReader) -> Box<dyn Debug + Send + Sync>;

    /// A new context, for the thread that carries data to other machines.
    fn thread_context(&self) -> Result<Box<dyn ThreadContext>>;
}

/// A callback that is given the job's view of its PEs' states.
pub type DepartureListener = Box<dyn Fn(&dyn Wait) + Send + Sync>;

/// Gives the PE that a kernel is waiting for, and for how long, if one is.
pub type WaitReader = Box<dyn Fn() -> Option<(usize, Duration)> + Send>;

/// A context that one thread owns. It keeps its world alive.
pub trait ThreadContext: Send {
    /// The handle through which it is used.
    fn context(&self) -> Context<'_>;

    /// How its thread pauses while it has nothing to do.
    fn wait(&self) -> &dyn Wait;
}
