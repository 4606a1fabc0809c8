//! A communicator's memory, and the link between each two members.

use std::ptr::NonNull;
use std::sync::Arc;

use farput_core::{Attachment, Result, Team};

use super::forwarder::Delivery;
use super::group::Group;
use super::job::CommunicatorJob;
use super::layout::Layout;
use super::topology::Link;
use crate::Platform;
use crate::agree::gather;
use crate::layout::collective::MemberRoute;
use crate::sharing::whole::SharedBuffer;

/// A bit for each member.
type Members = u128;

#[derive(Debug)]
pub(super) struct Workspace<'t> {
    /// By rank, this GPU's address for each host workspace that it uses.
    registered: Vec<Option<u64>>,
    /// The host workspace. It is `None` if, in every group of the team, all GPUs map each other.
    on_host: Option<Attachment<'t>>,
    pub on_device: SharedBuffer,
    /// The size of the host workspace, and of the device workspace.
    pub bytes: usize,
    /// The link from this member to each member, and the slowest link between any two.
    links: Vec<Link>,
    pub slowest: Link,
    /// Each member's device heap, if all of them map each other's.
    pub heaps: Option<Vec<u64>>,
    job: &'t dyn CommunicatorJob,
    team: &'t Team<'t>,
    platform: Arc<dyn Platform>,
}

/// Which pairs of a group have some ability, such as mapping each other, in both directions.
struct Pairs {
    /// The members with which this member has it.
    own: Members,
    is_whole_group: bool,
    /// Whether all pairs have it in every group of the team.
    is_whole_team: bool,
}

impl Pairs {
    /// All PEs of `team` call it together. `can` says whether this PE has the ability towards a
    /// rank.
    fn find(
        job: &dyn CommunicatorJob,
        team: &Team<'_>,
        group: &Group,
        can: impl Fn(usize) -> bool,
    ) -> Result<Self> {
        let members = |holds: &dyn Fn(usize) -> bool| {
            (0..group.size()).map(|rank| Members::from(holds(rank)) << rank).sum::<Members>()
        };
        let cannot = gather(
            &mut job.context().bootstrap(team),
            members(&|rank| rank != group.rank && !can(rank)),
        )?;
        let of = |rank: usize| cannot[group.in_team[rank]];
        Ok(Self {
            own: members(&|rank| (of(group.rank) >> rank | of(rank) >> group.rank) & 1 == 0),
            is_whole_group: (0..group.size()).all(|rank| of(rank) == 0),
            is_whole_team: cannot.iter().all(|&others| others == 0),
        })
    }

    fn has(&self, rank: usize) -> bool {
        self.own >> rank & 1 == 1
    }
}

impl<'t> Workspace<'t> {
    /// All PEs of `team` call it together.
    pub fn new(
        job: &'t dyn CommunicatorJob,
        team: &'t Team<'t>,
        group: &Group,
        platform: &Arc<dyn Platform>,
        bytes: usize,
    ) -> Result<Self> {
        let (pe, topology) = (job.context(), job.topology());
        let allowed = |rank: usize| topology.allows(pe.pe(), group.pes[rank]);
        let on_device = SharedBuffer::new(platform, bytes, &mut pe.bootstrap(team))?;
        let mapped = Pairs::find(job, team, group, |rank| {
            allowed(rank) == Link::Device && on_device.addresses()[group.in_team[rank]] != 0
        })?;
        let on_host =
            (!mapped.is_whole_team).then(|| job.add_host_segment(team, bytes)).transpose()?;
        let nearby = Pairs::find(job, team, group, |rank| {
            let host = host_address(job, on_host.as_ref(), group.pes[rank]);
            mapped.has(rank) || (allowed(rank) <= Link::Host && host.is_some())
        })?;
        let heaps = job.device_heaps();
        let heaps: Vec<u64> =
            group.pes.iter().map(|&pe| heaps.get(pe).copied().unwrap_or(0)).collect();
        let on_heaps = Pairs::find(job, team, group, |rank| mapped.has(rank) && heaps[rank] != 0)?;
        let link = |is_mapped: bool, is_nearby: bool| match (is_mapped, is_nearby) {
            (true, _) => Link::Device,
            (_, true) => Link::Host,
            _ => Link::Network,
        };
        Ok(Self {
            registered: Vec::new(),
            on_host,
            on_device,
            bytes,
            links: (0..group.size()).map(|rank| link(mapped.has(rank), nearby.has(rank))).collect(),
            slowest: link(mapped.is_whole_group, nearby.is_whole_group),
            heaps: (on_heaps.is_whole_group && group.size() > 1).then_some(heaps),
            job,
            team,
            platform: platform.clone(),
        })
    }

