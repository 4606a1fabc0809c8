//! Stream sockets that never block past a deadline and never raise `SIGPIPE`.

use std::fmt;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use farput_os::descriptor::{self, Unforked};
use rustix::event::{PollFd, PollFlags};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{self, SocketAddrAny, SocketAddrUnix, SocketFlags, sockopt};

use super::frame::{Decoder, Frame, LONGEST_GREETING};
use crate::deadline::Deadline;

pub(super) const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// A machine whose kernel is silent for this long has failed. The kernel also answers for a
/// process that is stopped or busy, so a slow PE is never taken for a dead one.
const SILENCE: Duration = Duration::from_secs(15);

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
    pub is_tcp: bool,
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
                "too many open files, of which a PE needs one for each peer: raise `ulimit -n`",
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

    pub fn connect(address: Address, deadline: &Deadline) -> io::Result<Self> {
        let (socket, raw) = Self::towards(&address)?;
        match retry_on_intr(|| net::connect(&socket, &raw)) {
            Err(Errno::INPROGRESS | Errno::ALREADY) => {
                await_event(&socket, PollFlags::OUT, deadline)?;
                sockopt::socket_error(&socket)??;
            }
            connected => connected?,
        }
        socket.tuned()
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

    pub fn send(&self, frame: &Frame, deadline: &Deadline) -> io::Result<()> {
        let bytes = frame.encode();
        let mut rest = &bytes[..];
        while !rest.is_empty() {
            match net::send(self, rest, net::SendFlags::NOSIGNAL) {
                Ok(sent) => rest = &rest[sent..],
                Err(Errno::AGAIN) => await_event(self, PollFlags::OUT, deadline)?,
                Err(Errno::INTR) => {}
                Err(errno) => return Err(errno.into()),
            }
        }
        Ok(())
    }

    /// Ends the connection for both sides, whoever else holds this socket.
    pub fn hang_up(&self) {
        let _ = retry_on_intr(|| net::shutdown(self, net::Shutdown::Both));
    }

    /// Waits for up to `limit`, and says which of `sockets` have something to read.
    pub fn readable<'a>(
        sockets: impl Iterator<Item = &'a Self>,
        limit: Duration,
    ) -> io::Result<Vec<bool>> {
        let mut polled: Vec<_> = sockets.map(|socket| PollFd::new(socket, PollFlags::IN)).collect();
        poll(&mut polled, limit)?;
        Ok(polled.iter().map(|fd| !fd.revents().is_empty()).collect())
    }
}

pub fn await_event(socket: impl AsFd, event: PollFlags, deadline: &Deadline) -> io::Result<()> {
    while poll(&mut [PollFd::new(&socket, event)], deadline.next_look())? == 0 {
        if deadline.has_passed() {
            return Err(io::ErrorKind::TimedOut.into());
        }
    }
    Ok(())
}

/// A signal only cuts the wait short.
fn poll(fds: &mut [PollFd<'_>], limit: Duration) -> io::Result<usize> {
    match rustix::event::poll(fds, limit.try_into().ok().as_ref()) {
        Err(Errno::INTR) => Ok(0),
        ready => Ok(ready?),
    }
}

/// A socket, and what has been read from it.
#[derive(Debug)]
pub struct Connection {
    pub socket: Arc<Socket>,
    pub decoder: Decoder,
}

impl Connection {
    pub fn new(socket: Socket) -> Self {
        Self { socket: Arc::new(socket), decoder: Decoder::new(LONGEST_GREETING) }
    }

    /// The next frame, if all of it has arrived. The end of the stream is an error.
    pub fn receive(&mut self) -> io::Result<Option<Frame>> {
        let mut bytes = [0; 4096];
        loop {
            if let Some(frame) = self.decoder.next_frame()? {
                return Ok(Some(frame));
            }
            match net::recv(&*self.socket, &mut bytes, net::RecvFlags::empty()) {
                Ok((0, _)) => return Err(io::ErrorKind::UnexpectedEof.into()),
                Ok((len, _)) => self.decoder.feed(&bytes[..len]),
                Err(Errno::AGAIN) => return Ok(None),
                Err(Errno::INTR) => {}
                Err(errno) => return Err(errno.into()),
            }
        }
    }

    pub fn await_frame(&mut self, deadline: &Deadline) -> io::Result<Frame> {
        loop {
            if let Some(frame) = self.receive()? {
                return Ok(frame);
            }
            await_event(&*self.socket, PollFlags::IN, deadline)?;
        }
    }
}
