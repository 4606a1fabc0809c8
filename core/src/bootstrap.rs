//! How PEs find each other before any transport works.

use crate::Result;

/// Rank, size and an all-gather of bytes: all that farput needs from a host runtime.
///
/// ```
/// use farput_core::{Bootstrap, Result};
/// use std::sync::{Barrier, Mutex};
///
/// struct Threads<'a> { rank: usize, table: &'a [Mutex<Vec<u8>>], gate: &'a Barrier }
///
/// impl Bootstrap for Threads<'_> {
///     fn rank(&self) -> usize { self.rank }
///     fn size(&self) -> usize { self.table.len() }
///     fn all_gather(&mut self, mine: &[u8], all: &mut [u8]) -> Result<()> {
///         *self.table[self.rank].lock().unwrap() = mine.to_vec();
///         self.gate.wait();
///         let joined: Vec<u8> = self.table.iter().flat_map(|e| e.lock().unwrap().clone()).collect();
///         all.copy_from_slice(&joined);
///         self.gate.wait();
///         Ok(())
///     }
/// }
///
/// let (table, gate) = (&[Mutex::default(), Mutex::default()], &Barrier::new(2));
/// std::thread::scope(|scope| for rank in 0..2 {
///     scope.spawn(move || {
///         let mut all = [0; 2];
///         Threads { rank, table, gate }.all_gather(&[rank as u8 + 7], &mut all).unwrap();
///         assert_eq!(all, [7, 8]);
///     });
/// });
/// ```
pub trait Bootstrap {
    /// This participant's number, below [`size`](Self::size).
    fn rank(&self) -> usize;

    /// How many participants there are.
    fn size(&self) -> usize;

    /// The PE number of participant `rank`. It differs from `rank` only where the participants
    /// are a team within the job.
    fn pe(&self, rank: usize) -> usize {
        rank
    }

    /// Fills `all` with every participant's `mine`, in rank order.
    ///
    /// All participants call it with the same length, and `all` is `size` times as long as
    /// `mine`. It returns only once all have called it.
    fn all_gather(&mut self, mine: &[u8], all: &mut [u8]) -> Result<()>;

    /// Replaces block `n` of `blocks` with the block that participant `n` has for this one.
    ///
    /// `blocks` is `size` blocks of the same length on all, and `scratch` is as long. By default it
    /// takes `size` all-gathers. Unlike one all-gather of all blocks, it needs no `size` × `size` table.
    fn all_to_all(&mut self, blocks: &mut [u8], scratch: &mut [u8]) -> Result<()> {
        let (rank, size, len) = (self.rank(), self.size(), blocks.len() / self.size());
        for round in 0..size {
            // In each round, the two participants whose ranks add up to it swap their blocks.
            let partner = (round + size - rank) % size;
            let block = partner * len..(partner + 1) * len;
            self.all_gather(&blocks[block.clone()], scratch)?;
            blocks[block.clone()].copy_from_slice(&scratch[block]);
        }
        Ok(())
    }
}

/// The bootstrap of a job with one PE.
#[derive(Clone, Copy, Debug, Default)]
pub struct Solo;

impl Bootstrap for Solo {
    fn rank(&self) -> usize {
        0
    }

    fn size(&self) -> usize {
        1
    }

    fn all_gather(&mut self, mine: &[u8], all: &mut [u8]) -> Result<()> {
        all.copy_from_slice(mine);
        Ok(())
    }
}
