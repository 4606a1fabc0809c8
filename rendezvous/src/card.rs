//! What each PE tells every other before they connect.

use std::net::IpAddr;

use bytemuck::{Pod, Zeroable};
use rustix::thread::{CpuSet, sched_getaffinity};

use crate::Config;
use crate::gather::Neighbours;
use crate::machine::{self, Addresses, Interfaces};
use crate::wire::{Address, Connection, Socket, random};
use crate::{Error, Result};

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// Its size and its first field are the same in every version, so that versions can be compared.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Card {
    version: [u8; 32],
    pub machine: [u8; 16],
    /// Random: the name of the PE's local socket.
    pub token: [u8; 16],
    /// A bit for each core that the PE may run on.
    cores: [u8; CpuSet::MAX_CPU / 8],
    pub addresses: Addresses,
    port: [u8; 2],
    spare: [u8; 62],
}

const _: () = assert!(size_of::<Card>() == 320);

/// A PE's card, and the listeners that it names.
pub(crate) struct Caller {
    pub card: Card,
    pub listeners: Vec<Socket>,
}

impl Caller {
    /// One that PEs on this machine can reach.
    pub fn new() -> Result<Self> {
        let mut card = Card::zeroed();
        card.version[..VERSION.len()].copy_from_slice(VERSION.as_bytes());
        card.machine = machine::id()?;
        card.token = random().map_err(Error::os("get random bytes"))?;
        // On a machine with more cores than a set holds, assume that there are enough.
        let allowed = sched_getaffinity(None).ok();
        for core in (0..CpuSet::MAX_CPU).filter(|core| allowed.is_none_or(|set| set.is_set(*core)))
        {
            card.cores[core / 8] |= 1 << (core % 8);
        }
        let listener = Socket::listen(Address::Local(card.token));
        Ok(Self { card, listeners: vec![listener.map_err(Error::os("open a local socket"))?] })
    }

    /// Lets other machines reach it too. `root` is an address that they all reach.
    pub fn open_port(&mut self, config: &Config, root: Option<IpAddr>) -> Result<()> {
        let interfaces = Interfaces::list()?;
        let chosen = interfaces.chosen(config.interface.as_deref())?;
        let listener = Socket::listen_tcp(chosen, 0).map_err(Error::os("open a TCP port"))?;
        self.card.port = listener.port().map_err(Error::os("open a TCP port"))?.to_le_bytes();
        self.card.addresses =
            chosen.map_or_else(|| interfaces.offered(root), |ip| [ip].into_iter().collect());
        self.listeners.push(listener);
        Ok(())
    }
}

impl Card {
    pub fn port(&self) -> u16 {
        u16::from_le_bytes(self.port)
    }

    /// Whether this stands in for the card of a PE that could not make one.
    pub fn is_blank(&self) -> bool {
        self.version[0] == 0
    }

    fn version(&self) -> String {
        String::from_utf8_lossy(&self.version).trim_end_matches('\0').into()
    }

    #[cfg(test)]
    pub fn claim_version(&mut self, version: &str) {
        self.version = [0; 32];
        self.version[..version.len()].copy_from_slice(version.as_bytes());
    }
}

/// Refuses a roster with a blank card, or with two versions of farput.
pub(crate) fn check(roster: &[Card]) -> Result<()> {
    if let Some(pe) = roster.iter().position(Card::is_blank) {
        return Err(farput_core::Error::FailedElsewhere { pe }.into());
    }
    crate::require_same("the version of farput", roster.iter().map(Card::version))
}

/// Whether some PEs of `roster` need the network to reach others.
pub(crate) fn spans(roster: &[Card]) -> bool {
    roster.iter().any(|card| card.machine != roster[0].machine)
}

/// The PEs of `roster` that can share memory with `rank`: those of its machine and its user.
pub(crate) fn neighbours(roster: &[Card], rank: usize, links: &[Option<Connection>]) -> Neighbours {
    let is_this_users =
        |pe: usize| links[pe].as_ref().is_none_or(|link| link.socket.is_to_this_user());
    let is_near =
        |(pe, card): &(usize, &Card)| card.machine == roster[rank].machine && is_this_users(*pe);
    let near: Vec<_> = roster.iter().enumerate().filter(is_near).collect();
    let near = || near.iter();
    let cores_in = |byte| near().fold(0, |bits, (_, card)| bits | card.cores[byte] as u32);
    Neighbours {
        count: near().count(),
        rank: near().filter(|(pe, _)| *pe < rank).count(),
        cores: (0..CpuSet::MAX_CPU / 8)
            .map(|byte: usize| cores_in(byte).count_ones() as usize)
            .sum(),
    }
}
