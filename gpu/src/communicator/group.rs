//! Who a communicator's members are.

use std::hash::{DefaultHasher, Hash, Hasher};

use bytemuck::{Pod, Zeroable};
use farput_core::checks::require;
use farput_core::{Error, Result, Team};

use super::job::{CommunicatorJob, CommunicatorOptions, Loaded};
use crate::agree::gather;
use crate::layout::collective::MOST_MEMBERS;
use crate::{GpuId, Platform, fail_together};

/// What each PE of the team tells the others.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct MemberInfo {
    /// A hash of its list of members, and that list's length.
    list: u64,
    members: u64,
    workspace_bytes: u64,
    /// The most blocks that it allows.
    budget: u64,
    /// PEs with the same machine, process and GPU compete for room on that GPU.
    place: [u64; 2],
    gpu: GpuId,
    multiprocessors: u64,
    local_pes: u64,
}

/// A communicator's members, in the order of their ranks.
#[derive(Debug)]
pub(super) struct Group {
    pub rank: usize,
    /// Each member's rank in the team, and its PE.
    pub in_team: Vec<usize>,
    pub pes: Vec<usize>,
    /// How many blocks each member's GPU has room for, and how many of those a call may take.
    pub room: usize,
    pub budget: usize,
    /// Whether all members are threads of one process, on one GPU.
    pub is_on_one_gpu: bool,
}

impl Group {
    /// Agrees on the members. All PEs of `team` call it together, and it fails on all of them if
    /// one has an error in `gpu` or a bad list of members.
    pub fn form(
        job: &dyn CommunicatorJob,
        team: &Team<'_>,
        options: &CommunicatorOptions,
        gpu: Result<Loaded>,
    ) -> Result<(Self, Loaded)> {
        let in_team = options.ranks.clone().unwrap_or_else(|| (0..team.size()).collect());
        let prepared = gpu.and_then(|gpu| {
            let pes = in_team.iter().map(|&rank| team.pe(rank)).collect::<Result<Vec<_>, _>>()?;
            let rank = check_list(&in_team, team.rank())?;
            Ok((MemberInfo::new(job, &in_team, options, &*gpu.1)?, rank, pes, gpu))
        });
        let (info, rank, pes, gpu) = fail_together(&mut job.context().bootstrap(team), prepared)?;
        let infos = gather(&mut job.context().bootstrap(team), info)?;
        for info in &infos {
            let alike = infos.iter().filter(|other| other.list == info.list).count();
            let rule = "each member of a communicator must give the same ranks, in the same order";
            require(alike as u64 == info.members, rule)?;
            let (one, other) = (infos[0].workspace_bytes, info.workspace_bytes);
            if one != other {
                return Err(Error::Mismatch { what: "a communicator's workspace", one, other });
            }
        }
        let members = || in_team.iter().map(|&rank| &infos[rank]);
        let (mut room, mut budget) = (u64::MAX, u64::MAX);
        for info in members() {
            // Other PEs of that process may have communicators of their own on the same GPU.
            let sharing =
                members().filter(|other| (other.place, other.gpu) == (info.place, info.gpu));
            let sharers = if sharing.count() > 1 { info.local_pes } else { 1 };
            // A multiprocessor holds two blocks.
            room = room.min(2 * info.multiprocessors / sharers);
            budget = budget.min(info.budget);
        }
        let budget = budget.min(room).max(1) as usize;
        let is_on_one_gpu =
            members().all(|other| (other.place, other.gpu) == (info.place, info.gpu));
        Ok((Self { rank, in_team, pes, room: room as usize, budget, is_on_one_gpu }, gpu))
    }

    pub fn size(&self) -> usize {
        self.pes.len()
    }
}

impl MemberInfo {
    fn new(
        job: &dyn CommunicatorJob,
        list: &[usize],
        options: &CommunicatorOptions,
        gpu: &dyn Platform,
    ) -> Result<Self> {
        require(options.blocks != Some(0), "a communicator needs at least one block")?;
        let mut hasher = DefaultHasher::new();
        list.hash(&mut hasher);
        let multiprocessors = gpu.multiprocessors()?.into();
        Ok(Self {
            list: hasher.finish(),
            members: list.len() as u64,
            workspace_bytes: options.workspace_bytes as u64,
            budget: options.blocks.map_or(multiprocessors, |blocks| blocks as u64),
            place: [farput_os::machine::id()?, std::process::id().into()],
            gpu: gpu.id()?,
            multiprocessors,
            local_pes: job.local_pes() as u64,
        })
    }
}

/// Validates a list of members, and returns the index of `own` in it.
fn check_list(list: &[usize], own: usize) -> Result<usize> {
    if list.len() as u64 > MOST_MEMBERS {
        let (what, remedy) = ("members of a communicator", "split the team");
        return Err(Error::Limit { what, need: list.len() as u64, limit: MOST_MEMBERS, remedy });
    }
    let repeats = (1..list.len()).any(|nth| list[..nth].contains(&list[nth]));
    let rule = "a communicator's ranks must include the caller's, and each only once";
    let place = list.iter().position(|&rank| rank == own).filter(|_| !repeats);
    place.ok_or(Error::Invalid { rule })
}
