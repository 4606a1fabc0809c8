//! `farput check`, whose PEs are processes.

use std::process::{Command, Output};

use serde_json::Value;

const FARPUT: &str = env!("CARGO_BIN_EXE_farput");

fn farput(arguments: &[&str]) -> (Output, String) {
    let output = Command::new(FARPUT).args(arguments).env("FARPUT_SPIN", "0ms").output().unwrap();
    let stdout = String::from_utf8(output.stdout.clone()).unwrap();
    (output, stdout)
}

#[test]
fn every_case_passes_on_this_machine_by_both_routes() {
    let cases = farput(&["check", "--list"]).1.lines().count();
    let (output, stdout) = farput(&["check", "--quick"]);
    assert!(output.status.success(), "{output:?}");
    assert_eq!(stdout.lines().count(), 2 * cases + 2);
    assert_eq!(
        stdout.lines().last().unwrap(),
        format!("{} passed, 0 failed, 0 skipped", 2 * cases)
    );
}

#[test]
fn every_case_passes_in_the_other_ring_formats() {
    let cases = farput(&["check", "--list"]).1.lines().count() as u64;
    for format in ["reverse-offload", "aql"] {
        let (output, stdout) =
            farput(&["check", "--quick", "--json", "--route", "ring", "--ring-format", format]);
        assert!(output.status.success(), "{output:?}");
        let report: Value = serde_json::from_str(&stdout).unwrap();
        assert_eq!(report["ring_format"], format);
        assert_eq!(report["passed"], cases);
    }
}

#[test]
fn under_a_launcher_json_is_printed_once_and_gives_the_reason_of_a_skip() {
    for (pes, verdict, reason) in [("1", "skipped", Some("it needs 2 PEs")), ("2", "passed", None)]
    {
        let check = ["check", "--json", "--route", "Ring", "lock/a_timeout"];
        let (output, stdout) = farput(&[&["run", "-n", pes, FARPUT][..], &check].concat());
        assert!(output.status.success(), "{output:?}");
        let report: Value = serde_json::from_str(&stdout).unwrap();
        assert_eq!((report["pes"].to_string().as_str(), report[verdict].as_u64()), (pes, Some(1)));
        assert_eq!(report["cases"][0]["route"], "ring");
        assert_eq!(report["cases"][0]["reason"].as_str(), reason);
    }
}

#[test]
fn a_failure_gives_its_cause_and_a_failing_status() {
    let mut check = Command::new(FARPUT);
    check.args(["check", "--route", "host", "atomic/floats"]).env("FARPUT_HEAP_SIZE", "64");
    let output = check.output().unwrap();
    let stdout = String::from_utf8(output.stdout).unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(stdout.contains("raise FARPUT_HEAP_SIZE"), "{stdout}");
    assert!(stdout.ends_with("0 passed, 1 failed, 1 skipped\n"), "{stdout}");
}

#[test]
fn a_name_that_matches_no_case_is_refused() {
    let (output, stdout) = farput(&["check", "atomic,atomix"]);
    assert!(!output.status.success() && stdout.is_empty());
    assert!(String::from_utf8_lossy(&output.stderr).contains("\"atomix\""));
}
