//! Making teams, and keeping their collectives apart.

use std::num::NonZeroU64;

use farput_core::{Bootstrap, Context, ContextOptions, Error, Reduction, Slice, Team};

use crate::trial::{CaseResult, Trial, expect_error};

cases! { "team":
    strided_splits,
    two_dimensional_splits,
    bad_splits_are_refused_on_every_pe,
    the_shared_team_agrees_on_its_members,
    destroying_one_makes_room_for_another,
    a_pe_can_fill_its_slots_with_any_teams,
    active_sets_take_any_number_of_keys,
    active_sets_with_different_keys_never_meet,
    overlapping_teams_back_to_back,
    overlapping_teams_from_several_threads,
}

/// Checks a team's members, and that a collective on it reaches just those.
fn expect_members(
    t: &Trial<'_>,
    team: &Team<'_>,
    room: Slice<'_, usize>,
    want: &[usize],
) -> CaseResult {
    t.expect_all("the members", &team.pes().collect::<Vec<_>>(), want);
    t.expect_eq("this PE's rank", Some(team.rank()), want.iter().position(|&pe| pe == t.me));
    let (mine, all) = (room.slice(..1)?, room.slice(1..=team.size())?);
    t.ctx.write(mine, &[t.me])?;
    t.ctx.fcollect(team, all, mine)?;
    t.expect_holds("the PEs that took part", all, want)
}

fn strided_splits(t: &Trial<'_>) -> CaseResult {
    let (world, room) = (t.ctx.team_world(), t.zeros(t.pes + 1)?);
    let backwards = t.ctx.split_strided(&world, t.pes - 1, -1, t.pes)?.expect("all are members");
    expect_members(t, &backwards, room, &(0..t.pes).rev().collect::<Vec<_>>())?;
    let want: Vec<usize> = (0..t.pes).rev().step_by(2).collect();
    let team = t.ctx.split_strided(&backwards, 0, 2, want.len())?;
    t.expect_eq("being a member", team.is_some(), want.contains(&t.me));
    let Some(team) = team else { return Ok(()) };
    for pe in 0..=t.pes {
        let rank = want.iter().position(|&member| member == pe);
        t.expect_eq(format_args!("PE {pe}, translated"), world.translate(pe, &team), rank);
    }
    expect_members(t, &team, room, &want)
}

fn two_dimensional_splits(t: &Trial<'_>) -> CaseResult {
    let room = t.zeros(t.pes + 1)?;
    for width in [1, 2, 3, t.pes + 1] {
        let (row, column) = t.ctx.split_2d(&t.ctx.team_world(), width)?;
        let those = |key: &dyn Fn(usize) -> usize| -> Vec<usize> {
            (0..t.pes).filter(|&pe| key(pe) == key(t.me)).collect()
        };
        expect_members(t, &row, room, &those(&|pe| pe / width))?;
        expect_members(t, &column, room, &those(&|pe| pe % width))?;
    }
    Ok(())
}

fn bad_splits_are_refused_on_every_pe(t: &Trial<'_>) -> CaseResult {
    let (ctx, world) = (t.ctx, &t.ctx.team_world());
    expect_error!(t, ctx.split_strided(world, 0, 1, t.pes + 1), Error::BadPe { .. });
    expect_error!(t, ctx.split_strided(world, 0, isize::MAX, usize::MAX), Error::BadPe { .. });
    expect_error!(t, ctx.split_strided(world, 0, 1, 0), Error::Invalid { .. });
    expect_error!(t, ctx.split_strided(world, 0, 0, 2), Error::Invalid { .. });
    expect_error!(t, ctx.split_strided(world, 0, -1, 2), Error::Invalid { .. });
    expect_error!(t, ctx.split_2d(world, 0), Error::Invalid { .. });
    expect_error!(t, world.active_set(0, u32::MAX, 2), Error::BadPe { .. });
    if t.pes > 1 {
        expect_error!(t, ctx.split_strided(world, t.me.min(1), 1, 1), Error::CallMismatch { .. });
    }
    Ok(())
}

fn the_shared_team_agrees_on_its_members(t: &Trial<'_>) -> CaseResult {
    let mapped = |&pe: &usize| pe == t.me || t.ctx.world().mapped_heap(pe).is_some();
    let want: Vec<usize> = (0..t.pes).filter(mapped).collect();
    expect_members(t, &t.ctx.team_shared(), t.zeros(t.pes + 1)?, &want)
}

fn destroying_one_makes_room_for_another(t: &Trial<'_>) -> CaseResult {
    let (world, room, mut teams) = (t.ctx.team_world(), t.zeros(t.pes + 1)?, Vec::new());
    let refusal = loop {
        match t.ctx.split_strided(&world, 0, 1, t.pes) {
            Ok(team) => teams.extend(team),
            Err(error @ Error::Limit { .. }) => break error,
            Err(error) => return Err(error.into()),
        }
    };
    t.expect(refusal.to_string().starts_with("teams: "), refusal);
    // The new team has other members, but reuses the slot with the old team's stale messages.
    if let Some(old) = teams.pop() {
        expect_members(t, &old, room, &(0..t.pes).collect::<Vec<_>>())?;
    }
    let want: Vec<usize> = (0..t.pes).step_by(2).collect();
    let new = t.ctx.split_strided(&world, 0, 2, want.len())?;
    new.map_or(Ok(()), |new| expect_members(t, &new, room, &want))
}

