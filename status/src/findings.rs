//! What follows from all the PEs' waits together.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::pes::Pes;
use crate::wait::{Group, State, Team};

/// A likely reason why a job does not get on.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Finding {
    /// What sort of reason it is.
    pub kind: FindingKind,
    /// The PEs to look at.
    pub pes: Pes,
    /// The same in words.
    pub text: String,
}

/// The sorts of [`Finding`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum FindingKind {
    /// Members of one active set have passed different keys, which in OpenSHMEM are `pSync`s.
    DifferentKeys,
    /// The PEs wait for each other.
    Cycle,
    /// Others wait for the PEs, which wait for no PE in particular.
    Awaited,
    /// Every PE that is still in the job waits.
    AllWaiting,
}

/// `groups` has every PE of a job of `size`.
pub(crate) fn find(groups: &[Group], size: usize) -> Vec<Finding> {
    let mut group_of = vec![0; size];
    for (number, group) in groups.iter().enumerate() {
        group.pes.iter().for_each(|pe| group_of[pe] = number);
    }
    // A PE that awaits itself needs another of its own threads, which says nothing about PEs.
    let awaited = |group: &Group| -> Pes {
        let pes = group.waits.iter().flat_map(|wait| wait.awaits.iter());
        pes.filter(|&pe| pe < size && !group.pes.iter().eq([pe])).collect()
    };
    let awaited: Vec<Pes> = groups.iter().map(awaited).collect();
    let edges: Vec<BTreeSet<usize>> =
        awaited.iter().map(|pes| pes.iter().map(|pe| group_of[pe]).collect()).collect();

    let mut findings = different_keys(groups);
    let cycle = cycle(groups, &awaited, &edges);
    let ends = awaited.iter().flat_map(Pes::iter).filter(|&pe| edges[group_of[pe]].is_empty());
    let the_awaited = the_awaited(groups, &group_of, ends.collect(), cycle.is_some());
    findings.extend(cycle.into_iter().chain(the_awaited));
    let is_active = |group: &&Group| !matches!(group.state, State::Finished | State::Failed);
    let mut active = groups.iter().filter(is_active);
    let on_variables = groups.iter().filter(|it| it.waits.iter().any(|it| it.variable.is_some()));
    let pes: Pes = on_variables.flat_map(|group| group.pes.iter()).collect();
    if !pes.is_empty() && active.all(|group| group.state == State::Waiting) {
        let text = format!(
            "Every PE is waiting, so only another thread or a kernel could still set what {} {} for.",
            pes.named(),
            pes.agree("waits", "wait")
        );
        findings.push(Finding { kind: FindingKind::AllWaiting, pes, text });
    }
    findings
}

/// Finds active sets whose members wait for each other under different keys.
fn different_keys(groups: &[Group]) -> Vec<Finding> {
    type Callers<'a> = BTreeMap<&'a Option<String>, Vec<usize>>;
    let mut sets = BTreeMap::<&Pes, Callers<'_>>::new();
    for group in groups {
        let incomplete = group.waits.iter().filter(|wait| !wait.awaits.is_empty());
        let teams = incomplete.filter_map(|wait| wait.team.as_ref());
        for team in teams.filter(|team| team.kind == Team::ACTIVE_SET) {
            let callers = sets.entry(&team.members).or_default();
            callers.entry(&team.key).or_default().extend(group.pes.iter());
        }
    }
    let explain = |(members, callers): (&Pes, Callers<'_>)| {
        let pes: Pes = callers.values().flatten().copied().collect();
        // Threads of one PE that use several keys at once do so on purpose.
        if callers.len() < 2 || pes.len() != callers.values().map(Vec::len).sum::<usize>() {
            return None;
        }
        let passed = |(key, pes): (&Option<String>, Vec<usize>)| {
            let key = key.as_deref().unwrap_or("no symmetric pSync");
            format!("{} passed {key}", Pes::from_iter(pes).named())
        };
        let text = format!(
            "In the active set of {}, {}. Such collectives never meet: every member must pass the same.",
            members.named(),
            callers.into_iter().map(passed).collect::<Vec<_>>().join(", but ")
        );
        Some(Finding { kind: FindingKind::DifferentKeys, pes, text })
    };
    sets.into_iter().filter_map(explain).collect()
}

