//! The link between each two GPUs of a group, and the host memory that the slower links go through.

use std::sync::Arc;

use farput_core::{Attachment, Bootstrap, Result, Team};

use crate::communicator::job::CommunicatorJob;
use crate::communicator::topology::Link;
use crate::{Platform, SharedBuffer};

/// The best link between this PE's GPU and each other member's, as far as `FARPUT_TOPOLOGY` allows.
/// Both ends of a pair choose the same. Libraries that take ordinary device arrays build on it.
///
/// If it is dropped without [`close`](Self::close), its host memory stays until the job ends.
#[derive(Debug)]
pub struct Links<'t> {
    links: Vec<Link>,
    slowest: Link,
    /// Each member's PE.
    pes: Vec<usize>,
    on_host: Option<Attachment<'t>>,
    job: &'t dyn CommunicatorJob,
    team: &'t Team<'t>,
}

impl<'t> Links<'t> {
    /// Finds the links between `members`, which are ranks of `team` and include this PE. All of `team`
    /// calls it together, perhaps as several groups. Two members have a device link if they map each
    /// other's part of `on_device`. Unless all pairs do, each PE gets `host_bytes` of zeroed, symmetric
    /// host memory.
    pub fn new(
        job: &'t dyn CommunicatorJob,
        team: &'t Team<'t>,
        members: &[usize],
        on_device: &SharedBuffer,
        host_bytes: usize,
    ) -> Result<Self> {
        let (pe, topology) = (job.context(), job.topology());
        let pes = members.iter().map(|&rank| team.pe(rank)).collect::<Result<Vec<_>>>()?;
        let allowed = |nth: usize| topology.allows(pe.pe(), pes[nth]);
        let mapped = Pairs::find(job, team, members, |nth| {
            allowed(nth) == Link::Device && on_device.addresses()[members[nth]] != 0
        })?;
        let add = || job.add_host_segment(team, host_bytes);
        let on_host = (!mapped.is_whole_team).then(add).transpose()?;
        let nearby = Pairs::find(job, team, members, |nth| {
            let host = |segment: &Attachment<'_>| pe.address(segment.as_slice::<u8>(), pes[nth]);
            let is_shared = matches!(on_host.as_ref().map(host), Some(Ok(Some(_))));
            mapped.own[nth] || (allowed(nth) <= Link::Host && is_shared)
        })?;
        let link = |is_mapped: bool, is_nearby: bool| match (is_mapped, is_nearby) {
            (true, _) => Link::Device,
            (_, true) => Link::Host,
            _ => Link::Network,
        };
        Ok(Self {
            links: (0..members.len()).map(|nth| link(mapped.own[nth], nearby.own[nth])).collect(),
            slowest: link(mapped.is_whole_group, nearby.is_whole_group),
            pes,
            on_host,
            job,
            team,
        })
    }

    /// The link to each member. The one to this PE itself is a device link.
    pub fn each(&self) -> &[Link] {
        &self.links
    }

    /// The slowest link between any two members.
    pub fn slowest(&self) -> Link {
        self.slowest
    }

    /// The host memory, unless all pairs have device links.
    pub fn on_host(&self) -> Option<&Attachment<'t>> {
        self.on_host.as_ref()
    }

    /// Lets `gpu` reach the host memory that its links use, and gives its address for each member's,
    /// or 0. That is the memory of those with a host link, and this PE's unless it has only device links.
    ///
    /// Unregistering waits for running kernels, which may be waiting to hear of this PE's failure. So
    /// the registration lasts as long as the memory does, and a drop does not wait.
    pub fn register(&self, gpu: &Arc<dyn Platform>) -> Result<Vec<u64>> {
        let uses_host = self.links.iter().any(|&link| link != Link::Device);
        let own = self.job.context().pe();
        let register = |(&pe, &link): (&usize, &Link)| match &self.on_host {
            Some(segment) if link == Link::Host || (pe == own && uses_host) => {
                self.job.register(segment, pe, gpu)
            }
            _ => Ok(0),
        };
        self.pes.iter().zip(&self.links).map(register).collect()
    }

    /// Frees the host memory. All PEs of the team call it together.
    pub fn close(self) -> Result<()> {
        match self.on_host {
            // SAFETY: `new` added it with this team.
            Some(segment) => unsafe { self.job.remove_host_segment(self.team, segment) },
            None => self.job.context().sync(self.team),
        }
    }
}

/// Which pairs of a group have some ability, such as mapping each other, in both directions.
pub(crate) struct Pairs {
    /// Whether this PE has it with each member.
    pub own: Vec<bool>,
    pub is_whole_group: bool,
    /// Whether all pairs have it in every group of the team.
    is_whole_team: bool,
}

impl Pairs {
    /// All PEs of `team` call it together. `can` says whether this PE has the ability towards the
    /// member at some place in `members`.
    pub fn find(
        job: &dyn CommunicatorJob,
        team: &Team<'_>,
        members: &[usize],
        can: impl Fn(usize) -> bool,
    ) -> Result<Self> {
        // Each PE tells all, with a bit for each rank of the team, towards which it lacks the ability.
        let mut lacks = vec![0_u8; team.size().div_ceil(8)];
        for (nth, &rank) in members.iter().enumerate() {
            lacks[rank / 8] |= u8::from(rank != team.rank() && !can(nth)) << (rank % 8);
        }
        let mut all = vec![0; lacks.len() * team.size()];
        job.context().bootstrap(team).all_gather(&lacks, &mut all)?;
        let of = |rank: usize| &all[rank * lacks.len()..][..lacks.len()];
        let has = |from: usize, to: usize| of(from)[to / 8] >> (to % 8) & 1 == 0;
        let own = team.rank();
        Ok(Self {
            own: members.iter().map(|&rank| has(own, rank) && has(rank, own)).collect(),
            is_whole_group: members.iter().all(|&rank| of(rank).iter().all(|&bits| bits == 0)),
            is_whole_team: all.iter().all(|&bits| bits == 0),
        })
    }
}
