//! Collectives on any device arrays, in the order of a stream or from a whole grid.
//!
//! | File | Its job |
//! |---|---|
//! | `job` | What it needs of its job |
//! | `group`, `topology` | Agreeing on who the members are, and on how each pair is linked |
//! | `layout` | Cutting the workspace into mailboxes, and sizing each call's launch |
//! | `workspace` | The memory, and this GPU's routes into it |
//! | `forwarder` | The thread that carries mailboxes to other machines |
//! | `calls`, `kernels` | Checking and launching calls |

pub(crate) mod calls;
mod forwarder;
mod group;
pub(crate) mod job;
mod kernels;
mod layout;
mod report;
pub(crate) mod topology;
mod workspace;

use std::mem::offset_of;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::Duration;

use farput_core::{Awaited, Error, PeerState, Result, Team};

use crate::layout::collective::{CommunicatorHandle, CommunicatorState, Failure, MemberRoute};
use crate::{Buffer, Kernels, LAYOUT_VERSION, Platform, fail_together};
use forwarder::Forwarder;
use group::Group;
use job::{CommunicatorJob, CommunicatorOptions, Loaded};
use layout::Layout;
use report::PinnedReport;
use topology::Link;
use workspace::Workspace;

/// A group of PEs, with the workspace through which their GPUs run collectives.
///
/// Its members make the same calls in the same order, and one at a time: give each stream that runs
/// collectives at once a communicator of its own. After an error in a kernel it takes no more calls.
/// Its kernels must have ended before it is dropped.
#[derive(Debug)]
pub struct Communicator<'t> {
    _reported: Box<dyn std::fmt::Debug + Send + Sync>,
    forwarder: Option<Forwarder>,
    handle: CommunicatorHandle,
    kernels: Arc<dyn Kernels>,
    layout: Layout,
    /// Each member's PE.
    pes: Vec<usize>,
    report: Arc<PinnedReport>,
    _tables: (Buffer<u64>, Buffer<u64>),
    workspace: Workspace<'t>,
    job: &'t dyn CommunicatorJob,
}

impl<'t> Communicator<'t> {
    /// The source of its kernels, for compiling them by other means than the GPU's own compiler.
    pub const SOURCE: &'static str = kernels::SOURCE;

    /// The size in bytes of a [`handle`](Self::handle).
    pub const HANDLE_SIZE: usize = size_of::<CommunicatorHandle>();

    /// Compiles and loads its kernels, unless another communicator of this process has them on `gpu`.
    pub fn kernels_for(gpu: &Arc<dyn Platform>) -> Result<Arc<dyn Kernels>> {
        kernels::load(gpu)
    }

    /// What `farput::Job::communicator` returns. All of `team` calls it together. `gpu` has the kernels
    /// and the GPU that they are on; an error in their place fails the call on every PE.
    pub fn new(
        job: &'t dyn CommunicatorJob,
        team: &'t Team<'t>,
        options: &CommunicatorOptions,
        gpu: Result<Loaded>,
    ) -> Result<Self> {
        let (group, (kernels, platform)) = Group::form(job, team, options, gpu)?;
        let workspace = Workspace::new(job, team, &group, &platform, options.workspace_bytes)?;
        let opened = Self::open(job, &group, workspace, kernels, &platform);
        // This also keeps members from writing to each other's workspaces before all are ready.
        fail_together(&mut job.context().bootstrap(team), opened)
    }

