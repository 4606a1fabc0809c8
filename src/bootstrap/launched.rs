//! Joining the job that a launcher has started.
//!
//! The PEs meet on farput's own sockets wherever they can, whichever backend they want. They can
//! then name a rank that is missing or a backend that differs, and MPI is initialised only once
//! they have all chosen it. Only PEs that have no other way to find each other meet through MPI.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::deadline::Deadline;
use super::launcher::{self, Incomplete, Launch, MpiFallback, Origin};
use super::program_mpi::{self, ProgramMpi};
use super::{Joiner, Membership, MpiRanks, alone};
use crate::settings::{Environment, Overrides, Settings};
use crate::{Backend, Error, Result};

/// What a program must do to call MPI while farput runs over it.
const SHARE_MPI: &str = "it must ask for MPI_THREAD_MULTIPLE in MPI_Init_thread, which over TCP \
    needs Open MPI 5 or MPICH";

/// Whether this process is one of several PEs of `farput run`, which starts no MPI ranks.
static IS_NO_MPI_RANK: AtomicBool = AtomicBool::new(false);

/// Refuses a program that calls MPI, where MPI would see each PE as a job of its own.
///
/// A call from one of the program's libraries shows only once it has been made, so the end of a
/// job checks again.
pub fn check_program_mpi() -> Result<()> {
    if IS_NO_MPI_RANK.load(Relaxed) && program_mpi::is_called() {
        return Err(Error::Start(
            "this program also calls MPI, which under oshrun or `farput run` sees each PE as a \
             job of its own: use mpirun"
                .into(),
        ));
    }
    Ok(())
}

/// Whether a job that this process starts is likely to run over MPI, beside the program's own calls.
pub fn may_share_mpi() -> bool {
    let environment = Environment::of_process();
    let Ok(settings) = Settings::resolve_in(&environment, &Overrides::default()) else {
        return false;
    };
    if let Some(named) = settings.backend {
        return named == Backend::RoMpi;
    }
    let spans = || match launcher::origin(&environment, &settings) {
        Ok(Origin::Launcher(launch)) => launch.starts_mpi && launch.may_span(),
        Ok(Origin::Incomplete(_)) => true,
        _ => false,
    };
    program_mpi::is_called() && spans() && crate::backend::would_choose_mpi(&settings)
}

/// One PE's way into a launcher's job.
pub(super) struct Launched<'a> {
    /// It tells apart jobs of the same processes.
    pub name: &'a str,
    /// Whether the program supplies the transport, so that no backend of farput's is used.
    pub own_transport: bool,
    /// Whether the program can take turns in MPI with farput's threads, as only Rust's can.
    pub can_pause: bool,
    pub settings: &'a Settings,
    pub deadline: Deadline,
}

