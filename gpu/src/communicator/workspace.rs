//! A communicator's memory, and the link between each two members.

use std::sync::Arc;

use farput_core::{Result, Team};

use super::forwarder::Delivery;
use super::group::Group;
use super::job::CommunicatorJob;
use super::layout::Layout;
use super::topology::Link;
use crate::layout::collective::MemberRoute;
use crate::links::Pairs;
use crate::{Links, Platform, SharedBuffer};

#[derive(Debug)]
pub(super) struct Workspace<'t> {
    /// By rank, this GPU's address for each host workspace that it uses, or 0.
    registered: Vec<u64>,
    /// The links from this member, and the host workspace.
    links: Links<'t>,
    pub on_device: SharedBuffer,
    /// The size of the host workspace, and of the device workspace.
    pub bytes: usize,
    /// The slowest link between any two members.
    pub slowest: Link,
    /// Each member's device heap, if all of them map each other's.
    pub heaps: Option<Vec<u64>>,
    platform: Arc<dyn Platform>,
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
        let on_device = SharedBuffer::new(platform, bytes, &mut job.context().bootstrap(team))?;
        let links = Links::new(job, team, &group.in_team, &on_device, bytes)?;
        let heaps = job.device_heaps();
        let heaps: Vec<u64> =
            group.pes.iter().map(|&pe| heaps.get(pe).copied().unwrap_or(0)).collect();
        let maps_heap = |rank: usize| links.each()[rank] == Link::Device && heaps[rank] != 0;
        let on_heaps = Pairs::find(job, team, &group.in_team, maps_heap)?;
        Ok(Self {
            registered: Vec::new(),
            slowest: links.slowest(),
            links,
            on_device,
            bytes,
            heaps: (on_heaps.is_whole_group && group.size() > 1).then_some(heaps),
            platform: platform.clone(),
        })
    }

    /// The symmetric offset of the host workspace, if there is one.
    fn host_offset(&self) -> u64 {
        self.links.on_host().map_or(0, |segment| segment.as_slice::<u8>().offset())
    }

    /// Lets the GPU reach the host workspaces that it needs, and returns its route to each member.
    pub fn routes(&mut self, group: &Group, layout: &Layout) -> Result<Vec<MemberRoute>> {
        let own = group.rank;
        self.registered = self.links.register(&self.platform)?;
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
        Ok(self.links.each().iter().enumerate().map(route).collect())
    }

    /// This GPU's address for a place in a member's host workspace, or 0 if it does not use that.
    fn on_host_at(&self, rank: usize, offset: usize) -> u64 {
        if self.registered[rank] == 0 { 0 } else { self.registered[rank] + offset as u64 }
    }

    pub fn host_outbox(&self, group: &Group, layout: &Layout) -> u64 {
        self.on_host_at(group.rank, layout.outbox())
    }

    pub fn has_mapped_peers(&self, group: &Group) -> bool {
        (0..group.size()).any(|rank| rank != group.rank && self.links.each()[rank] == Link::Device)
    }

    /// What the forwarder must carry, to each member on another machine.
    pub fn deliveries(&self, group: &Group, layout: &Layout) -> Vec<Delivery> {
        let start = self.host_offset();
        let (own, at) = (group.rank, |offset: usize| start + offset as u64);
        let far = (0..group.size()).filter(|&rank| self.links.each()[rank] == Link::Network);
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
        self.links.close()
    }
}
