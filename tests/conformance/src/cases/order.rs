//! Fences, quiets and signals deliver things in the order that they promise.

use farput_core::{Compare, Context, ContextOptions, SignalOp, Slice, Var};

use crate::trial::{CaseResult, Trial, pattern};

cases! { "order":
    fence_orders_a_flag_behind_data,
    fence_orders_writes_to_one_word,
    fence_orders_atomics_and_puts,
    quiet_completes_puts,
    quiet_completes_atomics,
    quiet_covers_every_pe,
    quiet_covers_other_threads,
    a_signal_follows_its_data,
    added_signals_count_every_sender,
    a_scalar_arrives_whole,
}

/// In each round `send` must deliver a block to the next PE and then set its flag to the round's
/// number. The receiver reads the block the moment that it sees the flag.
fn data_then_flag(
    t: &Trial<'_>,
    send: impl Fn(Slice<'_, u8>, &[u8], Var<'_, u64>, u64) -> CaseResult,
) -> CaseResult {
    let len = t.capped_size(4000);
    let (blocks, flags) = (t.zeros::<u8>(len * t.rounds())?, t.zeros::<u64>(t.rounds())?);
    let (mine, theirs) = (pattern(t.me, blocks.len()), pattern(t.previous(), blocks.len()));
    for round in 0..t.rounds() {
        let range = round * len..round * len + [len, 8, len / 8][round % 3];
        let block = blocks.slice(range.clone())?;
        // PEs take turns, so that the receiver is already watching when the flag comes.
        let sends_first = (t.me + round).is_multiple_of(2) || t.me == 0 && t.pes % 2 == 1;
        for sending in [sends_first, !sends_first] {
            if sending {
                send(block, &mine[range.clone()], flags.at(round), round as u64 + 1)?;
            } else {
                let flag = t.ctx.wait_until(flags.at(round), Compare::Ne, 0)?;
                t.expect_all("data behind a flag", &peek(t, block)?, &theirs[range.clone()]);
                t.expect_eq("the flag", flag, round as u64 + 1);
            }
        }
    }
    Ok(())
}

/// Reads this PE's bytes directly. A read through a ring is slow enough to let late data arrive.
fn peek(t: &Trial<'_>, block: Slice<'_, u8>) -> CaseResult<Vec<u8>> {
    let Some(start) = t.ctx.address(block, t.me)? else { return t.read(block) };
    let mut bytes = vec![0; block.len()];
    let destination = std::ptr::NonNull::from(&mut bytes[..]).cast();
    // SAFETY: the block is mapped, and `bytes` is as long.
    unsafe { farput_core::Transfer::Get { destination, len: block.len() }.execute(start) };
    Ok(bytes)
}

/// Starts a put without waiting for its source, and calls `then` while it may be in flight.
fn put_then(
    t: &Trial<'_>,
    block: Slice<'_, u8>,
    data: &[u8],
    then: impl FnOnce() -> farput_core::Result<()>,
) -> CaseResult {
    Ok(t.ctx.batch(|batch| batch.put(block, data, t.next()).and_then(|()| then()))?)
}

fn fence_orders_a_flag_behind_data(t: &Trial<'_>) -> CaseResult {
    data_then_flag(t, |block, data, flag, value| {
        put_then(t, block, data, || t.ctx.fence().and_then(|()| t.ctx.p(flag, value, t.next())))
    })
}

fn fence_orders_writes_to_one_word(t: &Trial<'_>) -> CaseResult {
    let words = t.zeros::<u64>(t.rounds())?;
    t.ctx.batch(|batch| {
        (0..t.rounds()).try_for_each(|round| {
            let write = |nth: usize, value: &'static [u64; 1]| {
                match (round >> nth) % 2 {
                    0 => t.ctx.p(words.at(round), value[0], t.next()),
                    _ => batch.put(words.slice(round..)?, value, t.next()),
                }
                .and_then(|()| t.ctx.fence())
            };
            write(0, &[1]).and(write(1, &[2])).and(write(2, &[3]))
        })
    })?;
    t.barrier()?;
    t.expect_holds("the last of three fenced writes", words, &vec![3; t.rounds()])
}

fn fence_orders_atomics_and_puts(t: &Trial<'_>) -> CaseResult {
    let (wide, narrow) = (t.zeros::<u64>(t.rounds())?, t.zeros::<u32>(t.rounds())?);
    for round in 0..t.rounds() {
        let (ctx, wide, narrow, pe) = (t.ctx, wide.at(round), narrow.at(round), t.next());
        ctx.p(wide, 0x10, pe)?;
        ctx.xor(narrow, 0x10, pe)?;
        ctx.fence()?;
        ctx.add(wide, 0x11, pe)?;
        ctx.p(narrow, 0x21, pe)?;
        ctx.fence()?;
        ctx.xor(wide, 0x03, pe)?;
        ctx.inc(narrow, pe)?;
    }
    t.barrier()?;
    t.expect_holds("p, add and xor, fenced", wide, &vec![0x22; t.rounds()])?;
    t.expect_holds("xor, p and inc, fenced", narrow, &vec![0x22; t.rounds()])
}

