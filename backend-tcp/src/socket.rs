//! TCP sockets that never wait, never raise `SIGPIPE`, and are not kept by a forked child.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::ptr::NonNull;
use std::time::Duration;

use farput_core::Error;
use farput_os::descriptor::{self, Unforked};
use mio::event::Event;
use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};

use crate::stream::{Piece, Stream};

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
const INTEREST: Interest = Interest::READABLE.add(Interest::WRITABLE);

/// After moving this many bytes in one direction, a connection lets the others have a turn.
const TURN_BYTES: usize = 8 << 20;

/// The error of a system call. For want of descriptors, it says which limit to raise.
#[cold]
pub fn os_error(what: &'static str, cause: &io::Error) -> Error {
    match (cause.raw_os_error(), descriptor::make_room(1)) {
        (Some(libc::EMFILE), Err(limit)) => limit,
        (code, _) => Error::os(what, code.unwrap_or(libc::EAGAIN)),
    }
}

/// What an event is about.
#[derive(Clone, Copy)]
pub enum Source {
    Listener,
    /// The connection that this PE has made to another.
    Peer(usize),
    /// A connection that the listener has accepted.
    Caller(usize),
}

impl Source {
    pub fn token(self) -> Token {
        Token(match self {
            Self::Listener => 0,
            Self::Peer(pe) => pe << 2 | 1,
            Self::Caller(index) => index << 2 | 2,
        })
    }

    pub fn of(Token(token): Token) -> Self {
        match token & 3 {
            0 => Self::Listener,
            1 => Self::Peer(token >> 2),
            _ => Self::Caller(token >> 2),
        }
    }
}

/// What is worth trying on a socket.
#[derive(Clone, Copy)]
pub struct Readiness {
    is_readable: bool,
    is_writable: bool,
    is_ending: bool,
}

impl Readiness {
    /// For a socket on which something is expected, although no event has said so.
    pub const GUESSED: Self = Self { is_readable: true, is_writable: false, is_ending: false };

    pub fn of(event: &Event) -> Self {
        let is_ending = event.is_read_closed() || event.is_error();
        Self { is_readable: event.is_readable(), is_writable: event.is_writable(), is_ending }
    }
}

/// Events are edge-triggered, so a socket remembers whether a call is worth making.
pub struct Socket {
    fd: Unforked,
    token: Token,
    is_readable: bool,
    is_writable: bool,
    /// Whether the end of the stream or an error is waiting behind the data.
    is_ending: bool,
    /// The bytes that it has moved in this turn.
    received: usize,
    sent: usize,
}

impl Socket {
    fn new(open: impl Fn() -> Result<OwnedFd, Errno>) -> io::Result<Self> {
        let (fd, token) = (Unforked::new(|| descriptor::open(open))?, Token(0));
        let (is_readable, is_writable, is_ending) = (false, true, false);
        Ok(Self { fd, token, is_readable, is_writable, is_ending, received: 0, sent: 0 })
    }

    fn for_family_of(ip: IpAddr) -> io::Result<Self> {
        let family = if ip.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        Self::new(|| net::socket_with(family, SocketType::STREAM, FLAGS, None))
    }

    /// Listens on a free port at `ip`, or else at every address of either family.
    pub fn listen(ip: Option<IpAddr>) -> io::Result<Self> {
        let Some(ip) = ip else {
            return Self::listen(Some(Ipv6Addr::UNSPECIFIED.into()))
                .or_else(|_| Self::listen(Some(Ipv4Addr::UNSPECIFIED.into())));
        };
        let socket = Self::for_family_of(ip)?;
        if ip.is_ipv6() {
            sockopt::set_ipv6_v6only(&socket.fd, false)?;
        }
        retry_on_intr(|| net::bind(&socket.fd, &SocketAddr::new(ip, 0)))?;
        retry_on_intr(|| net::listen(&socket.fd, i32::MAX))?;
        Ok(socket)
    }

    pub fn port(&self) -> io::Result<u16> {
        Ok(SocketAddr::try_from(net::getsockname(&self.fd)?)?.port())
    }

    /// Whether a connection is waiting to be accepted.
    pub fn has_caller(&self) -> bool {
        let (mut awaited, now) = ([PollFd::new(&self.fd, PollFlags::IN)], Timespec::default());
        retry_on_intr(|| poll(&mut awaited, Some(&now))) == Ok(1)
    }

    pub fn accept(&self, link_timeout: Duration) -> io::Result<Self> {
        Self::new(|| net::accept_with(&self.fd, FLAGS))?.tuned(link_timeout)
    }

    /// Starts to connect. A failure mostly shows later, as the error of a read.
    pub fn connect(address: SocketAddr, link_timeout: Duration) -> io::Result<Self> {
        let socket = Self::for_family_of(address.ip())?.tuned(link_timeout)?;
        match retry_on_intr(|| net::connect(&socket.fd, &address)) {
            Ok(()) | Err(Errno::INPROGRESS | Errno::ALREADY | Errno::ISCONN) => Ok(socket),
            Err(errno) => Err(errno.into()),
        }
    }

