//! A buffer's mailboxes, and this GPU's way to each rank's.
//!
//! Device and host memory have the same layout: the copies of each rank's mailbox, and then those of
//! the outbox. In device memory the combine buffers follow.

use std::sync::Arc;

use bytemuck::Zeroable;
use farput::gpu::{Buffer, LinkKind, Links, Platform, SharedBuffer};
use farput::{Device, Job, Result, Team};

use crate::Sizes;
use crate::abi::{COPIES, Group, HOST, LINE_BYTES, NETWORK, Peer, State};
use crate::sizes::ALIGN;

#[derive(Debug)]
pub struct Memory<'t> {
    /// The context through which kernels reach ranks on other machines, if this rank has any.
    pub network: Option<Device<'t>>,

    pub links: Links<'t>,
    on_device: SharedBuffer,
    tables: Vec<Buffer<u64>>,
    /// Where a message begins in its mailbox, after the flags, and how long it may be.
    pub message_at: usize,
    pub message_bytes: usize,
    /// The bytes of each of the two combine buffers.
    pub combine_buffer_bytes: usize,
    rank: usize,
}

impl<'t> Memory<'t> {
    /// All of `team` calls it together.
    pub fn new(
        job: &'t Job,
        team: &'t Team<'t>,
        gpu: &Arc<dyn Platform>,
        sizes: Sizes,
        blocks: usize,
    ) -> Result<Self> {
        let message_at = ((blocks + 1) * LINE_BYTES).next_multiple_of(ALIGN);
        let message_bytes = sizes.message_bytes.next_multiple_of(ALIGN);
        let combine_buffer_bytes = sizes.combine_bytes.div_ceil(2).next_multiple_of(ALIGN);
        let per_rank = COPIES * (message_at + message_bytes);
        let mailboxes = (team.size() + 1) * per_rank;
        let device_bytes = mailboxes + 2 * combine_buffer_bytes;
        let on_device = SharedBuffer::new(gpu, device_bytes, &mut job.context().bootstrap(team))?;
        let members: Vec<usize> = (0..team.size()).collect();
        let links = Links::new(job, team, &members, &on_device, mailboxes)?;

        Ok(Self {
            network: None,

            links,
            on_device,
            tables: Vec::new(),
            message_at,
            message_bytes,
            combine_buffer_bytes,
            rank: team.rank(),
        })
    }

    fn mailbox_bytes(&self) -> usize {
        self.message_at + self.message_bytes
    }

    /// The offset of the first copy of a rank's mailbox. The outbox is that of the rank after the last.
    fn mailbox_at(&self, rank: usize) -> u64 {
        (rank * COPIES * self.mailbox_bytes()) as u64
    }

    /// Where this GPU has a mapped rank's combine buffers.
    pub fn combine_buffers(&self, rank: usize) -> u64 {
        self.on_device.addresses()[rank] + self.mailbox_at(self.links.each().len() + 1)
    }

    /// Lets the GPU reach all that it needs, and returns the part of a kernel's arguments that says how.
    pub fn connect(
        &mut self,
        job: &'t Job,
        pes: &[usize],
        gpu: &Arc<dyn Platform>,
    ) -> Result<Group> {
        let (own, ranks) = (self.rank, pes.len());
        let mut group = Group::zeroed();

        if let Some(on_host) = self.links.on_host()
            && self.links.each().contains(&LinkKind::Network)
        {
            let device = job.device_on(gpu)?;

            group.remote = device.address(on_host.as_slice::<u8>())? + self.mailbox_at(own);
            group.context = self.keep(Buffer::from_slice(gpu, &device.handle().to_words())?);
            self.network = Some(device);
        }
        let on_host = self.links.register(gpu)?;
        let peer = |(rank, &link): (usize, &LinkKind)| {
            let memory =
                if link == LinkKind::Device { self.on_device.addresses() } else { &on_host };
            let is_far = link == LinkKind::Network;
            Peer {
                send: match is_far {
                    // That rank writes no mailbox in device memory, so its room is free.
                    true => self.on_device.addresses()[own] + self.mailbox_at(rank),
                    false => memory[rank] + self.mailbox_at(own),
                },
                receive: memory[own] + self.mailbox_at(rank),
                outbox: memory[rank] + self.mailbox_at(ranks),
                combine_buffers: self.combine_buffers(rank),
                pair: 0,
                link: match link {
                    LinkKind::Device => 0,
                    LinkKind::Host => HOST,
                    LinkKind::Network => NETWORK,
                } as u32,
                pe: pes[rank] as u32,
            }
        };
        let peers: Vec<Peer> = self.links.each().iter().enumerate().map(peer).collect();
        Ok(Group {
            state: self.keep(Buffer::zeroed(gpu, size_of::<State>() / 8)?),
            peers: self.keep(Buffer::from_slice(gpu, bytemuck::cast_slice(&peers))?),
            mailbox_bytes: self.mailbox_bytes() as u64,
            device_outbox: peers[own].outbox,
            host_outbox: match self.links.each().contains(&LinkKind::Host) {
                true => on_host[own] + self.mailbox_at(ranks),
                false => 0,
            },
            rank: own as u32,
            ranks: ranks as u32,
            ..group
        })
    }

    /// Fails if a fault in any kernel has ended the GPU's work, which only a call of the driver shows.
    pub fn check_gpu(&self) -> Result<()> {
        self.tables.last().map_or(Ok(()), |table| table.to_vec().map(drop))
    }

    fn keep(&mut self, table: Buffer<u64>) -> u64 {
        let address = table.address();
        self.tables.push(table);
        address
    }

    /// All of the team calls it together.
    pub fn close(self) -> Result<()> {
        drop(self.network);
        self.links.close()
    }
}