impl Launched<'_> {
    pub fn join(&self) -> Result<Membership> {
        let program_ranks = || ProgramMpi::running().filter(|mpi| mpi.size > 1);
        match launcher::origin(&Environment::of_process(), self.settings)? {
            Origin::Launcher(launch) => self.join_as(&launch),
            Origin::ChildOfPe => {
                let why = "this process is a child of a PE and runs alone, but MPI would give it \
                           the rank of its parent: unset FARPUT_BACKEND for it";
                Ok(Membership { mpi: MpiRanks::Unavailable(why.into()), ..alone(self.settings) })
            }
            // MPI may know a launcher that leaves no sign for farput.
            Origin::Alone => match program_ranks() {
                Some(mpi) => self.join_as(&Launch::default().of_program_mpi(&mpi)),
                None if self.fallback() == MpiFallback::Always => {
                    self.meet_through_mpi(|_, _| Ok(()))
                }
                None => Ok(Membership {
                    mpi: self.mpi_ranks(&Launch::default()),
                    ..alone(self.settings)
                }),
            },
            Origin::Incomplete(Incomplete { launch, local_size, problem }) => {
                if let Some(mpi) = program_ranks() {
                    return self.join_as(&launch.of_program_mpi(&mpi));
                }
                if !self.fallback().applies_to(&launch) {
                    return Err(Error::Start(problem));
                }
                launch.take_rank(self.name, self.settings)?;
                // An MPI library that does not know this launcher sees a job of one rank.
                self.meet_through_mpi(|_, size| match (size, local_size) {
                    (1, Some(1)) | (2.., _) => Ok(()),
                    _ => Err(Error::Start(problem)),
                })
            }
        }
    }

    fn join_as(&self, launch: &Launch) -> Result<Membership> {
        let Launch { launcher, rank, size, .. } = *launch;
        log::info!("PE {rank} of {size}, from {launcher}");
        let joiner = Joiner::new(rank, size, self.settings, self.deadline)?;
        launch.take_rank(self.name, self.settings)?;
        IS_NO_MPI_RANK.fetch_or(launch.overseer.is_some() && size > 1, Relaxed);
        check_program_mpi()?;
        let membership = if size == 1 {
            alone(self.settings)
        } else {
            match launch.place(self.name, self.settings, self.deadline, self.fallback())? {
                Some(place) => {
                    Joiner { overseen: place.overseen.clone(), ..joiner }.meet(|| Ok(place))?
                }
                None => {
                    return self
                        .meet_through_mpi(|r, n| require_ranks(launcher, (rank, size), (r, n)));
                }
            }
        };
        Ok(Membership { mpi: self.mpi_ranks(launch), ..membership })
    }

    fn names_mpi(&self) -> bool {
        self.settings.backend == Some(Backend::RoMpi)
    }

    fn fallback(&self) -> MpiFallback {
        match self.settings.backend {
            _ if !cfg!(feature = "ro-mpi") || self.own_transport => MpiFallback::Never,
            _ if self.clash_with_program().is_some() => MpiFallback::Never,
            None => MpiFallback::IfOffered,
            Some(Backend::RoMpi) => MpiFallback::Always,
            Some(_) => MpiFallback::Never,
        }
    }

    /// Why farput cannot call MPI beside the program's own calls, if it cannot.
    fn clash_with_program(&self) -> Option<String> {
        if program_mpi::will_start_unasked() {
            let why = "this program initialises MPI later, and MPI allows that only once";
            return Some(format!("{why}: before farput starts, {SHARE_MPI}"));
        }
        // A Rust program that names the backend has agreed to take turns with farput's threads.
        let must_take_turns = program_mpi::has_started()
            && !ProgramMpi::running().is_some_and(|mpi| mpi.allows_threads);
        (must_take_turns && !(self.can_pause && self.names_mpi()))
            .then(|| format!("this program calls MPI itself, so {SHARE_MPI}"))
    }

    /// Whether the PEs that have met can go on to use `MPI_COMM_WORLD`.
    fn mpi_ranks(&self, launch: &Launch) -> MpiRanks {
        let launcher = launch.launcher;
        if launch.overseer.is_some() && launch.size > 1 {
            let why = "oshrun and `farput run` start MPI ranks only with `--backend ro-mpi`: \
                       add that, or use mpirun";
            MpiRanks::Unavailable(why.into())
        } else if !launch.starts_mpi && !self.names_mpi() {
            MpiRanks::Unavailable(format!(
                "the PEs are not MPI ranks, since their launcher ({launcher}) offers no PMI or PMIx: \
                 use mpirun, or srun with --mpi=pmix"
            ))
        } else if let Some(why) = self.clash_with_program() {
            MpiRanks::Unavailable(why)
        } else {
            MpiRanks::World { launcher }
        }
    }

    /// Meets through `MPI_COMM_WORLD`, if `check` accepts its rank and size.
    #[cfg(feature = "ro-mpi")]
    fn meet_through_mpi(
        &self,
        check: impl FnOnce(usize, usize) -> Result<()>,
    ) -> Result<Membership> {
        use farput_core::Bootstrap;
        let world = crate::backend::mpi::world(self.settings)?;
        check(world.rank(), world.size())?;
        super::join(super::Rendezvous::Mpi(world), self.settings)
    }

    #[cfg(not(feature = "ro-mpi"))]
    fn meet_through_mpi(&self, _: impl FnOnce(usize, usize) -> Result<()>) -> Result<Membership> {
        unreachable!("a build without MPI never falls back on it")
    }
}

/// Refuses an MPI library that sees another rank or size than the `launcher` gave.
pub(crate) fn require_ranks(
    launcher: &str,
    given: (usize, usize),
    mpi: (usize, usize),
) -> Result<()> {
    if given == mpi {
        return Ok(());
    }
    #[cfg(feature = "ro-mpi")]
    let library = farput_backend_ro_mpi::library_version();
    #[cfg(not(feature = "ro-mpi"))]
    let library = "none";
    Err(Error::Start(format!(
        "{launcher} started {} ranks and gave this process rank {}, but this program's MPI library \
         ({library}) sees {} and gives it rank {}: use that library's own mpirun",
        given.1, given.0, mpi.1, mpi.0
    )))
}
