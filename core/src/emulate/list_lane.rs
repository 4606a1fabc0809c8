//! The sender's side of a lane for [lists](super::lists).

use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64, AtomicUsize};

use super::lists::{LANES, REFUSED};
use crate::memory::load;
use crate::{PeerState, Peers, World};

/// What a PE knows of one of its lanes to a peer. Only the call that holds it writes the rest.
#[derive(Debug, Default)]
pub(crate) struct ListLane {
    /// The address of the task that holds it, or 0.
    pub(crate) holder: AtomicUsize,
    /// How far its holder has got with it.
    pub(crate) stage: AtomicU8,
    /// How many entries it has, and the lane that its holder took before it.
    pub(crate) count: AtomicU32,
    pub(crate) previous: AtomicU32,
    /// The number of the last request that was announced to the peer.
    pub(crate) number: AtomicU16,
    /// If a request was put but never announced: 1 more than its link's id, and a ticket that covers it.
    pub(crate) stray_link: AtomicUsize,
    pub(crate) stray_ticket: AtomicU64,
    /// If the last request writes, and its call has ended before the answer: 1 more than its link's id.
    pub(crate) orphan_of: AtomicUsize,
}

impl World<'_> {
    /// The word with which `pe` has answered the last request on this lane, if it has.
    pub(crate) fn list_answer(&self, pe: usize, lane: usize) -> Option<u16> {
        // Read before the answer: a PE completes its answers before it finishes.
        let has_finished = self.wait.peer(pe) == PeerState::Finished;
        // SAFETY: an aligned word of the control segment.
        let answer =
            unsafe { load(self.control_address(self.control.list_words(pe, lane).answered), 2) }
                as u16;
        let is_answered =
            answer & !REFUSED == self.routes.peers[pe].list_lanes[lane].number.load(Relaxed);
        if !is_answered && has_finished {
            self.mark_gone(pe);
        }
        is_answered.then_some(answer)
    }

    /// The lanes to `peers` whose requests are orphans of the link `id`.
    fn orphans(&self, id: usize, peers: Peers) -> impl Iterator<Item = (usize, usize)> {
        let pes = if let Peers::One(pe) = peers { pe..pe + 1 } else { 0..self.size() };
        let lanes = pes.flat_map(|pe| (0..LANES).map(move |lane| (pe, lane)));
        lanes.filter(move |&(pe, lane)| {
            self.routes.peers[pe].list_lanes[lane].orphan_of.load(Relaxed) == id + 1
        })
    }

    /// Whether one of `peers` is yet to carry out an orphan of the link `id`.
    pub(crate) fn has_unanswered_orphan(&self, id: usize, peers: Peers) -> bool {
        self.orphans(id, peers).any(|(pe, lane)| self.list_answer(pe, lane).is_none())
    }

    /// Stops the link `id` from waiting for its orphans at `peers`.
    pub(crate) fn forget_orphans(&self, id: usize, peers: Peers) {
        for (pe, lane) in self.orphans(id, peers) {
            let orphan_of = &self.routes.peers[pe].list_lanes[lane].orphan_of;
            let _ = orphan_of.compare_exchange(id + 1, 0, Relaxed, Relaxed);
        }
    }
}
