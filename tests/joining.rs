//! Which job a process joins, and what it needs to join it.

use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::process::Command;

use farput::Job;
use farput_backend_ipc::exchange_descriptors;
use farput_test_support::pes::*;

/// Starts a job, and says where this PE stands or why it could not.
fn introduce() {
    match Job::start() {
        Ok(job) => {
            pass_round(job.context()).unwrap();
            say(format_args!("{} of {}", job.context().pe(), job.context().size()));
        }
        Err(error) => say(error),
    }
}

fn heard(commands: Vec<Command>) -> Vec<String> {
    start_all(commands).iter_mut().flat_map(Pe::hear_all).collect()
}

#[test]
fn a_child_of_a_pe_runs_alone() {
    if std::env::var_os("IS_HELPER").is_some() {
        return introduce();
    }
    if !is_pe() {
        let expected = ["0 of 1", "0 of 1", "0 of 2", "0 of 1", "0 of 1", "1 of 2"];
        return assert_eq!(heard(by_hand(2)), expected);
    }
    // The shell stays between the two processes, since it has a second command.
    let helper = || under(&["IS_HELPER=1", "sh", "-c", r#""$@" && true"#, "sh"]).status().unwrap();
    let job = Job::start().unwrap();
    assert!(helper().success());
    drop(job);
    assert!(helper().success());
    introduce();
}

#[test]
fn programs_that_a_script_runs_in_turn_each_take_its_rank() {
    if is_pe() {
        return introduce();
    }
    let twice = by_hand_under(2, |_| vec!["sh", "-c", r#""$@" && "$@""#, "sh"]);
    assert_eq!(heard(twice), ["0 of 2", "0 of 2", "1 of 2", "1 of 2"]);
}

#[test]
fn a_rank_that_another_process_has_is_refused_with_advice_that_works() {
    if is_pe() {
        introduce();
        return drop(listen());
    }
    let mut commands = by_hand(2);
    let mut pes = [0, 1].map(|rank| Pe::start(&mut commands[rank]));
    assert_eq!([pes[0].hear(), pes[1].hear()], ["0 of 2", "1 of 2"]);
    let message = Pe::start(&mut commands[1]).hear();
    assert!(
        message.contains("already has a PE 1") && message.contains("FARPUT_SIZE=1"),
        "{message}"
    );
    let alone = commands[1].env("FARPUT_RANK", "0").env("FARPUT_SIZE", "1");
    assert_eq!(Pe::start(alone).hear(), "0 of 1");
}

#[test]
fn workers_that_a_script_starts_ignore_the_launcher_around_it() {
    if is_pe() {
        return introduce();
    }
    let script = r#"export WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 FARPUT_JOB=workers-$$
        RANK=0 "$@" & RANK=1 "$@"; wait"#;
    for outer in [
        ["SLURM_STEP_NUM_TASKS=1", "SLURM_PROCID=0"],
        ["OMPI_COMM_WORLD_SIZE=3", "OMPI_COMM_WORLD_RANK=2"],
    ] {
        let command = under(&[&outer[..], &["sh", "-c", script, "sh"]].concat());
        assert_eq!(heard(vec![command]), ["0 of 2", "1 of 2"]);
    }
}

#[test]
fn a_soft_limit_on_descriptors_does_not_matter_and_a_hard_one_is_named() {
    if is_pe() {
        return introduce();
    }
    let limited = |option: &str, limit: usize| {
        let script = format!(r#"ulimit {option} {limit} && exec "$@""#);
        heard(by_hand_under(4, |_| vec!["sh", "-c", &script, "sh"]))
    };
    let all = ["0 of 4", "1 of 4", "2 of 4", "3 of 4"];
    for limit in 5..18 {
        assert_eq!(limited("-Sn", limit), all, "under a soft limit of {limit}");
    }
    let message = limited("-n", 9).remove(0);
    assert!(message.contains("ulimit -n"), "{message}");
    let need = message.split(' ').find_map(|word| word.parse().ok()).unwrap();
    assert_eq!(limited("-n", need), all);
}

#[test]
fn members_of_a_running_job_pass_each_other_descriptors() {
    let senders = farput::spawn(4, |job| {
        let (pe, team) = (job.context(), job.context().team_world());
        let (mut reader, writer) = std::io::pipe().unwrap();
        // PE 2 has nothing to give.
        let mine = (pe.pe() != 2).then(|| writer.as_fd());
        exchange_descriptors(&mut pe.bootstrap(&team), mine, |rank, file| {
            std::fs::File::from(file).write_all(&[rank as u8, pe.pe() as u8]).unwrap();
            Ok(())
        })?;
        // The pipe ends only when every copy of its descriptor has been closed.
        drop(writer);
        let mut bytes = Vec::new();
        reader.read_to_end(&mut bytes).unwrap();
        assert!(bytes.chunks(2).all(|pair| pair[0] == pe.pe() as u8));
        let mut senders: Vec<_> = bytes.chunks(2).map(|pair| pair[1]).collect();
        senders.sort_unstable();
        Ok(senders)
    });
    assert_eq!(senders.unwrap(), [&[1, 2, 3][..], &[0, 2, 3], &[], &[0, 1, 2]]);
}
