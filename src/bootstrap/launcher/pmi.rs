//! Version 1 of the process-management interface: lines of `key=value` on an inherited socket.
//! MPICH's Hydra and `srun --mpi=pmi2` speak it.

use std::io::{self, BufRead, BufReader, Read};
use std::os::fd::{FromRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use rustix::net::SendFlags;

use super::{ID_KEY, late};
use crate::bootstrap::deadline::Deadline;
use crate::bootstrap::wire::peer_of;

const LONGEST_LINE: u64 = 4096;

/// A copy of the launcher's descriptor, which stays the process's own.
fn copy(fd: RawFd) -> io::Result<UnixStream> {
    // SAFETY: duplicating touches no memory, and fails if `fd` is not open.
    match unsafe { libc::fcntl(fd, libc::F_DUPFD_CLOEXEC, 0) } {
        -1 => Err(io::Error::last_os_error()),
        // SAFETY: it is new, so nothing else owns it.
        copy => Ok(unsafe { OwnedFd::from_raw_fd(copy) }.into()),
    }
}

/// The process at the other end of `fd`.
pub(super) fn server(fd: RawFd) -> Option<i32> {
    Some(peer_of(copy(fd).ok()?)?.pid).filter(|&process| process != 0)
}

/// Gives every rank the value that one of them has as `mine`.
pub(super) fn share(fd: RawFd, mine: Option<String>, deadline: Deadline) -> io::Result<String> {
    let mut server = Server { lines: BufReader::new(copy(fd)?), deadline };
    server.ask("init pmi_version=1 pmi_subversion=1")?;
    let space = field(&server.ask("get_my_kvsname")?, "kvsname")?;
    if let Some(value) = mine {
        server.ask(&format!("put kvsname={space} key={ID_KEY} value={value}"))?;
    }
    server.ask("barrier_in")?;
    let value = field(&server.ask(&format!("get kvsname={space} key={ID_KEY}"))?, "value")?;
    // Without this, the launcher would take the process's exit for a crash.
    server.ask("finalize")?;
    Ok(value)
}

struct Server {
    lines: BufReader<UnixStream>,
    deadline: Deadline,
}

impl Server {
    fn ask(&mut self, command: &str) -> io::Result<String> {
        let socket = self.lines.get_ref();
        socket.set_read_timeout(Some(self.deadline.left().max(Duration::from_millis(1))))?;
        rustix::net::send(socket, format!("cmd={command}\n").as_bytes(), SendFlags::NOSIGNAL)?;
        let mut reply = String::new();
        match (&mut self.lines).take(LONGEST_LINE).read_line(&mut reply) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Err(late(self.deadline)),
            Err(error) => Err(error),
            Ok(_) if reply.is_empty() || field(&reply, "rc").is_ok_and(|code| code != "0") => {
                let name = command.split(' ').next().unwrap_or_default();
                Err(io::Error::other(format!("PMI answered {name} with {reply:?}")))
            }
            Ok(_) => Ok(reply),
        }
    }
}

fn field(reply: &str, name: &str) -> io::Result<String> {
    let value =
        reply.split_whitespace().find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='));
    value.map(str::to_owned).ok_or_else(|| io::Error::other(format!("PMI gave no {name}")))
}