    /// Registers `pe`'s host workspace with the GPU. Unregistering waits for running kernels, which
    /// may be waiting to hear of this PE's failure. So the registration lasts as long as the segment
    /// does, and a drop does not wait.
    fn register(&self, pe: usize) -> Result<u64> {
        let segment = self.on_host.as_ref().expect("members that do not map each other have one");
        self.job.register(segment, pe, &self.platform)
    }

    /// The symmetric offset of the host workspace, if there is one.
    fn host_offset(&self) -> u64 {
        self.on_host.as_ref().map_or(0, |segment| segment.as_slice::<u8>().offset())
    }

    /// Lets the GPU reach the host workspaces that it needs, and returns its route to each member.
    pub fn routes(&mut self, group: &Group, layout: &Layout) -> Result<Vec<MemberRoute>> {
        let (own, uses_host) = (group.rank, self.links.iter().any(|&link| link != Link::Device));
        let register = |(rank, &link): (usize, &Link)| {
            let is_needed = link == Link::Host || (rank == own && uses_host);
            is_needed.then(|| self.register(group.pes[rank])).transpose()
        };
        self.registered = self.links.iter().enumerate().map(register).collect::<Result<_>>()?;
        let route = |(rank, &link): (usize, &Link)| {
            let at = |owner: usize, offset: usize| match link {
                Link::Device => self.on_device.addresses()[group.in_team[owner]] + offset as u64,
                _ => self.on_host_at(owner, offset),
            };
            let (send, outbox) = match link {
                Link::Network => {
                    (at(own, layout.outgoing(own, rank)), at(own, layout.outbox_copy(own, rank)))
                }
                _ => (at(rank, layout.incoming(rank, own)), at(rank, layout.outbox())),
            };
            MemberRoute { send, receive: at(own, layout.incoming(own, rank)), outbox, heap: 0 }
        };
        Ok(self.links.iter().enumerate().map(route).collect())
    }

    /// This GPU's address for a place in a member's host workspace, or 0 if it does not use that.
    fn on_host_at(&self, rank: usize, offset: usize) -> u64 {
        self.registered[rank].map_or(0, |address| address + offset as u64)
    }

    pub fn host_outbox(&self, group: &Group, layout: &Layout) -> u64 {
        self.on_host_at(group.rank, layout.outbox())
    }

    pub fn has_mapped_peers(&self, group: &Group) -> bool {
        (0..group.size()).any(|rank| rank != group.rank && self.links[rank] == Link::Device)
    }

    /// What the forwarder must carry, to each member on another machine.
    pub fn deliveries(&self, group: &Group, layout: &Layout) -> Vec<Delivery> {
        let start = self.host_offset();
        let (own, at) = (group.rank, |offset: usize| start + offset as u64);
        let far = (0..group.size()).filter(|&rank| self.links[rank] == Link::Network);
        let delivery = |rank| Delivery {
            rank,
            pe: group.pes[rank],
            mailbox: [layout.outgoing(own, rank), layout.incoming(rank, own)].map(at),
            outbox: [layout.outbox(), layout.outbox_copy(rank, own)].map(at),
        };
        far.map(delivery).collect()
    }

    /// All PEs of the team call it together.
    pub fn close(self) -> Result<()> {
        match self.on_host {
            // SAFETY: `new` added it with this team.
            Some(segment) => unsafe { self.job.remove_host_segment(self.team, segment) },
            None => Ok(self.job.context().sync(self.team)?),
        }
    }
}

/// Where this process has `pe`'s part of a segment, if it has that mapped.
fn host_address(
    job: &dyn CommunicatorJob,
    segment: Option<&Attachment<'_>>,
    pe: usize,
) -> Option<NonNull<u8>> {
    job.context().address(segment?.as_slice::<u8>(), pe).ok().flatten()
}
