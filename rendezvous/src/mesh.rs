//! Connects each PE to every other: it calls those below it, then admits those above.

use std::collections::HashSet;
use std::io;
use std::net::IpAddr;
use std::time::Duration;

use crate::card::{self, Card};
use crate::deadline::{Deadline, TICK};
use crate::machine::Interfaces;
use crate::wire::{Address, Connection, Door, Key, Knock, Socket, knock};
use crate::{Error, Result};

/// How long one of a peer's addresses has to answer before the next is tried.
const PER_ADDRESS: Duration = Duration::from_secs(2);

pub(crate) struct Mesh<'a> {
    roster: &'a [Card],
    rank: usize,
    key: &'a Key,
    deadline: &'a Deadline,
    /// Only where there are other machines.
    interfaces: Option<Interfaces>,
    /// Addresses that have led to a peer, and are tried first for others on its machine.
    proven: HashSet<IpAddr>,
}

impl<'a> Mesh<'a> {
    pub fn new(
        roster: &'a [Card],
        rank: usize,
        key: &'a Key,
        deadline: &'a Deadline,
    ) -> Result<Self> {
        let interfaces = card::spans(roster).then(Interfaces::list).transpose()?;
        Ok(Self { roster, rank, key, deadline, interfaces, proven: HashSet::new() })
    }

    /// A connection to each PE, but for this one and those that have died.
    ///
    /// A death does not end the work. If it did, others would blame this PE for it.
    pub fn connect(mut self, listeners: Vec<Socket>) -> Result<Vec<Option<Connection>>> {
        let size = self.roster.len();
        let mut links = (0..self.rank).map(|pe| self.call(pe)).collect::<Result<Vec<_>>>()?;
        links.resize_with(size, || None);

        let mut door = Door::new(listeners, self.key_of(self.rank), self.rank, size);
        let mut awaited: Vec<usize> = (self.rank + 1..size).collect();
        let mut next_look = Deadline::after(TICK);
        while let Some(&first) = awaited.first() {
            if self.deadline.has_passed() {
                return Err(Error::Missing { pes: awaited, after: self.deadline.limit });
            }
            if next_look.has_passed() {
                if self.has_died(first) {
                    awaited.remove(0);
                    continue;
                }
                next_look = Deadline::after(TICK);
            }
            let (arrivals, _) = door.admit(&[], TICK).map_err(Error::os("admit the other PEs"))?;
            for arrival in arrivals {
                if let Ok(index) = awaited.binary_search(&arrival.rank) {
                    links[awaited.remove(index)] = Some(arrival.connection);
                    next_look = Deadline::after(TICK);
                }
            }
        }
        Ok(links)
    }

    /// The key to the door of `pe`, in this job alone.
    fn key_of(&self, pe: usize) -> Key {
        self.key.narrowed(&self.roster[pe].token)
    }

    /// Where `pe` may be reached, the likeliest first.
    fn addresses_of(&self, pe: usize) -> Vec<Address> {
        let card = &self.roster[pe];
        let is_remote = card.machine != self.roster[self.rank].machine;
        let Some(interfaces) = self.interfaces.as_ref().filter(|_| is_remote) else {
            return vec![Address::Local(card.token)];
        };
        let mut ips: Vec<_> = card.addresses.iter().filter(|ip| !interfaces.has(*ip)).collect();
        ips.sort_by_key(|ip| (!self.proven.contains(ip), !interfaces.is_next_to(*ip)));
        ips.into_iter().map(|ip| Address::Tcp((ip, card.port()).into())).collect()
    }

    /// A PE listens until it has all its links, so one that refuses without having called is dead.
    fn has_died(&self, pe: usize) -> bool {
        let tried = |address| Socket::connect(address, &self.deadline.within(TICK)).map(drop);
        let mut outcomes = self.addresses_of(pe).into_iter().map(tried);
        outcomes.try_fold(false, |refused, outcome| match outcome {
            Ok(()) => None,
            Err(error) => Some(refused || error.kind() == io::ErrorKind::ConnectionRefused),
        }) == Some(true)
    }

    fn call(&mut self, pe: usize) -> Result<Option<Connection>> {
        let hello = Knock { key: &self.key_of(pe), rank: self.rank, body: &[] };
        let addresses = self.addresses_of(pe);
        loop {
            let mut troubles = Vec::new();
            for &address in &addresses {
                let answer = Socket::connect(address, &self.deadline.within(PER_ADDRESS))
                    .and_then(|socket| knock(socket, &hello, self.deadline, self.deadline));
                match answer {
                    Ok(arrival) => {
                        if let Address::Tcp(address) = address {
                            self.proven.insert(address.ip());
                        }
                        return Ok(Some(arrival.connection));
                    }
                    Err(error) => troubles.push((address, error)),
                }
            }
            let any = |kind| troubles.iter().any(|(_, error)| error.kind() == kind);
            if any(io::ErrorKind::ConnectionRefused) {
                log::warn!("PE {pe} has stopped listening: {}", describe(&troubles));
                return Ok(None);
            }
            if troubles.is_empty()
                || any(io::ErrorKind::QuotaExceeded)
                || self.deadline.has_passed()
            {
                return Err(Error::Start(format!(
                    "PE {} could not connect to PE {pe} ({}); across machines, \
                     FARPUT_INTERFACE names a network that they all share",
                    self.rank,
                    describe(&troubles)
                )));
            }
            self.deadline.back_off();
        }
    }
}

fn describe(troubles: &[(Address, io::Error)]) -> String {
    let each: Vec<_> = troubles.iter().map(|(at, error)| format!("{at}: {error}")).collect();
    if each.is_empty() {
        "it has no address that leads off this machine".into()
    } else {
        each.join("; ")
    }
}
