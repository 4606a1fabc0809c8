//! One launcher's description of a job, and the meeting place that follows from it.

use std::io;
use std::net::IpAddr;
use std::os::fd::RawFd;
use std::sync::Mutex;

use super::claim::Claim;
use super::program_mpi::{self, ProgramMpi};
use super::{pmi, pmix};
use crate::Config;
use crate::UniqueId;
use crate::deadline::Deadline;
use crate::liveness::lock;
use crate::place::{Place, Root};
use crate::wire::Key;
use crate::{Error, Result};

#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Launch {
    pub launcher: &'static str,
    pub rank: usize,
    pub size: usize,
    /// The job's name, if `farput run` oversees it.
    pub overseer: Option<String>,
    /// Whether the launcher offers one of the services through which MPI libraries start.
    pub starts_mpi: bool,
    /// Whether the job is on several machines, if the launcher says.
    pub(super) spans: Option<bool>,
    /// The same for all its PEs, and different for the user's other jobs. Empty if there is none.
    pub(super) job: String,
    /// Whether `job` also differs from the names of other users' jobs.
    pub(super) job_is_unique: bool,
    /// The name of a machine that runs one of its PEs, where all can meet.
    pub(super) root: Option<String>,
    /// A port of the launcher's own on that machine.
    pub(super) taken_port: Option<u16>,
    /// Whether `MASTER_PORT` would name the job.
    pub(super) takes_master_port: bool,
    pub(super) exchange: Option<Exchange>,
    /// Whether this process is rank 0 of the exchange, and so makes the id that the others fetch.
    pub(super) publishes: bool,
    pub(super) claim: Claim,
}

/// A service for passing a value among the ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Exchange {
    /// A PMI server that serves one session in each process, which MPI may need.
    Pmi(RawFd),
    /// MPICH's PMI server, which also answers outside a session.
    Hydra(RawFd),
    Pmix,
    /// The MPI library that the program has initialised.
    Mpi,
}

fn is_loopback(host: &str) -> bool {
    host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
}

/// Whether the PEs may meet through MPI, which farput then initialises, if they have no other way.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum MpiFallback {
    Never,
    /// As `IfOffered`, unless the MPI library is of a kind that seldom knows the launcher's service.
    /// It is for PEs that need no MPI, but must meet peers that chose another backend to say so.
    IfSuited,
    /// Where the launcher is known to start MPI ranks.
    IfOffered,
    Always,
}

impl MpiFallback {
    pub fn applies_to(self, launch: &Launch) -> bool {
        let is_suited = || match launch.exchange {
            Some(Exchange::Pmi(_)) => !program_mpi::is_open_mpi(),
            Some(Exchange::Pmix) => program_mpi::is_open_mpi(),
            _ => true,
        };
        match self {
            Self::Never => false,
            Self::IfSuited => launch.starts_mpi && is_suited(),
            Self::IfOffered => launch.starts_mpi,
            Self::Always => true,
        }
    }
}

impl Launch {
    pub(crate) fn may_span(&self) -> bool {
        self.size > 1 && self.spans != Some(false)
    }

    /// The job of the program's own MPI, under a launcher that says no more than `self`.
    pub(crate) fn of_program_mpi(self, mpi: &ProgramMpi) -> Self {
        let (rank, size, exchange) = (mpi.rank, mpi.size, Some(Exchange::Mpi));
        let launcher = "the program's MPI library";
        Self { launcher, rank, size, exchange, publishes: rank == 0, starts_mpi: true, ..self }
    }

    /// This launcher's way of meeting, with the rank from `inner`, a script that runs within it.
    pub(super) fn renumbered(self, inner: &Self) -> Self {
        let overseer = self.overseer.filter(|_| self.rank == inner.rank);
        let job = format!("{} {}", self.job, inner.job).trim().into();
        Self { rank: inner.rank, overseer, job, ..self }
    }

    /// Keeps other processes, such as this one's children, from taking its rank.
    pub(crate) fn take_rank(&self, own_name: &str, config: &Config) -> Result<()> {
        // Several processes may share a rank if their jobs have names of their own.
        let is_exclusive = self.size > 1 && self.is_identified(config) && own_name.is_empty();
        self.claim.take(self.rank, is_exclusive.then(|| self.key("", config)))
    }

    /// `FARPUT_JOB`, unless it is the name that `farput run` gave to this job or an outer one.
    fn users_name(config: &Config) -> Option<&str> {
        config.job.as_deref().filter(|job| crate::overseer::outer_tags(job).is_none())
    }

    /// Whether anything tells this job from the user's others.
    pub(super) fn is_identified(&self, config: &Config) -> bool {
        !self.job.is_empty()
            || Self::users_name(config).is_some()
            || config.secret.is_some()
            || matches!(config.root_address, Some((_, Some(_))))
    }

    fn name(&self, own_name: &str, config: &Config) -> String {
        let port = config.root_address.as_ref().and_then(|(_, port)| *port);
        let users = Self::users_name(config);
        format!("{} {:?} {users:?} {own_name:?} {port:?}", self.launcher, self.job)
    }

    fn key(&self, own_name: &str, config: &Config) -> Key {
        let secret = config.secret.as_ref().map(|secret| secret.as_bytes());
        // Without a secret only one user's PEs can meet, so each user has a name of their own. A
        // user's number differs between user namespaces, so it is left out where it can be.
        let user = if self.job_is_unique { 0 } else { rustix::process::geteuid().as_raw() };
        let key = Key::new(secret.unwrap_or(&user.to_le_bytes()), secret.is_some());
        key.narrowed(self.name(own_name, config).as_bytes())
    }

