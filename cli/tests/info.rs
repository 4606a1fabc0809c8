//! `farput info`.

use std::process::Command;

use serde_json::{Value, json};

fn info(arguments: &[&str], variables: &[(&str, &str)]) -> (bool, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_farput"));
    let output =
        command.arg("info").args(arguments).envs(variables.iter().copied()).output().unwrap();
    (output.status.success(), String::from_utf8(output.stdout).unwrap())
}

fn named<'a>(list: &'a Value, name: &str) -> &'a Value {
    list.as_array().unwrap().iter().find(|entry| entry["name"] == name).unwrap()
}

#[test]
fn json_is_all_that_stdout_holds_and_gives_each_backends_reason() {
    let given =
        [("SHMEM_SYMMETRIC_SIZE", "0.5g"), ("FARPUT_LOG", "trace"), ("FARPUT_JOB", "\"\n\\")];
    let (success, text) = info(&["--json"], &given);
    let report: Value = serde_json::from_str(&text).unwrap();
    assert!(success);
    assert_eq!(report["version"], env!("CARGO_PKG_VERSION"));
    assert_eq!(named(&report["backends"], "ipc")["usable"], true);
    for name in ["ro-mpi", "ibverbs"] {
        let backend = named(&report["backends"], name);
        assert_eq!(backend["reason"].is_null(), backend["usable"] == true);
    }
    let heap = named(&report["settings"], "FARPUT_HEAP_SIZE");
    assert_eq!(
        [&heap["value"], &heap["from"]],
        [&json!("512 MiB"), &json!("SHMEM_SYMMETRIC_SIZE")]
    );
}

#[test]
fn every_problem_is_listed_and_the_secret_is_not() {
    let secret = ("FARPUT_SECRET", "0123456789abcdef");
    for format in [&[][..], &["--json"]] {
        let (success, text) =
            info(format, &[("FARPUT_SPIN", "5"), ("FARPUT_BAKEND", "ipc"), secret]);
        assert!(!success && !text.contains(secret.1), "{text}");
        assert!(
            text.contains("has no unit") && text.contains("did you mean FARPUT_BACKEND"),
            "{text}"
        );
    }
}
