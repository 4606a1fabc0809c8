//! The messages of active sets that have a key, such as the address of OpenSHMEM's `pSync`.
//!
//! Collectives with different keys may run at once, and must never take each other's messages. A
//! program may use any number of keys, and members cannot agree on a place for one ahead of time.
//! So each pair of PEs has a fixed number of *lanes*, each with [`Messages`] of its own. The sender
//! binds a lane to a key by writing the key beside the lane's words, and the receiver looks for the
//! lane that shows its key. A lane stays bound, so a key that is used again costs no more messages
//! than a team does. It is rebound only once the receiver has taken all its messages.

use core::num::NonZeroU64;
use core::ptr::NonNull;

use super::Run;
use super::messages::{InlineData, Messages};
use crate::error::require;
use crate::link::Work;
use crate::memory::{load, store};
use crate::world::control::{Lane, MAX_LANES};
use crate::{Awaited, Completion, Error, Peers, Result, Transfer, World};

/// The keys that this PE's active sets hold now. Each has a place, with a work area of its own.
#[derive(Debug, Default)]
pub(crate) struct Keys {
    held: heapless::Vec<Option<NonZeroU64>, MAX_LANES>,
    /// The lane that was last considered for rebinding. Lanes are considered round-robin.
    last_lane: usize,
}

impl Keys {
    /// Takes the first free one of `places` for `key`.
    #[inline]
    pub(crate) fn hold(&mut self, key: NonZeroU64, places: usize) -> Result<usize> {
        require(
            !self.is_held(key.get()),
            "two active sets of one PE cannot use the same key (pSync) at once: give each its own",
        )?;
        let place = self.held.iter().position(Option::is_none).unwrap_or(self.held.len());
        if place == places {
            return Err(Error::Limit {
                what: "collectives of active sets at once",
                need: places as u64 + 1,
                limit: places as u64,
                remedy: "run them from fewer threads, or use teams",
            });
        }
        match self.held.get_mut(place) {
            Some(free) => *free = Some(key),
            None => self.held.push(Some(key)).expect("there are at most as many places as lanes"),
        }
        Ok(place)
    }

    #[inline]
    pub(crate) fn release(&mut self, place: usize) {
        self.held[place] = None;
    }

    #[inline]
    fn is_held(&self, key: u64) -> bool {
        key != 0 && self.held.contains(&NonZeroU64::new(key))
    }
}

/// The key at `offset` in the control segment, or 0 for a lane that was never bound.
#[inline]
fn key_at(world: &World<'_>, offset: u64) -> u64 {
    // SAFETY: an aligned word of the control segment.
    unsafe { load(world.control_address(offset), 8) }
}

