//! A job's meeting place and secret, for the application to pass round.

use std::fmt;
use std::str::FromStr;

use bytemuck::{Pod, Zeroable};

use crate::Config;
use crate::deadline::Deadline;
use crate::interfaces::{Addresses, Interfaces};
use crate::place::{self, Place, Root};
use crate::wire::{Key, digest, random};
use crate::{Error, Result};

const MARK: [u8; 8] = *b"farput\x00\x01";

/// Names a job that no launcher describes: where its PEs meet, and the secret that admits them.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct UniqueId(Fields);

#[derive(Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
struct Fields {
    mark: [u8; 8],
    secret: [u8; 32],
    machine: [u8; 8],
    spare: [u8; 8],
    /// The root machine's addresses. There are none if the job is on one machine.
    addresses: Addresses,
    /// Zero leaves the choice to the host.
    port: [u8; 2],
    /// A checksum of the other fields, so that a damaged id is not taken for another job's.
    checksum: [u8; 6],
}

impl Fields {
    fn sealed(mut self) -> Self {
        self.checksum = [0; 6];
        let sum = digest(&[bytemuck::bytes_of(&self)]);
        self.checksum.copy_from_slice(&sum[..6]);
        self
    }
}

impl UniqueId {
    /// The length of [`to_bytes`](Self::to_bytes).
    pub const LEN: usize = 128;

    /// A new id for a job on this machine alone, which opens no network port.
    pub fn local() -> Result<Self> {
        Self::new(Addresses::default(), 0)
    }

    /// A new id for a job that may span machines. It holds this machine's addresses, or the one
    /// that `FARPUT_ROOT_ADDRESS` or `FARPUT_INTERFACE` selects.
    pub fn networked(config: &Config) -> Result<Self> {
        let _held = farput_os::descriptor::hold_standard();
        let deadline = &Deadline::of_start(config);
        if let Some((host, port)) = &config.root_address {
            return Self::new(
                place::resolve(host, deadline)?.into_iter().collect(),
                port.unwrap_or(0),
            );
        }
        let interfaces = Interfaces::list()?;
        match interfaces.chosen(config.interface.as_deref())? {
            Some(ip) => Self::new([ip].into_iter().collect(), 0),
            None => Self::new(interfaces.offered(None), 0),
        }
    }

    fn new(addresses: Addresses, port: u16) -> Result<Self> {
        let secret = random().map_err(Error::os("get random bytes"))?;
        let (machine, port) = (farput_os::machine::id()?.to_le_bytes(), port.to_le_bytes());
        Ok(Self(
            Fields { mark: MARK, secret, machine, addresses, port, ..Fields::zeroed() }.sealed(),
        ))
    }

    /// The id as bytes, for [`from_bytes`](Self::from_bytes).
    pub fn to_bytes(&self) -> [u8; Self::LEN] {
        bytemuck::cast(self.0)
    }

    /// The id that [`to_bytes`](Self::to_bytes) gave. Any other bytes are refused.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        match bytemuck::try_pod_read_unaligned::<Fields>(bytes) {
            Ok(fields) if fields.mark == MARK && fields.sealed() == fields => Ok(Self(fields)),
            _ => Err(Error::Start(format!(
                "this is not a unique id of farput: pass all {} bytes of one, unchanged",
                Self::LEN
            ))),
        }
    }

    /// The id of another job with the same root.
    pub(crate) fn named(&self, name: &str) -> Self {
        let secret = Key::new(&self.0.secret, true).prove(&[name.as_bytes()]);
        Self(Fields { secret, ..self.0 }.sealed())
    }

    pub(crate) fn place(&self, config: &Config) -> Result<Place> {
        let Fields { secret, machine, addresses, port, .. } = self.0;
        let is_here = machine == farput_os::machine::id()?.to_le_bytes();
        let mut addresses: Vec<_> = addresses.iter().collect();
        let key = Key::new(&secret, true);
        if addresses.is_empty() && is_here {
            return Ok(Place { key, root: None, overseen: None });
        }
        let interfaces = Interfaces::list()?;
        if !is_here {
            addresses = interfaces.lead_away(addresses.into_iter());
        }
        if addresses.is_empty() {
            return Err(Error::Start(
                "the unique id was made on another machine, and has no address that leads there: \
                 make it with `UniqueId::networked`, and choose one with FARPUT_INTERFACE"
                    .into(),
            ));
        }
        let ports = match u16::from_le_bytes(port) {
            0 => Root::ports_for(&secret),
            port => vec![port],
        };
        let chosen = interfaces.chosen(config.interface.as_deref())?;
        let listen_at = chosen.filter(|ip| addresses == [*ip]);
        Ok(Place { key, root: Some(Root { addresses, ports, is_here, listen_at }), overseen: None })
    }
}

impl fmt::Debug for UniqueId {
    /// Leaves out the secret.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let addresses: Vec<_> = self.0.addresses.iter().collect();
        f.debug_struct("UniqueId").field("addresses", &addresses).finish_non_exhaustive()
    }
}

impl fmt::Display for UniqueId {
    /// The whole id in hexadecimal, for [`str::parse`].
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.to_bytes()))
    }
}

impl FromStr for UniqueId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let digits: String = text.split_whitespace().collect();
        Self::from_bytes(&hex::decode(digits).unwrap_or_default())
    }
}
