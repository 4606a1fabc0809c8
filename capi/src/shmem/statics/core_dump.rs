//! Keeping unused static data out of core dumps.
//!
//! The kernel skips the untouched pages of private memory, but dumps all of a shared mapping, and
//! allocates it to do so. So a large piece is left out, and a thread puts back the parts that have
//! come into use.

use std::ops::Range;
use std::time::Duration;

use rustix::fs::fstat;
use rustix::mm::{self, Advice};
use rustix::process::{Resource, getrlimit};

use super::super::piece::{Piece, pointer};

/// Smaller pieces are dumped whole.
const LARGE: usize = 32 << 20;

/// A piece is put back in at most this many parts, since each may become a mapping of its own.
const PARTS: usize = 1024;
const SMALLEST_PART: usize = 256 << 10;

const PERIOD: Duration = Duration::from_millis(100);

impl Piece {
    fn advise(&self, bytes: Range<usize>, advice: Advice) {
        let part = (self.pages.len() / PARTS).next_power_of_two().max(SMALLEST_PART);
        let start = bytes.start - bytes.start % part;
        let end = bytes.end.next_multiple_of(part).min(self.pages.len());
        // SAFETY: the pages are mapped, and the advice changes no contents.
        let _ = unsafe { mm::madvise(pointer(self.pages.start + start), end - start, advice) };
    }

    fn dump_what_is_used(&self) {
        let mut done = 0;
        while let Ok(Some(used)) = self.used_from(done) {
            done = used.end;
            self.advise(used, Advice::LinuxDoDump);
        }
    }

    fn blocks(&self) -> i64 {
        fstat(self.file()).map_or(0, |facts| facts.st_blocks)
    }
}

/// Call it once for these pieces.
pub(super) fn leave_out_unused(pieces: &'static [Piece]) {
    let large = || pieces.iter().filter(|piece| piece.pages.len() >= LARGE);
    if large().count() == 0 || getrlimit(Resource::Core).current == Some(0) {
        return;
    }
    let blocks = move || large().map(Piece::blocks).sum::<i64>();
    let mut seen = blocks();
    for piece in large() {
        piece.advise(0..piece.pages.len(), Advice::LinuxDontDump);
        // Small variables gather at both ends.
        piece.advise(0..1, Advice::LinuxDoDump);
        piece.advise(piece.pages.len() - 1..piece.pages.len(), Advice::LinuxDoDump);
        piece.dump_what_is_used();
    }
    let follow = move || loop {
        std::thread::sleep(PERIOD);
        let now = blocks();
        if std::mem::replace(&mut seen, now) != now {
            large().for_each(Piece::dump_what_is_used);
        }
    };
    if farput_os::thread::spawn("farput-dump", follow).is_err() {
        large().for_each(|piece| piece.advise(0..piece.pages.len(), Advice::LinuxDoDump));
    }
}
