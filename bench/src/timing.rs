//! Timing that holds up on a noisy machine: many short rounds, interleaved, of which the best counts.

use std::time::{Duration, Instant};

use anyhow::Result;
use farput::Context;

use super::Bench;

/// Does an operation so many times.
pub type Trial<'a> = &'a mut dyn FnMut(u64) -> Result<()>;

/// Short enough to fit between two visits of the scheduler, and long enough to hide the clock.
const ROUND_NANOSECONDS: f64 = 1e6;
const ROUNDS: usize = 48;
const QUICK_ROUNDS: usize = 2;
/// On a slow path or a busy machine, no further round starts after this long.
const PATIENCE: Duration = Duration::from_secs(1);

/// One trial's rounds: how many operations each did, and the nanoseconds that one took.
#[derive(Default)]
struct Samples(Vec<(u64, f64)>);

impl Samples {
    /// The next round's count of operations, which grows until a round takes `ROUND_NANOSECONDS`.
    fn next_count(&self) -> u64 {
        let Some(&(last, _)) = self.0.last() else { return 1 };
        ((ROUND_NANOSECONDS / self.best()) as u64).clamp(last, 8 * last)
    }

    /// The best time among the longer rounds. The early rounds are too short to time reliably.
    fn best(&self) -> f64 {
        let longest = self.0.last().map_or(0, |&(count, _)| count);
        let full = self.0.iter().filter(|&&(count, _)| 2 * count >= longest);
        full.map(|&(_, each)| each).fold(f64::INFINITY, f64::min)
    }
}

impl Bench {
    /// The nanoseconds that one operation of each trial takes.
    pub fn best<const N: usize>(&self, trials: [Trial<'_>; N]) -> Result<[f64; N]> {
        self.interleave(trials, Ok)
    }

    /// The same, for trials that all PEs run together. PE 0's clock decides the counts.
    pub fn best_together<const N: usize>(
        &self,
        context: Context<'_>,
        trials: [Trial<'_>; N],
    ) -> Result<[f64; N]> {
        let shared = context.alloc::<u64>(1)?;
        let best = self.interleave(trials, |count| {
            context.write(&shared, &[count])?;
            context.broadcast(&context.team_world(), &shared, &shared, 0)?;
            let count = context.g(shared.at(0), context.pe())?;
            context.barrier_all()?;
            Ok(count)
        })?;
        context.free(shared)?;
        Ok(best)
    }

    /// `agree` gives each round its count, or 0 to end.
    fn interleave<const N: usize>(
        &self,
        mut trials: [Trial<'_>; N],
        mut agree: impl FnMut(u64) -> Result<u64>,
    ) -> Result<[f64; N]> {
        let (mut samples, began) = ([(); N].map(|()| Samples::default()), Instant::now());
        'rounds: for round in 0..if self.quick { QUICK_ROUNDS } else { ROUNDS } {
            let late = round >= QUICK_ROUNDS && began.elapsed() > PATIENCE;
            for (trial, samples) in trials.iter_mut().zip(&mut samples) {
                let count = agree(if late { 0 } else { samples.next_count() })?;
                if count == 0 {
                    break 'rounds;
                }
                let start = Instant::now();
                trial(count)?;
                samples.0.push((count, start.elapsed().as_nanos().max(1) as f64 / count as f64));
            }
        }
        Ok(samples.map(|samples| samples.best()))
    }
}

#[cfg(test)]
mod tests {
    use super::Samples;

    #[test]
    fn counts_grow_to_fill_a_round_and_short_rounds_do_not_count() {
        let mut samples = Samples::default();
        // The first round is implausibly fast, and the third is interrupted.
        for each in [1.0, 120.0, 9000.0, 110.0, 105.0, 100.0, 5000.0] {
            samples.0.push((samples.next_count(), each));
        }
        let counts: Vec<u64> = samples.0.iter().map(|&(count, _)| count).collect();
        assert_eq!(counts, [1, 8, 64, 111, 888, 7104, 10_000]);
        assert_eq!(samples.best(), 100.0);
    }
}
