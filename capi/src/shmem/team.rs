//! Teams.

use std::ffi::{c_int, c_long};

use farput::{CoreError, Team};
use farput_os::sanitizer::Ordered;

use super::call::{Call, OTHER_HEADER};
use super::open::{CONTEXTS, Config, TEAMS, TeamHandle, TeamState};
use super::state;
use crate::{Handle, Out};

/// `SHMEM_TEAM_NUM_CONTEXTS`.
const NUM_CONTEXTS: c_long = 1;

impl Call {
    #[inline]
    fn team_state(self, handle: TeamHandle) -> Option<&'static TeamState> {
        let library = self.library();
        if handle == Handle::FIRST {
            Some(&library.world)
        } else if handle == Handle::SECOND {
            Some(&library.shared)
        } else if handle == Handle::NULL {
            None
        } else {
            let unknown = "the team has been destroyed, or is not one that a split gave";
            Some(
                handle
                    .until_closed()
                    .unwrap_or_else(|| self.fail(format_args!("{unknown}; {OTHER_HEADER}"))),
            )
        }
    }

    /// The team, or `None` for `SHMEM_TEAM_INVALID`.
    #[inline]
    pub(super) fn team_if_valid(self, handle: TeamHandle) -> Option<&'static Team<'static>> {
        self.team_state(handle).map(|state| state.team.get())
    }

    #[inline]
    pub(super) fn team(self, handle: TeamHandle) -> &'static Team<'static> {
        self.team_if_valid(handle).unwrap_or_else(|| {
            self.fail(
                "the team is SHMEM_TEAM_INVALID, which a split gives to the PEs it leaves out",
            )
        })
    }

    fn config(self, config: Option<&Config>, mask: c_long) -> Config {
        match config {
            _ if mask & NUM_CONTEXTS == 0 => Config::default(),
            Some(config) => *config,
            None => self.fail("the configuration is NULL, but its mask is not 0"),
        }
    }

    /// The result of a split. It is `None` if the split failed on all members in a way that the
    /// standard lets it report by its return value. Any other error ends the job.
    fn split<T>(self, parent: &Team<'_>, outcome: Result<T, CoreError>) -> Option<T> {
        use CoreError::{BadPe, Invalid, Limit};
        match outcome {
            Err(error @ (BadPe { .. } | Invalid { .. } | Limit { .. })) => {
                // The standard's return value gives no reason, so one member says it.
                if parent.rank() == 0 {
                    self.say(format_args!("fails: {error}"));
                }
                None
            }
            outcome => Some(self.check(outcome)),
        }
    }
}

fn register(call: Call, team: Option<Team<'_>>, config: Config) -> TeamHandle {
    let Some(team) = team else { return Handle::NULL };
    let team = call.check(call.library().job.own_team(team));
    call.check(TEAMS.add(TeamState { team, config }))
}

#[unsafe(no_mangle)]
extern "C" fn farputi_team_my_pe(call: Call, team: TeamHandle) -> c_int {
    call.team_if_valid(team).map_or(-1, |team| team.rank() as c_int)
}

#[unsafe(no_mangle)]
extern "C" fn farputi_team_n_pes(call: Call, team: TeamHandle) -> c_int {
    call.team_if_valid(team).map_or(-1, |team| team.size() as c_int)
}

#[unsafe(no_mangle)]
extern "C" fn farputi_team_get_config(
    call: Call,
    team: TeamHandle,
    mask: c_long,
    config: Out<Config>,
) -> c_int {
    let Some(state) = call.team_state(team) else { return 1 };
    if mask & NUM_CONTEXTS != 0 {
        call.give(config, state.config);
    }
    0
}

#[unsafe(no_mangle)]
extern "C" fn farputi_team_translate_pe(
    call: Call,
    from: TeamHandle,
    pe: c_int,
    to: TeamHandle,
) -> c_int {
    let teams = call.team_if_valid(from).zip(call.team_if_valid(to));
    teams.and_then(|(from, to)| from.translate(pe as usize, to)).map_or(-1, |rank| rank as c_int)
}

#[unsafe(no_mangle)]
extern "C" fn farputi_team_split_strided(
    call: Call,
    parent: TeamHandle,
    start: c_int,
    stride: c_int,
    size: c_int,
    config: Option<&Config>,
    mask: c_long,
    team: Out<TeamHandle>,
) -> c_int {
    let _ordered = Ordered::begin();
    let (context, config) = (call.library().context(), call.config(config, mask));
    let split = call.team_if_valid(parent).and_then(|parent| {
        call.split(
            parent,
            context.split_strided(parent, start as usize, stride as isize, size.max(0) as usize),
        )
    });
    let failed = split.is_none();
    call.give(team, register(call, split.flatten(), config));
    failed.into()
}

#[unsafe(no_mangle)]
extern "C" fn farputi_team_split_2d(
    call: Call,
    parent: TeamHandle,
    width: c_int,
    row_config: Option<&Config>,
    row_mask: c_long,
    row: Out<TeamHandle>,
    column_config: Option<&Config>,
    column_mask: c_long,
    column: Out<TeamHandle>,
) -> c_int {
    let _ordered = Ordered::begin();
    let context = call.library().context();
    let configs = (call.config(row_config, row_mask), call.config(column_config, column_mask));
    let split = call
        .team_if_valid(parent)
        .and_then(|parent| call.split(parent, context.split_2d(parent, width.max(0) as usize)));
    let (failed, teams) = (split.is_none(), split.unzip());
    call.give(row, register(call, teams.0, configs.0));
    call.give(column, register(call, teams.1, configs.1));
    failed.into()
}

#[unsafe(no_mangle)]
extern "C" fn farputi_team_destroy(call: Call, team: TeamHandle) {
    let _ordered = Ordered::begin();
    if state::is_over() || call.team_if_valid(team).is_none() {
        return;
    }
    if team.get().is_none() {
        call.fail("SHMEM_TEAM_WORLD and SHMEM_TEAM_SHARED cannot be destroyed");
    }
    CONTEXTS.retain(|made| {
        if made.team == team {
            call.check(made.owned.get().context().quiet());
        }
        made.team != team
    });
    TEAMS.remove(team);
}
