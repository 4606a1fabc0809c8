//! The layout of the control segment: the symmetric memory that the library uses itself.
//!
//! Everything here is an offset or a size. Memory that is marked "Local" is used only by its own PE.
//! A *lane* carries the messages of one keyed active set between one pair of PEs.

use crate::collective::Span;
use crate::context::CLAIM_CELLS;
use crate::emulate::lists::LANES;
use crate::emulate::{EXCHANGES, MAILBOX_BYTES};
use crate::wait::DOORBELL_BYTES;

/// The most teams that a PE can be in.
pub(crate) const MAX_TEAMS: usize = 64;
/// The most keyed active sets that a PE can hold at once, and so the most lanes of a pair of PEs.
pub(crate) const MAX_LANES: usize = MAX_TEAMS / 2;

/// CPUs fetch cache lines in pairs, so what different PEs write is kept this far apart.
const LINE: u64 = 128;
/// The part of a [`Lane`] that this PE writes.
const LANE_OWN: u64 = 16;

/// How many bytes of data a message can carry behind its word: they fill three cache lines. Every
/// team and lane has room for two messages from each PE, so those of a large job carry none. Nor do
/// those of an embedder who has saved on scratch.
const INLINE_BYTES: usize = 184;
const MOST_PES_FOR_INLINE_DATA: u64 = 64;
const LEAST_SCRATCH_FOR_INLINE_DATA: usize = 4096;

/// Offsets within the control segment, which begins at offset 0.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Control {
    pes: u64,
    pub(crate) teams: usize,
    pub(crate) scratch: usize,
    /// [`INLINE_BYTES`] or 0.
    pub(crate) inline_bytes: usize,
    /// Where the first team's area begins, and the length of each.
    first_team: u64,
    team_len: u64,
    /// Where the lanes begin, and how far apart those of two PEs are.
    first_lane: u64,
    lanes_len: u64,
    /// Where the world's staging area, the words of lists and the lanes of lists begin.
    world_staging: u64,
    first_list_word: u64,
    first_list_lane: u64,
    /// The size of one lane for [lists](crate::emulate::lists).
    pub(crate) list_lane_bytes: usize,
}

/// The 16-bit words of one lane for lists, in each direction between this PE and one peer.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ListWords {
    /// The peer writes the number of its latest request here, and its answer to this PE's.
    pub(crate) asked: u64,
    pub(crate) answered: u64,
    /// The number of its request that this PE carried out last. Local.
    pub(crate) served: u64,
}

/// One team's part of the control segment.
#[derive(Clone, Copy, Debug)]
pub(crate) struct TeamArea {
    /// Room for two messages from each PE, which that PE writes in turn.
    pub(crate) arrivals: u64,
    message_len: u64,
    /// Two 32-bit counts for each PE: messages sent to it and taken from it. Local.
    counts: u64,
    /// A word that says which teams in this slot this PE has abandoned. Members read it.
    pub(crate) abandoned: u64,
    /// A word for what this PE reads from a member's area. Local.
    pub(crate) answer: u64,
    /// A byte for each PE: its slot for this team, if members have different ones. Local.
    pub(crate) slots: u64,
    /// Where its [`MachineTables`] begin. Local.
    machines: u64,
    /// Two buffers of `Control::scratch` bytes, which members write in turn.
    pub(crate) scratch: u64,
    /// `Control::work` bytes that only this PE writes.
    pub(crate) work: u64,
}

impl TeamArea {
    #[inline(always)]
    pub(crate) fn words_from(&self, pe: usize) -> u64 {
        self.arrivals + 2 * self.message_len * pe as u64
    }

    #[inline(always)]
    pub(crate) fn sent_to(&self, pe: usize) -> u64 {
        self.counts + 8 * pe as u64
    }

    #[inline(always)]
    pub(crate) fn taken_from(&self, pe: usize) -> u64 {
        self.sent_to(pe) + 4
    }
}

/// Tables of 32-bit numbers that say which of a team's members share a machine.
#[derive(Clone, Copy, Debug)]
pub(crate) struct MachineTables {
    /// Six numbers about the whole team.
    pub(crate) summary: u64,
    /// For the lowest PE of a machine: that machine's number in the team.
    pub(crate) numbers: u64,
    /// The members' ranks, machine after machine.
    pub(crate) ranks: u64,
    /// Where each machine begins in `ranks`, and where the last ends.
    pub(crate) starts: u64,
}

