//! The buffer, and what its calls have in common.

use std::ffi::{CStr, c_void};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use farput::farput_core::checks::require;
use farput::gpu::{CommunicatorJob, Grid, Kernels, LinkKind, fail_together};
use farput::status::KernelWatch;
use farput::{Borrower, Error, Job, Loss, Result, Team};

use crate::abi::{BLOCK_THREADS, Divisor, Group, MaskCall, RECEIVE, SEND, SIGNATURE_BITS};
use crate::arguments::arrays;
use crate::members::Agreement;
use crate::memory::Memory;
use crate::report::PinnedReport;
use crate::{Address, Options, kernels, locked, members};

/// The memory and the kernels through which a team's ranks exchange tokens.
///
/// All ranks make the same calls in the same order, and the GPU must run each rank's calls in that
/// order: use one stream, or events. A call only queues a kernel, which a graph may capture. On the
/// platform [`Cpu`](farput::gpu::Cpu), addresses are the host's, the stream is ignored, and a call's
/// kernel has ended when it returns.
///
/// # Safety of the calls
///
/// The stream is one of this GPU's. Each address names an array of the shape that its field gives.
/// Until the call's kernels have ended, those of its [receive](Self::receive) too, the arrays stay
/// valid, nothing else writes them, and nothing else reads the outputs.
#[derive(Debug)]
pub struct Buffer<'t> {
    // This comes first, so that kernels are told to end before anything is freed.
    pub(crate) report: EndsWaits,
    _watch: KernelWatch,
    pub(crate) memory: Memory<'t>,
    kernels: Box<dyn Kernels>,
    group: Group,
    blocks: usize,
    pub(crate) progress: Mutex<Progress>,
}

#[derive(Debug)]
pub(crate) struct EndsWaits(pub Arc<PinnedReport>);

impl Drop for EndsWaits {
    fn drop(&mut self) {
        self.0.end_waits();
    }
}

/// What the host has queued.
#[derive(Debug, Default)]
pub(crate) struct Progress {
    calls: u64,
    /// By parity, the number of a call that has been sent but not received.
    unreceived: [Option<u64>; 2],
    pub combines: u64,
    pub plans: u64,
    /// The experts on each rank in the last plan.
    pub planned_experts: usize,
}

/// A call that has been sent. Give it to [`Buffer::receive`].
#[derive(Debug)]
#[must_use = "a call that is sent must be received"]
pub struct Pending {
    launch: Launch,
    number: u64,
}

/// A kernel and its arguments, which begin with a [`Group`].
#[derive(Debug)]
pub(crate) struct Launch {
    name: &'static CStr,
    grid: Grid,
    words: Vec<u64>,
}

impl Launch {
    pub fn new<Call: Pod>(name: &'static CStr, blocks: usize, call: &Call) -> Self {
        let grid = Grid::new(blocks as u32, BLOCK_THREADS as u32);
        Self { name, grid, words: bytemuck::cast_slice(std::slice::from_ref(call)).into() }
    }

    /// Lets it be launched while the kernel before it ends, which it waits for by itself.
    pub fn overlapping(self) -> Self {
        Self { grid: self.grid.overlapping(), ..self }
    }

    fn group(&mut self) -> &mut Group {
        &mut bytemuck::cast_slice_mut(&mut self.words[..size_of::<Group>() / 8])[0]
    }
}

impl<'t> Buffer<'t> {
    /// Makes a buffer on this PE's GPU. All of `team` calls it together, and their ranks in the team
    /// are their ranks here. The first on a machine compiles the kernels, with NVRTC or hipRTC.
    ///
    /// PEs that share a process make theirs before any launches a kernel that waits, and drop them
    /// after all kernels have ended: the driver may make allocating and freeing wait for those.
    pub fn new(job: &'t Job, team: &'t Team<'t>, options: &Options) -> Result<Self> {
        let gpu = job.gpu();
        let Agreement { blocks, is_on_one_gpu } =
            members::agree(job, team, options, gpu.as_deref().map_err(|&error| error))?;
        let gpu = gpu?;
        let mut memory = Memory::new(job, team, &gpu, options.sizes, blocks)?;
        let mut open = || {
            let pes = (0..team.size()).map(|rank| team.pe(rank)).collect::<Result<Vec<_>>>()?;
            let report = PinnedReport::new(job, &pes, &gpu)?;
            let timeout = options.timeout.or(CommunicatorJob::timeout(job));
            let timeout_ns =
                timeout.and_then(|time| time.as_nanos().try_into().ok()).unwrap_or(u64::MAX);
            let group = Group {
                report: report.address(),
                timeout_ns,
                patience_ns: timeout_ns.saturating_mul(3),
                shrinks: options.shrink.into(),
                is_on_one_gpu: (is_on_one_gpu && memory.links.slowest() == LinkKind::Device).into(),
                ..memory.connect(job, &pes, &gpu)?
            };
            Ok((report, group, kernels::load(&gpu, memory.network.as_ref())?))
        };
        // This also keeps ranks from waiting for one that is still compiling.
        let (report, group, kernels) = fail_together(&mut job.context().bootstrap(team), open())?;
        let watched = report.clone();
        Ok(Self {
            _watch: job.watch_kernels("expert exchange", move || watched.awaited()),
            report: EndsWaits(report),
            memory,
            kernels,
            group,
            blocks,
            progress: Mutex::default(),
        })
    }

