//! Small data that members pass on for each other, so that each sends O(log n) messages.

use super::exchange::rounds_for;
use super::payload::Payload;
use super::{Arrays, Fold, Run};
use crate::Result;

/// How a relayed all-to-all is divided into passes.
///
/// A block that must go `k` ranks up moves in the rounds whose distances are the bits of `k`, as in
/// Bruck's algorithm. Each round has its own part of the scratch. If not all blocks fit there, they
/// go in several passes. A pass takes values of `k` together with their complements, so that half
/// of its blocks move in each round.
#[derive(Clone, Copy, Debug)]
pub(super) struct Passes {
    block: usize,
    rounds: u32,
    /// How many blocks move in one round.
    moving: usize,
}

impl Passes {
    /// Larger blocks are better sent directly, since relaying copies a block in half of the rounds.
    const LARGEST_BLOCK: usize = 256;

    fn count(&self) -> usize {
        (1_usize << (self.rounds - 1)).div_ceil(self.moving)
    }

    /// The distances, in ranks, that the blocks of a pass must travel.
    fn distances(&self, pass: usize, size: usize) -> impl Iterator<Item = usize> + use<> {
        let (first, all_bits) = (pass * self.moving, (1 << self.rounds) - 1);
        let lower = first..(first + self.moving).min(1 << (self.rounds - 1));
        lower.flat_map(move |k| [k, all_bits - k]).filter(move |&k| k < size)
    }
}

impl Run<'_> {
    /// How to relay a block of `block` bytes to each member, if that saves messages.
    pub(super) fn plan_relay(&self, block: usize) -> Option<Passes> {
        if !self.team.is_wide() || !(1..=Passes::LARGEST_BLOCK).contains(&block) {
            return None;
        }
        let (size, rounds) = (self.team.size(), rounds_for(self.team.size()));
        let moving = self.world.control.scratch / rounds as usize / block;
        let passes = Passes { block, rounds, moving: moving.min(1 << (rounds - 1)) };
        (moving > 0 && passes.count() * (rounds as usize) < size).then_some(passes)
    }

    /// Runs a relayed all-to-all. `load(rank, at)` copies the block for `rank` to `at`, and
    /// `deliver(rank, at)` takes the block from `rank` out of `at`. Returns false, having done
    /// nothing, if there is no scratch.
    ///
    /// It uses the work area up to twice the size of the scratch.
    pub(super) async fn relay_all_to_all(
        &self,
        passes: Passes,
        load: impl AsyncFn(usize, u64) -> Result<()>,
        deliver: impl AsyncFn(usize, u64) -> Result<()>,
    ) -> Result<bool> {
        let (Passes { block, rounds, moving }, me, size) =
            (passes, self.team.rank(), self.team.size());
        let nth = |start: u64, nth: usize| start + (nth * block) as u64;
        // Skips the start of the work area, whose first word is overwritten when a message needs a
        // new lane. A wide team has at least four rounds, so the held blocks take at most half a
        // scratch.
        let held = self.area.work + self.world.control.scratch as u64 / 2;
        let packed = nth(held, 2 * moving);
        for pass in 0..passes.count() {
            let Some(scratch) = self.flat_scratch_for(0).await? else { return Ok(false) };
            let blocks = || passes.distances(pass, size).zip((0..).map(|index| nth(held, index)));
            let mut loaded = Ok(());
            for (distance, at) in blocks() {
                loaded = loaded.and(load((me + distance) % size, at).await);
            }
            let exchange = self.open(loaded.err().as_ref(), Fold::Max, 0, Payload::None);
            let mut exchange = exchange.flat().into_scratch(scratch);
            for round in 0..rounds {
                let place = round as usize * moving;
                let movers = || {
                    let movers = blocks().filter(move |(distance, _)| distance >> round & 1 == 1);
                    movers.map(|(_, at)| at).zip(place..)
                };
                movers().for_each(|(at, index)| self.copy_control(at, nth(packed, index), block));
                let (from, len) = (nth(packed, place), movers().count() * block);
                exchange.payload = Payload::Piece { from, len, place: place * block };
                self.advance(&mut exchange, round + 1).await?;
                movers().for_each(|(at, index)| self.copy_control(nth(scratch, index), at, block));
            }
            loaded.and(self.verdict(&exchange)).and(self.release_buffers().await)?;
            for (distance, at) in blocks() {
                deliver((me + size - distance) % size, at).await?;
            }
        }
        Ok(true)
    }

    /// [Relays](Self::relay_all_to_all) blocks of `count` elements. The `strides` are those of the
    /// destination and of the source.
    pub(super) async fn relay_strided(
        &self,
        passes: Passes,
        Arrays { to, from, unit }: Arrays,
        strides: [usize; 2],
        count: usize,
    ) -> Result<bool> {
        let run_len = if strides == [1, 1] { count } else { 1 };
        let runs = |rank: usize, stride: usize| {
            let firsts = (0..count).step_by(run_len);
            firsts.map(move |nth| {
                (((rank * count + nth) * stride * unit) as u64, (nth * unit) as u64)
            })
        };
        let load = async |rank, at: u64| {
            for (in_array, in_block) in runs(rank, strides[1]) {
                self.copy_locally(from.offset + in_array, at + in_block, run_len * unit).await?;
            }
            Ok(())
        };
        let deliver = async |rank, at: u64| {
            for (in_array, in_block) in runs(rank, strides[0]) {
                self.copy_locally(at + in_block, to.offset + in_array, run_len * unit).await?;
            }
            Ok(())
        };
        self.relay_all_to_all(passes, load, deliver).await
    }

    /// A collect of `total` bytes, in which this member's block ends at `end`.
    ///
    /// The scratch has room for two copies of the result. A member puts its block into the second
    /// copy, and each round doubles the run of blocks that ends with its own. Blocks of higher
    /// ranks wrap around into the first copy, so a run is always contiguous.
    pub(super) async fn relay_collect(
        &self,
        Arrays { to, from, .. }: Arrays,
        scratch: u64,
        (end, total): (usize, usize),
    ) -> Result<()> {
        let (me, size) = (self.team.rank(), self.team.size());
        let at = |position: usize| scratch + position as u64;
        let loaded = self.copy_locally(from.offset, at(total + end - from.len), from.len).await;
        let exchange = self.open(loaded.err().as_ref(), Fold::Sum, from.len as u64, Payload::None);
        let mut exchange = exchange.flat().into_scratch(scratch);
        for round in 0..rounds_for(size) {
            let start = total + end - (exchange.number() as usize).min(total);
            let shift = if me + (1 << round) >= size { total } else { 0 };
            let start = start.max(shift);
            let (len, place) = (total + end - start, start - shift);
            exchange.payload = Payload::Piece { from: at(start), len, place };
            self.advance(&mut exchange, round + 1).await?;
        }
        loaded.and(self.verdict(&exchange)).and(self.release_buffers().await)?;
        self.copy_locally(at(total), to.offset, end).await?;
        self.copy_locally(at(end), to.offset + end as u64, total - end).await
    }
}