impl Run<'_> {
    /// This PE's sending side of lane `index` to `pe`, and the key that the lane is bound to.
    #[inline]
    fn lane_to(&self, pe: usize, index: usize) -> (Messages<'_>, u64) {
        let control = &self.world.control;
        let (here, there) = (control.lane(pe, index), control.lane(self.world.pe, index));
        (Messages::new(self.world, there.words, here.sent), key_at(self.world, here.key_sent))
    }

    /// The lane towards `pe` that is bound to `key`. No other thread rebinds it while the key is held.
    #[inline]
    pub(super) fn keyed_outbox(&self, key: NonZeroU64, pe: usize) -> Option<Messages<'_>> {
        let lanes = (0..self.world.control.lanes()).map(|index| self.lane_to(pe, index));
        let mut bound = lanes.take_while(|&(_, bound_to)| bound_to != 0);
        bound.find(|&(_, bound_to)| bound_to == key.get()).map(|(outbox, _)| outbox)
    }

    /// Takes the next message from `pe` for `key`. Lanes are first bound in order, so unless it is
    /// `thorough`, the search stops at the first lane with no key. That misses later lanes if an
    /// earlier lane's binding timed out.
    #[inline]
    pub(super) fn take_keyed(
        &self,
        key: NonZeroU64,
        pe: usize,
        thorough: bool,
        inline_data: InlineData,
    ) -> Option<u64> {
        let world = self.world;
        let lanes = (0..world.control.lanes()).map(|index| world.control.lane(pe, index));
        lanes.take_while(|lane| thorough || key_at(world, lane.key) != 0).find_map(|lane| {
            let inbox = Messages::new(world, lane.words, lane.taken);
            let (taken, message) = (inbox.count(), inbox.peek(world, inline_data)?);
            // The key is read after the message, and cannot change until the message is taken. So
            // it is the message's own key, unless another thread has taken the message meanwhile.
            let is_ours = key_at(world, lane.key) == key.get() && inbox.count() == taken;
            is_ours.then(|| inbox.take(world, inline_data)).map(|()| message)
        })
    }

    /// Binds a lane towards `pe` to this run's key.
    pub(super) async fn bind_lane(&self, pe: usize) -> Result<Messages<'_>> {
        let (world, key) = (self.world, self.team.key.expect("only keyed sets have lanes").get());
        loop {
            let index = self.lane_to_bind(pe);
            let (outbox, old_key) = self.lane_to(pe, index);
            let (sent, there) = (outbox.count(), world.control.lane(world.pe, index));
            let is_empty = old_key == 0 || self.taken_by(pe, there).await? == sent;
            if is_empty && self.try_to_rebind(pe, index, sent, key) {
                let work = Work::new(pe, there.key, Transfer::Store { value: key, len: 8 });
                // SAFETY: there is no buffer, and the word is aligned.
                unsafe { self.task.start(work, false) }.await?;
                // The key must be there before any message is.
                self.task.flush(Peers::One(pe), Completion::Remote).await?;
                return Ok(outbox);
            }
            // The receiver has entered the lane's last collective, so it will soon take the
            // remaining messages.
            self.check_members()?;
            world.absence(pe).map_or(Ok(()), Err)?;
            self.task.awaited.set(Awaited::Collective { pe });
            self.task.pause().await;
        }
    }

    /// The first lane towards `pe` that was never bound, or else the next in turn.
    fn lane_to_bind(&self, pe: usize) -> usize {
        let (mut keys, lanes) = (self.world.lock(&self.world.keys), self.world.control.lanes());
        (0..lanes).find(|&index| self.lane_to(pe, index).1 == 0).unwrap_or_else(|| {
            keys.last_lane = (keys.last_lane + 1) % lanes;
            keys.last_lane
        })
    }

    /// Reads how many messages `pe` has taken from a lane. The answer goes to the work area, which
    /// is unused between the steps of a collective.
    async fn taken_by(&self, pe: usize, lane: Lane) -> Result<u32> {
        let destination: NonNull<u8> = self.world.control_address(self.area.work);
        let work = Work::new(pe, lane.taken, Transfer::Get { destination, len: 4 });
        // SAFETY: the work area lasts as long as the world.
        unsafe { self.task.start(work, false) }.await?;
        self.task.flush(Peers::One(pe), Completion::Remote).await?;
        self.world.check_pe(pe)?;
        // SAFETY: the work area is aligned.
        Ok(unsafe { load(destination, 4) } as u32)
    }

    /// Binds the lane to `key`, unless its present key is in use or its message count has passed
    /// `sent`.
    fn try_to_rebind(&self, pe: usize, index: usize, sent: u32, key: u64) -> bool {
        let keys = self.world.lock(&self.world.keys);
        let (outbox, old_key) = self.lane_to(pe, index);
        let is_free = !keys.is_held(old_key) && outbox.count() == sent;
        if is_free {
            let bound_to = self.world.control_address(self.world.control.lane(pe, index).key_sent);
            // SAFETY: an aligned word of the control segment.
            unsafe { store(bound_to, key, 8) };
        }
        is_free
    }
}
