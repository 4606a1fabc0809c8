//! Teams.

use std::ffi::c_int;
use std::sync::Arc;

use super::arguments::{cleared, close, non_negative, or_minus_one, required};
use super::error::Result;
use super::export::c_functions;
use super::handles::{Job, Team};
use crate::{Handle, Out};

c_functions!(
    fn farput_team_world(job: Handle<Job>) -> Handle<Team> {
        job.get().map_or(Handle::NULL, |job| job.world.handle())
    }

    fn farput_team_shared(job: Handle<Job>) -> Handle<Team> {
        job.get().map_or(Handle::NULL, |job| job.shared.handle())
    }

    fn farput_team_split(
        job: Handle<Job>,
        parent: Handle<Team>,
        start: c_int,
        stride: c_int,
        size: c_int,
        team: Out<Handle<Team>>,
    ) -> Result<()> {
        let arguments = cleared(team, "team").and_then(|team| {
            Ok((team, non_negative(start, "start")?, non_negative(size, "size")?))
        });
        let (job, parent) = (required(&job, "job")?, required(&parent, "parent")?.get());
        let (team, start, size) = job.host().fail_together(parent, arguments)?;
        if let Some(new) = job.job.context().split_strided(parent, start, stride as isize, size)? {
            *team = job.teams.add(Arc::new(job.job.own_team(new)?))?;
        }
        Ok(())
    }

    fn farput_team_free(job: Handle<Job>, team: Handle<Team>) -> Result<()> {
        close(&required(&job, "job")?.teams, team, "team").map(drop)
    }

    fn farput_team_rank(team: Handle<Team>) -> c_int {
        or_minus_one(team.get().map(|team| team.get().rank()))
    }

    fn farput_team_size(team: Handle<Team>) -> c_int {
        or_minus_one(team.get().map(|team| team.get().size()))
    }

    fn farput_team_pe(team: Handle<Team>, rank: c_int) -> c_int {
        or_minus_one(team.get().and_then(|team| team.get().pe(rank.try_into().ok()?).ok()))
    }
);
