use std::time::Duration;

use farput_os::Environment;

use super::launch::Exchange;
use super::lineage::Process;
use super::*;
use crate::deadline::Deadline;
use crate::place::Place;
use crate::{Config, Error, Result};

type Pairs<'a> = &'a [(&'a str, &'a str)];

const SECRET: (&str, &str) = ("FARPUT_SECRET", "0123456789abcdef");
const SLURM: Pairs = &[
    ("SLURM_STEP_NUM_TASKS", "2"),
    ("SLURM_PROCID", "1"),
    ("SLURM_JOB_ID", "7"),
    ("SLURM_STEP_NUM_NODES", "1"),
];
const OPEN_MPI: Pairs = &[("OMPI_COMM_WORLD_SIZE", "4"), ("OMPI_COMM_WORLD_RANK", "3")];
const BY_HAND: Pairs = &[("FARPUT_RANK", "0"), ("FARPUT_SIZE", "3"), ("FARPUT_JOB", "j")];
const PLAIN: Pairs = &[("RANK", "4"), ("WORLD_SIZE", "6"), ("MASTER_ADDR", "127.0.0.1")];
const TORCH: Pairs = &[
    ("TORCHELASTIC_RUN_ID", "none"),
    ("RANK", "5"),
    ("WORLD_SIZE", "8"),
    ("MASTER_ADDR", "127.0.0.1"),
    ("MASTER_PORT", "29500"),
];

/// What the last of a line of processes finds. Each has a name, and adds variables to its parent's.
fn descend(generations: &[(&str, Pairs)]) -> Result<(Origin, Config)> {
    let (mut variables, mut lineage) = (Vec::new(), Vec::new());
    for (name, added) in generations {
        variables.splice(0..0, added.iter().copied());
        let environment =
            variables.iter().map(|(name, value)| format!("{name}={value}\0")).collect();
        lineage.insert(0, Process { name: name.to_string(), environment, ..Process::default() });
    }
    let environment = Environment::of(&variables);
    let text = |name| environment.get(name).map(str::to_owned);
    let number = |name| environment.get(name)?.parse().ok();
    let root = environment.get("FARPUT_ROOT_ADDRESS").and_then(|root| root.split_once(':'));
    let config = Config {
        rank: number("FARPUT_RANK"),
        size: number("FARPUT_SIZE"),
        job: text("FARPUT_JOB"),
        secret: text("FARPUT_SECRET"),
        root_address: root.map(|(host, port)| (host.into(), port.parse().ok())),
        ..Config::default()
    };
    Ok((detect::origin_among(&environment, &config, || lineage)?, config))
}

fn launch(generations: &[(&str, Pairs)]) -> Result<(Launch, Config)> {
    match descend(generations)? {
        (Origin::Launcher(launch), config) => Ok((launch, config)),
        (Origin::Incomplete(incomplete), _) => Err(Error::Start(incomplete.problem)),
        (other, _) => panic!("{other:?}"),
    }
}

fn rank(generations: &[(&str, Pairs)]) -> usize {
    launch(generations).unwrap().0.rank
}

fn place_with(groups: &[Pairs], fallback: MpiFallback) -> Result<Option<Place>> {
    let (launch, config) = launch(&[("", &groups.concat())])?;
    launch.place("", &config, &Deadline::after(Duration::from_millis(1)), fallback)
}

fn place(groups: &[Pairs]) -> Result<Place> {
    place_with(groups, MpiFallback::Never).map(Option::unwrap)
}

fn refusal(groups: &[Pairs]) -> String {
    place(groups).err().unwrap().to_string()
}

#[test]
fn the_innermost_launcher_wins() {
    let launchers = [(SLURM, 1), (OPEN_MPI, 3), (BY_HAND, 0), (PLAIN, 4)];
    for (outer, _) in launchers {
        for (inner, expected) in launchers.into_iter().filter(|(inner, _)| *inner != outer) {
            assert_eq!(rank(&[("init", &[]), ("sh", outer), ("pe", inner)]), expected);
            assert_eq!(rank(&[("sh", outer), ("sh", &[]), ("sh", inner), ("pe", &[])]), expected);
        }
    }
    assert_eq!(rank(&[("sh", OPEN_MPI), ("python", SLURM), ("pe", TORCH)]), 5);
}