    /// Has the kernel probe an idle connection, so that [`is_cut`](Self::is_cut) covers those too.
    fn tuned(self, link_timeout: Duration) -> io::Result<Self> {
        let seconds = |time: Duration| Duration::from_secs(time.as_secs().clamp(1, 3600));
        sockopt::set_tcp_nodelay(&self.fd, true)?;
        sockopt::set_tcp_keepidle(&self.fd, seconds(link_timeout / 3))?;
        sockopt::set_tcp_keepintvl(&self.fd, seconds(link_timeout / 64))?;
        sockopt::set_tcp_keepcnt(&self.fd, 127)?;
        sockopt::set_socket_keepalive(&self.fd, true)?;
        Ok(self)
    }

    pub fn is_connected(&self) -> bool {
        net::getpeername(&self.fd).is_ok()
    }

    /// Whether the other machine has sent nothing for `limit`, although it was asked repeatedly.
    ///
    /// A kernel answers for a process that is stopped or busy. `TCP_USER_TIMEOUT` would end such a
    /// peer's connection all the same once its buffers were full, which is why it is not used.
    pub fn is_cut(&self, limit: Duration) -> bool {
        // SAFETY: the structure is plain numbers, and the kernel writes no more than `len` bytes.
        let info = unsafe {
            let mut info: libc::tcp_info = std::mem::zeroed();
            let (into, mut len) = ((&raw mut info).cast(), size_of_val(&info) as libc::socklen_t);
            libc::getsockopt(self.raw(), libc::IPPROTO_TCP, libc::TCP_INFO, into, &mut len);
            info
        };
        let silence = info.tcpi_last_ack_recv.min(info.tcpi_last_data_recv);
        info.tcpi_retransmits.max(info.tcpi_probes) >= 2
            && Duration::from_millis(silence.into()) >= limit
    }

    fn raw(&self) -> RawFd {
        self.fd.as_fd().as_raw_fd()
    }

    /// Asks for its events. Closing the socket ends them.
    pub fn register(&mut self, registry: &Registry, token: Token) -> io::Result<()> {
        self.token = token;
        registry.register(&mut SourceFd(&self.raw()), token, INTEREST)
    }

    /// Asks for another event if the socket is ready now.
    pub fn ask_again(&self, registry: &Registry) -> io::Result<()> {
        registry.reregister(&mut SourceFd(&self.raw()), self.token, INTEREST)
    }

    pub fn note(&mut self, readiness: Readiness) {
        self.is_ending |= readiness.is_ending;
        self.is_readable |= readiness.is_readable || self.is_ending;
        self.is_writable |= readiness.is_writable;
    }

    /// Ends a run of reads and writes, and says whether it moved any bytes. One that used up its
    /// turn goes on at a later event.
    #[inline]
    pub fn end_turn(&mut self, registry: &Registry) -> io::Result<bool> {
        let has_moved = self.received + self.sent > 0;
        let was_cut_short = self.received.max(self.sent) >= TURN_BYTES;
        (self.received, self.sent) = (0, 0);
        was_cut_short.then(|| self.ask_again(registry)).transpose()?;
        Ok(has_moved)
    }
}

/// Makes a system call that moves bytes. `None` means that it would have had to wait.
#[inline]
fn transfer(call: impl Fn() -> isize) -> io::Result<Option<usize>> {
    loop {
        if let Ok(len) = usize::try_from(call()) {
            return Ok(Some(len));
        }
        match io::Error::last_os_error() {
            error if error.kind() == io::ErrorKind::Interrupted => {}
            error if error.kind() == io::ErrorKind::WouldBlock => return Ok(None),
            error => return Err(error),
        }
    }
}

// SAFETY: the kernel touches only what it is given, and counts what it has moved.
unsafe impl Stream for Socket {
    unsafe fn receive(&mut self, into: NonNull<u8>, len: usize) -> io::Result<usize> {
        if !self.is_readable || self.received >= TURN_BYTES {
            return Ok(0);
        }
        // SAFETY: the caller vouches for the memory.
        let received = transfer(|| unsafe { libc::recv(self.raw(), into.as_ptr().cast(), len, 0) });
        let received = match received? {
            Some(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
            received => received.unwrap_or(0),
        };
        // A short read has emptied the socket, so whatever comes next raises an event.
        self.is_readable = received == len || (self.is_ending && received > 0);
        self.received += received;
        Ok(received)
    }

    unsafe fn send(&mut self, pieces: &[Piece]) -> io::Result<usize> {
        if !self.is_writable || self.sent >= TURN_BYTES {
            return Ok(0);
        }
        // SAFETY: zeros are a message with no address, and the caller vouches for the pieces.
        let sent = transfer(|| unsafe {
            if let [only] = pieces {
                return libc::send(self.raw(), only.iov_base, only.iov_len, libc::MSG_NOSIGNAL);
            }
            let mut message: libc::msghdr = std::mem::zeroed();
            (message.msg_iov, message.msg_iovlen) = (pieces.as_ptr().cast_mut(), pieces.len() as _);
            libc::sendmsg(self.raw(), &message, libc::MSG_NOSIGNAL)
        })?;
        let sent = sent.unwrap_or(0);
        // A short write has filled the socket, which raises an event once it has room.
        self.is_writable = sent == pieces.iter().map(|piece| piece.iov_len).sum();
        self.sent += sent;
        Ok(sent)
    }
}
