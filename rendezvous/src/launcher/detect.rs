//! Reads the job from the innermost launcher's environment variables.

use std::os::fd::RawFd;

use farput_core::MAX_PES;

use farput_os::Environment;

use super::claim::{self, Claim, joined_ancestor};
use super::kinds::{Kind, Style};
use super::launch::{Exchange, Launch};
use super::lineage::{Process, lineage};
use super::{nesting, pmi};
use crate::Config;
use crate::overseer;
use crate::{Error, Result};

/// How this process was started.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Origin {
    /// There is no sign of a launcher.
    Alone,
    /// It was started by a PE, whose variables it has inherited.
    ChildOfPe,
    Launcher(Launch),
    /// It was started by a launcher that leaves out the rank or the size, which MPI may still know.
    Incomplete(Incomplete),
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Incomplete {
    /// What the launcher does say. Its rank and size are 0.
    pub launch: Launch,
    pub local_size: Option<usize>,
    /// What is missing, and what to do about it.
    pub problem: String,
}

/// The place that a launcher has given this process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rank {
    /// The launcher's name.
    pub launcher: &'static str,
    /// This process's rank.
    pub rank: usize,
    /// The job's size.
    pub size: usize,
}

/// The rank that this process has from a launcher, if any.
pub fn detect(config: &Config) -> Result<Option<Rank>> {
    match origin(config)? {
        Origin::Alone | Origin::ChildOfPe => Ok(None),
        Origin::Launcher(Launch { launcher, rank, size, .. }) => {
            Ok(Some(Rank { launcher, rank, size }))
        }
        Origin::Incomplete(incomplete) => Err(Error::Start(incomplete.problem)),
    }
}

/// Whether the launcher may have started MPI ranks on several machines.
pub fn may_span_as_mpi_ranks(config: &Config) -> bool {
    match origin(config) {
        Ok(Origin::Launcher(launch)) => launch.starts_mpi && launch.may_span(),
        Ok(Origin::Incomplete(_)) => true,
        _ => false,
    }
}

/// Short names for the launchers that are outside a job which this process starts.
pub fn outer_tags() -> Vec<String> {
    nesting::outer_tags(&Environment::of_process())
}

pub(crate) fn origin(config: &Config) -> Result<Origin> {
    origin_among(&Environment::of_process(), config, lineage)
}

pub(super) fn origin_among(
    environment: &Environment,
    config: &Config,
    lineage: impl FnOnce() -> Vec<Process>,
) -> Result<Origin> {
    let present = nesting::present(environment, config);
    if present.is_empty() {
        return if config.size.is_some() { Err(half_set()) } else { Ok(Origin::Alone) };
    }
    let lineage = &lineage();
    let signatures = signatures(&present);
    if let Some(ancestor) = joined_ancestor(&signatures, lineage)? {
        log::info!("this process descends from a PE (process {}), so it runs alone", ancestor.id);
        return Ok(Origin::ChildOfPe);
    }
    let variables = Variables { environment, config };
    let (inner, repeated) = nesting::innermost(present, config, lineage)?;
    let mut origin = variables.read(inner)?;
    if let Some(Origin::Launcher(outer)) = repeated.map(|kind| variables.read(kind)).transpose()? {
        origin = Origin::Launcher(match origin {
            Origin::Launcher(inner) => outer.renumbered(&inner),
            _ => outer,
        });
    }
    if let Origin::Launcher(launch) | Origin::Incomplete(Incomplete { launch, .. }) = &mut origin {
        launch.claim = Claim::new(&signatures, lineage);
    }
    Ok(origin)
}

fn signatures(present: &[nesting::Present]) -> String {
    present.iter().map(|launcher| &*launcher.signature).collect()
}

/// Keeps the children of a process that is going to join from taking its rank before it does.
pub fn reserve_rank(config: &Config) {
    let present = nesting::present(&Environment::of_process(), config);
    if !present.is_empty() {
        claim::reserve(&signatures(&present), &lineage());
    }
}

fn half_set() -> Error {
    Error::Start("set both FARPUT_RANK and FARPUT_SIZE, or neither".into())
}

struct Variables<'a> {
    environment: &'a Environment,
    config: &'a Config,
}

