//! A job's communicators. `farput-gpu` implements them.

use std::sync::Arc;
use std::time::Duration;

use farput_core::{Attachment, Context, ContextOptions, Slice, Team, Wait};
use farput_gpu::{Communicator, CommunicatorJob, CommunicatorOptions, DepartureListener};
use farput_gpu::{Kernels, Platform, ThreadContext, Topology, WaitReader};

use crate::liveness::Liveness;
use crate::{Job, OwnedContext, Result, TeamSegment};

impl Job {
    /// Makes a communicator of a team's members, who all call this. The first on a GPU compiles its
    /// kernels, with NVRTC or hipRTC.
    ///
    /// PEs that share a process make theirs before any launches a kernel that waits, and drop them
    /// after all kernels have ended: the driver may make allocating and freeing wait for those.
    pub fn communicator<'t>(&'t self, team: &'t Team<'t>) -> Result<Communicator<'t>> {
        self.communicator_with(team, &CommunicatorOptions::default())
    }

    /// The same with options. All of `team` calls it, and each PE gets the communicator of the
    /// [`ranks`](CommunicatorOptions::ranks) that it names, which may be itself alone.
    pub fn communicator_with<'t>(
        &'t self,
        team: &'t Team<'t>,
        options: &CommunicatorOptions,
    ) -> Result<Communicator<'t>> {
        let gpu = self.gpu().and_then(|gpu| Ok((Communicator::kernels_for(&gpu)?, gpu)));
        self.communicator_on(team, options, gpu)
    }

    /// The same with kernels that the caller has compiled from [`Communicator::SOURCE`], and the GPU
    /// that they are on. An error in their place fails the call on every PE.
    pub fn communicator_on<'t>(
        &'t self,
        team: &'t Team<'t>,
        options: &CommunicatorOptions,
        gpu: Result<(Arc<dyn Kernels>, Arc<dyn Platform>)>,
    ) -> Result<Communicator<'t>> {
        Communicator::new(self, team, options, gpu)
    }
}

// SAFETY: the addresses are the instance's own mappings, which last as long as their segments.
unsafe impl CommunicatorJob for Job {
    fn context(&self) -> Context<'_> {
        Job::context(self)
    }

    fn timeout(&self) -> Option<Duration> {
        self.instance.settings.timeout
    }

    fn topology(&self) -> Topology {
        self.instance.settings.topology
    }

    fn local_pes(&self) -> usize {
        self.instance.local_pes
    }

    fn device_heaps(&self) -> Vec<u64> {
        self.instance.device_heap.addresses().unwrap_or_default()
    }

    fn own_device_address(&self, array: Slice<'_, u8>) -> Result<u64> {
        Ok(self.device_address(array, self.context().pe())?.unwrap_or(0))
    }

    fn add_host_segment<'t>(&'t self, team: &'t Team<'t>, len: usize) -> Result<Attachment<'t>> {
        self.add_segment(team, len).map(TeamSegment::into_attachment)
    }

    unsafe fn remove_host_segment<'t>(
        &'t self,
        team: &'t Team<'t>,
        segment: Attachment<'t>,
    ) -> Result<()> {
        TeamSegment::from_attachment(self, team, segment).remove()
    }

    fn register(
        &self,
        segment: &Attachment<'_>,
        pe: usize,
        gpu: &Arc<dyn Platform>,
    ) -> Result<u64> {
        self.instance.kernel_memory.pin(segment.segment().start, pe, gpu)
    }

    fn on_departure(&self, listener: DepartureListener) {
        let watched = Arc::downgrade(&self.instance.liveness);
        self.tell_kernels_by(move || {
            watched.upgrade().inspect(|liveness| listener(&**liveness));
        });
    }

    fn report_waits(&self, reader: WaitReader) -> Box<dyn std::fmt::Debug + Send + Sync> {
        Box::new(self.watch_kernels("communicator", reader))
    }

    fn thread_context(&self) -> Result<Box<dyn ThreadContext>> {
        let context = OwnedContext::new(&self.instance, ContextOptions::default())?;
        Ok(Box::new(ContextOfThread(context, self.instance.liveness.clone())))
    }
}

struct ContextOfThread(OwnedContext<'static>, Arc<Liveness>);

impl ThreadContext for ContextOfThread {
    fn context(&self) -> Context<'_> {
        self.0.context()
    }

    fn wait(&self) -> &dyn Wait {
        &*self.1
    }
}
