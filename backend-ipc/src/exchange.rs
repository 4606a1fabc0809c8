//! Passing file descriptors among the PEs of a machine, over Unix sockets.
//!
//! Each member listens on an abstract socket with a random name. A sender connects, leaves its
//! descriptor in the connection and hangs up; after an all-gather, each member takes what was left
//! for it. No socket call waits, so a slow or dead member is noticed by the all-gather.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use farput_core::{Bootstrap, Error, Result};
use farput_os::descriptor;
use farput_os::machine::{self, is_this_users};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
    SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};

use crate::os;

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// The kernel counts a user's descriptors in transit, so other jobs can leave no room for a while.
/// The members try again this often, with this pause, before they give up.
const STALLED_ROUNDS: u32 = 1000;
const STALL: Duration = Duration::from_millis(10);

const MOST_IN_TRANSIT: usize = 1 << 16;

/// Where a member receives. It is all zeros if the member could not listen.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Inbox {
    machine: u64,
    name: [u64; 2],
    /// Socket names are public, so a sender shows with this that it is a member.
    password: [u64; 2],
}

/// What comes with a descriptor: the receiver's password, and the sender's rank.
type Label = [u64; 3];

/// How a member's round of sending went.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Round {
    sent: u8,
    has_more: u8,
    failed: u8,
}

/// Gives `mine` to every other member that runs on this machine as this user, and calls `receive`
/// with the rank and descriptor of each that has given one, in any order.
///
/// All members call it together; one that has nothing to give passes `None`. They may be threads or
/// processes, in any user or PID namespaces. It waits only inside the all-gathers of `members`. As
/// with [`Transport::attach`](farput_core::Transport::attach), it may fail on one member alone.
pub fn exchange_descriptors(
    members: &mut dyn Bootstrap,
    mine: Option<BorrowedFd<'_>>,
    mut receive: impl FnMut(usize, OwnedFd) -> Result<()>,
) -> Result<()> {
    let (me, size) = (members.rank(), members.size());
    if size == 1 {
        return Ok(());
    }
    let _held = descriptor::hold_standard();
    let listening = listen();
    let inboxes = gather(members, listening.as_ref().map_or(Inbox::zeroed(), |(_, inbox)| *inbox));
    let ((listener, inbox), inboxes) = (listening?, inboxes?);
    if let Some(rank) = inboxes.iter().position(|inbox| inbox.name == [0; 2]) {
        return Err(Error::FailedElsewhere { pe: members.pe(rank) });
    }
    let others = (1..size).map(|step| (me + step) % size);
    let mut unserved: Vec<_> =
        others.filter(|rank| mine.is_some() && inboxes[*rank].machine == inbox.machine).collect();
    let (mut outcome, mut stalled_rounds) = (Ok(()), 0);
    let in_transit = (unserved.len() + 1).pow(2);
    let mut room = Some(in_transit.min(MOST_IN_TRANSIT));
    loop {
        let before = unserved.len();
        while let (Ok(()), Some(file), Some(&rank)) = (outcome, mine, unserved.last()) {
            match send(file, me, &inboxes[rank], members.pe(rank)) {
                Ok(true) => drop(unserved.pop()),
                // The limit on open files also limits those in transit. If it cannot be raised,
                // more rounds are needed.
                Ok(false) => match room.take() {
                    Some(count) => _ = descriptor::make_room(count),
                    None => break,
                },
                Err(error) => outcome = Err(error),
            }
        }
        let round = Round {
            sent: (unserved.len() < before).into(),
            has_more: (!unserved.is_empty()).into(),
            failed: outcome.is_err().into(),
        };
        let rounds = gather(members, round);
        let rounds = outcome.and(rounds)?;
        if let Some(rank) = rounds.iter().position(|round| round.failed != 0) {
            return Err(Error::FailedElsewhere { pe: members.pe(rank) });
        }
        outcome = collect(&listener, &inbox, size, &mut receive);
        if rounds.iter().all(|round| round.has_more == 0) {
            return outcome;
        }
        stalled_rounds = if rounds.iter().all(|r| r.sent == 0) { stalled_rounds + 1 } else { 0 };
        if stalled_rounds == STALLED_ROUNDS {
            return Err(Error::Unsupported {
                what: "passing a descriptor while this user has `ulimit -n` others in transit",
                remedy: "raise `ulimit -n`",
            });
        }
        if stalled_rounds > 0 {
            std::thread::sleep(STALL);
        }
        // Nobody sends again until all have collected, so that `collect` meets no half-made call.
        gather(members, 0_u8)?;
    }
}

