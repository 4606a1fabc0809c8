//! Atomics compute the right values, and lose nothing when PEs contend.
//!
//! The word's own PE always takes part, so that its CPU's atomics contend with the transport's.

use std::any::type_name;
use std::fmt::Debug;

use farput_core::{AtomicInteger, AtomicScalar, Compare, Result, Slice};

use crate::trial::{CaseResult, Trial};

cases! { "atomic":
    fetching_forms_return_the_old_value,
    plain_forms_change_only_their_word,
    compare_swap_compares_the_whole_word,
    floats,
    contended_adds_lose_nothing,
    contended_fetches_are_distinct,
    contended_compare_swaps_have_one_winner,
    the_owner_takes_part,
    different_operations_share_a_word,
    neighbouring_words_are_independent,
    non_blocking_forms,
}

/// An integer type under test. Values are given as 64 bits, and cut to fit.
trait Word: AtomicInteger + Debug {
    fn cut(bits: u64) -> Self {
        bytemuck::pod_read_unaligned(&bits.to_le_bytes()[..size_of::<Self>()])
    }
}
impl<T: AtomicInteger + Debug> Word for T {}

/// Runs a generic function on one signed and one unsigned type, of different widths.
macro_rules! both_widths {
    ($function:ident($trial:expr)) => {
        $function::<i32>($trial).and_then(|()| $function::<u64>($trial))
    };
}

/// `A` and `B` are chosen so that their sum overflows both 32 and 64 bits.
const A: u64 = 0xf0f0_1234_f0f0_9876;
const B: u64 = 0x8cc3_00ff_3cc3_ff0f;
const GUARD: u64 = 0x5555_5555_5555_5555;
/// The results of swap, add, and, or, xor and inc on a word that holds `A`, with the operand `B`.
const RESULTS: [u64; 6] = [B, A.wrapping_add(B), A & B, A | B, A ^ B, A + 1];

/// Puts a guard word before and after each of `values`.
fn between_guards<T: Word>(values: &[u64]) -> Vec<T> {
    values.iter().flat_map(|&value| [GUARD, value, GUARD]).map(T::cut).collect()
}

