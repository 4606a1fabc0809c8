//! The steps by which a PE that knows its rank joins its peers.

use bytemuck::Zeroable;
use farput_core::{Bootstrap, PeerState};

use crate::card::{self, Caller, Card};
use crate::deadline::Deadline;
use crate::gather::Gather;
use crate::meeting::{Meeting, Roster};
use crate::mesh::Mesh;
use crate::place::Place;
use crate::wire::{self, Key};
use crate::{Config, Error, Membership, Result, ThreadSeat, UniqueId, check_size, monitor};

/// What a PE needs beside its links: two descriptors to watch them, up to four for shared memory,
/// and three while it passes those to its peers.
const OTHER_DESCRIPTORS: usize = 9;

/// A PE that knows its rank and has yet to find its peers. Its start-up deadline is running.
pub struct Joiner<'a> {
    rank: usize,
    size: usize,
    config: &'a Config,
    deadline: Deadline,
}

impl<'a> Joiner<'a> {
    /// Refuses a rank or a size that cannot be.
    pub fn new(rank: usize, size: usize, config: &'a Config) -> Result<Self> {
        check_size(size)?;
        if rank >= size {
            return Err(farput_core::Error::BadPe { pe: rank, size }.into());
        }
        Ok(Self { rank, size, config, deadline: Deadline::of_start(config) })
    }

    /// Joins the PEs that have the same `id`.
    pub fn with_id(&self, id: &UniqueId) -> Result<Membership> {
        if self.size == 1 { self.alone() } else { self.meet(&id.place(self.config)?) }
    }

    /// Joins the members of the application's `own` bootstrap, with up to three of its all-gathers.
    pub fn through(&self, own: &mut dyn Bootstrap) -> Result<Membership> {
        if self.size == 1 {
            return self.alone();
        }
        let mut gather = |mine: &[u8]| {
            let mut all = vec![0; mine.len() * self.size];
            own.all_gather(mine, &mut all).map(|()| all)
        };
        let share = wire::random::<32>().map_err(Error::os("get random bytes"));
        let key = Key::new(&gather(share.as_ref().unwrap_or(&[0; 32]))?, true);
        let mut trade = |caller: Result<Caller>| -> Result<(Caller, Vec<Card>)> {
            let card = caller.as_ref().map_or(Card::zeroed(), |caller| caller.card);
            let roster: Vec<Card> =
                bytemuck::cast_slice(&gather(bytemuck::bytes_of(&card))?).into();
            let caller = caller?;
            card::check(&roster)?;
            Ok((caller, roster))
        };
        let (mut caller, mut roster) = trade(share.and_then(|_| self.caller()))?;
        if card::spans(&roster) {
            (caller, roster) = trade(caller.open_port(self.config, None).map(|()| caller))?;
        }
        let roster = Roster { cards: roster, host: None };
        self.connect(caller, &roster, &key, &self.deadline.renewed(), None)
    }

    pub(crate) fn alone(&self) -> Result<Membership> {
        ThreadSeat::group(1).remove(0).take(self.config)
    }

    fn caller(&self) -> Result<Caller> {
        farput_os::descriptor::make_room(self.size - 1 + OTHER_DESCRIPTORS)?;
        Caller::new()
    }

    pub(crate) fn meet(&self, place: &Place) -> Result<Membership> {
        let mut caller = self.caller()?;
        if let Some(root) = &place.root {
            caller.open_port(self.config, root.addresses.first().copied())?;
        }
        let (rank, size, deadline) = (self.rank, self.size, &self.deadline);
        let roster = Meeting { place, rank, size, card: caller.card, deadline }.attend()?;
        self.connect(caller, &roster, &place.key, deadline, place.overseen.clone())
    }

    pub(crate) fn connect(
        &self,
        caller: Caller,
        Roster { cards: roster, host }: &Roster,
        key: &Key,
        deadline: &Deadline,
        overseen: Option<String>,
    ) -> Result<Membership> {
        card::check(roster)?;
        let tokens: Vec<&[u8]> = roster.iter().map(|card| &card.token[..]).collect();
        let mut network = crate::Network::on_one_machine(key.prove(&tokens));
        if card::spans(roster) {
            let interfaces = crate::machine::Interfaces::list()?;
            network.listen_at = interfaces.chosen(self.config.interface.as_deref())?;
            network.addresses = caller.card.addresses.iter().collect();
            network.interfaces = Some(interfaces.into());
        }
        let links = Mesh::new(roster, self.rank, key, deadline)?.connect(caller.listeners)?;
        let neighbours = card::neighbours(roster, self.rank, &links);
        let mailbox = neighbours.mailbox(self.rank, self.size, self.config);
        // A host that dies while it hands out the roster makes those still without one leave.
        if let Some(host) = host.filter(|host| links.get(*host).is_some_and(Option::is_none)) {
            mailbox.liveness.record(host, PeerState::Failed);
        }
        let sockets =
            monitor::watch(&mailbox, links, overseen).map_err(Error::os("watch the other PEs"))?;
        log::debug!("PE {} is connected to its peers", self.rank);
        Ok(Gather::membership(mailbox, sockets, self.size, neighbours, self.config, network))
    }
}

impl std::fmt::Debug for Joiner<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Joiner").field("rank", &self.rank).finish_non_exhaustive()
    }
}
