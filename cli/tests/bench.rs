//! `farput bench` in its quick form, which checks the data that it moves. Nothing here is timed.

use std::process::{Command, Output};

use serde_json::Value;

const FARPUT: &str = env!("CARGO_BIN_EXE_farput");

fn farput(before: &[&str], options: &str) -> Output {
    Command::new(FARPUT).args(before).arg("bench").args(options.split(' ')).output().unwrap()
}

fn stdout_of(output: Output) -> String {
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// Checks the shape of a report, and gives its sections' names.
fn sections_of(report: &Value) -> Vec<&str> {
    let sections = report["sections"].as_array().unwrap();
    for section in sections {
        let [rows, skipped] = ["rows", "skipped"].map(|key| section[key].as_array().unwrap());
        assert!(!rows.is_empty() || !skipped.is_empty(), "{section}");
        for row in rows {
            let value = row["value"].as_f64().unwrap();
            assert!(value >= 0.0 && row["target"].is_null(), "{row}");
            if let Some(reference) = row["reference"]["value"].as_f64().filter(|&v| v > 0.0) {
                let error = row["ratio"].as_f64().unwrap() * reference - value;
                assert!(error.abs() <= 1e-9 * value, "{row}");
            }
        }
    }
    sections.iter().map(|section| section["name"].as_str().unwrap()).collect()
}

#[test]
fn alone_it_runs_every_section_and_prints_only_json() {
    let report: Value = serde_json::from_str(&stdout_of(farput(&[], "--quick --json"))).unwrap();
    assert!(report["pes"] == 2 && report["pes_are"] == "threads" && report["backend"] == "ipc");
    let sections = sections_of(&report);
    for name in ["latency", "rate", "bandwidth", "collectives", "memory", "ring", "proxy"] {
        assert!(sections.contains(&name), "{sections:?}");
    }
    let latency = sections.iter().position(|&name| name == "latency").unwrap();
    let rows = report["sections"][latency]["rows"].as_array().unwrap();
    assert!(
        !rows.is_empty() && rows.iter().all(|row| row["ratio"].is_f64()),
        "a mapped peer has every floor"
    );
}

#[test]
fn under_a_launcher_it_uses_those_pes_and_reports_once() {
    let output = farput(&["run", "-n", "3", FARPUT], "--quick --json");
    let report: Value = serde_json::from_str(&stdout_of(output)).unwrap();
    assert!(report["pes"] == 3 && report["pes_are"] == "processes");
    let sections = sections_of(&report);
    assert!(sections.contains(&"collectives") && !sections.contains(&"ring"), "{sections:?}");
}

#[test]
fn named_sections_are_shown_as_tables_in_that_order() {
    let table = stdout_of(farput(&["run", "-n", "2", FARPUT], "RING,rate --quick"));
    let titles = table.split("\n\n").skip(1).map(|section| section.split(':').next().unwrap());
    assert!(titles.eq(["ring", "rate"]), "{table}");
    assert!(table.contains("crossbeam ArrayQueue") && table.contains("a quick run"), "{table}");
}

#[test]
fn a_wrong_section_or_core_is_refused_with_the_right_ones() {
    for (options, advice) in [("latancy --json", "latency"), ("rate --cores 1023", "core 1023")] {
        let output = farput(&[], options);
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && output.stdout.is_empty(), "{said}");
        assert!(said.contains(advice), "{said}");
    }
}
