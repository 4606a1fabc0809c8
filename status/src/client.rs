//! Finding the jobs of another process, and asking them.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::PathBuf;
use std::{fs, io};

use farput_os::{descriptor, machine};
use rustix::event::PollFlags;
use rustix::io::Errno;

use crate::socket;
use crate::status::Status;

/// For how many seconds a job may take to answer.
const SLOWEST_ANSWER: i64 = 120;

/// Asks each job that has a PE in `process`, or in one of its descendants, what it is doing. So
/// `process` may be a PE, or a launcher that has PEs on this machine. It must be this user's.
pub fn of_process(process: u32) -> io::Result<Vec<Status>> {
    let _held = descriptor::hold_standard();
    let own = sockets_of(process).map_err(|error| match error.kind() {
        io::ErrorKind::NotFound => io::Error::other(format!("there is no process {process}")),
        io::ErrorKind::PermissionDenied => of_another_user(process),
        _ => error,
    })?;
    let (mut names, mut jobs) = (HashMap::new(), BTreeMap::<String, Vec<String>>::new());
    let others = descendants(process).into_iter().filter_map(|it| Some((it, sockets_of(it).ok()?)));
    for (process, inodes) in [(process, own)].into_iter().chain(others) {
        let Ok(network) = fs::read_link(format!("/proc/{process}/ns/net")) else { continue };
        let names = names.entry(network).or_insert_with(|| status_sockets(process));
        for name in inodes.iter().filter_map(|inode| names.get(inode)) {
            jobs.entry(socket::job_of(name).unwrap_or_default().into())
                .or_default()
                .push(name.clone());
        }
    }
    if jobs.is_empty() {
        return Err(io::Error::other(format!(
            "neither process {process} nor any of its descendants is a PE of a running job: it may \
             not have started one yet, or its PEs may be on other machines"
        )));
    }
    let ask_job = |(job, own): (String, Vec<String>)| {
        // If the process is stopped, the job's other PEs on this machine answer for it.
        let all = names.values().flat_map(HashMap::values);
        let others = all.filter(|name| socket::job_of(name) == Some(&job) && !own.contains(name));
        let mut first_error = None;
        for (name, is_own) in
            own.iter().map(|name| (name, true)).chain(others.map(|name| (name, false)))
        {
            match ask(name, is_own) {
                Ok(status) => return Ok(status),
                Err(error) => _ = first_error.get_or_insert(error),
            }
        }
        Err(first_error.expect("a job was found by one of its sockets"))
    };
    jobs.into_iter().map(ask_job).collect()
}

fn of_another_user(process: u32) -> io::Error {
    let text =
        format!("process {process} is another user's: only a job's own user may ask about it");
    io::Error::new(io::ErrorKind::PermissionDenied, text)
}

/// Asks at the socket `name`. Unless it `is_own`, which means that the process that was asked
/// about holds it, anybody may have given it that name.
fn ask(name: &str, is_own: bool) -> io::Result<Status> {
    let connection = socket::connect(name).map_err(|error| {
        io::Error::other(format!(
            "the job cannot be reached ({error}): if it has a network namespace of its own, ask \
             from within that, as with `nsenter --net`"
        ))
    })?;
    let process = machine::peer_of(&connection).map_or(0, |peer| peer.pid as u32);
    let is_this_users = machine::is_this_users(&connection);
    if !is_this_users && !is_own {
        return Err(of_another_user(process));
    }
    let (mut answer, mut piece, mut seconds) = (Vec::new(), vec![0; 64 << 10], 0);
    loop {
        match rustix::io::read(&connection, &mut piece) {
            Ok(0) | Err(Errno::CONNRESET) => break,
            Ok(len) => answer.extend(&piece[..len]),
            Err(Errno::AGAIN | Errno::INTR) if machine::is_stopped(process) => {
                return Err(io::Error::other(format!(
                    "process {process} is stopped by a signal or a debugger, and no other PE of \
                     its job answers on this machine"
                )));
            }
            Err(Errno::AGAIN | Errno::INTR) if seconds < SLOWEST_ANSWER => {
                seconds +=
                    i64::from(socket::await_event(&connection, PollFlags::IN, Some(1)).is_err());
            }
            Err(error) => {
                return Err(io::Error::other(format!(
                    "process {process} does not answer: {error}"
                )));
            }
        }
    }
    if answer.is_empty() && !is_this_users {
        return Err(of_another_user(process));
    }
    let status = answer.strip_prefix(socket::VERSION.as_bytes());
    status.and_then(|bytes| postcard::from_bytes(bytes).ok()).ok_or_else(|| {
        io::Error::other(match answer.is_empty() {
            true => format!("process {process} has just left its job"),
            false => format!(
                "process {process} has another version of farput: use its own `farput` command"
            ),
        })
    })
}

/// The inodes of the sockets that `process` has open.
fn sockets_of(process: u32) -> io::Result<BTreeSet<u64>> {
    let inode = |target: PathBuf| {
        target.to_str()?.strip_prefix("socket:[")?.strip_suffix(']')?.parse().ok()
    };
    let files = fs::read_dir(format!("/proc/{process}/fd"))?.flatten();
    Ok(files.filter_map(|file| inode(fs::read_link(file.path()).ok()?)).collect())
}

/// The names of the status sockets in the network namespace of `process`, by their inodes.
fn status_sockets(process: u32) -> HashMap<u64, String> {
    let table = descriptor::read_to_string(format!("/proc/{process}/net/unix")).unwrap_or_default();
    let entry = |line: &str| {
        // The seventh column is the inode, and the eighth the name, which has `@` if it is abstract.
        let mut columns = line.split_whitespace().skip(6);
        let (inode, name) = (columns.next()?.parse().ok()?, columns.next()?.strip_prefix('@')?);
        socket::job_of(name).map(|_| (inode, name.into()))
    };
    table.lines().filter_map(entry).collect()
}

/// The descendants of `process`, nearest first.
fn descendants(process: u32) -> Vec<u32> {
    let mut children = HashMap::<u32, Vec<u32>>::new();
    let all = fs::read_dir("/proc").into_iter().flatten().flatten();
    for child in all.filter_map(|entry| entry.file_name().to_str()?.parse().ok()) {
        children.entry(machine::parent_of(child).unwrap_or(0)).or_default().push(child);
    }
    let (mut found, mut next) = (children.remove(&process).unwrap_or_default(), 0);
    while let Some(&parent) = found.get(next) {
        found.extend(children.remove(&parent).unwrap_or_default());
        next += 1;
    }
    found
}