/// The flag goes by another context, so that nothing but the quiet can order it.
fn with_flag_context(t: &Trial<'_>, body: impl Fn(Context<'_>) -> CaseResult) -> CaseResult {
    t.with_context(ContextOptions::default(), body)
}

fn quiet_completes_puts(t: &Trial<'_>) -> CaseResult {
    with_flag_context(t, |flag_context| {
        data_then_flag(t, |block, data, flag, value| {
            t.ctx.put(block, data, t.next())?;
            if value % 2 == 0 { t.ctx.quiet() } else { t.ctx.quiet_pe(t.next()) }?;
            Ok(flag_context.p(flag, value, t.next())?)
        })
    })
}

fn quiet_completes_atomics(t: &Trial<'_>) -> CaseResult {
    let (wide, narrow) = (t.zero::<u64>()?, t.zero::<u32>()?);
    with_flag_context(t, |reader| {
        for round in 1..=t.rounds() {
            t.ctx.inc(wide, t.next())?;
            t.ctx.inc(narrow, t.next())?;
            t.ctx.quiet()?;
            let seen = (reader.g(narrow, t.next())?, reader.g(wide, t.next())?);
            t.expect_eq("counters after a quiet", seen, (round as u32, round as u64));
        }
        Ok(())
    })
}

fn quiet_covers_every_pe(t: &Trial<'_>) -> CaseResult {
    let words = t.zeros::<usize>(t.pes)?;
    with_flag_context(t, |reader| {
        for round in 1..=t.rounds().div_ceil(t.pes) + 1 {
            (0..t.pes).try_for_each(|pe| t.ctx.p(words.at(t.me), round, pe))?;
            t.ctx.quiet()?;
            let mut seen = vec![0; t.pes];
            reader.batch(|batch| {
                let mut places = seen.chunks_mut(1).enumerate();
                places.try_for_each(|(pe, place)| batch.get(place, words.slice(t.me..)?, pe))
            })?;
            t.expect_all("each PE's word after a quiet", &seen, &vec![round; t.pes]);
        }
        Ok(())
    })
}

fn quiet_covers_other_threads(t: &Trial<'_>) -> CaseResult {
    let words = t.zeros::<usize>(3 * t.rounds())?;
    t.concurrently(3, |thread| {
        let mut mine = (thread..words.len()).step_by(3);
        Ok(mine.try_for_each(|at| t.ctx.p(words.at(at), at + 1, t.next()))?)
    })?;
    t.ctx.quiet()?;
    with_flag_context(t, |flag_context| Ok(flag_context.sync_all()?))?;
    t.expect_holds("three threads' puts", words, &(1..=words.len()).collect::<Vec<_>>())
}

fn a_signal_follows_its_data(t: &Trial<'_>) -> CaseResult {
    data_then_flag(t, |block, data, flag, value| {
        let op = if value % 2 == 0 { SignalOp::Set } else { SignalOp::Add };
        Ok(if value % 4 < 2 {
            t.ctx.put_signal(block, data, flag, op, value, t.next())
        } else {
            t.ctx.batch(|batch| batch.put_signal(block, data, flag, op, value, t.next()))
        }?)
    })
}

fn added_signals_count_every_sender(t: &Trial<'_>) -> CaseResult {
    let (blocks, signal) = (t.zeros::<u8>(40 * t.pes)?, t.zero::<u64>()?);
    let (all, total) = (pattern(0, blocks.len()), 3 * t.pes as u64);
    let (to, data) = (blocks.slice(40 * t.me..)?, &all[40 * t.me..][..40]);
    (0..t.pes).try_for_each(|pe| t.ctx.put_signal(to, data, signal, SignalOp::Add, 3, pe))?;
    t.ctx.wait_until(signal, Compare::Ge, total)?;
    t.expect_all("all senders' data", &peek(t, blocks)?, &all);
    t.barrier()?;
    t.expect_eq("the signal", t.ctx.signal_fetch(signal)?, total);
    Ok(())
}

fn a_scalar_arrives_whole(t: &Trial<'_>) -> CaseResult {
    let (words, value) = (t.zeros::<u64>(t.rounds())?, 0x0102_0304_0506_0708);
    for round in 0..t.rounds() {
        t.ctx.p(words.at(round), value, t.next())?;
        let first = t.ctx.wait_until(words.at(round), Compare::Ne, 0)?;
        t.expect_eq("the first value seen", first, value);
    }
    Ok(())
}