    /// This PE's rank.
    pub fn rank(&self) -> usize {
        self.group.rank as usize
    }

    /// How many ranks there are.
    pub fn size(&self) -> usize {
        self.group.ranks as usize
    }

    /// The most multiprocessors that a call takes.
    pub fn multiprocessors(&self) -> usize {
        self.blocks
    }

    /// The link to a rank, if there is such a rank.
    pub fn link(&self, rank: usize) -> Option<LinkKind> {
        self.memory.links.each().get(rank).copied()
    }

    /// The address and the length of the two combine buffers. Between calls they hold nothing that
    /// the library needs, so they may be zeroed.
    pub fn raw(&self) -> (Address, usize) {
        (self.memory.combine_buffers(self.rank()), 2 * self.memory.combine_buffer_bytes)
    }

    /// What its kernels have found so far. Call it after synchronising the stream, before you trust
    /// results. Every call that involves other ranks checks first too, and then queues nothing.
    ///
    /// A choice that is out of range is dropped, and reported once. Any other error stays.
    pub fn check(&self) -> Result<()> {
        self.report.0.check_failure(self.timeout())?;
        self.memory.network.as_ref().map_or(Ok(()), farput::Device::check)?;
        self.report.0.check_choices()
    }

    /// Delivers what its kernels, which must have ended, have sent to other machines. Closing or
    /// dropping it does so too. Call it before the job finishes, if the buffer is still open then.
    pub fn quiet(&self) -> Result<()> {
        match self.memory.network.as_ref().map(farput::Device::quiet) {
            Some(Err(error)) if !matches!(error.loss(), Loss::Peer(_)) => Err(error),
            _ => Ok(()),
        }
    }

    pub(crate) fn timeout(&self) -> Duration {
        Duration::from_nanos(self.group.timeout_ns)
    }

    /// Frees it, together with all of its team, once its kernels have ended. If it is only dropped,
    /// its kernels stop waiting, and its host memory stays until the job ends. Other ranks may read its
    /// device memory until their own calls have ended, so drop it only after meeting them, or a failure.
    pub fn close(self) -> Result<()> {
        self.memory.close()
    }

    /// Queues the second half of a call that has been sent.
    ///
    /// # Safety
    ///
    /// See [the type](Self#safety-of-the-calls).
    pub unsafe fn receive(&self, pending: Pending, stream: *mut c_void) -> Result<()> {
        let Pending { mut launch, number } = pending;
        let mut progress = locked(&self.progress);
        let place = &mut progress.unreceived[number as usize % 2];
        let rule = "a call is received on the buffer that sent it, and before masks are cleared";
        require(launch.group().state == self.group.state && *place == Some(number), rule)?;
        launch.group().phases = RECEIVE as u32;
        // SAFETY: the caller's promise is passed on.
        unsafe { self.enqueue(&launch, stream) }.map(|()| *place = None)
    }

    /// Makes the stream wait for every rank that is not masked.
    ///
    /// # Safety
    ///
    /// The stream is one of this GPU's.
    pub unsafe fn barrier(&self, stream: *mut c_void) -> Result<()> {
        let launch = Launch::new(kernels::BARRIER, 1, &self.group(1, kernels::BARRIER));
        // SAFETY: the caller's promise is passed on.
        unsafe { self.exchange(&mut locked(&self.progress), launch, stream) }
    }

    /// Masks or unmasks a rank, for this rank's later calls. Nothing is sent to a masked rank, or
    /// awaited from it. Once a call has been made without it, both ranks must unmask each other
    /// between the same two calls.
    ///
    /// # Safety
    ///
    /// The stream is one of this GPU's.
    pub unsafe fn set_mask(&self, rank: usize, is_masked: bool, stream: *mut c_void) -> Result<()> {
        if rank >= self.size() {
            return Err(Error::BadPe { pe: rank, size: self.size() });
        }
        let (first, is_masked) = (rank as u32, is_masked.into());
        let call = MaskCall { first, count: 1, is_masked, ..self.all_masks()? };
        // SAFETY: the caller's promise is passed on.
        unsafe { self.enqueue(&Launch::new(kernels::MASKS, 1, &call), stream) }
    }

