//! Teams. `farput_team` is the library's own `Team`.

use std::ffi::c_int;

use farput::Team;

use super::arguments::{cleared, given, natural, or_none};
use super::error::{Status, call};
use super::job::JobHandle;
use crate::Out;

#[unsafe(no_mangle)]
extern "C" fn farput_team_world(job: Option<&JobHandle>) -> Option<&Team<'static>> {
    job.map(|job| &job.world)
}

#[unsafe(no_mangle)]
extern "C" fn farput_team_shared(job: Option<&JobHandle>) -> Option<&Team<'static>> {
    job.map(|job| &job.shared)
}

#[unsafe(no_mangle)]
extern "C" fn farput_team_split(
    job: Option<&JobHandle>,
    parent: Option<&Team<'static>>,
    start: c_int,
    stride: c_int,
    size: c_int,
    team: Out<*const Team<'static>>,
) -> Status {
    call("farput_team_split", || {
        let arguments = cleared(team, "team")
            .and_then(|team| Ok((team, natural(start, "start")?, natural(size, "size")?)));
        let (job, parent) = (given(job, "job")?, given(parent, "parent")?);
        let (team, start, size) = job.default.together(parent, arguments)?;
        if let Some(new) =
            job.default.context.split_strided(parent, start, stride as isize, size)?
        {
            *team = job.teams.add(new);
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn farput_team_free(job: Option<&JobHandle>, team: *const Team<'static>) -> Status {
    call("farput_team_free", || given(job, "job")?.teams.remove(team, "team").map(drop))
}

#[unsafe(no_mangle)]
extern "C" fn farput_team_rank(team: Option<&Team<'_>>) -> c_int {
    or_none(team.map(Team::rank))
}

#[unsafe(no_mangle)]
extern "C" fn farput_team_size(team: Option<&Team<'_>>) -> c_int {
    or_none(team.map(Team::size))
}

#[unsafe(no_mangle)]
extern "C" fn farput_team_pe(team: Option<&Team<'_>>, rank: c_int) -> c_int {
    or_none(team.and_then(|team| team.pe(rank.try_into().ok()?).ok()))
}
