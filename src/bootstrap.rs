//! Joins a job through `farput-rendezvous`, which knows neither farput's settings nor its MPI backend.

use std::sync::Arc;

use farput_core::Bootstrap;
use farput_rendezvous::launcher::{self, program_mpi};
use farput_rendezvous::{Config, Joiner, Launched, MpiChoice, Outcome, ThreadSeat, UniqueId};

use crate::membership::{Membership, MpiRanks};
use crate::settings::{Overrides, Settings};
use crate::{Backend, Result};

/// Where a PE learns its rank and finds its peers.
pub(crate) enum Rendezvous {
    /// From a launcher; with none, the PE is alone.
    Environment {
        /// It tells apart jobs of the same processes.
        name: String,
        /// Whether the program supplies the transport, so that no backend of farput's is used.
        own_transport: bool,
        /// Whether the program can take turns in MPI with farput's threads.
        can_pause: bool,
    },
    UniqueId {
        id: UniqueId,
        rank: usize,
        size: usize,
    },
    /// As for `UniqueId`, for a job that is being shrunk. Start-up ends once `give_up` says so.
    Survivors {
        id: UniqueId,
        rank: usize,
        size: usize,
        give_up: Arc<dyn Fn() -> bool + Send + Sync>,
    },
    Threads(ThreadSeat),
    /// Used for two all-gathers, and dropped before [`join`] returns.
    Custom(Box<dyn Bootstrap + Send>),
    #[cfg(feature = "ro-mpi")]
    Mpi(farput_backend_ro_mpi::Communicator),
}

/// The part of `settings` that start-up reads.
pub(crate) fn config(settings: &Settings) -> Config {
    register_mpi_backend();
    Config {
        start_timeout: settings.start_timeout,
        give_up: farput_os::interrupt::check().map(|check| Arc::new(check) as _),
        spin: settings.spin.into(),
        interface: settings.interface.clone(),
        root_address: settings.root_address.clone(),
        secret: settings.secret.as_ref().map(|secret| secret.0.clone()),
        rank: settings.rank,
        size: settings.size,
        job: settings.job.clone(),
    }
}

/// Keeps start-up from taking the backend's calls of MPI for the program's own.
fn register_mpi_backend() {
    #[cfg(feature = "ro-mpi")]
    program_mpi::note_backend(farput_backend_ro_mpi::is_applications);
}

/// Finds the job's other PEs, and starts to watch them.
pub(crate) fn join(how: Rendezvous, settings: &Settings) -> Result<Membership> {
    let config = &config(settings);
    let joined = match how {
        Rendezvous::Threads(seat) => seat.take(config),
        Rendezvous::UniqueId { id, rank, size } => Joiner::new(rank, size, config)?.with_id(&id),
        Rendezvous::Survivors { id, rank, size, give_up } => {
            let give_up = Arc::new(move || give_up() || farput_os::interrupt::is_interrupted());
            Joiner::new(rank, size, &Config { give_up: Some(give_up), ..config.clone() })?
                .with_id(&id)
        }
        Rendezvous::Custom(mut own) => {
            Joiner::new(own.rank(), own.size(), config)?.through(&mut *own)
        }
        #[cfg(feature = "ro-mpi")]
        Rendezvous::Mpi(mut ranks) => {
            let joined = Joiner::new(ranks.rank(), ranks.size(), config)?.through(&mut ranks)?;
            return Ok(Membership::new(joined, MpiRanks::Met(ranks)));
        }
        Rendezvous::Environment { name, own_transport, can_pause } => {
            let mpi = mpi_choice(settings, own_transport);
            return join_launched(&Launched { name: &name, mpi, can_pause, config }, settings);
        }
    };
    let why = "the PEs are not MPI ranks: run the program with mpirun, and let the job take its \
               ranks from that launcher";
    Ok(Membership::new(joined?, MpiRanks::Unavailable(why.into())))
}

fn mpi_choice(settings: &Settings, own_transport: bool) -> MpiChoice {
    match settings.backend {
        _ if own_transport || !Backend::RoMpi.is_compiled_in() => MpiChoice::Impossible,
        None => MpiChoice::Open,
        Some(Backend::RoMpi) => MpiChoice::Named,
        Some(_) => MpiChoice::Other,
    }
}

#[cfg_attr(not(feature = "ro-mpi"), expect(unused_variables))]
fn join_launched(launched: &Launched<'_>, settings: &Settings) -> Result<Membership> {
    use farput_rendezvous::MpiRanks::{Unavailable, World};
    match launched.join()? {
        Outcome::Joined(joined, World { launcher }) => {
            Ok(Membership::new(joined, MpiRanks::World { launcher }))
        }
        Outcome::Joined(joined, Unavailable(why)) => {
            Ok(Membership::new(joined, MpiRanks::Unavailable(why)))
        }
        #[cfg(feature = "ro-mpi")]
        Outcome::NeedsMpi { given, if_alone } => {
            let world = crate::backend::mpi::world(settings)?;
            if let Some((launcher, given)) = given {
                crate::backend::mpi::require_ranks(launcher, given, (world.rank(), world.size()))?;
            }
            match if_alone.filter(|_| world.size() == 1) {
                Some(problem) => Err(farput_rendezvous::Error::Start(problem).into()),
                None => join(Rendezvous::Mpi(world), settings),
            }
        }
        #[cfg(not(feature = "ro-mpi"))]
        Outcome::NeedsMpi { .. } => unreachable!("a build without MPI never falls back on it"),
    }
}

/// Refuses a program that calls MPI, where MPI would see each PE as a job of its own.
pub fn check_program_mpi() -> Result<()> {
    Ok(farput_rendezvous::check_program_mpi()?)
}

/// Whether a job that this process starts is likely to run over MPI, beside the program's own calls.
pub fn may_share_mpi() -> bool {
    let Ok(settings) = Settings::resolve(&Overrides::default()) else { return false };
    if let Some(named) = settings.backend {
        return named == Backend::RoMpi;
    }
    let config = config(&settings);
    program_mpi::is_called()
        && launcher::may_span_as_mpi_ranks(&config)
        && crate::backend::would_choose_mpi(&settings)
}

/// Keeps the children of a process that is going to join from taking its rank before it does.
pub fn reserve_rank() {
    if let Ok(settings) = Settings::resolve(&Overrides::default()) {
        launcher::reserve_rank(&config(&settings));
    }
}