/// Splits off teams of all PEs until there is no room for another.
fn fill_slots<'t>(t: &Trial<'t>) -> farput_core::Result<Vec<Team<'t>>> {
    let mut teams = Vec::new();
    loop {
        match t.ctx.split_strided(&t.ctx.team_world(), 0, 1, t.pes) {
            Ok(team) => teams.extend(team),
            Err(Error::Limit { what: "teams", .. }) => return Ok(teams),
            Err(error) => return Err(error),
        }
    }
}

fn a_pe_can_fill_its_slots_with_any_teams(t: &Trial<'_>) -> CaseResult {
    let (world, room, mut teams) = (t.ctx.team_world(), t.zeros(t.pes + 1)?, fill_slots(t)?);
    let all: Vec<usize> = (0..t.pes).collect();
    teams.iter().take(4).try_for_each(|team| expect_members(t, team, room, &all))?;
    // Even and odd PEs free different slots, so no slot is free on both.
    teams.drain(t.me % 2 * 2..t.me % 2 * 2 + 2).for_each(drop);
    let team = t.ctx.split_strided(&world, 0, 1, t.pes)?.expect("all are members");
    expect_members(t, &team, room, &all)?;
    let mut gathered = vec![0; t.pes];
    t.ctx.bootstrap(&team).all_gather(&[t.me as u8], &mut gathered)?;
    t.expect_all("the ranks", &gathered, &all.iter().map(|&pe| pe as u8).collect::<Vec<_>>());
    let child = t.ctx.split_strided(&team, t.pes - 1, -1, t.pes)?.expect("all are members");
    expect_members(t, &child, room, &(0..t.pes).rev().collect::<Vec<_>>())?;
    expect_error!(t, t.ctx.split_strided(&world, t.pes - 1, 1, 1), Error::Limit { .. });
    Ok(())
}

fn key(number: usize) -> NonZeroU64 {
    NonZeroU64::MIN.saturating_add(number as u64)
}

/// There are more keys than a pair of PEs has lanes, so lanes are rebound.
fn active_sets_take_any_number_of_keys(t: &Trial<'_>) -> CaseResult {
    let (world, word) = (t.ctx.team_world(), t.zeros(1)?);
    for round in 0..40 {
        let log_stride = round as u32 % 2;
        if t.me.is_multiple_of(1 << log_stride) {
            let size = t.pes.div_ceil(1 << log_stride);
            let set = world.keyed_active_set(0, log_stride, size, key(round % 37))?;
            sum(t, t.ctx, &set, word, round)?;
        }
    }
    let set = world.keyed_active_set(0, 0, t.pes, key(0))?;
    expect_error!(t, world.keyed_active_set(0, 0, t.pes, key(0)), Error::Invalid { .. });
    expect_error!(t, t.ctx.split_2d(&set, 1), Error::Invalid { .. });
    Ok(())
}

fn active_sets_with_different_keys_never_meet(t: &Trial<'_>) -> CaseResult {
    let (world, words) = (t.ctx.team_world(), t.zeros(3)?);
    t.concurrently(3, |thread| {
        (0..t.rounds() / 4).try_for_each(|round| {
            let set = world.keyed_active_set(0, 0, t.pes, key(3 * (round % 14) + thread))?;
            sum(t, t.ctx, &set, words.slice(thread..=thread)?, 3 * round + thread)
        })
    })
}

/// One sum that differs with the round and with the team's members.
fn sum(
    t: &Trial<'_>,
    ctx: Context<'_>,
    team: &Team<'_>,
    word: Slice<'_, usize>,
    round: usize,
) -> CaseResult {
    let share = |pe: usize| (pe + 1) * (round + 1);
    ctx.write(word, &[share(t.me)])?;
    ctx.reduce(team, word, word, Reduction::Sum)?;
    t.expect_eq("a team's sum", ctx.g(word.at(0), t.me)?, team.pes().map(share).sum());
    Ok(())
}

fn overlapping_teams_back_to_back(t: &Trial<'_>) -> CaseResult {
    let (world, word) = (t.ctx.team_world(), t.zeros(1)?);
    let (row, column) = t.ctx.split_2d(&world, 2)?;
    let evens = world.active_set(0, 1, t.pes.div_ceil(2)).ok();
    let upper = world.active_set(t.pes / 2, 0, t.pes.div_ceil(2)).ok();
    let teams = [Some(&row), evens.as_ref(), upper.as_ref(), Some(&world), Some(&column)];
    for round in 0..t.rounds() / 4 {
        teams.into_iter().flatten().try_for_each(|team| sum(t, t.ctx, team, word, round))?;
    }
    Ok(())
}

fn overlapping_teams_from_several_threads(t: &Trial<'_>) -> CaseResult {
    let (world, words) = (t.ctx.team_world(), t.zeros(3)?);
    let (row, column) = t.ctx.split_2d(&world, 2)?;
    t.concurrently(3, |thread| {
        let (team, word) = ([&world, &row, &column][thread], words.slice(thread..=thread)?);
        let sums = |ctx: Context<'_>| {
            (0..t.rounds() / 2).try_for_each(|round| sum(t, ctx, team, word, round))
        };
        if thread == 0 { t.with_context(ContextOptions::default(), sums) } else { sums(t.ctx) }
    })
}
