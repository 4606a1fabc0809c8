//! A buffer's options, and how its ranks agree on them.

use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use farput::farput_core::checks::require;
use farput::gpu::{GpuId, Platform, fail_together};
use farput::{Bootstrap, Error, Job, Result, Team};

use crate::sizes::check_ranks;
use crate::{Sizes, cpu};

/// How much a [`Buffer`](crate::Buffer) may take, and what it does when a rank does not answer.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Options {
    /// Its memory.
    pub sizes: Sizes,
    /// The most multiprocessors that a call uses. The smallest of the ranks' values applies. The
    /// default is `None`, for all of them. Ranks that share a process and a GPU get at most a share.
    pub multiprocessors: Option<usize>,
    /// Whether a rank that is dead or silent is masked, and calls go on without it. By default that
    /// is an error.
    pub shrink: bool,
    /// How long a rank may be silent. The default is `None`, for the job's timeout.
    pub timeout: Option<Duration>,
}

impl Options {
    /// The defaults, with this memory.
    pub fn new(sizes: Sizes) -> Self {
        Self { sizes, multiprocessors: None, shrink: false, timeout: None }
    }
}

/// What each rank tells the others.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Member {
    sizes: [u64; 2],
    multiprocessors: u64,
    budget: u64,
    /// Ranks with the same machine, process and GPU compete for room on that GPU.
    place: [u64; 2],
    gpu: GpuId,
}

impl Member {
    fn new(options: &Options, ranks: usize, gpu: &dyn Platform) -> Result<Self> {
        /// Kernels count a call's blocks in 16 bits.
        const MOST_BLOCKS: usize = 1024;
        check_ranks(ranks)?;
        let Options { sizes, multiprocessors: budget, .. } = *options;
        require(budget != Some(0), "expert parallelism needs at least one multiprocessor")?;
        require(sizes.total(ranks) < 1 << 48, "these sizes do not fit in a GPU's memory")?;
        let multiprocessors = match budget {
            // Any number of CPU threads can run at once.
            Some(budget) if cpu::stands_in(gpu) => budget.min(MOST_BLOCKS) * ranks,
            _ => gpu.multiprocessors()? as usize,
        };
        Ok(Self {
            sizes: [sizes.message_bytes as u64, sizes.combine_bytes as u64],
            multiprocessors: multiprocessors as u64,
            budget: budget.unwrap_or(usize::MAX).min(MOST_BLOCKS) as u64,
            place: [farput_os::machine::id()?, std::process::id().into()],
            gpu: gpu.id()?,
        })
    }
}

/// What the ranks have found out about each other.
pub(crate) struct Agreement {
    /// How many blocks each may run at once.
    pub blocks: usize,
    pub is_on_one_gpu: bool,
}

/// Checks that all ranks have the same sizes. All of `team` calls it together, and it fails on all if
/// one has an error in `gpu`.
pub(crate) fn agree(
    job: &Job,
    team: &Team<'_>,
    options: &Options,
    gpu: Result<&dyn Platform>,
) -> Result<Agreement> {
    let mut all = job.context().bootstrap(team);
    let own = fail_together(&mut all, gpu.and_then(|gpu| Member::new(options, team.size(), gpu)))?;
    let mut members = vec![own; team.size()];
    all.all_gather(bytemuck::bytes_of(&own), bytemuck::cast_slice_mut(&mut members))?;
    let mut blocks = u64::MAX;
    for member in &members {
        let differs =
            members[0].sizes.into_iter().zip(member.sizes).find(|(one, other)| one != other);
        if let Some((one, other)) = differs {
            return Err(Error::Mismatch { what: "the bytes of the ranks' buffers", one, other });
        }
        let shares = |other: &&Member| (other.place, other.gpu) == (member.place, member.gpu);
        let room = member.multiprocessors / members.iter().filter(shares).count() as u64;
        blocks = blocks.min(member.budget).min(room);
    }
    let is_here = |member: &Member| (member.place[0], member.gpu) == (own.place[0], own.gpu);
    Ok(Agreement { blocks: blocks.max(1) as usize, is_on_one_gpu: members.iter().all(is_here) })
}
