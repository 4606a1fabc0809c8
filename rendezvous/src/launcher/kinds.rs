//! The launchers that farput recognises, and the environment variables of each.

/// Names of variables. Where one value is wanted, the first that is set gives it.
type Names = &'static [&'static str];

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Kind {
    pub name: &'static str,
    /// The launcher is present if all of these are set.
    pub signs: Names,
    pub rank: Names,
    pub size: Names,
    /// The number of PEs on this machine.
    pub local_size: Names,
    /// The number of machines.
    pub machines: Names,
    /// These together tell the job from others.
    pub job: Names,
    /// How the names of the processes that start its ranks begin.
    pub daemons: Names,
    pub style: Style,
}

/// What else a launcher offers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Style {
    /// It is no launcher: the user or `farput run` has set farput's own variables.
    Own,
    /// It names the root machine in `MASTER_ADDR`.
    Torchrun,
    /// As `Torchrun`, but known only by variables that any script may set.
    Torch,
    /// It serves PMIx.
    Pmix,
    /// It serves PMI, also without `init` and `finalize`.
    Hydra,
    /// Its list of nodes gives the root machine. It serves PMI or PMIx if their variables are set.
    Slurm,
    /// It serves PMI or PMIx if their variables are set.
    Pmi,
    /// As `Pmi`, with a further service that only the machine's own MPI library speaks.
    Cray,
    /// It offers no way to meet.
    Bare,
}

const BARE: Kind = Kind {
    name: "",
    signs: &[],
    rank: &[],
    size: &[],
    local_size: &[],
    machines: &[],
    job: &[],
    daemons: &[],
    style: Style::Bare,
};

/// A launcher that is known only by the variable with its rank.
const fn only(name: &'static str, rank: Names) -> Kind {
    Kind { name, signs: rank, rank, ..BARE }
}