impl Variables<'_> {
    fn get(&self, name: &str) -> Option<&str> {
        self.environment.get(name)
    }

    /// The value of the first of `names` that is set.
    fn number(&self, names: &[&str], most: usize) -> Result<Option<usize>> {
        let Some((name, text)) = names.iter().find_map(|name| Some((name, self.get(name)?))) else {
            return Ok(None);
        };
        let number = text.trim_matches(['"', '\'']).trim().parse().ok();
        number.filter(|number| *number <= most).map(Some).ok_or_else(|| Error::Setting {
            name: (*name).into(),
            value: text.into(),
            problem: format!("is not a whole number from 0 to {most}"),
            form: "the number that the launcher gives it",
        })
    }

    fn read(&self, kind: &'static Kind) -> Result<Origin> {
        if kind.style == Style::Own {
            return self.own().map(Origin::Launcher);
        }
        // FARPUT_SIZE without FARPUT_RANK completes a launcher that gives only ranks.
        let supplied = self.config.size.filter(|_| self.config.rank.is_none());
        let size = match (self.number(kind.size, MAX_PES)?, supplied) {
            (Some(size), Some(supplied)) if size != supplied => return Err(half_set()),
            (size, supplied) => size.or(supplied),
        };
        let rank = self.number(kind.rank, MAX_PES)?.or((size == Some(1)).then_some(0));
        let local_size = self.number(kind.local_size, MAX_PES)?;
        let spans = match self.number(kind.machines, MAX_PES)? {
            Some(machines) => Some(machines > 1),
            None => local_size.zip(size).map(|(local, size)| local < size),
        };
        let launch = self.services(kind, size, spans)?;
        let Some((rank, size)) = rank.zip(size) else {
            let problem = self.incomplete(kind, rank.is_some(), &launch);
            return Ok(Origin::Incomplete(Incomplete { launch, local_size, problem }));
        };
        Ok(Origin::Launcher(Launch { rank, size, publishes: rank == 0, ..launch }))
    }

    fn incomplete(&self, kind: &Kind, has_rank: bool, launch: &Launch) -> String {
        let lack = if has_rank { "the job's size".into() } else { kind.rank[0].to_string() };
        let needs = match (has_rank, launch.is_identified(self.config)) {
            (true, true) => "FARPUT_SIZE",
            (true, false) => "FARPUT_SIZE, and FARPUT_JOB to a name that no other job has",
            (false, _) => "FARPUT_RANK, FARPUT_SIZE and FARPUT_JOB",
        };
        let (launcher, sign) = (kind.name, kind.signs[0]);
        format!(
            "{sign} shows that {launcher} started this process, but {lack} is not given: set {needs}"
        )
    }

    fn own(&self) -> Result<Launch> {
        let (rank, size) = self.config.rank.zip(self.config.size).ok_or_else(half_set)?;
        let job = self.config.job.clone();
        let overseer = job.clone().filter(|job| overseer::outer_tags(job).is_some());
        Ok(Launch {
            launcher: if overseer.is_some() { "farput run" } else { "FARPUT_RANK" },
            rank,
            size,
            spans: overseer.is_some().then_some(false),
            job: job.unwrap_or_default(),
            job_is_unique: overseer.is_some(),
            overseer,
            ..Launch::default()
        })
    }

    /// Reads what a launcher gives beside the rank and the size: the job's name, and how to meet.
    fn services(&self, kind: &Kind, size: Option<usize>, spans: Option<bool>) -> Result<Launch> {
        // An outer launcher's descriptor does not serve this job.
        let pmi_fd = self.number(&["PMI_FD"], RawFd::MAX as usize)?.map(|fd| fd as RawFd);
        let pmi_size = self.number(&["PMI_SIZE"], MAX_PES)?;
        let pmi_fd = pmi_fd.filter(|_| pmi_size.is_none() || pmi_size == size);
        let pmix = self.get("PMIX_RANK").map(|_| Exchange::Pmix);
        let exchange = match kind.style {
            Style::Pmix => Some(Exchange::Pmix),
            Style::Hydra => pmi_fd.map(Exchange::Hydra),
            Style::Slurm | Style::Pmi | Style::Cray => pmi_fd.map(Exchange::Pmi).or(pmix),
            Style::Own | Style::Torchrun | Style::Torch | Style::Bare => None,
        };
        let mut job: Vec<_> = kind.job.iter().filter_map(|name| self.get(name)).collect();
        // torchrun's name for a run is "none" unless its user gives one.
        job.retain(|part| *part != "none");
        let mut job = job.join(" ");
        // If no variable names a job on one machine, the id of its PMI server's process does.
        if let Some(Exchange::Hydra(fd) | Exchange::Pmi(fd)) = exchange
            && job.is_empty()
            && spans == Some(false)
        {
            job.extend(pmi::server(fd).map(|process| process.to_string()));
        }
        let is_cray = kind.style == Style::Cray
            || matches!(kind.style, Style::Slurm | Style::Pmi) && self.get("PALS_RANKID").is_some();
        let mut launch = Launch {
            launcher: kind.name,
            spans,
            job_is_unique: !job.is_empty() && !kind.daemons.is_empty(),
            job,
            exchange,
            starts_mpi: exchange.is_some() || is_cray,
            ..Launch::default()
        };
        match kind.style {
            Style::Slurm => launch.root = self.get("SLURM_STEP_NODELIST").map(first_host),
            Style::Torchrun | Style::Torch => {
                launch.root = self.get("MASTER_ADDR").map(|at| at.trim_matches(['[', ']']).into());
                launch.taken_port = self.number(&["MASTER_PORT"], 65535)?.map(|port| port as u16);
                launch.takes_master_port = true;
            }
            _ => {}
        }
        Ok(launch)
    }
}

/// The first host of a Slurm list: `a[01-04,09]b[1,2],c` gives `a01b1`.
pub(super) fn first_host(list: &str) -> String {
    let mut host = String::new();
    let mut rest = list;
    while let Some((plain, bracketed)) = rest.split_once('[').filter(|(p, _)| !p.contains(',')) {
        let (ranges, after) = bracketed.split_once(']').unwrap_or((bracketed, ""));
        host += plain;
        host.extend(ranges.split([',', '-']).next());
        rest = after;
    }
    host.extend(rest.split(',').next());
    host
}
