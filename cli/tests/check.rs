//! `farput check`, whose PEs are processes.

use std::process::{Command, Output};

use serde_json::Value;

const FARPUT: &str = env!("CARGO_BIN_EXE_farput");

fn farput(arguments: &[&str]) -> (Output, String) {
    let output = Command::new(FARPUT).args(arguments).env("FARPUT_SPIN", "0ms").output().unwrap();
    let stdout = String::from_utf8(output.stdout.clone()).unwrap();
    (output, stdout)
}

fn cases_of(route: &str) -> usize {
    farput(&["check", "--list", "--route", route]).1.lines().count()
}

#[test]
fn every_case_passes_on_this_machine_by_every_route() {
    let cases = 2 * cases_of("host") + cases_of("kernel");
    let (output, stdout) = farput(&["check", "--quick", "--cpu-kernels"]);
    assert!(output.status.success(), "{output:?}");
    assert_eq!(stdout.lines().count(), cases + 3);
    let paths = "kernel paths: CPU threads, host heap, native rings; 6 of 6 peers by loads and stores \
                 for bulk data, and else by proxy; atomics by the CPUs\n";
    assert!(stdout.contains(paths), "{stdout}");
    assert_eq!(stdout.lines().last().unwrap(), format!("{cases} passed, 0 failed, 0 skipped"));
}

#[test]
fn without_a_gpu_the_kernel_cases_are_skipped_with_the_reason() {
    let mut check = Command::new(FARPUT);
    check.args(["check", "-n", "1", "--json", "kernel/"]);
    let output = check
        .envs(["CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"].map(|name| (name, "-1")))
        .output()
        .unwrap();
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(
        (&report["skipped"], &report["kernel_paths"]),
        (&cases_of("kernel").into(), &"none".into())
    );
    assert!(report["cases"][0]["reason"].as_str().unwrap().contains("--cpu-kernels"));
}

/// The compiler is told to leave the last word of each put behind, and to lose every add.
#[test]
fn late_data_and_lost_atomics_are_found() {
    let folder = tempfile::tempdir().unwrap();
    let compiler = folder.path().join("compiler");
    let script = r#"for source; do :; done
        sed -i 's/send(round, 8 \* message.length)/send(round, 8 * message.length - 8)/
                s/(arguments.words), 1, 0)/(arguments.words), 0, 0)/' "$source"
        exec c++ "$@""#;
    std::fs::write(&compiler, script).unwrap();
    let mut check = Command::new(FARPUT);
    check.args(["check", "-n", "2", "--cpu-kernels", "kernel/"]);
    // Each case must give its memory back.
    check.env("FARPUT_HEAP_SIZE", "2M");
    let output = check.env("CXX", format!("sh {}", compiler.display())).output().unwrap();
    let stdout = String::from_utf8(output.stdout).unwrap();
    assert_eq!(stdout.matches("PE 0: 24 words were wrong or late").count(), 4, "{stdout}");
    assert_eq!(stdout.matches("so some were lost").count(), 2, "{stdout}");
    assert_eq!(output.status.code(), Some(1));
}

#[test]
fn every_case_passes_in_the_other_ring_formats() {
    let cases = cases_of("ring");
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
    assert!(stdout.contains("FARPUT_HEAP_SIZE sets the size"), "{stdout}");
    assert!(stdout.ends_with("0 passed, 1 failed, 1 skipped\n"), "{stdout}");
}

#[test]
fn a_name_that_matches_no_case_is_refused() {
    let (output, stdout) = farput(&["check", "atomic,atomix"]);
    assert!(!output.status.success() && stdout.is_empty());
    assert!(String::from_utf8_lossy(&output.stderr).contains("\"atomix\""));
}
