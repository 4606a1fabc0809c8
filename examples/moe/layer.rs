//! One PE's part of the layer, driven by kernels or by the host.

use std::sync::{Arc, OnceLock};

use anyhow::{Context as _, Result};
use farput::gpu::{Buffer, Platform};
use farput::{Context, Device, Job};

use crate::problem::{Batch, Bfloat16, CHOICES, EXPERTS_PER_PE, MAX_PES, TOKENS};
use crate::stream::{Arguments, Machine, Stream};

/// As in layer.hpp.
const STATE_BYTES: usize = 1 << 17;
const THREADS: u32 = 256;
const ONE_BLOCK: (u32, u32) = (1, 1024);

/// As in layer.hpp.
#[repr(C)]
struct Manifest {
    starts: [u32; MAX_PES + 4],
    tickets: [u32; CHOICES],
}

/// The bytes of symmetric memory that a PE needs: mail, outbox, returns and inbox.
pub fn symmetric_bytes(pes: usize, hidden: usize) -> usize {
    STATE_BYTES + (TOKENS + (1 + pes) * CHOICES) * hidden * size_of::<Bfloat16>()
}

/// What the PEs' hosts share in the host-driven version.
pub struct Board {
    platform: Arc<dyn Platform>,
    /// A `Manifest` for each PE, in pinned memory.
    manifests: farput_core::Region,
    /// Where each PE's symmetric memory is.
    heaps: [OnceLock<u64>; MAX_PES],
}

// SAFETY: a host reads a manifest only while no kernel writes it.
unsafe impl Sync for Board {}

impl Board {
    pub fn new(platform: Arc<dyn Platform>) -> Result<Self> {
        let manifests = platform.allocate_pinned(size_of::<[Manifest; MAX_PES]>())?;
        Ok(Self { platform, manifests, heaps: Default::default() })
    }

    /// The first place, and the number, of the rows that `source` sends to `destination`.
    ///
    /// # Safety
    ///
    /// `source` has published its manifest, and is not writing the next.
    unsafe fn places(&self, source: usize, destination: usize) -> (usize, usize) {
        let manifests = self.manifests.host.expect("it is pinned").cast::<Manifest>();
        // SAFETY: the caller's promise.
        let starts = unsafe { manifests.add(source).as_ref() }.starts;
        (starts[destination] as usize, (starts[destination + 1] - starts[destination]) as usize)
    }
}

impl Drop for Board {
    fn drop(&mut self) {
        // SAFETY: the PEs that borrowed the board have ended.
        unsafe { self.platform.free_pinned(self.manifests) }
    }
}

/// A batch in device memory.
pub struct Inputs {
    tokens: Buffer<Bfloat16>,
    routes: Buffer<i32>,
    weights: Buffer<f32>,
}

impl Inputs {
    pub fn new(platform: &Arc<dyn Platform>, batch: &Batch) -> Result<Self> {
        Ok(Self {
            tokens: Buffer::from_slice(platform, &batch.tokens)?,
            routes: Buffer::from_slice(platform, &batch.routes)?,
            weights: Buffer::from_slice(platform, &batch.weights)?,
        })
    }
}

/// How the host-driven version learns that its peers' copies have ended.
#[derive(Clone, Copy)]
pub enum Handover {
    /// Each host waits for its stream, and then for the other hosts.
    Synchronize,
    /// Each stream waits for the others' events. The hosts only wait until those are queued.
    Events,
}

pub struct Layer<'a> {
    pub stream: Box<dyn Stream + 'a>,
    pub device: Device<'a>,
    pe: Context<'a>,
    board: &'a Board,
    hidden: usize,
    /// The grid of `dispatch` and `combine`.
    blocks: u32,
    symmetric: u64,
    plan: Buffer<u8>,
    rows: Buffer<Bfloat16>,
    starts: Buffer<u32>,
    packed: Buffer<Bfloat16>,
}

impl<'a> Layer<'a> {
    /// All PEs call it. The symmetric memory is theirs until the job ends.
    pub fn new(
        job: &'a Job,
        machine: &'a dyn Machine,
        board: &'a Board,
        hidden: usize,
        blocks: u32,
    ) -> Result<Self> {
        let (pe, platform, device) = (job.context(), machine.platform(), job.device()?);
        let symmetric = pe.alloc_zeroed::<u8>(symmetric_bytes(pe.size(), hidden))?;
        let symmetric = device.address(&symmetric)?;
        board.heaps[pe.pe()].get_or_init(|| symmetric);
        let rows = || Buffer::zeroed(&platform, pe.size() * CHOICES * hidden);
        let layer = Self {
            stream: machine.stream(pe.pe(), pe.size())?,
            plan: Buffer::zeroed(&platform, STATE_BYTES)?,
            rows: rows()?,
            starts: Buffer::zeroed(&platform, EXPERTS_PER_PE + 1)?,
            packed: rows()?,
            device,
            pe,
            board,
            hidden,
            blocks,
            symmetric,
        };
        layer.warm_up(&platform).and(Ok(layer))
    }