    /// Fills `status`, which is `i32 [R]`, with 1 for each masked rank and 0 for the others.
    ///
    /// # Safety
    ///
    /// See [the type](Self#safety-of-the-calls).
    pub unsafe fn query_masks(&self, status: Address, stream: *mut c_void) -> Result<()> {
        arrays(&[(status, 4, true)])?;
        let call = MaskCall { status, ..self.all_masks()? };
        // SAFETY: the caller's promise is passed on.
        unsafe { self.enqueue(&Launch::new(kernels::MASKS, 1, &call), stream) }
    }

    /// Unmasks every rank and starts afresh, also if ranks have skipped calls or left some unreceived.
    /// All living ranks call it equally often, before their next calls, but it waits for none. A rank
    /// that is dead is masked again by that next call.
    ///
    /// # Safety
    ///
    /// The stream is one of this GPU's.
    pub unsafe fn clear_masks(&self, stream: *mut c_void) -> Result<()> {
        let call = MaskCall { restarts: 1, ..self.all_masks()? };
        let mut progress = locked(&self.progress);
        // SAFETY: the caller's promise is passed on.
        unsafe { self.enqueue(&Launch::new(kernels::MASKS, 1, &call), stream) }?;
        progress.unreceived = [None; 2];
        Ok(())
    }

    fn all_masks(&self) -> Result<MaskCall> {
        require(
            self.group.shrinks != 0,
            "masks need a buffer that was made with shrinking enabled",
        )?;
        Ok(MaskCall { group: self.group, count: self.group.ranks, ..MaskCall::zeroed() })
    }

    /// The arguments that every kernel takes. Ranks check that they agree on `stripes` and `call`.
    pub(crate) fn group(&self, stripes: usize, call: impl Hash) -> Group {
        let mut hasher = DefaultHasher::new();
        (stripes, call).hash(&mut hasher);
        let signature = hasher.finish() as u32 % (1 << SIGNATURE_BITS);
        Group {
            signature,
            by_ranks: Divisor::new(self.size()),
            by_stripes: Divisor::new(stripes),
            stripes: stripes as u32,
            phases: (SEND | RECEIVE) as u32,
            ..self.group
        }
    }

    /// Refuses a message that does not fit a mailbox.
    pub(crate) fn check_room(&self, need: usize) -> Result<()> {
        let (need, limit) = (need as u64, self.memory.message_bytes as u64);
        let what = "bytes for a message between two ranks";
        let remedy = "make the buffer larger, with the sizes for this call's shapes";
        if need <= limit { Ok(()) } else { Err(Error::Limit { what, need, limit, remedy }) }
    }

    /// The most stripes that the slowest link gains from.
    pub(crate) fn useful_stripes(&self) -> usize {
        match self.memory.links.slowest() {
            LinkKind::Device => usize::MAX,
            LinkKind::Host => 32,
            LinkKind::Network => 16,
        }
    }

    /// Queues a whole call that involves the other ranks.
    ///
    /// # Safety
    ///
    /// As for [`enqueue`](Self::enqueue).
    pub(crate) unsafe fn exchange(
        &self,
        progress: &mut Progress,
        launch: Launch,
        stream: *mut c_void,
    ) -> Result<()> {
        self.check()?;
        let rule = "at most two calls may be in flight: receive a call before the second after it";
        require(progress.unreceived[progress.calls as usize % 2].is_none(), rule)?;
        // SAFETY: the caller's promise is passed on.
        unsafe { self.enqueue(&launch, stream) }.map(|()| progress.calls += 1)
    }

    /// Queues only the first half of such a call.
    ///
    /// # Safety
    ///
    /// As for [`enqueue`](Self::enqueue).
    pub(crate) unsafe fn send(
        &self,
        progress: &mut Progress,
        mut launch: Launch,
        stream: *mut c_void,
    ) -> Result<Pending> {
        let number = progress.calls;
        (launch.group().phases, launch.group().parity) = (SEND as u32, (number % 2) as u32);
        let second_half = Launch { words: launch.words.clone(), ..launch };
        // SAFETY: the caller's promise is passed on.
        unsafe { self.exchange(progress, launch, stream) }?;
        progress.unreceived[number as usize % 2] = Some(number);
        Ok(Pending { launch: second_half, number })
    }

    /// # Safety
    ///
    /// The stream is one of this GPU's, and the kernel is sound with its arguments until it ends.
    pub(crate) unsafe fn enqueue(&self, launch: &Launch, stream: *mut c_void) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.kernels.enqueue(stream, launch.name, launch.grid, &launch.words) }
    }
}

impl Borrower for Buffer<'static> {
    type At<'a> = Buffer<'a>;

    fn shorten<'short, 'long: 'short>(value: &'short Buffer<'long>) -> &'short Buffer<'short> {
        value
    }
}

const _: for<'a> fn(&'a Buffer<'a>) -> &'a (dyn Send + Sync) = |buffer| buffer;
