//! Passing file descriptors among the PEs of a machine.
//!
//! Each member sends its descriptor to the lowest rank of its machine and user, its *leader*. The
//! leader hands them on to all, up to 32 in a parcel, so no socket is opened for each pair.
//!
//! A member that has finished, failed or got nowhere for a while enters an all-gather. That is where
//! a slow or dead member is noticed, and where all decide whether to go on.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use bytemuck::{Pod, Zeroable};
use farput_core::{Bootstrap, Error, Result};
use farput_os::{descriptor, machine};
use rustix::io::fcntl_dupfd_cloexec;
use rustix::process::{Resource, getrlimit};

use crate::inbox::{Address, Inbox, MOST_FILES, Parcel};
use crate::os;

/// How long a member waits for another before it enters an all-gather.
const STALL: Duration = Duration::from_millis(250);

/// The kernel counts a user's descriptors in transit, so other jobs can leave no room for a while.
/// A sender tries again after this pause, and all give up after this many rounds without progress.
const RETRY: Duration = Duration::from_millis(1);
const STALLED_ROUNDS: u32 = 40;

/// What each member tells the others first. It is all zeros if the member could not listen.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Member {
    machine: u64,
    inbox: Address,
    has_file: u32,
    /// The most descriptors that it can take at once.
    parcel_size: u32,
}

/// How a member's round has ended, from the best to the worst.
const DONE: u8 = 0;
const STALLED: u8 = 1;
const PROGRESSED: u8 = 2;
const FAILED: u8 = 3;

/// Gives `mine` to every other member that runs on this machine as this user, and calls `receive`
/// with the rank and descriptor of each that has given one, in any order.
///
/// All members call it together; one that has nothing to give passes `None`. They may be threads or
/// processes, in any user or PID namespaces. It waits for long only inside the all-gathers of
/// `members`. As with [`Transport::attach`](farput_core::Transport::attach), it may fail on one
/// member alone.
pub fn exchange_descriptors(
    members: &mut dyn Bootstrap,
    mine: Option<BorrowedFd<'_>>,
    mut receive: impl FnMut(usize, OwnedFd) -> Result<()>,
) -> Result<()> {
    exchange(members, mine, &mut |rank, file, _| receive(rank, file))
}

/// The same. `receive` is also told how many calls it will get at most.
pub(crate) fn exchange(
    members: &mut dyn Bootstrap,
    mine: Option<BorrowedFd<'_>>,
    receive: &mut dyn FnMut(usize, OwnedFd, usize) -> Result<()>,
) -> Result<()> {
    let me = members.rank();
    if members.size() == 1 {
        return Ok(());
    }
    let _held = descriptor::hold_standard();
    let opened = Inbox::open().and_then(|inbox| {
        let share_of_limit = getrlimit(Resource::Nofile).maximum.unwrap_or(u64::MAX) / 16;
        let parcel_size = share_of_limit.clamp(1, MOST_FILES as u64) as u32;
        let (machine, has_file) = (machine::id()?, mine.is_some().into());
        Ok((Member { machine, inbox: inbox.address, has_file, parcel_size }, inbox))
    });
    let all = gather(members, opened.as_ref().map_or(Member::zeroed(), |(member, _)| *member));
    let ((_, inbox), all) = (opened?, all?);
    if let Some(rank) = all.iter().position(|member| member.parcel_size == 0) {
        return Err(Error::FailedElsewhere { pe: members.pe(rank) });
    }
    let near: Vec<usize> = (0..all.len()).filter(|r| all[*r].machine == all[me].machine).collect();
    let most = near.iter().filter(|rank| **rank != me && all[**rank].has_file != 0).count();
    let mut receive = |rank, file| if rank == me { Ok(()) } else { receive(rank, file, most) };

    let mut part = Part::new(me, &all, &near, inbox, mine);
    for _ in 0..STALLED_ROUNDS {
        loop {
            let outcome = part.as_mut().map_err(|e| *e).and_then(|p| p.work(members, &mut receive));
            let round = gather(members, outcome.unwrap_or(FAILED));
            let round = outcome.and(round)?;
            if let Some(rank) = round.iter().position(|end| *end == FAILED) {
                return Err(Error::FailedElsewhere { pe: members.pe(rank) });
            }
            match round.into_iter().max() {
                Some(DONE) => return Ok(()),
                Some(STALLED) => break,
                _ => {}
            }
        }
    }
    Err(Error::Unsupported {
        what: "passing a descriptor while this user has `ulimit -n` others in transit",
        remedy: "raise `ulimit -n`",
    })
}