/// Runs `apply` on six words that hold `A`, and checks that they end as `RESULTS`.
fn on_six_words<T: Word>(
    t: &Trial<'_>,
    apply: impl FnOnce(Slice<'_, T>, T) -> Result<()>,
) -> CaseResult {
    let words = t.filled_with(&between_guards::<T>(&[A; 6]))?;
    t.barrier()?;
    apply(words, T::cut(B))?;
    t.barrier()?;
    let what = format!("swap, add, and, or, xor and inc on every third {}", type_name::<T>());
    t.expect_holds(what, words, &between_guards(&RESULTS))
}

fn fetching_forms_return_the_old_value(t: &Trial<'_>) -> CaseResult {
    fn of<T: Word>(t: &Trial<'_>) -> CaseResult {
        let (ctx, pe) = (t.ctx, t.next());
        on_six_words::<T>(t, |words, b| {
            let old = [
                ctx.fetch(words.at(1), pe)?,
                ctx.swap(words.at(1), b, pe)?,
                ctx.fetch_add(words.at(4), b, pe)?,
                ctx.fetch_and(words.at(7), b, pe)?,
                ctx.fetch_or(words.at(10), b, pe)?,
                ctx.fetch_xor(words.at(13), b, pe)?,
                ctx.fetch_inc(words.at(16), pe)?,
            ];
            t.expect_all("fetch, swap, add, and, or, xor and inc", &old, &[T::cut(A); 7]);
            Ok(())
        })
    }
    both_widths!(of(t))
}

fn plain_forms_change_only_their_word(t: &Trial<'_>) -> CaseResult {
    fn of<T: Word>(t: &Trial<'_>) -> CaseResult {
        let (ctx, pe) = (t.ctx, t.next());
        on_six_words::<T>(t, |words, b| {
            ctx.set(words.at(1), b, pe)?;
            ctx.add(words.at(4), b, pe)?;
            ctx.and(words.at(7), b, pe)?;
            ctx.or(words.at(10), b, pe)?;
            ctx.xor(words.at(13), b, pe)?;
            ctx.inc(words.at(16), pe)
        })
    }
    both_widths!(of(t))
}

fn non_blocking_forms(t: &Trial<'_>) -> CaseResult {
    fn of<T: Word>(t: &Trial<'_>) -> CaseResult {
        let pe = t.next();
        on_six_words::<T>(t, |words, b| {
            let mut old = [T::cut(0); 8];
            let [swap, add, and, or, xor, inc, fetch, compare] = &mut old;
            t.ctx.batch(|batch| {
                batch.swap(swap, words.at(1), b, pe)?;
                batch.fetch_add(add, words.at(4), b, pe)?;
                batch.fetch_and(and, words.at(7), b, pe)?;
                batch.fetch_or(or, words.at(10), b, pe)?;
                batch.fetch_xor(xor, words.at(13), b, pe)?;
                batch.fetch_inc(inc, words.at(16), pe)?;
                batch.fetch(fetch, words.at(0), pe)?;
                batch.compare_swap(compare, words.at(2), b, b, pe)
            })?;
            t.expect_all("old values", &old, &[A, A, A, A, A, A, GUARD, GUARD].map(T::cut));
            Ok(())
        })
    }
    both_widths!(of(t))
}

fn compare_swap_compares_the_whole_word(t: &Trial<'_>) -> CaseResult {
    fn of<T: Word>(t: &Trial<'_>) -> CaseResult {
        let words = t.filled_with(&between_guards::<T>(&[A]))?;
        t.barrier()?;
        let top = 1 << (8 * size_of::<T>() - 1);
        for (expected, value, old) in [(A ^ 1, 1, A), (A ^ top, 2, A), (A, B, A), (A, 3, B)] {
            let got = t.ctx.compare_swap(words.at(1), T::cut(expected), T::cut(value), t.next())?;
            t.expect_eq("compare_swap's old value", got, T::cut(old));
        }
        for (expected, value) in [(B, 4), (B, 5)] {
            t.ctx.compare_set(words.at(1), T::cut(expected), T::cut(value), t.next())?;
            t.ctx.fence()?;
        }
        t.barrier()?;
        t.expect_holds("the word after compare_swap and compare_set", words, &between_guards(&[4]))
    }
    both_widths!(of(t))
}

fn floats(t: &Trial<'_>) -> CaseResult {
    fn of<T: AtomicScalar + Debug + From<f32>>(t: &Trial<'_>) -> CaseResult {
        let (ctx, pe, words) = (t.ctx, t.next(), t.zeros::<T>(2)?);
        ctx.set(words.at(0), T::from(-1.5), pe)?;
        ctx.quiet()?;
        t.expect_eq("swap", ctx.swap(words.at(0), T::from(2.25), pe)?, T::from(-1.5));
        t.expect_eq("fetch_add", ctx.fetch_add(words.at(0), T::from(0.5), pe)?, T::from(2.25));
        t.expect_eq("fetch", ctx.fetch(words.at(0), pe)?, T::from(2.75));
        (0..t.rounds()).try_for_each(|_| ctx.add(words.at(1), T::from(0.25), 0))?;
        t.barrier()?;
        let total = T::from((t.rounds() * t.pes) as f32 / 4.0);
        t.expect_eq("a contended sum", ctx.fetch(words.at(1), 0)?, total);
        Ok(())
    }
    of::<f32>(t)?;
    of::<f64>(t)
}

fn contended_adds_lose_nothing(t: &Trial<'_>) -> CaseResult {
    fn of<T: Word>(t: &Trial<'_>) -> CaseResult {
        let (counter, adds) = (t.zero::<T>()?, 4 * t.rounds());
        t.barrier()?;
        (0..adds).try_for_each(|_| t.ctx.add(counter, T::cut(3), 0))?;
        t.barrier()?;
        t.expect_eq("the sum", t.ctx.g(counter, 0)?, T::cut((3 * adds * t.pes) as u64));
        Ok(())
    }
    both_widths!(of(t))
}

/// Checks that the PEs between them took each of the numbers below their count once.
fn expect_each_taken_once<T: Word>(t: &Trial<'_>, mine: &[T]) -> CaseResult {
    let all = t.zeros::<T>(mine.len() * t.pes)?;
    t.ctx.put(all.slice(t.me * mine.len()..)?, mine, 0)?;
    t.barrier()?;
    if t.me == 0 {
        let mut all = t.read(all)?;
        all.sort_by(|a, b| a.partial_cmp(b).expect("integers are ordered"));
        let want: Vec<T> = (0..all.len() as u64).map(T::cut).collect();
        t.expect_all("the numbers taken, sorted", &all, &want);
    }
    Ok(())
}

fn contended_fetches_are_distinct(t: &Trial<'_>) -> CaseResult {
    fn of<T: Word>(t: &Trial<'_>) -> CaseResult {
        let counter = t.zero::<T>()?;
        let taken = (0..t.rounds()).map(|_| t.ctx.fetch_inc(counter, t.pes - 1));
        expect_each_taken_once(t, &taken.collect::<Result<Vec<T>>>()?)
    }
    both_widths!(of(t))
}

fn contended_compare_swaps_have_one_winner(t: &Trial<'_>) -> CaseResult {
    fn of<T: Word>(t: &Trial<'_>) -> CaseResult {
        let (words, name) = (t.zeros::<T>(t.rounds())?, T::cut(t.me as u64 + 1));
        for round in 0..t.rounds() {
            let (word, home) = (words.at(round), round % t.pes);
            t.ctx.sync_all()?;
            let old = t.ctx.compare_swap(word, T::cut(0), name, home)?;
            t.ctx.sync_all()?;
            let winner = if old == T::cut(0) { name } else { old };
            t.expect_eq("the winner", t.ctx.fetch(word, home)?, winner);
        }
        Ok(())
    }
    both_widths!(of(t))
}

/// The owner's atomics may be far faster than the others', so it goes on until they have finished.
fn the_owner_takes_part(t: &Trial<'_>) -> CaseResult {
    fn of<T: Word>(t: &Trial<'_>) -> CaseResult {
        let (counter, finished, mut own) = (t.zero::<T>()?, t.zero::<usize>()?, 0);
        t.barrier()?;
        if t.me == 0 {
            while own < 64 * t.rounds() && !t.ctx.test(finished, Compare::Eq, t.pes - 1)? {
                t.ctx.fetch_inc(counter, 0)?;
                own += 1;
            }
        } else {
            (0..t.rounds()).try_for_each(|_| t.ctx.fetch_inc(counter, 0).map(drop))?;
            t.ctx.inc(finished, 0)?;
        }
        t.barrier()?;
        if t.me == 0 {
            let total = T::cut((own + (t.pes - 1) * t.rounds()) as u64);
            t.expect_eq("the owner's and the others' sum", t.ctx.g(counter, 0)?, total);
        }
        Ok(())
    }
    both_widths!(of(t))
}

/// A transport may execute some of these itself while the core emulates the others.
fn different_operations_share_a_word(t: &Trial<'_>) -> CaseResult {
    let (word, bit) = (t.zero::<u64>()?, 1 << (32 + t.me % 32));
    t.barrier()?;
    for _ in 0..t.rounds() {
        t.ctx.xor(word, bit, 0)?;
        t.ctx.inc(word, 0)?;
        t.ctx.or(word, 1 << 31, 0)?;
        t.ctx.fetch_xor(word, bit, 0)?;
    }
    t.barrier()?;
    t.expect_eq("the word", t.ctx.fetch(word, 0)?, 1 << 31 | (t.rounds() * t.pes) as u64);
    Ok(())
}

/// An atomic that is widened to 8 bytes would undo the stores beside it.
fn neighbouring_words_are_independent(t: &Trial<'_>) -> CaseResult {
    let pair = t.zeros::<u32>(2)?;
    t.barrier()?;
    for round in 1..=t.rounds() as u32 {
        t.ctx.add(pair.at(0), u32::MAX, t.next())?;
        t.ctx.write(pair.slice(1..)?, &[round])?;
        t.ctx.quiet()?;
        t.expect_eq("the word beside an atomic's", t.ctx.g(pair.at(1), t.me)?, round);
    }
    t.barrier()?;
    t.expect_holds("both words", pair, &[(t.rounds() as u32).wrapping_neg(), t.rounds() as u32])
}
