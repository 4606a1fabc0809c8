//! `farput run`, with shell scripts as its PEs.

use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Child, ChildStdout, Command, Output, Stdio};

use rustix::process::{Pid, Signal, kill_process};

fn run(options: &str, script: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_farput"));
    command.arg("run").args(options.split(' ')).args(["sh", "-c", script]);
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

fn sorted_lines(bytes: &[u8]) -> Vec<&str> {
    let mut lines: Vec<_> = str::from_utf8(bytes).unwrap().lines().collect();
    lines.sort_unstable();
    lines
}

fn assert_failure(output: &Output, code: i32, parts: &[&str]) {
    let said = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(code), "{said}");
    assert!(parts.iter().all(|part| said.contains(part)), "{said}");
}

/// Starts two PEs, and returns once each has printed a line, with the last of those lines.
fn started(script: &str) -> (Child, BufReader<ChildStdout>, String) {
    let mut child = run("-n 2", script).spawn().unwrap();
    let mut out = BufReader::new(child.stdout.take().unwrap());
    let line = (&mut out).lines().nth(1).unwrap().unwrap();
    (child, out, line)
}

/// Returns only when no process holds the pipe, so a survivor makes the test hang.
fn rest_of(mut out: impl Read) -> String {
    let mut rest = String::new();
    out.read_to_string(&mut rest).unwrap();
    rest
}

#[test]
fn each_spelling_of_the_count_starts_that_many() {
    for count in ["-n 3", "-np 3", "--np 3", "-n3", "-np=3", "--bind -np 3 --"] {
        let output = run(count, "echo $FARPUT_RANK/$FARPUT_SIZE").output().unwrap();
        assert_eq!(sorted_lines(&output.stdout), ["0/3", "1/3", "2/3"], "{count}");
        assert!(output.status.success() && output.stderr.is_empty());
    }
}

#[test]
fn the_arguments_of_the_program_stay_as_they_are() {
    let arguments = ["-np", "--label", "--", "a b", "$HOME;*", ""];
    let output = run("-n 1", r#"printf '%s|' "$0" "$@""#).args(arguments).output().unwrap();
    assert_eq!(output.stdout, b"-np|--label|--|a b|$HOME;*||");
}

#[test]
fn only_pe_0_gets_stdin_and_labels_keep_lines_whole() {
    let script = "printf 'got '; cat; printf 'no newline' >&2";
    let mut child = run("-n 2 --label", script).stdin(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(b"this\n").unwrap();
    let output = child.wait_with_output().unwrap();
    assert_eq!(sorted_lines(&output.stdout), ["[0] got this", "[1] got "]);
    assert_eq!(sorted_lines(&output.stderr), ["[0] no newline", "[1] no newline"]);
}

#[test]
fn bound_pes_get_the_cores_named() {
    let core = rustix::thread::sched_getcpu();
    let script = "grep Cpus_allowed_list /proc/self/status | cut -f2";
    let output = run(&format!("-n 2 --cores {core}"), script).output().unwrap();
    assert_eq!(sorted_lines(&output.stdout), [core.to_string(), core.to_string()]);
    assert_failure(&run("-n 2 --cores 1023", "").output().unwrap(), 1, &["core 1023"]);
}

#[test]
fn the_first_failure_is_named_and_the_rest_are_stopped() {
    let script = "[ $FARPUT_RANK = 1 ] && exit 7; trap '' TERM; sleep 1000";
    let output = run("-n 3 --grace 50ms", script).output().unwrap();
    assert_failure(&output, 7, &["PE 1 ", "exited with status 7"]);

    let output = run("-n 2", "[ $FARPUT_RANK = 0 ] || kill -KILL $$").output().unwrap();
    assert_failure(&output, 137, &["PE 1 ", "SIGKILL"]);
}

#[test]
fn a_wrong_request_is_refused_once() {
    assert_failure(&run("-n 2 /no/such/program", "").output().unwrap(), 127, &["/no/such"]);
    assert_failure(&run("-n 0", "").output().unwrap(), 2, &["below the least, 1"]);
    assert_failure(&run("-n 99999999", "").output().unwrap(), 2, &["above the most"]);
    let output = run("-n 4", "echo started").env("FARPUT_HEAPSIZE", "1G").output().unwrap();
    assert_failure(&output, 1, &["did you mean FARPUT_HEAP_SIZE"]);
    assert_eq!((sorted_lines(&output.stderr).len(), output.stdout.len()), (1, 0));
}

#[test]
fn signals_reach_every_pe() {
    for (signal, name) in [(Signal::TERM, "TERM"), (Signal::USR1, "USR1")] {
        let script = format!("trap 'echo taken; exit' {name}; sleep 1000 & echo ready; wait");
        let (mut child, out, _) = started(&script);
        kill_process(Pid::from_child(&child), signal).unwrap();
        assert_eq!(rest_of(out), "taken\ntaken\n");
        child.wait().unwrap();
    }
}

#[test]
fn a_time_limit_ends_even_pes_that_refuse_and_their_children() {
    for script in ["trap '' TERM; sleep 1000", "sleep 1000 &"] {
        let output = run("-n 2 --timeout 50ms --grace forever", script).output().unwrap();
        assert_failure(&output, 124, &["has not ended within 50ms", "there is no report"]);
    }
    assert!(run("-n 2 --timeout 0", "sleep 0.1").output().unwrap().status.success());
}

#[test]
fn nothing_outlives_the_job_or_either_half_of_the_launcher() {
    let output = run("-n 2", "setsid sleep 1000 &").output().unwrap();
    assert!(output.status.success());

    for kill_the_front in [true, false] {
        let (mut child, out, parent) = started("setsid sleep 1000 & echo $PPID; wait");
        let supervisor = Pid::from_raw(parent.parse().unwrap()).unwrap();
        let victim = if kill_the_front { Pid::from_child(&child) } else { supervisor };
        kill_process(victim, Signal::KILL).unwrap();
        assert_eq!(rest_of(out), "");
        assert!(!child.wait().unwrap().success());
    }
}

#[test]
fn a_reader_that_goes_away_ends_a_labelled_job() {
    let mut child = run("-n 2 --label", "exec yes").spawn().unwrap();
    drop(child.stdout.take());
    assert_failure(&child.wait_with_output().unwrap(), 141, &["SIGPIPE"]);
}
