//! Joining the job that a launcher has started.
//!
//! The PEs meet on farput's own sockets wherever they can, whichever backend they want. They can
//! then name a rank that is missing or a backend that differs, and MPI is initialised only once
//! they have all chosen it. Only PEs that have no other way to find each other meet through MPI.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::deadline::Deadline;
use crate::launcher::program_mpi::{self, ProgramMpi};
use crate::launcher::{self, Incomplete, Launch, MpiFallback, Origin};
use crate::{Config, Error, Joiner, Membership, Result};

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

/// Whether a PE wants farput's MPI backend.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MpiChoice {
    /// The build has none, or the program supplies the transport.
    Impossible,
    /// The user has named another backend.
    Other,
    /// The choice of a backend is left to farput.
    Open,
    /// The user has named it.
    Named,
}

/// Whether PEs that have met are also the ranks of `MPI_COMM_WORLD`.
#[derive(Debug)]
pub enum MpiRanks {
    /// They are not, or farput cannot use them as such. The text says why, and what to change.
    Unavailable(String),
    /// They should be, though MPI may not have been initialised yet.
    World {
        /// The name of what started them.
        launcher: &'static str,
    },
}

/// How far [`Launched::join`] got.
#[derive(Debug)]
pub enum Outcome {
    /// The PEs have met.
    Joined(Membership, MpiRanks),
    /// The PEs can find each other only through `MPI_COMM_WORLD`, which the caller is to open and
    /// pass to [`Joiner::through`].
    NeedsMpi {
        /// The launcher's name, and the rank and size that MPI must also give, if it gave them.
        given: Option<(&'static str, (usize, usize))>,
        /// The error to give if MPI sees only one rank, which shows that it does not know the launcher.
        if_alone: Option<String>,
    },
}

/// One PE's way into a launcher's job.
#[derive(Debug)]
pub struct Launched<'a> {
    /// It tells apart jobs of the same processes.
    pub name: &'a str,
    /// Whether this PE wants the MPI backend.
    pub mpi: MpiChoice,
    /// Whether the program can take turns in MPI with farput's threads, as only a Rust program can.
    pub can_pause: bool,
    /// The settings.
    pub config: &'a Config,
}

impl Launched<'_> {
    /// Finds the other PEs. With no launcher, this is a job of one PE.
    pub fn join(&self) -> Result<Outcome> {
        let program_ranks = || ProgramMpi::running().filter(|mpi| mpi.size > 1);
        let alone = |mpi| Ok(Outcome::Joined(Joiner::new(0, 1, self.config)?.alone()?, mpi));
        match launcher::origin(self.config)? {
            Origin::Launcher(launch) => self.join_as(&launch),
            Origin::ChildOfPe => alone(MpiRanks::Unavailable(
                "this process is a child of a PE and runs alone, but MPI would give it the rank \
                 of its parent: unset FARPUT_BACKEND for it"
                    .into(),
            )),
            // MPI may know a launcher that leaves no sign for farput.
            Origin::Alone => match program_ranks() {
                Some(mpi) => self.join_as(&Launch::default().of_program_mpi(&mpi)),
                None if self.fallback() == MpiFallback::Always => {
                    Ok(Outcome::NeedsMpi { given: None, if_alone: None })
                }
                None => alone(self.mpi_ranks(&Launch::default())),
            },
            Origin::Incomplete(Incomplete { launch, local_size, problem }) => {
                if let Some(mpi) = program_ranks() {
                    return self.join_as(&launch.of_program_mpi(&mpi));
                }
                if !self.fallback().applies_to(&launch) {
                    return Err(Error::Start(problem));
                }
                launch.take_rank(self.name, self.config)?;
                let if_alone = (local_size != Some(1)).then_some(problem);
                Ok(Outcome::NeedsMpi { given: None, if_alone })
            }
        }
    }

    fn join_as(&self, launch: &Launch) -> Result<Outcome> {
        let Launch { launcher, rank, size, .. } = *launch;
        log::info!("PE {rank} of {size}, from {launcher}");
        let joiner = Joiner::new(rank, size, self.config)?;
        launch.take_rank(self.name, self.config)?;
        IS_NO_MPI_RANK.fetch_or(launch.overseer.is_some() && size > 1, Relaxed);
        check_program_mpi()?;
        if size == 1 {
            return Ok(Outcome::Joined(joiner.alone()?, self.mpi_ranks(launch)));
        }
        let deadline = &Deadline::of_start(self.config);
        Ok(match launch.place(self.name, self.config, deadline, self.fallback())? {
            Some(place) => Outcome::Joined(joiner.meet(&place)?, self.mpi_ranks(launch)),
            None => Outcome::NeedsMpi { given: Some((launcher, (rank, size))), if_alone: None },
        })
    }

    fn fallback(&self) -> MpiFallback {
        match self.mpi {
            MpiChoice::Impossible => MpiFallback::Never,
            _ if self.clash_with_program().is_some() => MpiFallback::Never,
            MpiChoice::Other => MpiFallback::IfSuited,
            MpiChoice::Open => MpiFallback::IfOffered,
            MpiChoice::Named => MpiFallback::Always,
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
        (must_take_turns && !(self.can_pause && self.mpi == MpiChoice::Named))
            .then(|| format!("this program calls MPI itself, so {SHARE_MPI}"))
    }

    /// Whether the PEs that have met can go on to use `MPI_COMM_WORLD`.
    fn mpi_ranks(&self, launch: &Launch) -> MpiRanks {
        let launcher = launch.launcher;
        if launch.overseer.is_some() && launch.size > 1 {
            let why = "oshrun and `farput run` start MPI ranks only with `--backend ro-mpi`: \
                       add that, or use mpirun";
            MpiRanks::Unavailable(why.into())
        } else if !launch.starts_mpi && self.mpi != MpiChoice::Named {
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
}