#[test]
fn variables_that_a_daemon_hands_on_are_not_taken_for_its_own() {
    let both = &[SLURM, OPEN_MPI].concat();
    assert_eq!(rank(&[("slurmstepd", &[]), ("pe", both)]), 1);
    assert_eq!(rank(&[("orted", &[]), ("pe", both)]), 3);
}

#[test]
fn launchers_that_nothing_orders_follow_the_list_or_conflict() {
    let rank = |groups: &[Pairs]| launch(&[("pe", &groups.concat())]).map(|(l, _)| l.rank);
    assert_eq!(rank(&[SLURM, OPEN_MPI]).unwrap(), 3);
    assert_eq!(rank(&[SLURM, OPEN_MPI, TORCH]).unwrap(), 5);
    assert_eq!(rank(&[SLURM, OPEN_MPI, TORCH, BY_HAND]).unwrap(), 0);
    let one_rank: Pairs = &[("OMPI_COMM_WORLD_SIZE", "1"), ("OMPI_COMM_WORLD_RANK", "0")];
    for other in [PLAIN, one_rank] {
        let message = rank(&[SLURM, other]).unwrap_err().to_string();
        assert!(message.contains("nested") && message.contains("TASKS=2"), "{message}");
    }
}

#[test]
fn farput_run_knows_the_launchers_outside_it_without_any_ancestor() {
    let job = format!("farput-run-0+{}", nesting::outer_tags(&Environment::of(SLURM)).join("+"));
    let run: Pairs = &[("FARPUT_RANK", "0"), ("FARPUT_SIZE", "3"), ("FARPUT_JOB", &job)];
    let (inside, _) = launch(&[("pe", &[SLURM, run].concat())]).unwrap();
    assert_eq!((inside.rank, inside.overseer.as_ref()), (0, Some(&job)));
    let (outside, _) = launch(&[("pe", &[SLURM, run, OPEN_MPI].concat())]).unwrap();
    assert_eq!((outside.rank, outside.overseer), (3, None));
}

#[test]
fn a_script_that_repeats_a_launchers_numbers_keeps_its_services() {
    let slurm = &[SLURM, &[("PMIX_RANK", "1")]].concat();
    let script: Pairs = &[("RANK", "1"), ("WORLD_SIZE", "2"), ("MASTER_ADDR", "far")];
    let (launch, _) = launch(&[("slurmstepd", &[]), ("sh", slurm), ("pe", script)]).unwrap();
    assert_eq!((launch.launcher, launch.rank, launch.exchange), ("srun", 1, Some(Exchange::Pmix)));
}

#[test]
fn what_no_launcher_has_set_leaves_a_program_alone() {
    let batch_script = [("SLURM_PROCID", "0"), ("SLURM_NTASKS", "8")];
    let open_mpi_alone = [("PMIX_RANK", "0"), ("OMPI_MCA_ess", "singleton")];
    for variables in [batch_script, open_mpi_alone, [("RANK", "3"), ("LOCAL_RANK", "0")]] {
        assert_eq!(descend(&[("pe", &variables)]).unwrap().0, Origin::Alone);
    }
}

#[test]
fn half_a_description_is_refused() {
    assert!(refusal(&[&[("FARPUT_RANK", "1")]]).contains("FARPUT_SIZE"));
    assert!(refusal(&[&[("FARPUT_SIZE", "2")]]).contains("FARPUT_RANK"));
    assert!(refusal(&[&[("FARPUT_RANK", "1"), ("FARPUT_SIZE", "2")]]).contains("FARPUT_JOB"));
    assert!(refusal(&[&[("SLURM_STEP_NUM_TASKS", "2")]]).contains("SLURM_PROCID"));
}

