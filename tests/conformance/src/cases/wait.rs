//! Waits and tests on a PE's own variables.

use std::collections::BTreeSet;

use farput_core::{Awaited, Compare, Condition, Error};

use crate::trial::{CaseResult, Trial, expect_error};

cases! { "wait":
    comparisons_use_the_variables_type,
    a_wait_ends_when_a_peer_writes,
    sets_wait_for_their_members,
    vectors_compare_each_with_its_own_value,
    empty_sets_return_at_once,
    any_is_fair,
    short_lists_are_refused,
    a_timeout_names_the_variable,
}

fn comparisons_use_the_variables_type(t: &Trial<'_>) -> CaseResult {
    use Compare::{Eq, Ge, Gt, Le, Lt, Ne};
    let (signed, unsigned) = (t.filled_with(&[-1_i16])?.at(0), t.filled_with(&[u64::MAX])?.at(0));
    let float = t.filled_with(&[-0.0_f32])?.at(0);
    for (value, holding) in [(-2, [Ne, Gt, Ge]), (-1, [Eq, Ge, Le]), (1, [Ne, Lt, Le])] {
        for compare in [Eq, Ne, Gt, Ge, Lt, Le] {
            let holds = t.ctx.test(signed, compare, value)?;
            t.expect_eq(format_args!("-1 {compare:?} {value}"), holds, holding.contains(&compare));
        }
    }
    t.expect(t.ctx.test(unsigned, Gt, 1)?, "an unsigned variable was compared as signed");
    t.expect(t.ctx.test(float, Eq, 0.0)?, "a float was compared by its bits");
    Ok(())
}

fn a_wait_ends_when_a_peer_writes(t: &Trial<'_>) -> CaseResult {
    let (token, laps) = (t.zero::<usize>()?, t.rounds().div_ceil(t.pes));
    for turn in (t.me..laps * t.pes).step_by(t.pes) {
        t.expect_eq("the token", t.ctx.wait_until(token, Compare::Ge, turn)?, turn);
        t.ctx.p(token, turn + 1, t.next())?;
    }
    Ok(())
}

fn sets_wait_for_their_members(t: &Trial<'_>) -> CaseResult {
    let (ctx, flags, mut found) = (t.ctx, t.filled_with(&[0_i32, 0, 1, 0, 0])?, [9; 5]);
    // One variable that is left out satisfies the condition, and another never will.
    let set = Condition::new(flags, Compare::Eq, 1).excluding(&[0, 0, 1, -7, 0]);
    let tested = (ctx.test_all(set)?, ctx.test_any(set)?, ctx.test_some(set, &mut found)?);
    t.expect_eq("test_all, test_any and test_some before any put", tested, (false, None, 0));
    t.barrier()?;
    ctx.p(flags.at(4), 1, t.next())?;
    t.expect_eq("wait_until_any", ctx.wait_until_any(set)?, Some(4));
    t.expect_eq(
        "test_any and test_all",
        (ctx.test_any(set)?, ctx.test_all(set)?),
        (Some(4), false),
    );
    t.barrier()?;
    ctx.p(flags.at(1), 1, t.next())?;
    let count = ctx.wait_until_some(set.excluding(&[0, 0, 1, 1, 1]), &mut found)?;
    t.expect_eq("wait_until_some", &found[..count], &[1]);
    let count = ctx.test_some(set, &mut found)?;
    found[..count].sort_unstable();
    t.expect_eq("test_some", &found[..count], &[1, 4]);
    t.barrier()?;
    ctx.p(flags.at(0), 1, t.next())?;
    ctx.wait_until_all(set)?;
    t.expect(ctx.test_all(set)?, "wait_until_all returned early");
    Ok(())
}

fn vectors_compare_each_with_its_own_value(t: &Trial<'_>) -> CaseResult {
    let (ctx, flags, mut found) = (t.ctx, t.zeros::<u32>(3)?, [9; 3]);
    let set = Condition::vector(flags, Compare::Ge, &[30, 20, 10]);
    ctx.put(flags, &[15, 15, 15], t.next())?;
    t.expect_eq("wait_until_any", ctx.wait_until_any(set)?, Some(2));
    t.barrier()?;
    ctx.p(flags.at(1), 20, t.next())?;
    let count = ctx.wait_until_some(set.excluding(&[0, 0, 1]), &mut found)?;
    t.expect_eq("wait_until_some", &found[..count], &[1]);
    t.expect_eq(
        "test_all and test_some",
        (ctx.test_all(set)?, ctx.test_some(set, &mut found)?),
        (false, 2),
    );
    t.barrier()?;
    ctx.p(flags.at(0), 30, t.next())?;
    ctx.wait_until_all(set)?;
    t.expect_holds("after wait_until_all", flags, &[30, 20, 15])
}

fn empty_sets_return_at_once(t: &Trial<'_>) -> CaseResult {
    let (ctx, flags, mut found) = (t.ctx, t.zeros::<u8>(2)?, [9; 2]);
    let none = Condition::new(flags.slice(..0)?, Compare::Eq, 1);
    for set in [none, Condition::vector(flags, Compare::Eq, &[0, 1]).excluding(&[1, 2])] {
        ctx.wait_until_all(set)?;
        let waited = (ctx.wait_until_any(set)?, ctx.wait_until_some(set, &mut found)?);
        let tested = (ctx.test_all(set)?, ctx.test_any(set)?, ctx.test_some(set, &mut found)?);
        t.expect_eq("an empty set", (waited, tested, found), ((None, 0), (true, None, 0), [9; 2]));
    }
    Ok(())
}

/// Two callers alternate. If each search merely started one place further on, each caller would only
/// ever get half of the variables.
fn any_is_fair(t: &Trial<'_>) -> CaseResult {
    let set = Condition::new(t.filled_with(&[1_u8, 1, 0, 1, 1, 1, 0, 1])?, Compare::Eq, 1);
    let (mut waited, mut tested) = (BTreeSet::new(), BTreeSet::new());
    for _ in 0..64 {
        waited.extend(t.ctx.wait_until_any(set)?);
        tested.extend(t.ctx.test_any(set)?);
    }
    let all = BTreeSet::from([0, 1, 3, 4, 5, 7]);
    t.expect_eq("the indices that wait_until_any and test_any gave", [&waited, &tested], [&all; 2]);
    Ok(())
}

fn short_lists_are_refused(t: &Trial<'_>) -> CaseResult {
    let (ctx, flags) = (t.ctx, t.zeros::<u8>(3)?);
    let (set, vector) =
        (Condition::new(flags, Compare::Eq, 0), Condition::vector(flags, Compare::Eq, &[0; 2]));
    expect_error!(t, ctx.wait_until_all(vector), Error::OutOfBounds { need: 3, len: 2 });
    expect_error!(t, ctx.test_any(set.excluding(&[0])), Error::OutOfBounds { need: 3, len: 1 });
    expect_error!(t, ctx.wait_until_some(set, &mut [0; 2]), Error::OutOfBounds { need: 3, len: 2 });
    Ok(())
}

fn a_timeout_names_the_variable(t: &Trial<'_>) -> CaseResult {
    let flags = t.zeros::<u64>(2)?;
    let variable = Awaited::Variable { offset: flags.offset() + 8 };
    let wait = t.ctx.within(t.short_deadline()).wait_until(flags.at(1), Compare::Eq, 1);
    expect_error!(t, wait, Error::Timeout { awaited, .. } if awaited == variable);
    Ok(())
}
