//! The calls on teams. A team's handle is the same on the host and in kernels.

use std::ffi::c_int;
use std::sync::Arc;

use farput::{Error, Result, Team};

use super::library::Library;
use super::lifecycle::running;
use super::split::{TeamState, WORLD, split_each};
use super::stage::Stage;
use crate::shmem::call::Call;
use crate::{Out, locked};

const INVALID: c_int = -1;
const NODE: c_int = 2;
const LAST_PREDEFINED: c_int = 3;

impl Library {
    pub fn team(&self, call: Call, handle: c_int) -> Arc<TeamState> {
        let found = locked(&self.teams).get(&handle).cloned();
        found.unwrap_or_else(|| match handle {
            INVALID => call.fail("the team is NVSHMEM_TEAM_INVALID, which a split gives to the PEs it leaves out"),
            _ => call.fail(format_args!("team {handle} has been destroyed, or is not one that farput predefines or a split gave")),
        })
    }
}

/// Runs `look` on a team's members and this PE's number. The world and the node need no GPU yet,
/// since programs choose theirs by their rank on the node.
fn with_members<T>(
    call: Call,
    handle: c_int,
    look: impl FnOnce(&[usize], usize) -> Option<T>,
) -> Option<T> {
    let stage = Stage::require(call);
    let context = stage.job().context();
    match (&stage, handle) {
        (_, INVALID) => None,
        (Stage::Met(_), WORLD) => look(&Vec::from_iter(context.team_world().pes()), context.pe()),
        (Stage::Met(_), NODE) => look(&Vec::from_iter(context.team_shared().pes()), context.pe()),
        _ => look(&running(call).team(call, handle).members, context.pe()),
    }
}

fn or_minus_one(number: Option<usize>) -> c_int {
    number.map_or(-1, |number| number as c_int)
}

#[unsafe(no_mangle)]
extern "C" fn farputi_nvshmem_team_my_pe(call: Call, team: c_int) -> c_int {
    if team == WORLD {
        return Stage::require(call).job().context().pe() as c_int;
    }
    or_minus_one(with_members(call, team, |members, me| members.iter().position(|&pe| pe == me)))
}

#[unsafe(no_mangle)]
extern "C" fn farputi_nvshmem_team_n_pes(call: Call, team: c_int) -> c_int {
    or_minus_one(with_members(call, team, |members, _| Some(members.len())))
}

#[unsafe(no_mangle)]
extern "C" fn farputi_nvshmem_team_translate(
    call: Call,
    from: c_int,
    rank: c_int,
    to: c_int,
) -> c_int {
    let pe = with_members(call, from, |members, _| members.get(rank as usize).copied());
    or_minus_one(with_members(call, to, |members, _| {
        members.iter().position(|&other| Some(other) == pe)
    }))
}

#[unsafe(no_mangle)]
extern "C" fn farputi_nvshmem_team_contexts(call: Call, team: c_int) -> c_int {
    running(call).team(call, team).contexts
}

/// Gives a new team to kernels and to the program, and returns its handle.
fn keep(library: &Library, team: Option<Team<'_>>, contexts: c_int) -> Result<c_int> {
    let Some(team) = team else { return Ok(INVALID) };
    let (handle, members) = (library.runtime().add_team(&team)?, team.pes().collect());
    let team = Some(library.job.own_team(team)?);
    locked(&library.teams).insert(handle, Arc::new(TeamState { members, team, contexts }));
    Ok(handle)
}

/// Runs a split, and gives the program its teams. If the arguments or a limit keep it from being
/// made, this says why and returns false. Any other error ends the job.
fn split<const N: usize>(
    call: Call,
    parent: c_int,
    teams: [Out<c_int>; N],
    make: impl FnOnce(&Library, &Team<'_>) -> Result<[c_int; N]>,
) -> bool {
    teams.into_iter().for_each(|team| call.give(team, INVALID));
    if parent == INVALID {
        return false;
    }
    let library = running(call);
    let state = library.team(call, parent);
    match make(&library, state.for_collectives(call)) {
        Err(error @ (Error::BadPe { .. } | Error::Invalid { .. } | Error::Limit { .. })) => {
            call.say(format_args!("fails: {error}"));
            false
        }
        made => {
            teams.into_iter().zip(call.check(made)).for_each(|(team, made)| call.give(team, made));
            true
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn farputi_nvshmem_split_strided(
    call: Call,
    parent: c_int,
    start: c_int,
    stride: c_int,
    size: c_int,
    contexts: c_int,
    team: Out<c_int>,
) -> bool {
    split(call, parent, [team], |library, parent| {
        let made =
            split_each(library.context(), parent, [start, stride, size].map(|n| n as isize))?;
        Ok([keep(library, made, contexts)?])
    })
}

#[unsafe(no_mangle)]
extern "C" fn farputi_nvshmem_split_2d(
    call: Call,
    parent: c_int,
    width: c_int,
    contexts: &[c_int; 2],
    row: Out<c_int>,
    column: Out<c_int>,
) -> bool {
    split(call, parent, [row, column], |library, parent| {
        let (row, column) = library.context().split_2d(parent, width.max(0) as usize)?;
        // Both are tried, so that no member of the column is left waiting for this one.
        let [row, column] =
            [keep(library, Some(row), contexts[0]), keep(library, Some(column), contexts[1])];
        if let (Ok(&made), Err(_)) | (Err(_), Ok(&made)) = (row.as_ref(), column.as_ref()) {
            farputi_nvshmem_team_destroy(call, made);
        }
        Ok([row?, column?])
    })
}

#[unsafe(no_mangle)]
extern "C" fn farputi_nvshmem_team_destroy(call: Call, handle: c_int) {
    match handle {
        INVALID => {}
        WORLD..=LAST_PREDEFINED => call.fail("a predefined team cannot be destroyed"),
        _ => {
            let library = running(call);
            call.check(
                library.runtime().remove_team(library.team(call, handle).for_collectives(call)),
            );
            locked(&library.teams).remove(&handle);
        }
    }
}