#[test]
fn a_sign_of_any_launcher_is_refused_by_name_with_advice_that_works() {
    for sign in
        ["PMIX_RANK", "PMI_RANK", "PALS_RANKID", "ALPS_APP_PE", "MP_CHILD", "FLUX_TASK_RANK"]
    {
        let message = refusal(&[&[(sign, "1")]]);
        assert!(message.contains(sign) && message.contains("set FARPUT_SIZE"), "{message}");
        let advised = [(sign, "1"), ("FARPUT_SIZE", "2"), ("FARPUT_JOB", "j")];
        assert_eq!(rank(&[("pe", &advised)]), 1);
    }
    assert!(refusal(&[&[("PMI_PORT", "localhost:1"), ("PMI_ID", "1")]]).contains("PMI_PORT"));
    assert!(refusal(&[&[("LOCAL_RANK", "1"), ("WORLD_SIZE", "2")]]).contains("FARPUT_RANK"));
}

#[test]
fn a_job_that_nothing_tells_from_others_is_refused() {
    assert!(refusal(&[PLAIN]).contains("MASTER_PORT or FARPUT_JOB"));
    for name in [("MASTER_PORT", "29500"), ("FARPUT_JOB", "j"), SECRET] {
        assert!(place(&[PLAIN, &[name]]).unwrap().root.is_none());
    }
}

#[test]
fn crays_launchers_meet_on_one_machine_or_through_mpi() {
    let pals = |local| {
        [("PALS_RANKID", "1"), ("PALS_APID", "a"), ("PMI_SIZE", "4"), ("PALS_LOCAL_SIZE", local)]
    };
    assert!(place(&[&pals("4")]).unwrap().root.is_none());
    let srun: Pairs = &[("SLURM_STEP_NUM_NODES", "2"), ("PALS_RANKID", "1")];
    for across in [&[&pals("2")[..]][..], &[srun, SLURM]] {
        assert!(place_with(across, MpiFallback::IfOffered).unwrap().is_none());
        assert!(place_with(across, MpiFallback::IfSuited).unwrap().is_none());
        assert!(refusal(across).contains("FARPUT_SECRET"));
    }
    // Without Cray's plug-in, only a backend that is named tries MPI.
    let plain = &[&srun[..1], SLURM];
    assert!(place_with(plain, MpiFallback::IfOffered).is_err());
    assert!(place_with(plain, MpiFallback::Always).unwrap().is_none());
}

#[test]
fn a_flux_job_on_one_machine_opens_no_port() {
    let flux = |id| {
        let pmi = [("PMI_RANK", "1"), ("PMI_SIZE", "2"), ("PMI_FD", "999")];
        place(&[&pmi, &[("FLUX_JOB_NNODES", "1"), ("FLUX_JOB_ID", id)]]).unwrap()
    };
    assert!(flux("a").root.is_none());
    assert_eq!(flux("a").local_door(), flux("a").local_door());
    assert_ne!(flux("a").local_door(), flux("b").local_door());
}

#[test]
fn only_a_job_across_machines_has_a_port_and_it_needs_a_secret() {
    assert!(place(&[TORCH, &[("LOCAL_WORLD_SIZE", "8")]]).unwrap().root.is_none());
    let half = &[("LOCAL_WORLD_SIZE", "4")];
    assert!(refusal(&[TORCH, half]).contains("FARPUT_SECRET"));
    assert!(place(&[TORCH, half, &[SECRET]]).unwrap().root.is_some());
}

#[test]
fn the_port_of_torchrun_is_never_taken() {
    let own = &[("LOCAL_WORLD_SIZE", "4"), SECRET, ("FARPUT_ROOT_ADDRESS", "127.0.0.1:29500")];
    assert!(refusal(&[TORCH, own]).contains("torchrun's own"));
}

#[test]
fn the_first_host_of_a_slurm_list_is_found() {
    for (list, first) in [
        ("node7", "node7"),
        ("a,b[1-2]", "a"),
        ("gpu[008-011,020],cpu1", "gpu008"),
        ("r[1,3]n[05-06]-ib,x[1-2]", "r1n05-ib"),
    ] {
        assert_eq!(detect::first_host(list), first);
    }
}
