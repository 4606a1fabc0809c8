//! Distributed locks.

use farput_core::{Awaited, Context, ContextOptions, Error, Var};

use crate::trial::{Ran, Stop, Trial};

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
    t.needs_a_peer()?;
    let word = t.zero::<u64>()?;
    let guard = (t.me == 1).then(|| t.ctx.lock(word)).transpose()?;
    t.barrier()?;
    if t.me == 0 {
        t.expect_eq(
            "what was awaited",
            time_out(t, word)?,
            Some(Awaited::Lock { holder: Some(1) }),
        );
    }
    t.barrier()?;
    drop(guard);
    t.barrier()?;
    if t.me == 0 {
        t.expect(t.ctx.try_lock(word)?.is_some(), "a caller that timed out still blocks the lock");
    }
    Ok(())
}

/// What a call of `lock` with a short deadline timed out on. If a single round trip takes longer,
/// that stops its context, so it is tried again with another and more time.
fn time_out(t: &Trial<'_>, word: Var<'_, u64>) -> Ran<Option<Awaited>> {
    let (mut patience, mut locked) = (t.moment(), Ok(()));
    loop {
        t.fixture.with_context(ContextOptions::default(), &mut |ctx| {
            locked = ctx.within(patience).lock(word).map(drop);
        })?;
        match locked {
            Err(Error::Timeout { awaited: lock @ Awaited::Lock { .. }, .. }) => {
                return Ok(Some(lock));
            }
            Err(Error::Timeout { .. }) if patience < t.deadline => patience *= 2,
            other => return Ok(other.map(|()| None)?),
        }
    }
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