const SUMMARY: u64 = 6 * 4;

/// What a PE has for one lane in each direction between itself and one peer.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Lane {
    /// The peer writes these: its key, and two messages.
    pub(crate) key: u64,
    pub(crate) words: u64,
    /// The key that this PE has written to the peer.
    pub(crate) key_sent: u64,
    /// 32-bit counts of messages.
    pub(crate) sent: u64,
    pub(crate) taken: u64,
}

impl Control {
    pub(crate) fn new(pes: usize, teams: usize, scratch: usize) -> Self {
        let first_team = (Self::first_neighbours(pes) + 4 * pes as u64).next_multiple_of(LINE);
        let pes = pes as u64;
        let has_inline_data =
            pes <= MOST_PES_FOR_INLINE_DATA && scratch >= LEAST_SCRATCH_FOR_INLINE_DATA;
        let inline_bytes = if has_inline_data { INLINE_BYTES } else { 0 };
        let mut control = Self { pes, teams, scratch, inline_bytes, first_team, ..Self::default() };
        control.team_len =
            control.team(0).work + (control.work() + control.team_staging()) as u64 - first_team;
        control.first_lane = control.keyed_set(control.lanes()).work;
        control.lanes_len =
            (control.lanes() as u64 * (control.lane_in() + LANE_OWN)).next_multiple_of(LINE);
        control.world_staging =
            (control.lock_note(0) + 8 * control.lock_notes()).next_multiple_of(LINE);
        control.first_list_word = control.world_staging + control.staging(0).len as u64;
        control.first_list_lane = control.list_words(pes as usize, 0).asked.next_multiple_of(LINE);
        // A fixed amount is shared among the peers, until each has only a small part of it.
        let for_each_peer =
            (control.bulk_bytes() / (pes as usize - 1).max(1)).max((scratch / 2).min(4096));
        control.list_lane_bytes = (for_each_peer / LANES).next_multiple_of(64);
        control
    }

    /// A word on which waiters sleep. The doorbells have cache lines of their own, since peers read
    /// them after every message.
    #[inline(always)]
    pub(crate) fn doorbell(&self, index: u32) -> u64 {
        4 * u64::from(index)
    }

    /// Where an emulated atomic's compare-and-swap leaves the value that it found. Local.
    pub(crate) fn exchange_cell(index: usize) -> u64 {
        DOORBELL_BYTES.next_multiple_of(LINE) + 8 * index as u64
    }

    /// Where a claim of a lock leaves the value that it found. One more word follows those. Local.
    pub(crate) fn claim_cell(index: usize) -> u64 {
        Self::exchange_cell(EXCHANGES + index)
    }

    /// Where `pe` leaves its requests and its answers.
    pub(crate) fn mailbox(pe: usize) -> u64 {
        Self::claim_cell(CLAIM_CELLS + 1).next_multiple_of(LINE) + MAILBOX_BYTES * pe as u64
    }

    /// The room for one message: its word, and its inline data.
    #[inline(always)]
    pub(crate) fn message_len(&self) -> u64 {
        8 + self.inline_bytes as u64
    }

    /// The part of a [`Lane`] that the peer writes.
    #[inline(always)]
    fn lane_in(&self) -> u64 {
        2 * self.message_len() + if self.inline_bytes == 0 { 16 } else { 64 }
    }

    #[inline(always)]
    pub(crate) fn work(&self) -> usize {
        4 * self.scratch
    }

    #[inline]
    pub(crate) fn team(&self, slot: usize) -> TeamArea {
        let arrivals = self.first_team + slot as u64 * self.team_len;
        let message_len = self.message_len();
        let counts = arrivals + (2 * message_len * self.pes).next_multiple_of(LINE);
        let abandoned = counts + 8 * self.pes;
        let (answer, slots) = (abandoned + 8, abandoned + 16);
        let machines = (slots + self.pes).next_multiple_of(4);
        let scratch = (machines + SUMMARY + 12 * self.pes + 4).next_multiple_of(LINE);
        let work = scratch + 2 * self.scratch as u64;
        TeamArea {
            arrivals,
            message_len,
            counts,
            abandoned,
            answer,
            slots,
            machines,
            scratch,
            work,
        }
    }