    /// Where the PEs meet, or `None` if they are to meet through MPI.
    pub(crate) fn place(
        &self,
        own_name: &str,
        config: &Config,
        deadline: &Deadline,
        fallback: MpiFallback,
    ) -> Result<Option<Place>> {
        let (host, port) = match &config.root_address {
            Some((host, port)) => (Some(host), *port),
            None => (self.root.as_ref(), None),
        };
        let is_far = host.is_some_and(|host| !is_loopback(host));
        let spans = match self.spans {
            Some(false) => config.root_address.is_some() && is_far,
            Some(true) => true,
            None => {
                is_far
                    || self.exchange.is_some()
                    || fallback == MpiFallback::Always && self.starts_mpi
            }
        };
        let key = self.key(own_name, config);
        let overseen = self.overseer.clone();
        if !spans && self.is_identified(config) {
            return Ok(Some(Place { key, root: None, overseen }));
        }
        if let Some(host) = host.filter(|_| key.is_secret) {
            let name = self.name(own_name, config);
            let mut ports = port.map_or_else(|| Root::ports_for(name.as_bytes()), |p| vec![p]);
            ports.retain(|port| Some(*port) != self.taken_port);
            if ports.is_empty() {
                return Err(Error::Start(
                    "the port in FARPUT_ROOT_ADDRESS is MASTER_PORT, which is torchrun's own: \
                     name another, or none"
                        .into(),
                ));
            }
            return Ok(Some(Place {
                key,
                root: Some(Root::named(host, ports, deadline)?),
                overseen,
            }));
        }

        let may_use_mpi = fallback.applies_to(self);
        let mpi = ProgramMpi::running().filter(|mpi| self.starts_mpi && mpi.size == self.size);
        let exchange = match self.exchange {
            Some(Exchange::Pmi(_)) | None if mpi.is_some() => Exchange::Mpi,
            Some(Exchange::Pmi(_)) | None if may_use_mpi => return Ok(None),
            Some(Exchange::Pmix) if may_use_mpi && !pmix::leaves_mpi_working() => return Ok(None),
            Some(Exchange::Pmi(_)) if program_mpi::is_called() => {
                return Err(Error::Start(format!(
                    "this program calls MPI, and {} serves PMI to only one library in a process: \
                     initialise MPI before farput, or set {}",
                    self.launcher,
                    Self::needs(host.is_some(), key.is_secret)
                )));
            }
            Some(exchange) => exchange,
            None if !spans => return Err(self.unidentified()),
            None => {
                return Err(Error::Start(format!(
                    "this job spans machines, and its launcher ({}) offers no private channel \
                     between them: set {}",
                    self.launcher,
                    Self::needs(host.is_some(), key.is_secret)
                )));
            }
        };
        let id = || if spans { UniqueId::networked(config) } else { UniqueId::local() };
        match share(exchange, self.publishes.then(id).transpose()?, deadline) {
            Ok(id) => id.named(own_name).place(config).map(Some),
            // farput has found no PMIx client, but the MPI library may have one of its own.
            Err((io::ErrorKind::Unsupported, _)) if may_use_mpi => Ok(None),
            Err((kind, cause)) => {
                let advice = match kind {
                    io::ErrorKind::TimedOut => {
                        "see that every rank starts farput, or raise FARPUT_START_TIMEOUT".into()
                    }
                    _ if !spans => "set FARPUT_JOB to a name that no other job has".into(),
                    _ => format!("set {}", Self::needs(host.is_some(), key.is_secret)),
                };
                Err(Error::Start(format!(
                    "could not pass PE 0's address through {}: {cause}; {advice}",
                    self.launcher
                )))
            }
        }
    }

    fn unidentified(&self) -> Error {
        Error::Start(format!(
            "nothing tells this job from others, with which its PEs could mix: set {}FARPUT_JOB \
             to a value that all its PEs share, and no other job",
            if self.takes_master_port { "MASTER_PORT or " } else { "" }
        ))
    }

    /// The settings with which PEs on several machines meet without the launcher's help.
    fn needs(has_root: bool, has_secret: bool) -> String {
        let root = "FARPUT_ROOT_ADDRESS (the machine of PE 0)";
        let secret = "FARPUT_SECRET (from `openssl rand -hex 16`, say)";
        let needs = match (has_root, has_secret) {
            (true, _) => secret.into(),
            (false, true) => root.into(),
            (false, false) => format!("{root} and {secret}"),
        };
        format!("{needs} to the same for every PE")
    }
}

type Shared = Result<UniqueId, (io::ErrorKind, String)>;

/// The id that one rank has as `mine`. A launcher may serve a process only once, so later jobs get
/// the same answer.
fn share(exchange: Exchange, mine: Option<UniqueId>, deadline: &Deadline) -> Shared {
    static SHARED: Mutex<Option<Shared>> = Mutex::new(None);
    let mine = mine.map(|id| id.to_string());
    let ask = || {
        let text = match exchange {
            Exchange::Pmi(fd) => pmi::share(fd, true, mine, deadline),
            Exchange::Hydra(fd) => pmi::share(fd, !program_mpi::is_loaded(), mine, deadline),
            Exchange::Pmix => pmix::share(mine, deadline),
            Exchange::Mpi => program_mpi::share(mine, 2 * UniqueId::LEN, deadline),
        };
        let id = text.and_then(|text| text.parse().map_err(io::Error::other));
        id.map_err(|error| (error.kind(), error.to_string()))
    };
    lock(&SHARED).get_or_insert_with(ask).clone()
}
