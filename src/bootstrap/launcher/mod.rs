//! What the launcher that started this process says about the job.

mod detect;
mod pmi;
mod pmix;
#[cfg(test)]
mod tests;

use std::io;
use std::net::IpAddr;
use std::os::fd::RawFd;
use std::sync::Mutex;

pub(crate) use detect::detect;

use super::UniqueId;
use super::deadline::Deadline;
use super::place::{Place, Root};
use super::wire::Key;
use crate::liveness::lock;
use crate::settings::Settings;
use crate::{Error, Result};

/// The key under which PE 0 publishes the job's unique id.
const ID_KEY: &str = "farput-id";

#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Launch {
    pub launcher: &'static str,
    pub rank: usize,
    pub size: usize,
    /// Whether the job is on several machines, if the launcher says.
    spans: Option<bool>,
    /// The same for all its PEs, and different for any other job that runs beside it.
    job: String,
    /// The machine of one of its PEs.
    root: Option<String>,
    /// A port of the launcher's own on that machine.
    taken_port: Option<u16>,
    exchange: Option<Exchange>,
}

/// A launcher's service for passing a value among the ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Exchange {
    Pmi(RawFd),
    Pmix,
}

/// The error of an [`Exchange`] whose `deadline` has passed.
fn late(deadline: Deadline) -> io::Error {
    io::Error::other(format!("not every rank arrived within {:?}", deadline.limit))
}

fn is_loopback(host: &str) -> bool {
    host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
}

#[cfg(feature = "ro-mpi")]
impl Launch {
    /// Whether it offers one of the services through which MPI libraries start.
    pub fn can_start_mpi(&self) -> bool {
        self.exchange.is_some()
    }

    pub fn may_span(&self) -> bool {
        self.size > 1 && self.spans != Some(false)
    }
}

impl Launch {
    pub(super) fn place(
        &self,
        own_name: &str,
        settings: &Settings,
        deadline: Deadline,
    ) -> Result<Place> {
        let (host, port) = match &settings.root_address {
            Some((host, port)) => (Some(host), *port),
            None => (self.root.as_ref(), None),
        };
        let is_far = host.is_some_and(|host| !is_loopback(host));
        let spans = match self.spans {
            Some(false) => settings.root_address.is_some() && is_far,
            Some(true) => true,
            None => is_far || self.exchange.is_some(),
        };
        let name =
            format!("{} {:?} {:?} {own_name:?} {port:?}", self.launcher, self.job, settings.job);
        let secret = settings.secret.as_ref().map(|secret| secret.0.as_bytes());
        // Without a secret only one user's PEs can meet, so each user has a name of their own.
        let user = rustix::process::geteuid().as_raw().to_le_bytes();
        let key = Key::new(secret.unwrap_or(&user), secret.is_some()).narrowed(name.as_bytes());
        let root = match (host, self.exchange) {
            _ if !spans => None,
            (Some(host), _) if key.is_secret => {
                let mut ports = port.map_or_else(|| Root::ports_for(name.as_bytes()), |p| vec![p]);
                ports.retain(|port| Some(*port) != self.taken_port);
                if ports.is_empty() {
                    return Err(Error::Start(format!(
                        "the port in FARPUT_ROOT_ADDRESS is {}'s own: name another, or none",
                        self.launcher
                    )));
                }
                Some(Root::named(host, ports)?)
            }
            (_, Some(exchange)) => {
                return self.share(exchange, settings, deadline)?.named(own_name).place(settings);
            }
            _ => return Err(self.lacking(host.is_some(), key.is_secret)),
        };
        Ok(Place { key, root, overseen: settings.job.clone() })
    }

    fn lacking(&self, has_root: bool, has_secret: bool) -> Error {
        let root = "FARPUT_ROOT_ADDRESS (the machine of PE 0)";
        let secret = "FARPUT_SECRET (from `openssl rand -hex 16`, say)";
        let needs = match (has_root, has_secret) {
            (true, _) => secret.into(),
            (false, true) => root.into(),
            (false, false) => format!("{root} and {secret}"),
        };
        Error::Start(format!(
            "this job spans machines, and its launcher ({}) offers no private channel between \
             them: set {needs} to the same for every PE",
            self.launcher
        ))
    }

    /// The id that PE 0 makes. A launcher serves a process once, so later jobs use it again.
    fn share(
        &self,
        exchange: Exchange,
        settings: &Settings,
        deadline: Deadline,
    ) -> Result<UniqueId> {
        static SHARED: Mutex<Option<Result<UniqueId, String>>> = Mutex::new(None);
        let mine = (self.rank == 0).then(|| UniqueId::reachable(settings)).transpose()?;
        let mut shared = lock(&SHARED);
        let shared = shared.get_or_insert_with(|| {
            let mine = mine.map(|id| id.to_string());
            let text = match exchange {
                Exchange::Pmi(fd) => pmi::share(fd, mine, deadline),
                Exchange::Pmix => pmix::share(mine, deadline),
            };
            text.map_err(|error| error.to_string())?.parse().map_err(|e: Error| e.to_string())
        });
        shared.clone().map_err(|cause| {
            Error::Start(format!(
                "could not pass PE 0's address through {}: {cause}; with FARPUT_ROOT_ADDRESS and \
                 FARPUT_SECRET set, farput does without that",
                self.launcher
            ))
        })
    }
}
