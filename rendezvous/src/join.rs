//! The ways in which a PE that knows its rank joins its peers.

use bytemuck::{Pod, Zeroable};
use farput_core::Bootstrap;
use farput_core::Error::FailedElsewhere;
use farput_os::descriptor;

use crate::card::{Listeners, Token};
use crate::connect::{Met, connect};
use crate::deadline::Deadline;
use crate::place::Place;
use crate::roster::Roster;
use crate::threads::ThreadSeat;
use crate::wire::frame::Guest;
use crate::wire::{self, Key, Socket};
use crate::{Config, Error, Membership, Result, UniqueId, check_size, meeting};

/// What a PE needs beside a link to each PE of its machine, which only a host or a leader has: eight
/// descriptors to watch its peers, one for `farput status`, up to four for shared memory, and four
/// while it passes those on.
const OTHER_DESCRIPTORS: usize = 17;

/// Across machines it is not known beforehand how many links a PE will have. If this many are too
/// few, the error comes when they run out.
const LINKS_ACROSS_MACHINES: usize = 32;

/// An encoded [`Guest`] fits in this many bytes.
const GUEST_BYTES: usize = 320;

/// A PE that knows its rank and has yet to find its peers. Its start-up deadline is running.
pub struct Joiner<'a> {
    rank: usize,
    size: usize,
    config: &'a Config,
    deadline: Deadline,
}

/// What each PE first gives through the application's all-gather.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Opening {
    /// Its share of the job's key.
    share: [u8; 32],
    machine: u64,
    token: u64,
}

impl<'a> Joiner<'a> {
    /// Refuses a rank or a size that cannot be.
    pub fn new(rank: usize, size: usize, config: &'a Config) -> Result<Self> {
        check_size(size)?;
        if rank >= size {
            return Err(farput_core::Error::BadPe { pe: rank, size }.into());
        }
        Ok(Self { rank, size, config, deadline: Deadline::of_start(config) })
    }

    /// Joins the PEs that have the same `id`.
    pub fn with_id(&self, id: &UniqueId) -> Result<Membership> {
        if self.size == 1 { self.alone() } else { self.meet(&id.place(self.config)?) }
    }

    /// Joins the members of the application's `own` bootstrap, with two of its all-gathers.
    pub fn through(&self, own: &mut dyn Bootstrap) -> Result<Membership> {
        if self.size == 1 {
            return self.alone();
        }
        let (_held, rank) = (descriptor::hold_standard(), self.rank);
        let opened = self.open_listeners(false).and_then(|listeners| {
            let share = wire::random().map_err(Error::os("get random bytes"))?;
            let (machine, token) = (listeners.card.machine, listeners.card.token.0);
            Ok((listeners, Opening { share, machine, token }))
        });
        let (mut listeners, openings) = gather(own, opened)?;
        let is_here = |opening: &Opening| opening.machine == openings[rank].machine;
        let opened = match openings.iter().all(is_here) {
            true => Ok(()),
            false => listeners.open_port(self.config, None),
        };
        // A user is known by its lowest rank on this machine, since namespaces renumber users.
        let is_this_users = |opening: &Opening| {
            Socket::connect(Token(opening.token).presence()).map_or(true, |s| s.is_to_this_user())
        };
        let user =
            openings[..rank].iter().position(|theirs| is_here(theirs) && is_this_users(theirs));
        let me =
            Guest { user: user.unwrap_or(rank) as u32, ..listeners.card.as_guest(rank, self.size) };
        let mut encoded = [0; GUEST_BYTES];
        postcard::to_slice(&me, &mut encoded).expect("a guest has a bounded length");
        let ((), guests) = gather(own, opened.map(|()| ((), encoded)))?;
        let guests =
            guests.iter().map(|bytes| postcard::from_bytes(bytes)).collect::<Result<Vec<_>, _>>();
        let guests =
            guests.or(Err(Error::Start("the PEs have different builds of farput".into())))?;

        let (roster, key) =
            (Roster::new(&guests, [0; 32])?, Key::new(bytemuck::cast_slice(&openings), true));
        let met = Met { rank, roster, key, listeners, host: rank, overseen: None };
        // The application's all-gather may have waited for longer than farput would.
        connect(met, self.config, &self.deadline.renewed())
    }

    pub(crate) fn alone(&self) -> Result<Membership> {
        ThreadSeat::group(1).remove(0).take(self.config)
    }

    pub(crate) fn meet(&self, place: &Place) -> Result<Membership> {
        let _held = descriptor::hold_standard();
        let mut listeners = self.open_listeners(place.root.is_none())?;
        if let Some(root) = &place.root {
            listeners.open_port(self.config, root.addresses.first().copied())?;
        }
        let me = listeners.card.as_guest(self.rank, self.size);
        let (roster, host) = meeting::attend(place, me, &self.deadline)?;
        let (key, overseen) = (place.key.clone(), place.overseen.clone());
        let met = Met { rank: self.rank, roster, key, listeners, host, overseen };
        connect(met, self.config, &self.deadline)
    }

    fn open_listeners(&self, is_on_one_machine: bool) -> Result<Listeners> {
        let most_links = if is_on_one_machine { usize::MAX } else { LINKS_ACROSS_MACHINES };
        descriptor::make_room(most_links.min(self.size - 1) + OTHER_DESCRIPTORS)?;
        Listeners::open()
    }
}

/// Gathers the second half of each PE's `outcome`. A PE that has failed still takes part, with
/// zeros, so that the others are not left in an all-gather that may have no deadline.
fn gather<K, T: Pod>(own: &mut dyn Bootstrap, outcome: Result<(K, T)>) -> Result<(K, Vec<T>)> {
    let mine = outcome.as_ref().map_or(T::zeroed(), |(_, mine)| *mine);
    let mut all = vec![T::zeroed(); own.size()];
    own.all_gather(bytemuck::bytes_of(&mine), bytemuck::cast_slice_mut(&mut all))?;
    let (kept, _) = outcome?;
    match all.iter().position(|theirs| bytemuck::bytes_of(theirs).iter().all(|byte| *byte == 0)) {
        Some(pe) => Err(FailedElsewhere { pe }.into()),
        None => Ok((kept, all)),
    }
}

impl std::fmt::Debug for Joiner<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Joiner").field("rank", &self.rank).finish_non_exhaustive()
    }
}
