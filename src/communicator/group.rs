//! Who a communicator's members are.

use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};

use bytemuck::{Pod, Zeroable};
use farput_core::checks::require;
use farput_core::{Bootstrap, Team};
use farput_gpu::collective::MOST_MEMBERS;
use farput_gpu::{GpuId, Platform};

use super::{CommunicatorOptions, Loaded};
use crate::settings::parse::{self, Parsed};
use crate::{CoreError, Job, Result};

/// The fastest way between two members' GPUs, from the best to the worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Link {
    /// Each maps the other's device memory.
    Device,
    /// Both map the same pinned host memory.
    Host,
    /// A thread of each carries its host memory to the other's.
    Network,
}

/// Makes communicators use slower links than they could, so that one GPU can test them all
/// (`FARPUT_TOPOLOGY`). PEs are taken in runs, from PE 0 on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Topology {
    mapped: usize,
    machine: usize,
}

impl Topology {
    /// The machines as they are.
    pub const REAL: Self = Self::runs(usize::MAX, usize::MAX);
    /// No GPU maps another.
    pub const HOST: Self = Self::runs(1, usize::MAX);
    /// Each PE is on a machine of its own.
    pub const NETWORK: Self = Self::runs(1, 1);

    const NAMED: [(&str, Self); 3] =
        [("auto", Self::REAL), ("host", Self::HOST), ("network", Self::NETWORK)];

    /// Only runs of `mapped` PEs map each other's GPUs, and only runs of `machine` share host memory.
    pub const fn runs(mapped: usize, machine: usize) -> Self {
        Self { mapped, machine }
    }

    pub(crate) fn parse(text: &str) -> Parsed<Self> {
        let word = parse::word(text);
        if let Some((_, named)) = Self::NAMED.iter().find(|(name, _)| *name == word) {
            return Ok(*named);
        }
        let (mapped, machine) = text.split_once(',').ok_or("is not a topology")?;
        let run = |text: &str| parse::count(text.trim(), 1..=farput_core::MAX_PES);
        Ok(Self::runs(run(mapped)?, run(machine)?))
    }

    /// The best link that it allows between two PEs.
    pub(super) fn allows(self, one: usize, other: usize) -> Link {
        match [self.mapped, self.machine].map(|run| one / run == other / run) {
            [true, true] => Link::Device,
            [false, true] => Link::Host,
            _ => Link::Network,
        }
    }
}

impl Default for Topology {
    fn default() -> Self {
        Self::REAL
    }
}

impl fmt::Display for Topology {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [mapped, machine] =
            [self.mapped, self.machine].map(|run| run.min(farput_core::MAX_PES));
        match Self::NAMED.iter().find(|(_, named)| named == self) {
            Some((name, _)) => f.write_str(name),
            None => write!(f, "{mapped},{machine}"),
        }
    }
}

/// What each PE of the team tells the others.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Card {
    /// A hash of its list of members, and that list's length.
    list: u64,
    members: u64,
    workspace_bytes: u64,
    /// The most blocks that it allows.
    budget: u64,
    /// PEs with the same machine, process and GPU take room from each other.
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
}

impl Group {
    /// All PEs of `team` call it together. It fails on all if `gpu`, or a list, is bad on one.
    pub fn form(
        job: &Job,
        team: &Team<'_>,
        options: &CommunicatorOptions,
        gpu: Result<Loaded>,
    ) -> Result<(Self, Loaded)> {
        let in_team = options.ranks.clone().unwrap_or_else(|| (0..team.size()).collect());
        let prepared = gpu.and_then(|gpu| {
            let pes = in_team.iter().map(|&rank| team.pe(rank)).collect::<Result<Vec<_>, _>>()?;
            let rank = check_list(&in_team, team.rank())?;
            Ok((Card::new(job, &in_team, options, &*gpu.1)?, rank, pes, gpu))
        });
        let (card, rank, pes, gpu) = succeed_together(job, team, prepared)?;
        let cards = gather(job, team, card)?;
        for card in &cards {
            let alike = cards.iter().filter(|other| other.list == card.list).count();
            let rule = "each member of a communicator must give the same ranks, in the same order";
            require(alike as u64 == card.members, rule)?;
            let (one, other) = (cards[0].workspace_bytes, card.workspace_bytes);
            if one != other {
                return Err(CoreError::Mismatch { what: "a communicator's workspace", one, other });
            }
        }
        let members = || in_team.iter().map(|&rank| &cards[rank]);
        let (mut room, mut budget) = (u64::MAX, u64::MAX);
        for card in members() {
            // Other PEs of that process may have communicators of their own on the same GPU.
            let sharing =
                members().filter(|other| (other.place, other.gpu) == (card.place, card.gpu));
            let sharers = if sharing.count() > 1 { card.local_pes } else { 1 };
            // A multiprocessor holds two blocks.
            room = room.min(2 * card.multiprocessors / sharers);
            budget = budget.min(card.budget);
        }
        let budget = budget.min(room).max(1) as usize;
        Ok((Self { rank, in_team, pes, room: room as usize, budget }, gpu))
    }

    pub fn size(&self) -> usize {
        self.pes.len()
    }
}

impl Card {
    fn new(
        job: &Job,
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
            place: [farput_backend_ipc::machine_id()?, std::process::id().into()],
            gpu: gpu.id()?,
            multiprocessors,
            local_pes: job.instance.local_pes as u64,
        })
    }
}

/// Where `own` is in a list of members.
fn check_list(list: &[usize], own: usize) -> Result<usize> {
    if list.len() as u64 > MOST_MEMBERS {
        let (what, remedy) = ("members of a communicator", "split the team");
        return Err(CoreError::Limit {
            what,
            need: list.len() as u64,
            limit: MOST_MEMBERS,
            remedy,
        });
    }
    let repeats = (1..list.len()).any(|nth| list[..nth].contains(&list[nth]));
    let rule = "a communicator's ranks must include the caller's, and each only once";
    let place = list.iter().position(|&rank| rank == own).filter(|_| !repeats);
    place.ok_or(CoreError::Invalid { rule })
}

/// Every PE's value, by its rank in the team.
pub(super) fn gather<T: Pod>(job: &Job, team: &Team<'_>, own: T) -> Result<Vec<T>> {
    let mut all = vec![own; team.size()];
    let mut members = job.context().bootstrap(team);
    members.all_gather(bytemuck::bytes_of(&own), bytemuck::cast_slice_mut(&mut all))?;
    Ok(all)
}

/// `outcome`, unless that of another PE of the team is an error.
pub(super) fn succeed_together<T>(job: &Job, team: &Team<'_>, outcome: Result<T>) -> Result<T> {
    let all = gather(job, team, u8::from(outcome.is_ok()));
    let value = outcome?;
    match all?.iter().position(|&is_ok| is_ok == 0) {
        Some(rank) => Err(CoreError::FailedElsewhere { pe: team.pe(rank)? }),
        None => Ok(value),
    }
}