fn gather<T: Pod>(members: &mut dyn Bootstrap, mine: T) -> Result<Vec<T>> {
    let mut all = vec![T::zeroed(); members.size()];
    members.all_gather(bytemuck::bytes_of(&mine), bytemuck::cast_slice_mut(&mut all))?;
    Ok(all)
}

impl Inbox {
    fn address(&self) -> SocketAddrUnix {
        let name = format!("farput-{:016x}{:016x}", self.name[0], self.name[1]);
        SocketAddrUnix::new_abstract_name(name.as_bytes()).expect("the name is short enough")
    }
}

/// As [`descriptor::open`], but cheaper for a caller that already holds the standard descriptors.
fn open(mut call: impl FnMut() -> Result<OwnedFd, Errno>) -> Result<OwnedFd, Errno> {
    match retry_on_intr(&mut call) {
        Err(Errno::MFILE) => descriptor::open(call),
        opened => opened,
    }
}

fn socket() -> Result<OwnedFd> {
    open(|| net::socket_with(AddressFamily::UNIX, SocketType::STREAM, FLAGS, None))
        .map_err(os("opening a local socket"))
}

fn listen() -> Result<(OwnedFd, Inbox)> {
    let mut inbox = Inbox::zeroed();
    getrandom::fill(bytemuck::bytes_of_mut(&mut inbox))
        .map_err(|error| Error::os("getting random bytes", error.raw_os_error().unwrap_or(0)))?;
    inbox.machine = machine::id()?;
    let listener = socket()?;
    retry_on_intr(|| net::bind(&listener, &inbox.address()))
        .and_then(|()| retry_on_intr(|| net::listen(&listener, i32::MAX)))
        .map_err(os("listening on a local socket"))?;
    Ok((listener, inbox))
}

/// Leaves `file` in the inbox of `pe`. Returns false if the kernel has no room for it just now.
fn send(file: BorrowedFd<'_>, rank: usize, inbox: &Inbox, pe: usize) -> Result<bool> {
    let socket = socket()?;
    let sent = retry_on_intr(|| net::connect(&socket, &inbox.address())).and_then(|()| {
        // This also keeps the file from a stranger who has taken the name of a member that died.
        if !is_this_users(&socket) {
            return Ok(());
        }
        let label: Label = [inbox.password[0], inbox.password[1], rank as u64];
        let (files, mut space) =
            ([file], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&files));
        let data = [IoSlice::new(bytemuck::bytes_of(&label))];
        retry_on_intr(|| net::sendmsg(&socket, &data, &mut control, SendFlags::NOSIGNAL)).map(drop)
    });
    match sent {
        Ok(()) => Ok(true),
        Err(Errno::TOOMANYREFS | Errno::AGAIN) => Ok(false),
        Err(Errno::CONNREFUSED | Errno::CONNRESET | Errno::PIPE) => Err(Error::PeerFailed { pe }),
        Err(errno) => Err(os("passing a descriptor")(errno)),
    }
}

/// Takes every descriptor that members have left at `listener`.
fn collect(
    listener: &OwnedFd,
    inbox: &Inbox,
    size: usize,
    receive: &mut impl FnMut(usize, OwnedFd) -> Result<()>,
) -> Result<()> {
    loop {
        let caller = match open(|| net::accept_with(listener, FLAGS)) {
            Err(Errno::AGAIN) => return Ok(()),
            accepted => accepted.map_err(os("receiving a descriptor"))?,
        };
        let mut label = Label::zeroed();
        let file = match open(|| peek(&caller, &mut label)) {
            Err(Errno::MFILE) => return Err(os("receiving a descriptor")(Errno::MFILE)),
            // A caller that left nothing is a member that will try again, or a stranger.
            Err(_) => continue,
            Ok(file) => file,
        };
        if label[..2] == inbox.password && label[2] < size as u64 {
            drop(caller);
            receive(label[2] as usize, file)?;
        }
    }
}

/// Copies the descriptor that `caller` has left. It stays there, so a failed try can be repeated.
fn peek(caller: &OwnedFd, label: &mut Label) -> rustix::io::Result<OwnedFd> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let data = &mut [IoSliceMut::new(bytemuck::bytes_of_mut(label))];
    let got = net::recvmsg(caller, data, &mut control, RecvFlags::PEEK | RecvFlags::CMSG_CLOEXEC)?;
    let file = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut files) => files.next(),
        _ => None,
    });
    // The kernel cuts the message short when the process has no free descriptor.
    file.ok_or(if got.flags.contains(ReturnFlags::CTRUNC) { Errno::MFILE } else { Errno::NODATA })
}
