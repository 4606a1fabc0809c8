//! Distributed locks.

use farput_core::{Awaited, Error};

use crate::trial::{CaseResult, Trial};

cases! { "lock":
    try_lock_fails_while_another_holds_it,
    a_timeout_names_the_holder,
    holders_exclude_each_other,
    a_word_that_was_never_zeroed_is_refused,
}

fn try_lock_fails_while_another_holds_it(t: &Trial<'_>) -> CaseResult {
    let word = t.zero::<u64>()?;
    for holder in [0, t.pes - 1] {
        let guard = if t.me == holder { t.ctx.try_lock(word)? } else { None };
        t.expect_eq("try_lock of a free lock", guard.is_some(), t.me == holder);
        t.barrier()?;
        t.expect(t.ctx.try_lock(word)?.is_none(), "try_lock took a lock that was held");
        t.barrier()?;
        drop(guard);
        t.barrier()?;
    }
    Ok(())
}

fn a_timeout_names_the_holder(t: &Trial<'_>) -> CaseResult {
    t.needs_a_peer()?;
    let word = t.zero::<u64>()?;
    let guard = (t.me == 1).then(|| t.ctx.lock(word)).transpose()?;
    t.barrier()?;
    if t.me == 0 {
        let (awaited, after) = (Awaited::Lock { holder: Some(1) }, t.short_deadline());
        let locked = t.ctx.within(after).lock(word).map(drop);
        t.expect_eq("a lock that is held", locked, Err(Error::Timeout { awaited, after }));
    }
    t.barrier()?;
    drop(guard);
    t.barrier()?;
    if t.me == 0 {
        t.expect(t.ctx.try_lock(word)?.is_some(), "a caller that timed out still blocks the lock");
    }
    Ok(())
}

/// Adds to a counter with a get and a put, which only the lock keeps from racing.
fn holders_exclude_each_other(t: &Trial<'_>) -> CaseResult {
    let ctx = t.ctx;
    let (word, counter, turns) = (t.zero::<u64>()?, t.zero::<usize>()?, t.rounds() / 4);
    for _ in 0..turns {
        let guard = ctx.lock(word)?;
        ctx.p(counter, ctx.g(counter, t.pes - 1)? + 1, t.pes - 1)?;
        guard.unlock()?;
    }
    t.barrier()?;
    t.expect_eq("a counter kept under a lock", ctx.g(counter, t.pes - 1)?, turns * t.pes);
    Ok(())
}

fn a_word_that_was_never_zeroed_is_refused(t: &Trial<'_>) -> CaseResult {
    for left_over in [1, 1.0_f64.to_bits(), 1 << 32, u64::MAX] {
        let word = t.filled_with(&[left_over])?.at(0);
        t.barrier()?;
        // One at a time: a caller that arrives while another is being refused may draw a ticket.
        for pe in [0, t.pes - 1] {
            if t.me == pe {
                let outcomes = [t.ctx.lock(word).map(drop), t.ctx.try_lock(word).map(drop)];
                let is_refusal = |outcome| matches!(outcome, Err(Error::LockNotZeroed { .. }));
                t.expect(outcomes.into_iter().all(is_refusal), "a dirty word was taken for a lock");
            }
            t.barrier()?;
        }
    }
    Ok(())
}
