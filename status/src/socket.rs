//! The socket at which a process answers `farput status`.
//!
//! It is an abstract Unix socket, so it is no port and no file. A caller sends nothing, and reads
//! up to the end of the stream: [`VERSION`], and then the job's [`Status`](crate::Status) in
//! `postcard`'s format.

use std::io;

use farput_os::descriptor::{self, Unforked};
use rustix::io::retry_on_intr;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

/// The job's number follows, and then a random one, so that nobody can take the name first.
const PREFIX: &str = "farput-status-";

/// How an answer begins. The rest may differ between versions.
pub(crate) const VERSION: &str = concat!(env!("CARGO_PKG_VERSION"), "\n");

/// The job of the socket with this `name`, if it is one of these.
pub(crate) fn job_of(name: &str) -> Option<&str> {
    Some(name.strip_prefix(PREFIX)?.split_once('-')?.0)
}

fn open() -> io::Result<Unforked> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let open = || net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None);
    Ok(Unforked::new(|| descriptor::open(open))?)
}

pub(crate) fn listen(job: u64) -> io::Result<Unforked> {
    let (socket, name) = (open()?, format!("{PREFIX}{job:x}-{:x}", getrandom::u64()?));
    let address = SocketAddrUnix::new_abstract_name(name.as_bytes())?;
    retry_on_intr(|| net::bind(&socket, &address))?;
    retry_on_intr(|| net::listen(&socket, 64))?;
    Ok(socket)
}

/// Never waits, since the kernel accepts a call even for a process that is stopped.
pub(crate) fn connect(name: &str) -> io::Result<Unforked> {
    let (socket, address) = (open()?, SocketAddrUnix::new_abstract_name(name.as_bytes())?);
    retry_on_intr(|| net::connect(&socket, &address))?;
    Ok(socket)
}

/// Waits for up to `seconds` for `event`, or for good if that is `None`.
pub(crate) fn await_event(
    socket: &Unforked,
    event: rustix::event::PollFlags,
    seconds: Option<i64>,
) -> io::Result<()> {
    let limit = seconds.map(|tv_sec| rustix::event::Timespec { tv_sec, tv_nsec: 0 });
    let poll =
        || rustix::event::poll(&mut [rustix::event::PollFd::new(socket, event)], limit.as_ref());
    if retry_on_intr(poll)? == 0 { Err(io::ErrorKind::TimedOut.into()) } else { Ok(()) }
}
