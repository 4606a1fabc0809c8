//! Abstract socket names as flags. Every process of the machine can see whether one is held, and
//! it is released when its holder ends.

use std::io;

use farput_os::descriptor::{self, Unforked};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketType};

use super::socket::{Address, FLAGS};

/// A datagram socket that holds a name for as long as it lives.
#[derive(Debug)]
pub struct Name(Unforked);

fn socket() -> Result<Unforked, Errno> {
    let open = || net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, FLAGS, None);
    Unforked::new(|| descriptor::open(open))
}

fn connect(name: [u8; 16]) -> io::Result<Unforked> {
    let (socket, address) = (socket()?, Address::Local(name).raw()?);
    retry_on_intr(|| net::connect(&socket, &address))?;
    Ok(socket)
}

impl Name {
    /// Fails with `AddrInUse` if the name is held already.
    pub fn hold(name: [u8; 16]) -> io::Result<Self> {
        let (socket, address) = (socket()?, Address::Local(name).raw()?);
        retry_on_intr(|| net::bind(&socket, &address))?;
        Ok(Self(socket))
    }

    pub fn is_held(name: [u8; 16]) -> bool {
        connect(name).is_ok()
    }

    /// Leaves a message for the holder of `name`, if it has one with room for it.
    pub fn send(name: [u8; 16], message: &[u8]) {
        if let Ok(socket) = connect(name) {
            let _ = retry_on_intr(|| net::send(&socket, message, SendFlags::NOSIGNAL));
        }
    }

    /// The oldest message that has been left, if any.
    pub fn receive<const N: usize>(&self) -> Option<[u8; N]> {
        let mut message = [0; N];
        retry_on_intr(|| net::recv(&self.0, &mut message, RecvFlags::empty()).map(drop)).ok()?;
        Some(message)
    }
}
