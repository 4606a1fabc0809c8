//! Where the PEs of a job meet.

use std::io;
use std::net::{IpAddr, ToSocketAddrs};
use std::ops::Range;
use std::time::Duration;

use crate::deadline::Deadline;
use crate::interfaces::Interfaces;
use crate::wire::{Address, Key, Socket, digest};
use crate::{Error, Result};

/// The ports at which a root may listen. They are below the kernel's ephemeral ports and torchrun's.
const PORTS: Range<u16> = 20_000..29_000;

/// How many ports a job may try, where other programs or jobs hold the first.
const TRIES: u8 = 4;

/// Every PE asks the name server, so they do not ask often.
const LOOK_UP_PAUSE: Duration = Duration::from_millis(250);

/// Where the PEs of one job meet, and the key that admits them.
pub(crate) struct Place {
    pub key: Key,
    /// Only a job across machines has one.
    pub root: Option<Root>,
    /// The job's name, if `farput run` oversees it.
    pub overseen: Option<String>,
}

/// The machine whose host the other machines call.
pub(crate) struct Root {
    pub addresses: Vec<IpAddr>,
    /// The host listens on the first that is free.
    pub ports: Vec<u16>,
    /// Whether it is this machine.
    pub is_here: bool,
    /// The address to listen at, if not every one.
    pub listen_at: Option<IpAddr>,
}

impl Root {
    /// Looks up the root machine that a user or a launcher has named `host`.
    pub fn named(host: &str, ports: Vec<u16>, deadline: &Deadline) -> Result<Self> {
        let addresses = resolve(host, deadline)?;
        let interfaces = Interfaces::list()?;
        let is_here = addresses.iter().any(|ip| interfaces.has(*ip));
        // A name may mean another of this machine's addresses to the other machines.
        let listen_at = host.parse().ok().filter(|ip: &IpAddr| !ip.is_loopback());
        Ok(Self { addresses, ports, is_here, listen_at })
    }

    /// The ports of the job with this `name`.
    pub fn ports_for(name: &[u8]) -> Vec<u16> {
        let port = |attempt: u8| {
            let [low, high, ..] = digest(&[name, &[attempt]]);
            PORTS.start + u16::from_le_bytes([low, high]) % (PORTS.end - PORTS.start)
        };
        (0..TRIES).map(port).collect()
    }

    fn listen(&self) -> Result<Socket> {
        let mut opened = Err(io::ErrorKind::AddrInUse.into());
        for port in &self.ports {
            opened = opened.or_else(|_| Socket::listen_tcp(self.listen_at, *port));
        }
        opened.map_err(|error| {
            Error::Start(format!(
                "could not listen for the other PEs on port {:?}: {error}; \
                 name a free one with FARPUT_ROOT_ADDRESS=HOST:PORT",
                self.ports
            ))
        })
    }
}

/// Tries until the deadline, since a container's name often resolves only once it has started.
pub(crate) fn resolve(host: &str, deadline: &Deadline) -> Result<Vec<IpAddr>> {
    loop {
        match (host, 0).to_socket_addrs() {
            Ok(found) => return Ok(found.map(|address| address.ip()).collect()),
            Err(error) if deadline.has_passed() => {
                return Err(Error::Start(format!(
                    "the root machine {host:?} has no address after {:?} ({error}): give one with \
                     FARPUT_ROOT_ADDRESS, or raise FARPUT_START_TIMEOUT",
                    deadline.limit
                )));
            }
            Err(error) => log::debug!("the root machine {host:?} has no address yet: {error}"),
        }
        std::thread::sleep(LOOK_UP_PAUSE.min(deadline.next_look()));
    }
}

impl Place {
    /// Where this machine's host listens for its guests.
    pub fn local_door(&self) -> Address {
        Address::Local(digest(&[&self.key.prove(&[b"meeting", &[self.remote().is_some().into()]])]))
    }

    fn remote(&self) -> Option<&Root> {
        self.root.as_ref().filter(|root| !root.is_here)
    }

    /// The listeners of this machine's host, if the caller is the first here to ask.
    pub fn claim(&self) -> Result<Option<Vec<Socket>>> {
        let mut listeners = match Socket::listen(self.local_door()) {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => return Ok(None),
            claimed => vec![claimed.map_err(Error::os("open a local socket"))?],
        };
        if let Some(root) = self.root.as_ref().filter(|root| root.is_here) {
            // It closes first, so that the next PE to win the local name finds the port free.
            listeners.insert(0, root.listen()?);
        }
        Ok(Some(listeners))
    }

    /// Everywhere that the root may be listening, if it is on another machine.
    pub fn root_doors(&self) -> Vec<Address> {
        let Some(root) = self.remote() else { return Vec::new() };
        let at = |port: u16| root.addresses.iter().map(move |ip| Address::Tcp((*ip, port).into()));
        root.ports.iter().copied().flat_map(at).collect()
    }
}