    /// The kernels' parameters for a layer from `inputs` to `output`.
    pub fn arguments(&self, inputs: &Inputs, output: &Buffer<Bfloat16>) -> Arguments {
        let layer = [
            self.hidden as u64 / 8,
            self.plan.address(),
            self.symmetric,
            inputs.routes.address(),
            inputs.weights.address(),
            inputs.tokens.address(),
            output.address(),
            self.rows.address(),
            self.starts.address(),
        ];
        let staging = [self.board.manifests.device.expect("it is pinned"), self.packed.address()];
        Arguments(self.device.handle().to_words(), layer, staging)
    }

    /// Launches each kernel once, as if a wait had failed, so that it returns at once. A first launch
    /// may wait for earlier kernels and hold up other threads' launches meanwhile, which would
    /// deadlock PEs that share a process.
    fn warm_up(&self, platform: &Arc<dyn Platform>) -> Result<()> {
        let failed = Buffer::from_slice(platform, &vec![u8::MAX; STATE_BYTES])?;
        let layer = [0, failed.address(), self.symmetric, 0, 0, 0, 0, 0, self.starts.address()];
        // SAFETY: the kernels read only the plan and the starts, which are zero. They end here.
        let queued =
            unsafe { self.by_kernels(Arguments(self.device.handle().to_words(), layer, [0; 2])) };
        self.stream.synchronize(true).and(queued)
    }

    /// Queues a layer, and waits for nothing.
    ///
    /// # Safety
    ///
    /// The arguments are this layer's, and their buffers outlive the kernels.
    pub unsafe fn by_kernels(&self, arguments: Arguments) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        let launch = |kernel, grid| unsafe { self.stream.launch(kernel, grid, arguments) };
        launch("plan", ONE_BLOCK)?;
        launch("dispatch", (self.blocks, THREADS))?;
        launch("experts", (CHOICES as u32, THREADS))?;
        launch("combine", (self.blocks, THREADS))
    }

    /// The same rows go to the same places, by one copy for each peer in each direction. The host
    /// must learn their lengths first.
    ///
    /// # Safety
    ///
    /// As for [`by_kernels`](Self::by_kernels).
    pub unsafe fn by_host(&self, arguments: Arguments, handover: Handover) -> Result<()> {
        let (me, pes, by_tokens) = (self.pe.pe(), self.pe.size(), (TOKENS as u32, THREADS));
        let bytes = |rows: usize| (rows * self.hidden * size_of::<Bfloat16>()) as u64;
        // SAFETY: the caller's promise is passed on.
        let launch = |kernel, grid| unsafe { self.stream.launch(kernel, grid, arguments) };
        // Copies the rows of `source` for `destination` to `peer`. The rows that it names count from
        // the start of the returns, and of `packed`.
        let copy = |peer: usize, (source, destination), to: usize, from: usize| {
            let heap = self.board.heaps[peer].get().context("the PE has a heap")?;
            let returns = heap + STATE_BYTES as u64 + bytes(TOKENS);
            // SAFETY: the manifest is ours, or the hosts have met since it was published. They meet
            // again before the next is. Places are below `CHOICES`.
            unsafe {
                let (first, count) = self.board.places(source, destination);
                let from = self.packed.address() + bytes(from + first);
                self.stream.copy(returns + bytes(to + first), from, bytes(count))
            }
        };
        let peers = || (1..=pes).map(|step| (me + step) % pes);

        launch("publish_manifest", ONE_BLOCK)?;
        self.stream.synchronize(true)?;
        launch("pack_tokens", by_tokens)?;
        peers().try_for_each(|peer| copy(peer, (me, peer), (1 + me) * CHOICES, 0))?;
        self.hand_over(handover, 0)?;
        launch("read_manifests", ONE_BLOCK)?;
        launch("unpack_rows", by_tokens)?;
        launch("experts", (CHOICES as u32, THREADS))?;
        launch("pack_rows", by_tokens)?;
        peers().try_for_each(|peer| copy(peer, (peer, me), 0, peer * CHOICES))?;
        self.hand_over(handover, 1)?;
        launch("sum_rows", by_tokens)
    }

    fn hand_over(&self, handover: Handover, event: usize) -> Result<()> {
        match handover {
            Handover::Synchronize => self.stream.synchronize(true)?,
            Handover::Events => self.stream.record(event)?,
        }
        self.pe.barrier_all()?;
        match handover {
            Handover::Synchronize => Ok(()),
            Handover::Events => self.stream.follow(event),
        }
    }
}
