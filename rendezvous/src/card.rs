//! A PE's own listeners, and the card that tells its peers where they are.

use std::net::IpAddr;

use rustix::thread::{CpuSet, sched_getaffinity};
use serde::{Deserialize, Serialize};

use crate::interfaces::Interfaces;
use crate::wire::frame::{self, Guest};
use crate::wire::{Address, Socket, random};
use crate::{Config, Error, Result};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Card {
    pub machine: u64,
    /// Containers with networks of their own count as machines, but share this and its cores.
    pub kernel: u64,
    pub token: Token,
    /// A bit for each core that the PE may run on.
    #[serde(with = "serde_bytes")]
    pub cores: Vec<u8>,
    /// Where other machines reach its door. A job on one machine has none.
    pub addresses: Vec<IpAddr>,
    pub port: u16,
}

/// A random number from which the names of a PE's local sockets follow.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Token(pub u64);

impl Token {
    pub fn door(self) -> Address {
        Address::Local(bytemuck::cast([self.0, 0]))
    }

    /// See [`Listeners::presence`].
    pub fn presence(self) -> Address {
        Address::Local(bytemuck::cast([self.0, 1]))
    }
}

/// The sockets on which a PE listens, and the card that names them.
pub(crate) struct Listeners {
    pub card: Card,
    /// Where peers call. One is local, and a second may be a TCP port.
    pub doors: Vec<Socket>,
    /// Accepts nobody. Connections wait in its queue until the PE ends, when the kernel closes
    /// them, so a PE can be watched without its help: even while it is stopped.
    pub presence: Socket,
}

impl Listeners {
    /// Those that PEs on this machine can reach.
    pub fn open() -> Result<Self> {
        let token = Token(u64::from_le_bytes(random().map_err(Error::os("get random bytes"))?));
        // On a machine with more cores than a set holds, assume that there are enough.
        let (allowed, mut cores) = (sched_getaffinity(None).ok(), Vec::new());
        for core in (0..CpuSet::MAX_CPU).filter(|core| allowed.is_none_or(|set| set.is_set(*core)))
        {
            cores.resize(core / 8 + 1, 0);
            cores[core / 8] |= 1 << (core % 8);
        }
        let (machine, kernel) = (farput_os::machine::id()?, farput_os::machine::kernel_id()?);
        let card = Card { machine, kernel, token, cores, addresses: Vec::new(), port: 0 };
        let listen = |address| Socket::listen(address).map_err(Error::os("open a local socket"));
        Ok(Self { card, doors: vec![listen(token.door())?], presence: listen(token.presence())? })
    }

    /// Lets other machines reach this PE too. `root` is an address that they all reach.
    pub fn open_port(&mut self, config: &Config, root: Option<IpAddr>) -> Result<()> {
        let interfaces = Interfaces::list()?;
        let chosen = interfaces.chosen(config.interface.as_deref())?;
        let listener = Socket::listen_tcp(chosen, 0).map_err(Error::os("open a TCP port"))?;
        self.card.port = listener.port().map_err(Error::os("open a TCP port"))?;
        self.card.addresses =
            chosen.map_or_else(|| interfaces.offered(root).iter().collect(), |ip| vec![ip]);
        self.doors.push(listener);
        Ok(())
    }
}

impl Card {
    /// How its PE introduces itself.
    pub fn as_guest(&self, rank: usize, size: usize) -> Guest {
        let (version, user) = (env!("CARGO_PKG_VERSION").into(), rustix::process::geteuid());
        Guest { rank, size, version, user: user.as_raw(), card: frame::encode(self) }
    }
}
