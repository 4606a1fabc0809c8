//! How the survivors agree on whether a shrink has succeeded.
//!
//! Each PE publishes one [`Note`], which it replaces as it makes progress. The notes of a PE that
//! is still in the job reach everyone. Those of a PE that dies may reach some PEs and not others.
//!
//! 1. Each member publishes which PEs it leaves out, and waits until all have published the same.
//! 2. It starts the new job, and votes for it. Until it has voted, it may give up at any time.
//! 3. It commits once it has seen every member's vote, or another member's commit.
//!
//! If a member dies in step 3, some may have seen its vote and others not. So a member that sees a
//! death stops reading the dead member's notes, and publishes which deaths it has seen. It gives up
//! only when all the living have published the same deaths without committing, since after that none
//! of them can commit. All survivors therefore reach the same outcome.

use std::task::Poll;

use bytemuck::{Pod, Zeroable};
use sha2::{Digest, Sha256};

/// What one PE knows of the others.
pub trait Board {
    /// The latest note of `pe` that has arrived.
    fn note(&self, pe: usize) -> Option<Note>;

    /// Whether `pe` has failed or left. If it left on purpose, its last note has arrived by then.
    fn is_gone(&self, pe: usize) -> bool;
}

/// Why an attempt was given up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    /// These two PEs leave out different sets.
    DifferentSets(usize, usize),
    /// This member has failed or left.
    Gone(usize),
    /// This member's call failed with an error of its own.
    CallFailed(usize),
}

impl Reason {
    fn encode(self) -> [u16; 3] {
        match self {
            Self::DifferentSets(one, other) => [0, one as u16, other as u16],
            Self::Gone(pe) => [1, pe as u16, 0],
            Self::CallFailed(pe) => [2, pe as u16, 0],
        }
    }

    fn decode([kind, pe, other]: [u16; 3]) -> Self {
        match kind {
            0 => Self::DifferentSets(pe as usize, other as usize),
            1 => Self::Gone(pe as usize),
            _ => Self::CallFailed(pe as usize),
        }
    }
}

/// A PE that is more attempts behind than this still gets an error, but for a later attempt's reason.
const KEPT_REASONS: usize = 4;

fn reason_slot(attempt: u32) -> usize {
    attempt as usize % KEPT_REASONS
}

const _: () = assert!(farput_core::MAX_PES <= 1 << 16, "a note names a PE in 16 bits");

const PROPOSED: u32 = 0;
const VOTED: u32 = 1;
const COMMITTED: u32 = 2;

/// A PE's progress in its latest attempt. Before its first, all fields are zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Note {
    /// Counts this PE's calls. Each call is matched with the same call of the others.
    pub attempt: u32,
    stage: u32,
    /// A digest of the members.
    members: [u8; 16],
    /// A digest of the members that it has seen go since it voted.
    gone: [u8; 16],
    /// The latest attempt that it gave up. This stays when it calls again, for slower PEs.
    given_up: u32,
    /// Why it gave up each of its last few attempts, indexed by [`reason_slot`].
    reasons: [[u16; 3]; KEPT_REASONS],
}

impl Note {
    pub fn is_committed(&self) -> bool {
        self.stage == COMMITTED
    }
}

fn digest(pes: &[usize]) -> [u8; 16] {
    bytemuck::pod_read_unaligned(&Sha256::digest(bytemuck::cast_slice(pes))[..16])
}

/// One PE's part in one attempt. The caller publishes `note` whenever a method has changed it.
#[derive(Clone, Debug)]
pub struct Attempt {
    pub note: Note,
    me: usize,
    /// The other members, less those in `gone`.
    others: Vec<usize>,
    /// The members that it has seen go since it voted, in rising order.
    gone: Vec<usize>,
}

impl Attempt {
    /// The attempt after the one that ended with the note `last`. `members` are in rising order.
    pub fn new(last: Note, me: usize, members: &[usize]) -> Self {
        let (attempt, stage) = (last.attempt + 1, PROPOSED);
        let note = Note { attempt, stage, members: digest(members), gone: [0; 16], ..last };
        let others = members.iter().copied().filter(|&pe| pe != me).collect();
        Self { note, me, others, gone: Vec::new() }
    }

    /// A member that has not yet made this call.
    pub fn absent(&self, board: &impl Board) -> Option<usize> {
        let is_here = |pe| board.note(pe).is_some_and(|note| self.is_same_attempt(&note));
        self.others.iter().copied().find(|&pe| !is_here(pe))
    }

    /// Why this attempt cannot succeed, if that is known. It is for use before the vote.
    pub fn obstacle(&self, board: &impl Board) -> Option<Reason> {
        // A member may have left only because it gave up, so its reason comes before its leaving.
        let gone = self.others.iter().copied().find(|&pe| board.is_gone(pe));
        let objection = self.others.iter().find_map(|&pe| {
            let note = board.note(pe)?;
            let is_settled = note.attempt == self.note.attempt || note.is_committed();
            let differs = is_settled && !self.is_same_attempt(&note);
            self.given_up_for(&note).or(differs.then_some(Reason::DifferentSets(self.me, pe)))
        });
        objection.or(gone.map(Reason::Gone))
    }

    /// Says that this PE has started the new job. From now on it must not give up by itself.
    pub fn vote(&mut self) {
        self.note.stage = VOTED;
    }

    pub fn give_up(&mut self, reason: Reason) {
        self.note.given_up = self.note.attempt;
        self.note.reasons[reason_slot(self.note.attempt)] = reason.encode();
    }