fn gather<T: Pod>(members: &mut dyn Bootstrap, mine: T) -> Result<Vec<T>> {
    let mut all = vec![T::zeroed(); members.size()];
    members.all_gather(bytemuck::bytes_of(&mine), bytemuck::cast_slice_mut(&mut all))?;
    Ok(all)
}

/// One member's part in an exchange.
struct Part<'a> {
    all: &'a [Member],
    inbox: Inbox,
    /// What it is sending, or as a leader still filling.
    parcel: Parcel,
    /// The members that have yet to be sent `parcel`.
    unserved: Vec<usize>,
    role: Role,
}

enum Role {
    Leader { followers: Vec<usize>, awaited: usize, parcel_size: usize },
    Follower { has_all: bool },
}

impl<'a> Part<'a> {
    /// `near` are the ranks on this machine, in rising order.
    fn new(
        me: usize,
        all: &'a [Member],
        near: &[usize],
        inbox: Inbox,
        mine: Option<BorrowedFd<'_>>,
    ) -> Result<Self> {
        let copy = |file| descriptor::open(|| fcntl_dupfd_cloexec(file, 0)).map(|copy| (me, copy));
        let files = Vec::from_iter(mine.map(copy).transpose().map_err(os("copying a descriptor"))?);
        let (parcel, mut followers) = (Parcel { files, is_last: false }, Vec::new());
        for &rank in near.iter().filter(|rank| **rank != me) {
            if !all[rank].inbox.is_this_users()? {
                continue;
            }
            if rank < me {
                let unserved = Vec::from_iter(mine.map(|_| rank));
                return Ok(Self {
                    all,
                    inbox,
                    parcel,
                    unserved,
                    role: Role::Follower { has_all: false },
                });
            }
            followers.push(rank);
        }
        let awaited = followers.iter().filter(|rank| all[**rank].has_file != 0).count();
        let parcel_size =
            near.iter().map(|rank| all[*rank].parcel_size as usize).min().unwrap_or(1);
        let role = Role::Leader { followers, awaited, parcel_size };
        Ok(Self { all, inbox, parcel, unserved: Vec::new(), role })
    }

    /// Works until all is done, or nothing has happened for [`STALL`].
    fn work(
        &mut self,
        members: &dyn Bootstrap,
        receive: &mut dyn FnMut(usize, OwnedFd) -> Result<()>,
    ) -> Result<u8> {
        let (mut end, mut since) = (STALLED, Instant::now());
        while !self.is_done() {
            let has_progressed = match self.unserved.last() {
                Some(&rank) => self.send_to(rank, members.pe(rank), receive)?,
                None => self.collect(receive)?,
            };
            let left = STALL.saturating_sub(since.elapsed());
            match (has_progressed, self.unserved.is_empty()) {
                (true, _) => (end, since) = (PROGRESSED, Instant::now()),
                _ if left.is_zero() => return Ok(end),
                (false, true) => self.inbox.wait(left),
                (false, false) => std::thread::sleep(RETRY),
            }
        }
        Ok(DONE)
    }

    fn is_done(&self) -> bool {
        match self.role {
            Role::Leader { .. } => self.parcel.is_last && self.unserved.is_empty(),
            Role::Follower { has_all } => has_all,
        }
    }

    fn send_to(
        &mut self,
        rank: usize,
        pe: usize,
        receive: &mut dyn FnMut(usize, OwnedFd) -> Result<()>,
    ) -> Result<bool> {
        if !self.all[rank].inbox.send(&self.parcel, pe)? {
            // The limit on open files is also the limit on those in transit. It may be raisable.
            let _ = descriptor::make_room(4 * MOST_FILES);
            return Ok(false);
        }
        self.unserved.pop();
        if self.unserved.is_empty() {
            self.parcel.files.drain(..).try_for_each(|(rank, file)| receive(rank, file))?;
        }
        Ok(true)
    }

    /// Takes a parcel from the inbox. A leader whose own parcel is full starts to send that instead.
    fn collect(&mut self, receive: &mut dyn FnMut(usize, OwnedFd) -> Result<()>) -> Result<bool> {
        if let Role::Leader { followers, awaited, parcel_size } = &self.role
            && (*awaited == 0 || self.parcel.files.len() == *parcel_size)
        {
            (self.parcel.is_last, self.unserved) = (*awaited == 0, followers.clone());
            return Ok(true);
        }
        let Some(Parcel { files, is_last }) = self.inbox.take()? else { return Ok(false) };
        match &mut self.role {
            Role::Leader { awaited, .. } => {
                *awaited -= 1;
                self.parcel.files.extend(files);
            }
            Role::Follower { has_all } => {
                *has_all = is_last;
                files.into_iter().try_for_each(|(rank, file)| receive(rank, file))?;
            }
        }
        Ok(true)
    }
}
