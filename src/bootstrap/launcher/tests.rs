use std::time::Duration;

use super::*;
use crate::settings::{Environment, Overrides};

type Pairs<'a> = &'a [(&'a str, &'a str)];

const SECRET: (&str, &str) = ("FARPUT_SECRET", "0123456789abcdef");
const SLURM: Pairs = &[("SLURM_STEP_NUM_TASKS", "2"), ("SLURM_PROCID", "1")];
const TORCH: Pairs = &[
    ("TORCHELASTIC_RUN_ID", "none"),
    ("RANK", "5"),
    ("WORLD_SIZE", "8"),
    ("MASTER_ADDR", "127.0.0.1"),
    ("MASTER_PORT", "29500"),
];

fn read(groups: &[Pairs]) -> Result<(Option<Launch>, Settings)> {
    let environment = Environment::of(&groups.concat());
    let settings = Settings::resolve_in(&environment, &Overrides::default())?;
    Ok((detect(&environment, &settings)?, settings))
}

fn place(groups: &[Pairs]) -> Result<Place> {
    let (launch, settings) = read(groups)?;
    launch.unwrap().place("", &settings, Deadline::after(Duration::from_secs(1)))
}

fn refusal(groups: &[Pairs]) -> String {
    place(groups).err().unwrap().to_string()
}

#[test]
fn the_innermost_launcher_wins() {
    let rank = |groups: &[Pairs]| read(groups).unwrap().0.map(|launch| launch.rank);
    let open_mpi = &[("OMPI_COMM_WORLD_SIZE", "4"), ("OMPI_COMM_WORLD_RANK", "3")];
    let run = &[("FARPUT_RANK", "0"), ("FARPUT_SIZE", "2"), ("FARPUT_JOB", "j")];
    assert_eq!(rank(&[SLURM]), Some(1));
    assert_eq!(rank(&[SLURM, open_mpi]), Some(3));
    assert_eq!(rank(&[SLURM, open_mpi, TORCH]), Some(5));
    assert_eq!(rank(&[SLURM, open_mpi, TORCH, run]), Some(0));
}

#[test]
fn a_batch_script_without_srun_is_alone() {
    assert_eq!(read(&[&[("SLURM_PROCID", "0"), ("SLURM_NTASKS", "8")]]).unwrap().0, None);
}

#[test]
fn half_a_description_is_refused() {
    assert!(refusal(&[&[("FARPUT_RANK", "1")]]).contains("FARPUT_SIZE"));
    assert!(refusal(&[&[("FARPUT_RANK", "1"), ("FARPUT_SIZE", "2")]]).contains("FARPUT_JOB"));
    assert!(refusal(&[&[("PMIX_RANK", "1")]]).contains("FARPUT_SIZE"));
    assert!(refusal(&[&[("SLURM_STEP_NUM_TASKS", "2")]]).contains("SLURM_PROCID"));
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
