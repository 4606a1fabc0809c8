//! A socket at which a PE takes file descriptors from the other PEs of its machine.
//!
//! A sender connects, leaves one parcel in the connection and hangs up. No call waits for long.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use farput_core::{Error, Result};
use farput_os::descriptor;
use farput_os::machine::is_this_users;
use rustix::event::{PollFd, PollFlags};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};

use crate::os;

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// The most descriptors in one parcel.
pub(crate) const MOST_FILES: usize = 32;

/// Where an inbox is.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Address {
    name: u64,
    /// Socket names are public, so a sender shows with this that it is a member of the job.
    password: [u64; 2],
}

/// Descriptors, each with the rank of the member that it belongs to.
#[derive(Default)]
pub(crate) struct Parcel {
    pub files: Vec<(usize, OwnedFd)>,
    /// Whether the sender has no more for this receiver.
    pub is_last: bool,
}

/// The bytes that go with a parcel's descriptors.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Label {
    password: [u64; 2],
    is_last: u32,
    count: u32,
    ranks: [u32; MOST_FILES],
}

pub(crate) struct Inbox {
    pub address: Address,
    listener: OwnedFd,
    /// A sender that has connected, and has not left its parcel yet.
    caller: Option<OwnedFd>,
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

impl Address {
    fn of_socket(&self) -> SocketAddrUnix {
        let name = format!("farput-inbox-{:016x}", self.name);
        SocketAddrUnix::new_abstract_name(name.as_bytes()).expect("the name is short enough")
    }

    /// Whether the inbox is this user's. One that cannot be asked is taken to be.
    pub fn is_this_users(&self) -> Result<bool> {
        let socket = socket()?;
        Ok(net::connect(&socket, &self.of_socket()).is_err() || is_this_users(&socket))
    }

    /// Leaves `parcel` in the inbox, which is that of `pe`. Returns false if the kernel has no room
    /// for it just now.
    pub fn send(&self, parcel: &Parcel, pe: usize) -> Result<bool> {
        let (is_last, count) = (parcel.is_last.into(), parcel.files.len() as u32);
        let mut label = Label { password: self.password, is_last, count, ranks: [0; MOST_FILES] };
        label.ranks.iter_mut().zip(&parcel.files).for_each(|(at, (rank, _))| *at = *rank as u32);
        let files: Vec<BorrowedFd<'_>> =
            parcel.files.iter().map(|(_, file)| file.as_fd()).collect();
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MOST_FILES))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&files));
        let (socket, data) = (socket()?, [IoSlice::new(bytemuck::bytes_of(&label))]);
        let sent = retry_on_intr(|| net::connect(&socket, &self.of_socket())).and_then(|()| {
            // A stranger may have taken the name of a member that died.
            if !is_this_users(&socket) {
                return Err(Errno::CONNREFUSED);
            }
            retry_on_intr(|| net::sendmsg(&socket, &data, &mut control, SendFlags::NOSIGNAL))
        });
        match sent {
            Ok(_) => Ok(true),
            Err(Errno::TOOMANYREFS | Errno::AGAIN) => Ok(false),
            Err(Errno::CONNREFUSED | Errno::CONNRESET | Errno::PIPE) => {
                Err(Error::PeerFailed { pe })
            }
            Err(errno) => Err(os("passing a descriptor")(errno)),
        }
    }
}

impl Inbox {
    /// One with a random name.
    pub fn open() -> Result<Self> {
        let mut address = Address::zeroed();
        getrandom::fill(bytemuck::bytes_of_mut(&mut address)).map_err(|error| {
            Error::os("getting random bytes", error.raw_os_error().unwrap_or(0))
        })?;
        let listener = socket()?;
        retry_on_intr(|| net::bind(&listener, &address.of_socket()))
            .and_then(|()| retry_on_intr(|| net::listen(&listener, i32::MAX)))
            .map_err(os("listening on a local socket"))?;
        Ok(Self { address, listener, caller: None })
    }

    /// Waits for up to `limit` until there may be something to [`take`](Self::take).
    pub fn wait(&self, limit: Duration) {
        let source = PollFd::new(self.caller.as_ref().unwrap_or(&self.listener), PollFlags::IN);
        // However it ends, the caller tries again.
        let _ = rustix::event::poll(&mut [source], limit.try_into().ok().as_ref());
    }

    /// The oldest parcel, if one has come.
    pub fn take(&mut self) -> Result<Option<Parcel>> {
        loop {
            let caller = match self.caller.take() {
                Some(caller) => caller,
                None => match open(|| net::accept_with(&self.listener, FLAGS)) {
                    Err(Errno::AGAIN) => return Ok(None),
                    accepted => accepted.map_err(os("receiving a descriptor"))?,
                },
            };
            let (label, files) = match peek(&caller) {
                Err(Errno::AGAIN) if is_this_users(&caller) => {
                    self.caller = Some(caller);
                    return Ok(None);
                }
                Ok((label, files)) if label.password == self.address.password => (label, files),
                // It is a stranger, a member that asked whose inbox this is, or one that will retry.
                _ => continue,
            };
            // The kernel leaves out the descriptors for which the process has no room.
            if files.len() < label.count as usize {
                drop(files);
                descriptor::make_room(label.count as usize)?;
                self.caller = Some(caller);
                return Ok(None);
            }
            let files = label.ranks.iter().map(|rank| *rank as usize).zip(files).collect();
            return Ok(Some(Parcel { files, is_last: label.is_last != 0 }));
        }
    }
}

/// Copies what `caller` has left. It stays there, so a failed try can be repeated.
fn peek(caller: &OwnedFd) -> Result<(Label, Vec<OwnedFd>), Errno> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MOST_FILES))];
    let (mut control, mut label) = (RecvAncillaryBuffer::new(&mut space), Label::zeroed());
    let data = &mut [IoSliceMut::new(bytemuck::bytes_of_mut(&mut label))];
    let flags = RecvFlags::PEEK | RecvFlags::CMSG_CLOEXEC;
    retry_on_intr(|| net::recvmsg(caller, data, &mut control, flags))?;
    let files = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(files) => Some(files.collect()),
        _ => None,
    });
    Ok((label, files.unwrap_or_default()))
}
