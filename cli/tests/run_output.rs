//! `farput run` loses none of a job's output.

use std::io::Read;
use std::process::{Command, Stdio};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};

const FARPUT: &str = env!("CARGO_BIN_EXE_farput");

fn run(options: &str, script: &str) -> Command {
    let mut command = Command::new(FARPUT);
    command.arg("run").args(options.split(' ')).args(["sh", "-c", script]);
    command.stdin(Stdio::null()).stdout(Stdio::piped());
    command
}

#[test]
fn the_children_of_a_successful_job_get_the_grace_time() {
    for options in ["-n 1 --grace 1000", "-n 1 --grace forever --label"] {
        let output = run(options, "(sleep 0.6; echo late) &").output().unwrap();
        assert!(output.status.success() && output.stdout.ends_with(b"late\n"), "{output:?}");
    }
    let output = run("-n 1 --grace 100ms", "(sleep 1000; echo late) &").output().unwrap();
    assert!(output.status.success() && output.stdout.is_empty());
}

#[test]
fn a_request_to_stop_ends_the_wait_for_them() {
    // The child prints only after its parent, the PE, has been reaped.
    let script = "(while kill -0 $$ 2>/dev/null; do sleep 0.01; done; echo; sleep 1000) &";
    let mut child = run("-n 1 --grace forever", script).spawn().unwrap();
    let mut out = child.stdout.take().unwrap();
    out.read_exact(&mut [0]).unwrap();
    kill_process(Pid::from_child(&child), Signal::TERM).unwrap();
    assert_eq!(out.read(&mut [0]).unwrap(), 0);
    assert_eq!(child.wait().unwrap().code(), Some(143));
}

#[test]
fn labels_reach_a_slow_reader_whole_through_a_pipe_that_does_not_block() {
    let (mut reader, writer) = std::io::pipe().unwrap();
    rustix::io::ioctl_fionbio(&writer, true).unwrap();
    let script = "for n in $(seq 10); do printf '%020000d\\n' 0; printf '%020000d\\n' 0 >&2; done";
    let mut command = run("-n 2 --label", script);
    let mut child = command.stderr(writer.try_clone().unwrap()).stdout(writer).spawn().unwrap();
    drop(command);
    std::thread::sleep(Duration::from_millis(200));
    let mut text = String::new();
    reader.read_to_string(&mut text).unwrap();
    assert!(child.wait().unwrap().success());
    for pe in 0..2 {
        let expected = format!("[{pe}] {}", "0".repeat(20000));
        assert_eq!(text.lines().filter(|line| *line == expected).count(), 20);
    }
}

#[test]
fn labels_need_no_high_soft_limit_and_the_pes_keep_theirs() {
    let under = |limit| {
        let script =
            format!("ulimit {limit} 20 && exec \"$0\" run -n 16 --label sh -c 'ulimit -Sn'");
        Command::new("sh").args(["-c", &script, FARPUT]).output().unwrap()
    };
    let output = under("-Sn");
    let lines = String::from_utf8(output.stdout).unwrap();
    assert_eq!(lines.lines().filter(|line| line.ends_with("] 20")).count(), 16);

    let output = under("-n");
    let said = String::from_utf8(output.stderr).unwrap();
    assert!(said.contains("needed, but the limit is 20; raise `ulimit -n`"), "{said}");
    assert!(!output.status.success() && output.stdout.is_empty());
}
