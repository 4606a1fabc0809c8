//! Version 1 of the process-management interface: lines of `key=value` on an inherited socket.
//! MPICH's Hydra and `srun --mpi=pmi2` speak it.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd, RawFd};

use farput_os::descriptor;
use farput_os::machine::peer_of;
use rustix::event::PollFlags;
use rustix::io::{Errno, fcntl_dupfd_cloexec, retry_on_intr};
use rustix::net::{self, RecvFlags, SendFlags};

use crate::deadline::Deadline;
use crate::wire::await_event;

/// The key under which the job's unique id is published, here and through PMIx.
pub(super) const ID_KEY: &str = "farput-id";

const LONGEST_LINE: usize = 4096;

/// A copy of the launcher's descriptor, which stays the process's own.
fn copy(fd: RawFd) -> io::Result<OwnedFd> {
    // SAFETY: it is borrowed only to be duplicated, which fails if it is not open.
    Ok(descriptor::open(|| fcntl_dupfd_cloexec(unsafe { BorrowedFd::borrow_raw(fd) }, 0))?)
}

/// The process at the other end of `fd`.
pub(super) fn server(fd: RawFd) -> Option<i32> {
    Some(peer_of(copy(fd).ok()?)?.pid).filter(|&process| process != 0)
}

/// Gives every rank the value that one of them has as `mine`. Without a `session` of its own, it
/// leaves the server as it was, for an MPI library that has begun or will begin one.
pub(super) fn share(
    fd: RawFd,
    session: bool,
    mine: Option<String>,
    deadline: &Deadline,
) -> io::Result<String> {
    let server = Server { socket: copy(fd)?, deadline };
    if session {
        server.ask("init pmi_version=1 pmi_subversion=1")?;
    }
    let space = field(&server.ask("get_my_kvsname")?, "kvsname")?;
    if let Some(value) = mine {
        server.ask(&format!("put kvsname={space} key={ID_KEY} value={value}"))?;
    }
    server.ask("barrier_in")?;
    let value = field(&server.ask(&format!("get kvsname={space} key={ID_KEY}"))?, "value")?;
    // Without this, the launcher would take the process's exit for a crash.
    if session {
        server.ask("finalize")?;
    }
    Ok(value)
}

/// MPI may share the socket, so none of its options is changed.
struct Server<'a> {
    socket: OwnedFd,
    deadline: &'a Deadline,
}

impl Server<'_> {
    fn ask(&self, command: &str) -> io::Result<String> {
        let line = format!("cmd={command}\n");
        retry_on_intr(|| net::send(&self.socket, line.as_bytes(), SendFlags::NOSIGNAL))?;
        let reply = self.reply()?;
        if reply.is_empty() || field(&reply, "rc").is_ok_and(|code| code != "0") {
            let name = command.split(' ').next().unwrap_or_default();
            return Err(io::Error::other(format!("PMI answered {name} with {reply:?}")));
        }
        Ok(reply)
    }

    /// The server sends one line for each command, and nothing unasked.
    fn reply(&self) -> io::Result<String> {
        let (mut line, mut len) = ([0; LONGEST_LINE], 0);
        while !line[..len].ends_with(b"\n") && len < LONGEST_LINE {
            await_event(&self.socket, PollFlags::IN, self.deadline)
                .map_err(|_| self.deadline.as_late_error())?;
            match net::recv(&self.socket, &mut line[len..], RecvFlags::DONTWAIT) {
                Ok((0, _)) => break,
                Ok((more, _)) => len += more,
                Err(Errno::INTR | Errno::AGAIN) => {}
                Err(errno) => return Err(errno.into()),
            }
        }
        Ok(String::from_utf8_lossy(&line[..len]).into())
    }
}

fn field(reply: &str, name: &str) -> io::Result<String> {
    let value =
        reply.split_whitespace().find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='));
    value.map(str::to_owned).ok_or_else(|| io::Error::other(format!("PMI gave no {name}")))
}