    fn open(
        job: &'t dyn CommunicatorJob,
        group: &Group,
        mut workspace: Workspace<'t>,
        kernels: Arc<dyn Kernels>,
        platform: &Arc<dyn Platform>,
    ) -> Result<Self> {
        let layout = Layout::new(group, workspace.slowest, workspace.bytes)?;
        let mut routes = workspace.routes(group, &layout)?;
        let heaps = workspace.heaps.iter().flatten();
        routes.iter_mut().zip(heaps).for_each(|(route, &heap)| route.heap = heap);
        let table =
            Buffer::from_slice(platform, bytemuck::cast_slice::<MemberRoute, u64>(&routes))?;
        let words = size_of::<CommunicatorState>() / 8 + layout.stripes * group.size();
        let (state, report) = (Buffer::zeroed(platform, words)?, PinnedReport::new(platform)?);
        let timeout = job.timeout();
        let heap_bytes = job.context().world().heap().region.len;
        let handle = CommunicatorHandle {
            version: LAYOUT_VERSION,
            report: report.address(),
            rank: group.rank as u64,
            size: group.size() as u64,
            routes: table.address(),
            state: state.address(),
            timeout_ns: timeout
                .and_then(|time| time.as_nanos().try_into().ok())
                .unwrap_or(u64::MAX),
            heap: routes[group.rank].heap,
            heap_bytes: workspace.heaps.as_ref().map_or(0, |_| heap_bytes as u64),
            stripes: layout.stripes as u64,
            slot_bytes: layout.slot_bytes as u64,
            step_bytes: layout.step_bytes as u64,
            least_rounds: layout.least_rounds as u64,
            packet_bytes: layout.packet_bytes as u64,
            packets_at: layout.packets_at as u64,
            slots_at: layout.slots_at as u64,
            device_outbox: routes[group.rank].outbox,
            host_outbox: workspace.host_outbox(group, &layout),
            has_mapped_peers: workspace.has_mapped_peers(group).into(),
            is_on_one_gpu: (group.is_on_one_gpu && workspace.slowest == Link::Device).into(),
        };
        let stored = state.address() + offset_of!(CommunicatorState, handle) as u64;
        // SAFETY: the state has a field there that is longer than the handle.
        unsafe { platform.upload(stored, NonNull::from(&handle).cast(), size_of_val(&handle)) }?;
        let report = Arc::new(report);
        report_departures(job, &group.pes, &report);
        let (read, pes) = (report.clone(), group.pes.clone());
        let awaited_pe = move || {
            let (rank, waited) = crate::awaited_rank(&read.get().waiting)?;
            Some((*pes.get(rank)?, waited))
        };
        Ok(Self {
            _reported: job.report_waits(Box::new(awaited_pe)),
            forwarder: Forwarder::start(
                job,
                workspace.deliveries(group, &layout),
                layout,
                &report,
            )?,
            handle,
            kernels,
            layout,
            pes: group.pes.clone(),
            report,
            _tables: (table, state),
            workspace,
            job,
        })
    }

    /// This PE's number among the members.
    pub fn rank(&self) -> usize {
        self.handle.rank as usize
    }

    /// How many members it has.
    pub fn size(&self) -> usize {
        self.pes.len()
    }

    /// The most blocks that a call takes.
    pub fn blocks(&self) -> usize {
        self.layout.stripes
    }

    /// The bytes of what a kernel takes, by value, as `farput::Communicator`.
    pub fn handle(&self) -> &[u8] {
        bytemuck::bytes_of(&self.handle)
    }

    /// Where this GPU has each member's device workspace, or 0. It is for tools that trace accesses.
    pub fn workspaces(&self) -> &[u64] {
        self.workspace.on_device.addresses()
    }

    /// What has gone wrong in its kernels, if anything: a member that has gone, a timeout, or members
    /// that made different calls. Call it after synchronising the stream, before you trust results.
    pub fn check(&self) -> Result<()> {
        let word = self.report.get().failure.load(Acquire);
        let pe = self.pes.get(word as u32 as usize).copied().unwrap_or(usize::MAX);
        let error = match Failure::ALL.get((word >> 32) as usize) {
            Some(Failure::None) => return Ok(()),
            Some(Failure::Failed) => self
                .forwarder
                .as_ref()
                .and_then(Forwarder::error)
                .unwrap_or(Error::PeerFailed { pe }),
            Some(Failure::Finished) => Error::PeerFinished { pe },
            Some(Failure::Timeout) => Error::Timeout {
                awaited: Awaited::Collective { pe },
                after: Duration::from_nanos(self.handle.timeout_ns),
            },
            Some(Failure::Mismatch) => Error::CallMismatch { pe },
            Some(Failure::BadCall) if pe != self.pes[self.rank()] => Error::FailedElsewhere { pe },
            Some(Failure::BadCall) => Error::Invalid {
                rule: "a grid's collective needs a root or partner that is a member, integers for \
                       and, or and xor, aligned arrays that overlap only in place, real lengths, as \
                       much received from itself as sent, and at most 32,768 blocks",
            },
            _ => Error::Invalid {
                rule: "a kernel was built with the header of another version of farput: rebuild it",
            },
        };
        Err(crate::DeviceStop::error_of("communicator", error))
    }

    /// Frees it, together with all PEs of its team. If it is only dropped, and has host memory, that
    /// stays until the job ends.
    pub fn close(self) -> Result<()> {
        let Self { forwarder, workspace, .. } = self;
        drop(forwarder);
        workspace.close()
    }
}

/// Tells kernels when a member fails, leaves or starts to finish, for as long as the report exists.
fn report_departures(job: &dyn CommunicatorJob, pes: &[usize], report: &Arc<PinnedReport>) {
    let (report, pes) = (Arc::downgrade(report), pes.to_vec());
    job.on_departure(Box::new(move |liveness| {
        let Some(report) = report.upgrade() else { return };
        for (gone, &pe) in report.get().gone.iter().zip(&pes) {
            match (liveness.peer(pe), liveness.farewell(pe)) {
                (PeerState::Running, None) => {}
                (PeerState::Running | PeerState::Finished, farewell)
                    if farewell != Some(farput_core::Farewell::TimedOut) =>
                {
                    gone.store(Failure::Finished as u64, Release)
                }
                _ => gone.store(Failure::Failed as u64, Release),
            }
        }
    }));
}
