//! Teams. `farput_team` is the library's own `Team`.

use std::ffi::c_int;

use farput::Team;

use super::arguments::{cleared, close, given, natural, or_none};
use super::error::{Status, call};
use super::job::JobHandle;
use crate::handle::{Handled, Kind};
use crate::{Handle, Out};

// SAFETY: no other type has this kind.
unsafe impl Handled for Team<'static> {
    const KIND: Kind = Kind::Team;
}

#[unsafe(no_mangle)]
extern "C" fn farput_team_world(job: Handle<JobHandle>) -> Handle<Team<'static>> {
    job.get().map_or(Handle::NULL, |job| job.world.handle())
}

#[unsafe(no_mangle)]
extern "C" fn farput_team_shared(job: Handle<JobHandle>) -> Handle<Team<'static>> {
    job.get().map_or(Handle::NULL, |job| job.shared.handle())
}

#[unsafe(no_mangle)]
extern "C" fn farput_team_split(
    job: Handle<JobHandle>,
    parent: Handle<Team<'static>>,
    start: c_int,
    stride: c_int,
    size: c_int,
    team: Out<Handle<Team<'static>>>,
) -> Status {
    call("farput_team_split", || {
        let arguments = cleared(team, "team")
            .and_then(|team| Ok((team, natural(start, "start")?, natural(size, "size")?)));
        let (job, parent) = (given(job, "job")?, given(parent, "parent")?);
        let (team, start, size) = job.default.together(parent, arguments)?;
        if let Some(new) =
            job.default.context.split_strided(parent, start, stride as isize, size)?
        {
            *team = job.teams.add(new)?;
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn farput_team_free(job: Handle<JobHandle>, team: Handle<Team<'static>>) -> Status {
    call("farput_team_free", || close(&given(job, "job")?.teams, team, "team").map(drop))
}

#[unsafe(no_mangle)]
extern "C" fn farput_team_rank(team: Handle<Team<'static>>) -> c_int {
    or_none(team.get().map(Team::rank))
}

#[unsafe(no_mangle)]
extern "C" fn farput_team_size(team: Handle<Team<'static>>) -> c_int {
    or_none(team.get().map(Team::size))
}

#[unsafe(no_mangle)]
extern "C" fn farput_team_pe(team: Handle<Team<'static>>, rank: c_int) -> c_int {
    or_none(team.get().and_then(|team| team.pe(rank.try_into().ok()?).ok()))
}
