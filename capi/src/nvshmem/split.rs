//! Making teams: those that NVSHMEM predefines, and those that a program splits off.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::c_int;
use std::sync::Arc;

use farput::nvshmem::Runtime;
use farput::{Context, Error, OwnedTeam, Result, Team};

use super::{all_agree, gather};
use crate::shared_job::SharedJob;
use crate::shmem::call::Call;

pub(super) const WORLD: c_int = 0;

pub(super) struct TeamState {
    /// The members' PEs, in rank order.
    pub members: Vec<usize>,
    /// A predefined team has none if the job's machines do not hold evenly spaced PEs.
    pub team: Option<OwnedTeam>,
    /// It is only remembered.
    pub contexts: c_int,
}

impl TeamState {
    /// The team for the host's collectives and those on streams.
    pub fn for_collectives(&self, call: Call) -> &Team<'_> {
        let uneven = "this team's PEs are not evenly spaced, so only kernels can run its collectives: \
            give each machine consecutive PEs";
        self.team.as_ref().unwrap_or_else(|| call.fail(uneven)).get()
    }
}

/// A team's first rank in its parent, its stride and its size.
type Strided = [isize; 3];

/// Splits `parent` where each member names the team that it wants. NVSHMEM does not compare its
/// members' arguments, and PyTorch relies on that to make disjoint teams in one call.
pub(super) fn split_each<'a>(
    context: Context<'a>,
    parent: &Team<'_>,
    [start, stride, size]: Strided,
) -> Result<Option<Team<'a>>> {
    let mine = [start, if size == 1 { 1 } else { stride }, size];
    let all = gather(context, parent, mine)?;
    let distinct: BTreeSet<Strided> = all.iter().copied().collect();
    for wanted @ &[start, stride, size] in &distinct {
        let mut members =
            (0..size).take(all.len()).filter_map(|nth| all.get((start + nth * stride) as usize));
        if members.any(|theirs| theirs != wanted) {
            return Err(Error::Invalid {
                rule: "all members of a new team must give the same start, stride and size",
            });
        }
    }
    distinct.into_iter().try_fold(None, |own, [start, stride, size]| {
        Ok(own.or(context.split_strided(parent, start as usize, stride, size.max(0) as usize)?))
    })
}

/// NVSHMEM's predefined teams, by handle. All PEs call it together.
pub(super) fn predefined(
    job: &SharedJob,
    runtime: &Runtime<'_>,
) -> Result<BTreeMap<c_int, Arc<TeamState>>> {
    let (context, world) = (job.context(), job.context().team_world());
    let make = |(handle, members): (c_int, Vec<usize>)| {
        let stride = members.get(1).map_or(1, |second| second - members[0]);
        let is_even = members.windows(2).all(|pair| pair[1] - pair[0] == stride);
        let strided = [members[0], stride, members.len()].map(|number| number as isize);
        let team = match handle {
            WORLD => Some(context.team_world()),
            _ if all_agree(context, is_even)? => split_each(context, &world, strided)?,
            _ => None,
        };
        let team = team.map(|team| job.own_team(team)).transpose()?;
        Ok((handle, Arc::new(TeamState { members, team, contexts: 0 })))
    };
    (WORLD..).zip(runtime.predefined_teams()).map(make).collect()
}
