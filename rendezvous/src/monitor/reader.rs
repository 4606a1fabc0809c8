//! One PE's place in its group's board, and what it has read there.

use std::sync::Arc;

use farput_core::Farewell;

use super::board::{Board, Entry};
use crate::liveness::{News, code_of};
use crate::wire::frame::Record;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Stage {
    Working,
    Finishing,
    Died,
    /// It comes last, since a PE that has said goodbye did not die, whatever a peer has reported.
    Left,
}

pub(super) struct Reader {
    pub board: Arc<Board>,
    last: Entry,
    /// For each PE, the number of its latest record, and how far it has got.
    pes: Vec<(u32, Stage)>,
    working: usize,
    count: usize,
    /// The records that have been read and not yet taken.
    pub fresh: Vec<Record>,
    /// Whether this PE has added a record since it last rang the bell.
    has_added: bool,
}

impl Reader {
    pub fn new(board: Arc<Board>, size: usize) -> Self {
        let (last, pes) = (Entry::START, vec![(0, Stage::Working); size]);
        Self { board, last, pes, working: size, count: 0, fresh: Vec::new(), has_added: false }
    }

    /// How many records have been read.
    pub fn count(&self) -> usize {
        self.count
    }

    pub fn has_gone(&self, pe: usize) -> bool {
        self.pes[pe].1 >= Stage::Died
    }

    pub fn has_died(&self, pe: usize) -> bool {
        self.pes[pe].1 == Stage::Died
    }

    pub fn has_left(&self, pe: usize) -> bool {
        self.pes[pe].1 == Stage::Left
    }

    /// Whether every PE is finishing or has gone, so that none needs any more news.
    pub fn is_job_ending(&self) -> bool {
        self.working == 0
    }

    /// Reads to the end of the board.
    pub fn catch_up(&mut self) {
        while let Some((entry, record)) = self.board.next(self.last) {
            (self.last, self.count) = (entry, self.count + 1);
            let (number, stage) = &mut self.pes[record.pe];
            let reached = match record.news {
                News::Farewell(code) if code == code_of(Farewell::Finishing) => Stage::Finishing,
                News::Died => Stage::Died,
                News::Left { .. } => Stage::Left,
                _ => Stage::Working,
            };
            self.working -= usize::from(*stage == Stage::Working && reached != Stage::Working);
            (*number, *stage) = (record.number.max(*number), reached.max(*stage));
            self.fresh.push(record);
        }
    }

    fn is_new(&self, Record { pe, number, news }: &Record) -> bool {
        let is_in_job = |pe: usize| pe < self.pes.len();
        is_in_job(*pe)
            && news.cause().is_none_or(is_in_job)
            && if *news == News::Died { !self.has_gone(*pe) } else { *number > self.pes[*pe].0 }
    }

    /// Puts `record` on the board, unless it is there already or names a PE that does not exist.
    pub fn add(&mut self, record: &Record) {
        let mut written = None;
        self.catch_up();
        while self.is_new(record) {
            written = written.or_else(|| self.board.write(record));
            let Some(entry) = written else { return };
            // This fails if another PE has added a record meanwhile, which may be the same one.
            self.has_added |= self.board.link(self.last, entry).is_ok();
            self.catch_up();
        }
    }

    /// Reports that `pe` has died, unless it is known to have gone.
    pub fn add_death(&mut self, pe: usize) {
        self.add(&Record { pe, number: 0, news: News::Died });
    }

    /// Wakes the group's other PEs, if there is something new for them.
    pub fn ring_if_added(&mut self) {
        if std::mem::take(&mut self.has_added) {
            self.board.ring();
        }
    }
}
