//! The report on a whole job.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::findings::{self, Finding};
use crate::pes::Pes;
use crate::table;
use crate::wait::{Account, Group, State, Team, Wait};

/// How many of the PEs in findings the text gives the processes of.
const MOST_PROCESSES: usize = 4;

/// What every PE of a job is doing. Its `Display` is the text of `farput status`, and
/// `serde` gives its JSON.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Status {
    /// The name of the job's backend.
    pub backend: String,
    /// Each PE, in rank order.
    pub pes: Vec<PeStatus>,
    /// The PEs that do the same, and what that is.
    pub groups: Vec<Group>,
    /// What follows from their waits.
    pub findings: Vec<Finding>,
}

/// One PE, and where it runs.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PeStatus {
    /// Its number.
    pub pe: usize,
    /// What is known of it.
    pub state: State,
    /// Its machine's name, if it has answered.
    pub host: Option<String>,
    /// Its process on that machine, if it has answered or is stopped.
    pub process: Option<u32>,
}

impl Status {
    /// `accounts` has one for each PE, in rank order.
    pub(crate) fn new(backend: String, mut accounts: Vec<Account>) -> Self {
        find_absentees(&mut accounts);
        let mut alike = BTreeMap::<(State, Vec<Wait>), (Vec<usize>, Vec<Wait>)>::new();
        let mut pes = Vec::new();
        for (pe, Account { state, host, process, waits }) in accounts.into_iter().enumerate() {
            pes.push(PeStatus { pe, state, host, process });
            let key = (state, waits.iter().map(Wait::timeless).collect());
            let (members, longest) =
                alike.entry(key).or_insert_with(|| (Vec::new(), waits.clone()));
            members.push(pe);
            for (longest, wait) in longest.iter_mut().zip(waits) {
                longest.waited_ms = longest.waited_ms.max(wait.waited_ms);
            }
        }
        let group = |((state, _), (pes, waits))| Group { pes: Pes::from_iter(pes), state, waits };
        let mut groups: Vec<Group> = alike.into_iter().map(group).collect();
        groups.sort_by_key(|group| group.pes.iter().next());
        Self { backend, findings: findings::find(&groups, pes.len()), pes, groups }
    }

    /// The waits of `pe`, with the times of the longest in its group.
    pub fn waits_of(&self, pe: usize) -> &[Wait] {
        let group = self.groups.iter().find(|group| group.pes.iter().any(|member| member == pe));
        group.map_or(&[], |group| &group.waits)
    }
}

/// Gives each wait in a collective the members that are in no such wait.
fn find_absentees(accounts: &mut [Account]) {
    let mut arrived = BTreeMap::<Team, BTreeSet<usize>>::new();
    for (pe, account) in accounts.iter().enumerate() {
        for team in account.waits.iter().filter_map(|wait| wait.team.clone()) {
            arrived.entry(team).or_default().insert(pe);
        }
    }
    let absent = |(team, arrived): (Team, BTreeSet<usize>)| {
        let absent = team.members.iter().filter(|pe| !arrived.contains(pe)).collect();
        (team, absent)
    };
    let absent: BTreeMap<Team, Pes> = arrived.into_iter().map(absent).collect();
    for wait in accounts.iter_mut().flat_map(|account| &mut account.waits) {
        wait.team.iter().for_each(|team| wait.awaits = absent[team].clone());
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let size = self.pes.len();
        writeln!(
            f,
            "A job of {size} {}, over {}\n",
            if size == 1 { "PE" } else { "PEs" },
            self.backend
        )?;
        let rows = self.groups.iter().flat_map(|Group { pes, state, waits }| {
            let row = |wait: &Wait| {
                let seconds = format!("{:.1} s", wait.waited_ms as f64 / 1000.0);
                [pes.to_string(), seconds, wait.to_string()]
            };
            let idle = || [pes.to_string(), String::new(), state.describe().into()];
            waits.iter().map(row).chain(waits.is_empty().then(idle)).collect::<Vec<_>>()
        });
        table::write(f, ["PEs", ">For", "Doing"], rows)?;
        if !self.findings.is_empty() {
            f.write_str("\n")?;
        }
        self.findings.iter().try_for_each(|finding| write!(f, "\n{}", finding.text))?;
        let named: Pes = self.findings.iter().flat_map(|finding| finding.pes.iter()).collect();
        for PeStatus { pe, host, process, .. } in
            named.iter().take(MOST_PROCESSES).filter_map(|pe| self.pes.get(pe))
        {
            let on = host.as_ref().map_or(String::new(), |host| format!(" on {host}"));
            process
                .iter()
                .try_for_each(|process| write!(f, "\nPE {pe} is process {process}{on}."))?;
        }
        Ok(())
    }
}