/// Where the processes above this one do not show which of two launchers is the inner one, the
/// earlier in this list is taken for it.
pub(super) const KINDS: &[Kind] = &[
    Kind {
        size: &["FARPUT_SIZE"],
        job: &["FARPUT_JOB"],
        style: Style::Own,
        ..only("FARPUT_RANK", &["FARPUT_RANK"])
    },
    Kind {
        name: "torchrun",
        signs: &["TORCHELASTIC_RUN_ID"],
        rank: &["RANK"],
        size: &["WORLD_SIZE"],
        local_size: &["LOCAL_WORLD_SIZE"],
        // Machines may know the master by different names, and count restarts differently.
        job: &["TORCHELASTIC_RUN_ID", "MASTER_PORT"],
        style: Style::Torchrun,
        ..BARE
    },
    Kind {
        name: "Open MPI's mpirun",
        signs: &["OMPI_COMM_WORLD_SIZE"],
        rank: &["OMPI_COMM_WORLD_RANK"],
        size: &["OMPI_COMM_WORLD_SIZE"],
        local_size: &["OMPI_COMM_WORLD_LOCAL_SIZE"],
        // In version 4 the namespace has only 16 bits that differ, but the other is random.
        job: &["PMIX_NAMESPACE", "OMPI_MCA_orte_precondition_transports"],
        daemons: &["orte", "prte", "mpirun", "mpiexec"],
        style: Style::Pmix,
        ..BARE
    },
    Kind {
        name: "MPICH's mpirun",
        signs: &["MPI_LOCALNRANKS", "PMI_SIZE"],
        rank: &["PMI_RANK"],
        size: &["PMI_SIZE"],
        local_size: &["MPI_LOCALNRANKS"],
        daemons: &["hydra_"],
        style: Style::Hydra,
        ..BARE
    },
    Kind {
        name: "Flux",
        signs: &["FLUX_JOB_ID", "FLUX_JOB_NNODES"],
        rank: &["FLUX_TASK_RANK", "PMI_RANK"],
        size: &["FLUX_JOB_SIZE", "PMI_SIZE"],
        machines: &["FLUX_JOB_NNODES"],
        job: &["FLUX_JOB_ID"],
        daemons: &["flux-shell"],
        style: Style::Pmi,
        ..BARE
    },
    Kind {
        name: "srun",
        signs: &["SLURM_STEP_NUM_TASKS"],
        rank: &["SLURM_PROCID"],
        size: &["SLURM_STEP_NUM_TASKS"],
        machines: &["SLURM_STEP_NUM_NODES"],
        job: &["SLURM_JOB_ID", "SLURM_STEP_ID"],
        daemons: &["slurmstepd"],
        style: Style::Slurm,
        ..BARE
    },
    Kind {
        size: &["PMI_SIZE"],
        local_size: &["PALS_LOCAL_SIZE", "PMI_LOCAL_SIZE"],
        job: &["PALS_APID"],
        daemons: &["palsd"],
        style: Style::Cray,
        ..only("Cray's PALS", &["PALS_RANKID"])
    },
    Kind { job: &["ALPS_APP_ID"], style: Style::Cray, ..only("Cray's aprun", &["ALPS_APP_PE"]) },
    Kind {
        size: &["PMI_SIZE"],
        local_size: &["PMI_LOCAL_SIZE"],
        job: &["PMI_JOBID"],
        style: Style::Pmi,
        ..only("a PMI launcher", &["PMI_RANK"])
    },
    Kind {
        name: "a launcher that sets RANK and WORLD_SIZE",
        signs: &["RANK", "WORLD_SIZE"],
        rank: &["RANK"],
        size: &["WORLD_SIZE"],
        local_size: &["LOCAL_WORLD_SIZE"],
        job: &["MASTER_PORT"],
        style: Style::Torch,
        ..BARE
    },
    Kind {
        size: &["JSM_NAMESPACE_SIZE"],
        local_size: &["JSM_NAMESPACE_LOCAL_SIZE"],
        job: &["PMIX_NAMESPACE"],
        style: Style::Pmi,
        ..only("jsrun", &["JSM_NAMESPACE_RANK"])
    },
    Kind {
        size: &["MV2_COMM_WORLD_SIZE"],
        local_size: &["MV2_COMM_WORLD_LOCAL_SIZE"],
        ..only("MVAPICH's mpirun", &["MV2_COMM_WORLD_RANK"])
    },
    Kind { size: &["HOROVOD_SIZE"], ..only("horovodrun", &["HOROVOD_RANK"]) },
    Kind { size: &["MP_PROCS"], ..only("poe", &["MP_CHILD"]) },
    Kind {
        job: &["PMIX_NAMESPACE"],
        style: Style::Pmix,
        ..only("a PMIx launcher", &["PMIX_RANK"])
    },
    // The rest show a launcher without describing its job, so that it is not taken for none.
    Kind { signs: &["PMI_PORT"], ..only("a launcher that serves PMI on a port", &["PMI_ID"]) },
    Kind { signs: &["PMI_FD"], ..only("a PMI launcher", &["PMI_RANK"]) },
    Kind { signs: &["PMI_SIZE"], size: &["PMI_SIZE"], ..only("a PMI launcher", &["PMI_RANK"]) },
    only("Open MPI's mpirun", &["OMPI_COMM_WORLD_RANK"]),
    Kind { size: &["FLUX_JOB_SIZE"], ..only("Flux", &["FLUX_TASK_RANK"]) },
    Kind {
        signs: &["LOCAL_RANK", "WORLD_SIZE"],
        size: &["WORLD_SIZE"],
        ..only("a launcher that sets LOCAL_RANK and WORLD_SIZE", &["RANK"])
    },
];

impl Kind {
    /// The values that place a process in one job of this launcher, or `None` if it is absent.
    pub fn signature<'a>(&self, get: impl Fn(&str) -> Option<&'a str>) -> Option<String> {
        // Open MPI gives itself a PMIx rank when it starts with no launcher.
        let is_singleton = self.signs == ["PMIX_RANK"] && get("OMPI_MCA_ess") == Some("singleton");
        if is_singleton || !self.signs.iter().all(|name| get(name).is_some()) {
            return None;
        }
        let first = |names: Names| names.iter().find_map(|name| get(name));
        let rest: Vec<_> = self.signs.iter().chain(self.job).map(|name| get(name)).collect();
        Some(format!("{:?} {:?} {:?} {rest:?}", self.signs, first(self.rank), first(self.size)))
    }

    /// Whether scripts and libraries also set its variables, to repeat what another launcher says.
    pub fn may_repeat(&self) -> bool {
        self.daemons.is_empty() && !matches!(self.style, Style::Own | Style::Torchrun)
    }
}
