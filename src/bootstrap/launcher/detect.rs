//! Recognises a launcher by its environment variables.

use std::os::fd::RawFd;

use farput_core::MAX_PES;

use super::{Exchange, Launch, pmi};
use crate::settings::{Environment, Settings, parse};
use crate::{Error, Result};

/// The launcher that started this process, if any.
///
/// Launchers nest and pass their variables down, so those that others are wont to start come first.
pub(crate) fn detect(environment: &Environment, settings: &Settings) -> Result<Option<Launch>> {
    let vars = Variables(environment);
    let launch = if settings.rank.is_some() || settings.size.is_some() {
        by_hand(settings)?
    } else if vars.has("TORCHELASTIC_RUN_ID") {
        vars.torch()?
    } else if vars.has("OMPI_COMM_WORLD_SIZE") {
        vars.open_mpi()?
    } else if vars.has("MPI_LOCALNRANKS") && vars.has("PMI_SIZE") {
        vars.pmi("MPICH's mpirun")?
    } else if vars.has("SLURM_STEP_NUM_TASKS") {
        vars.slurm()?
    } else if vars.has("PMI_SIZE") {
        vars.pmi("PMI")?
    } else if vars.has("WORLD_SIZE") && vars.has("RANK") && vars.has("MASTER_ADDR") {
        vars.torch()?
    } else if vars.has("PMIX_RANK") || vars.has("PMI_RANK") {
        return Err(Error::Start(
            "a launcher gave this process a rank, but not the job's size: \
             set FARPUT_RANK, FARPUT_SIZE and FARPUT_JOB from its variables"
                .into(),
        ));
    } else {
        return Ok(None);
    };
    Ok(Some(launch))
}

fn by_hand(settings: &Settings) -> Result<Launch> {
    let (Some(rank), Some(size)) = (settings.rank, settings.size) else {
        return Err(Error::Start("set both FARPUT_RANK and FARPUT_SIZE, or neither".into()));
    };
    let has_port = matches!(settings.root_address, Some((_, Some(_))));
    if size > 1 && settings.job.is_none() && settings.secret.is_none() && !has_port {
        return Err(Error::Start(
            "set FARPUT_JOB to a name that all PEs of this job share, and no other job".into(),
        ));
    }
    Ok(Launch { launcher: "FARPUT_RANK", rank, size, ..Launch::default() })
}

struct Variables<'a>(&'a Environment);

impl Variables<'_> {
    fn has(&self, name: &str) -> bool {
        self.0.get(name).is_some()
    }

    fn joined(&self, names: &[&str]) -> String {
        names.iter().filter_map(|name| self.0.get(name)).collect::<Vec<_>>().join(" ")
    }

    fn number(&self, name: &str, most: usize) -> Result<Option<usize>> {
        let Some(text) = self.0.get(name) else { return Ok(None) };
        parse::count(parse::bare(text), 0..=most).map(Some).map_err(|problem| Error::Setting {
            name: name.into(),
            value: text.into(),
            problem,
            form: "the number that the launcher gives it",
        })
    }

    /// What every launcher gives. `local` counts the PEs on this machine.
    fn basics(&self, launcher: &'static str, [rank, size, local]: [&str; 3]) -> Result<Launch> {
        let required = |name| {
            let unset = || Error::Start(format!("this looks like {launcher}, but {name} is unset"));
            self.number(name, MAX_PES)?.ok_or_else(unset)
        };
        let (rank, size) = (required(rank)?, required(size)?);
        let spans = self.number(local, MAX_PES)?.map(|local| local < size);
        Ok(Launch { launcher, rank, size, spans, ..Launch::default() })
    }

    fn pmi_fd(&self) -> Result<Option<RawFd>> {
        Ok(self.number("PMI_FD", RawFd::MAX as usize)?.map(|fd| fd as RawFd))
    }

    fn torch(&self) -> Result<Launch> {
        Ok(Launch {
            // Machines may know the master by different names, and count restarts differently.
            job: self.joined(&["TORCHELASTIC_RUN_ID", "MASTER_PORT"]),
            root: self.0.get("MASTER_ADDR").map(|host| host.trim_matches(['[', ']']).into()),
            taken_port: self.number("MASTER_PORT", u16::MAX.into())?.map(|port| port as u16),
            ..self.basics("torchrun", ["RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"])?
        })
    }

    fn open_mpi(&self) -> Result<Launch> {
        let names = ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"];
        Ok(Launch {
            // In version 4 the namespace has only 16 bits that differ, but the other is random.
            job: self.joined(&["PMIX_NAMESPACE", "OMPI_MCA_orte_precondition_transports"]),
            exchange: Some(Exchange::Pmix),
            ..self.basics("Open MPI's mpirun", names)?
        })
    }

    fn pmi(&self, launcher: &'static str) -> Result<Launch> {
        let fd = self.pmi_fd()?;
        let launch = self.basics(launcher, ["PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"])?;
        // No variable names the job, but on one machine the process that serves it does.
        let server = fd.filter(|_| launch.spans == Some(false)).and_then(pmi::server);
        let job = server.map_or_else(|| self.joined(&["PMI_JOBID"]), |pid| pid.to_string());
        Ok(Launch { job, exchange: fd.map(Exchange::Pmi), ..launch })
    }

    fn slurm(&self) -> Result<Launch> {
        let pmix = self.has("PMIX_RANK").then_some(Exchange::Pmix);
        Ok(Launch {
            spans: self.number("SLURM_STEP_NUM_NODES", MAX_PES)?.map(|nodes| nodes > 1),
            job: self.joined(&["SLURM_JOB_ID", "SLURM_STEP_ID"]),
            root: self.0.get("SLURM_STEP_NODELIST").map(first_host),
            exchange: self.pmi_fd()?.map(Exchange::Pmi).or(pmix),
            ..self.basics("srun", ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS", ""])?
        })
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