/// Finds groups that wait for each other. Each awaits the PEs in `awaited`, which are in the groups in
/// `edges`.
fn cycle(groups: &[Group], awaited: &[Pes], edges: &[BTreeSet<usize>]) -> Option<Finding> {
    // Groups are set aside once all that they await have been. Each that remains awaits another
    // that remains, so a walk among those comes back to one that it has passed.
    let mut open: Vec<usize> = edges.iter().map(BTreeSet::len).collect();
    let mut awaited_by = vec![Vec::new(); edges.len()];
    for (from, targets) in edges.iter().enumerate() {
        targets.iter().for_each(|&to| awaited_by[to].push(from));
    }
    let mut free: Vec<usize> = (0..edges.len()).filter(|&group| open[group] == 0).collect();
    while let Some(group) = free.pop() {
        for &from in &awaited_by[group] {
            open[from] -= 1;
            free.extend((open[from] == 0).then_some(from));
        }
    }
    let (mut next, mut walk) = (open.iter().position(|&count| count > 0)?, Vec::new());
    let mut step_of = vec![None; edges.len()];
    while step_of[next].is_none() {
        step_of[next] = Some(walk.len());
        walk.push(next);
        next = *edges[next].iter().find(|&&to| open[to] > 0)?;
    }
    let walk = &walk[step_of[next]?..];
    // A group may also have PEs that wait for the cycle and are no part of it.
    let part = |nth: usize| -> Pes {
        let before = BTreeSet::from_iter(awaited[walk[(nth + walk.len() - 1) % walk.len()]].iter());
        groups[walk[nth]].pes.iter().filter(|pe| before.contains(pe)).collect()
    };
    let ring: Vec<Pes> = (0..walk.len()).map(part).collect();
    let link = |nth: usize| {
        let to = &ring[(nth + 1) % ring.len()];
        format!("{} for {}", ring[nth].agree("waits", "wait"), to.named())
    };
    let links: Vec<String> = (0..ring.len()).map(link).collect();
    let text = format!("There is a cycle: {} {}.", ring[0].named(), links.join(", which "));
    let pes = ring.iter().flat_map(|pes| pes.iter()).collect();
    Some(Finding { kind: FindingKind::Cycle, pes, text })
}

/// Names the PEs at which the chains of waits end.
fn the_awaited(
    groups: &[Group],
    group_of: &[usize],
    mut pes: Pes,
    has_cycle: bool,
) -> Option<Finding> {
    let in_state = |states: &[State]| -> Pes {
        let groups = groups.iter().filter(|group| states.contains(&group.state));
        groups.flat_map(|group| group.pes.iter()).collect()
    };
    let is_on_variable = |group: &Group| group.waits.iter().any(|wait| wait.variable.is_some());
    let able = in_state(&[State::Running, State::Stopped, State::Silent]);
    // A variable names no PE. But if all except one are waiting, that one must set it.
    if able.len() == 1 && groups.iter().any(is_on_variable) {
        pes = pes.iter().filter(|&pe| groups[group_of[pe]].state != State::Waiting).collect();
        pes = pes.iter().chain(able.iter()).collect();
    }
    let state = groups[group_of[pes.iter().next()?]].state;
    let is_alike = pes.iter().all(|pe| groups[group_of[pe]].state == state);
    let are_all_others_waiting =
        !has_cycle && pes.len() == 1 && able.iter().all(|pe| pes.iter().eq([pe]));
    let mut text = match are_all_others_waiting {
        true => format!("All other PEs wait for {}", pes.named()),
        false => format!("The waits lead to {}", pes.named()),
    };
    if is_alike && state != State::Waiting {
        text += &format!(", which {} {}", pes.agree("is", "are"), state.describe());
    }
    Some(Finding { kind: FindingKind::Awaited, pes, text: text + "." })
}
