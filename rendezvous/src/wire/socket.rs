//! Stream sockets that never block.

use std::fmt;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use farput_os::descriptor::{self, Unforked};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{self, SocketAddrAny, SocketAddrUnix, SocketFlags, sockopt};

pub(super) const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// A machine whose kernel is silent for this long has failed. The kernel also answers for a
/// process that is stopped or busy, so a slow PE is never taken for a dead one.
pub const SILENCE: Duration = Duration::from_secs(15);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Address {
    /// An abstract Unix socket: no file, no port, and gone with its process.
    Local([u8; 16]),
    Tcp(SocketAddr),
}

impl Address {
    pub(super) fn raw(&self) -> io::Result<SocketAddrAny> {
        Ok(match self {
            Self::Local(_) => {
                SocketAddrUnix::new_abstract_name(self.to_string().as_bytes())?.into()
            }
            Self::Tcp(address) => (*address).into(),
        })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Local(name) => write!(f, "farput-{}", hex::encode(name)),
            Self::Tcp(address) => address.fmt(f),
        }
    }
}

#[derive(Debug)]
pub struct Socket {
    fd: Unforked,
    is_tcp: bool,
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl Socket {
    fn open(is_tcp: bool, open: impl Fn() -> Result<OwnedFd, Errno>) -> io::Result<Self> {
        match Unforked::new(|| descriptor::open(open)) {
            Ok(fd) => Ok(Self { fd, is_tcp }),
            Err(Errno::MFILE) => Err(io::Error::new(
                io::ErrorKind::QuotaExceeded,
                "too many open files: raise `ulimit -n`, and its hard limit `ulimit -Hn`",
            )),
            Err(errno) => Err(errno.into()),
        }
    }

    fn towards(address: &Address) -> io::Result<(Self, SocketAddrAny)> {
        let raw = address.raw()?;
        let open = || net::socket_with(raw.address_family(), net::SocketType::STREAM, FLAGS, None);
        Ok((Self::open(matches!(address, Address::Tcp(_)), open)?, raw))
    }

    pub fn listen(address: Address) -> io::Result<Self> {
        let (socket, raw) = Self::towards(&address)?;
        if let Address::Tcp(address) = address {
            sockopt::set_socket_reuseaddr(&socket, true)?;
            if address.is_ipv6() {
                sockopt::set_ipv6_v6only(&socket, false)?;
            }
        }
        retry_on_intr(|| net::bind(&socket, &raw))?;
        retry_on_intr(|| net::listen(&socket, i32::MAX))?;
        Ok(socket)
    }

    /// Listens at `ip`, or else at every address of either family. Port 0 is any free one.
    pub fn listen_tcp(ip: Option<IpAddr>, port: u16) -> io::Result<Self> {
        let at = |ip: IpAddr| Self::listen(Address::Tcp((ip, port).into()));
        match ip {
            Some(ip) => at(ip),
            None => at(Ipv6Addr::UNSPECIFIED.into()).or_else(|error| match error.kind() {
                io::ErrorKind::AddrInUse => Err(error),
                _ => at(Ipv4Addr::UNSPECIFIED.into()),
            }),
        }
    }

    pub fn port(&self) -> io::Result<u16> {
        Ok(SocketAddr::try_from(net::getsockname(self)?)?.port())
    }

    /// The next caller, if one is waiting.
    pub fn accept(&self) -> io::Result<Option<Self>> {
        match Self::open(self.is_tcp, || net::accept_with(self, FLAGS)) {
            Err(error) if error.kind() == io::ErrorKind::QuotaExceeded => Err(error),
            // Any other error may be the caller's doing, and so must not end the job.
            accepted => Ok(accepted.and_then(Self::tuned).ok()),
        }
    }

    /// Starts to connect. Over TCP, a failure may show only when the socket is read.
    pub fn connect(address: Address) -> io::Result<Self> {
        let (socket, raw) = Self::towards(&address)?;
        match retry_on_intr(|| net::connect(&socket, &raw)) {
            Ok(()) | Err(Errno::INPROGRESS | Errno::ALREADY) => socket.tuned(),
            Err(errno) => Err(errno.into()),
        }
    }

    pub fn is_connected(&self) -> bool {
        !self.is_tcp || net::getpeername(self).is_ok()
    }

    fn tuned(self) -> io::Result<Self> {
        if self.is_tcp {
            sockopt::set_tcp_nodelay(&self, true)?;
            sockopt::set_socket_keepalive(&self, true)?;
            sockopt::set_tcp_keepidle(&self, SILENCE / 3)?;
            sockopt::set_tcp_keepintvl(&self, Duration::from_secs(1))?;
            sockopt::set_tcp_user_timeout(&self, SILENCE.as_millis() as u32)?;
        }
        Ok(self)
    }

    /// Whether the kernel says that the other end is a process of this user.
    pub fn is_to_this_user(&self) -> bool {
        !self.is_tcp && farput_os::machine::is_this_users(self)
    }

    /// The user at the other end of a local socket, as this process's namespace numbers them.
    pub fn user(&self) -> Option<u32> {
        farput_os::machine::peer_of(self).filter(|_| !self.is_tcp).map(|peer| peer.uid)
    }

    /// Whether all that has been sent has reached the peer's kernel, which keeps it for the peer
    /// even if this socket closes.
    pub fn is_drained(&self) -> bool {
        let mut unacknowledged: libc::c_int = 0;
        // SAFETY: this request writes one `int`.
        unsafe { libc::ioctl(self.as_fd().as_raw_fd(), libc::TIOCOUTQ, &mut unacknowledged) };
        !self.is_tcp || unacknowledged == 0
    }

    /// The labels of those local `names` that no socket holds. Trying to take a name shows that
    /// without adding to a listener's queue.
    pub fn free_names<T>(names: impl Iterator<Item = (T, Address)>) -> Vec<T> {
        let mut unbound = None;
        let mut is_free = |name: &Address| {
            let socket = unbound.take().or_else(|| Some(Self::towards(name).ok()?.0))?;
            let is_free = net::bind(&socket, &name.raw().ok()?).is_ok();
            unbound = Some(socket).filter(|_| !is_free);
            Some(is_free)
        };
        names.filter(|(_, name)| is_free(name) == Some(true)).map(|(label, _)| label).collect()
    }
}
