//! Several contexts on one PE, and several threads.

use farput_core::{Compare, Context, ContextOptions, SignalOp, Slice};

use crate::trial::{CaseResult, Trial, pattern};

cases! { "context":
    every_option_works,
    threads_share_one,
    threads_have_their_own,
    many_are_opened_in_turn,
}

/// Sends a block and a count to the next PE, and checks the previous one's. `words` has two
/// elements.
fn exchange_with_neighbours(
    t: &Trial<'_>,
    ctx: Context<'_>,
    block: Slice<'_, u8>,
    words: Slice<'_, u64>,
) -> CaseResult {
    let seed = |pe: usize| pe + block.offset() as usize % 9973;
    for round in 0..t.rounds() as u64 / 4 {
        t.expect_eq("a counter of one thread's", ctx.fetch_inc(words.at(1), t.next())?, round);
    }
    ctx.put_signal(
        block,
        &pattern(seed(t.me), block.len()),
        words.at(0),
        SignalOp::Set,
        1,
        t.next(),
    )?;
    ctx.wait_until(words.at(0), Compare::Eq, 1)?;
    let mut got = vec![0; block.len()];
    ctx.read(&mut got, block)?;
    t.expect_all("a block", &got, &pattern(seed(t.previous()), block.len()));
    Ok(())
}

/// Allocates the blocks and words for `count` exchanges.
fn buffers_for<'a>(
    t: &Trial<'a>,
    count: usize,
) -> CaseResult<Vec<(Slice<'a, u8>, Slice<'a, u64>)>> {
    (0..count).map(|_| Ok((t.zeros(t.capped_size(1000))?, t.zeros(2)?))).collect()
}

fn every_option_works(t: &Trial<'_>) -> CaseResult {
    for (nth, (block, words)) in buffers_for(t, 3)?.into_iter().enumerate() {
        let mut options = ContextOptions::default();
        [options.private, options.serialized, options.no_store] = [0, 1, 2].map(|set| set == nth);
        t.with_context(options, |ctx| exchange_with_neighbours(t, ctx, block, words))?;
    }
    Ok(())
}

fn threads_share_one(t: &Trial<'_>) -> CaseResult {
    let buffers = buffers_for(t, 3)?;
    t.concurrently(3, |thread| {
        exchange_with_neighbours(t, t.ctx, buffers[thread].0, buffers[thread].1)
    })
}

fn threads_have_their_own(t: &Trial<'_>) -> CaseResult {
    let (buffers, shared) = (buffers_for(t, 3)?, t.zero::<usize>()?);
    t.concurrently(3, |thread| {
        t.with_context(ContextOptions::default(), |ctx| {
            (0..t.rounds()).try_for_each(|_| ctx.inc(shared, 0))?;
            exchange_with_neighbours(t, ctx, buffers[thread].0, buffers[thread].1)
        })
    })?;
    t.barrier()?;
    t.expect_eq("all threads' counter", t.ctx.g(shared, 0)?, 3 * t.rounds() * t.pes);
    Ok(())
}

fn many_are_opened_in_turn(t: &Trial<'_>) -> CaseResult {
    let counter = t.zero::<usize>()?;
    for round in 0..t.rounds() / 2 {
        t.with_context(ContextOptions::default(), |ctx| {
            t.expect_eq("what earlier contexts added", ctx.g(counter, t.next())?, round);
            Ok(ctx.inc(counter, t.next())?)
        })?;
    }
    Ok(())
}