    pub(crate) fn machine_tables(&self, slot: usize) -> MachineTables {
        let (summary, table) = (self.team(slot).machines, 4 * self.pes);
        let numbers = summary + SUMMARY;
        MachineTables { summary, numbers, ranks: numbers + table, starts: numbers + 2 * table }
    }

    /// A 32-bit number for each PE: the lowest PE on its machine. Local.
    #[inline]
    pub(crate) fn first_neighbours(pes: usize) -> u64 {
        Self::mailbox(pes)
    }

    /// The size of a buffer of which a PE has only a few: 512 KiB, unless the embedder saves memory.
    fn bulk_bytes(&self) -> usize {
        self.teams * self.scratch.min(8192)
    }

    /// The size of a team's staging area. Each half has at least 8 bytes for every member.
    fn team_staging(&self) -> usize {
        self.scratch.max(16 * self.pes as usize).next_multiple_of(LINE as usize)
    }

    /// Where the collectives of the team in `slot` keep copies of memory that is not symmetric. The
    /// world has a larger area than the others, so that it moves more in one piece.
    pub(crate) fn staging(&self, slot: usize) -> Span {
        let len = self.team_staging();
        match slot {
            0 => Span {
                offset: self.world_staging,
                len: len.max((self.bulk_bytes() / 2).next_multiple_of(LINE as usize)),
            },
            _ => Span { offset: self.team(slot).work + self.work() as u64, len },
        }
    }

    /// The area of the keyed active set in `place`. It uses only the work area, which is its own.
    #[inline]
    pub(crate) fn keyed_set(&self, place: usize) -> TeamArea {
        let work = self.team(self.teams).arrivals + (place * self.work()) as u64;
        TeamArea { work, ..self.team(0) }
    }

    /// How many keyed active sets a PE can hold at once. A pair of PEs has as many lanes.
    #[inline]
    pub(crate) fn lanes(&self) -> usize {
        self.teams / 2
    }

    #[inline]
    pub(crate) fn lane(&self, peer: usize, index: usize) -> Lane {
        let first = self.first_lane + peer as u64 * self.lanes_len;
        let words = first + index as u64 * self.lane_in();
        let own = first + self.lanes() as u64 * self.lane_in() + index as u64 * LANE_OWN;
        Lane {
            key: words + 2 * self.message_len(),
            words,
            key_sent: own,
            sent: own + 8,
            taken: own + 12,
        }
    }

    /// The word for a note on a lock whose home is this PE. Notes whose `number`s are far apart
    /// may share one.
    pub(crate) fn lock_note(&self, number: u64) -> u64 {
        self.first_lane + self.pes * self.lanes_len + 8 * (number % self.lock_notes())
    }

    fn lock_notes(&self) -> u64 {
        256 + 2 * self.pes
    }

    #[inline(always)]
    pub(crate) fn list_words(&self, peer: usize, lane: usize) -> ListWords {
        let asked = self.first_list_word + 6 * (peer * LANES + lane) as u64;
        ListWords { asked, answered: asked + 2, served: asked + 4 }
    }

    /// Where `pe` packs its requests to `peer`, and finds the answers.
    #[inline(always)]
    pub(crate) fn list_outbox(&self, pe: usize, peer: usize, lane: usize) -> u64 {
        let among_others = peer - usize::from(peer > pe);
        self.first_list_lane + (2 * (among_others * LANES + lane) * self.list_lane_bytes) as u64
    }

    /// Where `pe` finds the requests of `peer`, and packs the answers.
    pub(crate) fn list_inbox(&self, pe: usize, peer: usize, lane: usize) -> u64 {
        self.list_outbox(pe, peer, lane) + self.list_lane_bytes as u64
    }

    /// A work area that one collective at a time may borrow, to fetch more in each round trip. Local.
    pub(crate) fn large_work(&self) -> Span {
        let offset = self.list_outbox(0, self.pes as usize, 0).next_multiple_of(LINE);
        Span { offset, len: self.bulk_bytes() }
    }

    pub(crate) fn len(&self) -> usize {
        let Span { offset, len } = self.large_work();
        offset as usize + len
    }
}