    /// After the vote: takes in the news, and gives the outcome once it is certain.
    pub fn decide(&mut self, board: &impl Board) -> Poll<Result<(), Reason>> {
        // Whether a member is gone is read before its note, so that a commit before leaving is seen.
        let (gone, living): (Vec<_>, Vec<_>) =
            self.others.iter().partition(|&&pe| board.is_gone(pe));
        let read = |pes: &[usize]| {
            Vec::from_iter(pes.iter().map(|&pe| board.note(pe).unwrap_or_default()))
        };
        let (of_gone, of_living) = (read(&gone), read(&living));
        let mut notes = of_gone.iter().chain(&of_living);
        let has_voted = |note: &Note| self.is_same_attempt(note) && note.stage != PROPOSED;

        if notes.clone().any(|note| has_voted(note) && note.is_committed()) {
            return self.end(Ok(()));
        }
        if let Some(reason) = notes.find_map(|note| self.given_up_for(note)) {
            return self.end(Err(reason));
        }
        if gone.is_empty() && self.gone.is_empty() {
            return if of_living.iter().all(has_voted) { self.end(Ok(())) } else { Poll::Pending };
        }
        self.others = living;
        self.gone.extend(gone);
        self.gone.sort_unstable();
        self.note.gone = digest(&self.gone);
        let agrees = |note: &Note| self.is_same_attempt(note) && note.gone == self.note.gone;
        if of_living.iter().all(agrees) {
            return self.end(Err(Reason::Gone(self.gone[0])));
        }
        Poll::Pending
    }

    /// A member that [`decide`](Self::decide) is waiting for.
    pub fn undecided(&self, board: &impl Board) -> Option<usize> {
        let is_level = |note: Note| note.stage != PROPOSED && note.gone == self.note.gone;
        self.others.iter().copied().find(|&pe| !board.note(pe).is_some_and(is_level))
    }

    fn end(&mut self, outcome: Result<(), Reason>) -> Poll<Result<(), Reason>> {
        match outcome {
            Ok(()) => self.note.stage = COMMITTED,
            Err(reason) => self.give_up(reason),
        }
        Poll::Ready(outcome)
    }

    fn is_same_attempt(&self, note: &Note) -> bool {
        (note.attempt, note.members) == (self.note.attempt, self.note.members)
    }

    fn given_up_for(&self, note: &Note) -> Option<Reason> {
        let attempt = self.note.attempt;
        (note.given_up >= attempt).then(|| Reason::decode(note.reasons[reason_slot(attempt)]))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What has reached one PE.
    #[derive(Clone)]
    struct Inbox {
        notes: Vec<Option<Note>>,
        gone: Vec<bool>,
    }

    impl Board for Inbox {
        fn note(&self, pe: usize) -> Option<Note> {
            self.notes[pe]
        }

        fn is_gone(&self, pe: usize) -> bool {
            self.gone[pe]
        }
    }

    /// Runs the vote in a random order, while PEs die and leave. Gives each survivor's outcome.
    fn simulate(seed: u64) -> Vec<bool> {
        let mut random = fastrand::Rng::with_seed(seed);
        let size = random.usize(2..=5);
        let members = Vec::from_iter(0..size);
        let mut pes =
            Vec::from_iter((0..size).map(|pe| Attempt::new(Note::default(), pe, &members)));
        let notes = pes.iter().map(|pe| Some(pe.note)).collect();
        let mut inboxes = vec![Inbox { notes, gone: vec![false; size] }; size];
        let (mut is_dead, mut outcomes) = (vec![false; size], vec![None; size]);
        for _ in 0..100_000 {
            let (pe, to) = (random.usize(..size), random.usize(..size));
            let is_working = !is_dead[pe] && outcomes[pe].is_none();
            match random.u8(..40) {
                // Dying just after a decision is the hardest case, so it is made likely.
                0 => is_dead[pe] = true,
                1..4 if outcomes[pe].is_some() => is_dead[pe] = true,
                // A dead PE's note may arrive before the news of its death, after it, or never.
                4..10 if is_dead[pe] => inboxes[to].gone[pe] = true,
                4..10 if outcomes[pe].is_some() => {
                    (inboxes[to].notes[pe], inboxes[to].gone[pe]) = (Some(pes[pe].note), true);
                }
                10..25 => inboxes[to].notes[pe] = Some(pes[pe].note),
                25.. if is_working && pes[pe].note.stage == PROPOSED => {
                    match pes[pe].obstacle(&inboxes[pe]) {
                        None => pes[pe].vote(),
                        Some(reason) => {
                            outcomes[pe] = Some(pes[pe].end(Err(reason)) == Poll::Ready(Ok(())))
                        }
                    }
                }
                25.. if is_working => {
                    if let Poll::Ready(outcome) = pes[pe].decide(&inboxes[pe]) {
                        outcomes[pe] = Some(outcome.is_ok());
                    }
                }
                _ => {}
            }
            if let Some(all) = (0..size).filter(|&pe| !is_dead[pe]).map(|pe| outcomes[pe]).collect()
            {
                return all;
            }
        }
        panic!("seed {seed}: the survivors never decide");
    }

    #[test]
    fn survivors_reach_the_same_outcome_whoever_dies() {
        let mut seen = [0; 2];
        for seed in 0..3000 {
            let outcomes = simulate(seed);
            assert!(
                outcomes.windows(2).all(|pair| pair[0] == pair[1]),
                "seed {seed}: {outcomes:?}"
            );
            outcomes.first().inspect(|&&committed| seen[usize::from(committed)] += 1);
        }
        assert!(seen[0] > 100 && seen[1] > 100, "both outcomes must be common: {seen:?}");
    }
}
