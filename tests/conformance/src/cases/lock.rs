//! Distributed locks.

use farput_core::{Awaited, Context, Error};

use crate::trial::{Ran, Stop, Trial, expect_error};

cases! { "lock":
    try_lock_fails_while_another_holds_it,
    a_timeout_names_the_holder,
    holders_exclude_each_other,
    queued_holders_exclude_each_other,
}

fn try_lock_fails_while_another_holds_it(t: &Trial<'_>) -> Ran {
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

fn a_timeout_names_the_holder(t: &Trial<'_>) -> Ran {
    t.needs_pes(2)?;
    let word = t.zero::<u64>()?;
    let guard = (t.me == 1).then(|| t.ctx.lock(word)).transpose()?;
    t.barrier()?;
    if t.me == 0 {
        let holder = Awaited::Lock { holder: Some(1) };
        let lock = t.ctx.within(t.moment()).lock(word);
        expect_error!(t, lock, Error::Timeout { awaited, .. } if awaited == holder);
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
fn count_under_lock(t: &Trial<'_>, ctx: Context<'_>) -> Ran {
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

fn holders_exclude_each_other(t: &Trial<'_>) -> Ran {
    count_under_lock(t, t.ctx)
}

/// Only callers without a deadline stand in line.
fn queued_holders_exclude_each_other(t: &Trial<'_>) -> Ran {
    if !t.all_well {
        return Err(Stop::Skip("it has no deadline, so it could hang after a failed case".into()));
    }
    count_under_lock(t, t.ctx.within(None))
}
