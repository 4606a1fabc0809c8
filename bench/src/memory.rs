//! How much memory a PE holds, beyond its symmetric objects.

use std::process::Stdio;

use anyhow::{Context as _, Result, ensure};
use farput::{Job, Reduction};

use super::Bench;
use super::pair::verify;
use super::report::{Row, Target};

/// This process's private memory, its share of shared memory, and its page tables, in KiB.
fn kibibytes_held() -> Option<u64> {
    let field = |file: &str, name: &str| {
        let text = std::fs::read_to_string(format!("/proc/self/{file}")).ok()?;
        text.lines()
            .find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok())
    };
    let parts =
        [("smaps_rollup", "Pss_Anon:"), ("smaps_rollup", "Pss_Shmem:"), ("status", "VmPTE:")];
    parts.into_iter().map(|(file, name)| -> Option<u64> { field(file, name) }).sum()
}

/// The mean over a launched job's processes, once each has written to every other.
pub fn footprint(bench: &mut Bench, job: &Job) -> Result<()> {
    if !bench.launched {
        bench.skip("it needs a launcher's processes; the `memory` section starts its own");
        return Ok(());
    }
    let (context, team) = (job.context(), job.context().team_world());
    let (me, size) = (context.pe(), context.size());
    let (senders, total) = (context.alloc::<u64>(size)?, context.alloc::<u64>(2)?);
    (0..size).try_for_each(|pe| context.p(senders.at(me), me as u64, pe))?;
    context.barrier_all()?;
    verify(context, &senders, me, &Vec::from_iter(0..size as u64))?;

    let (held, mut sums) = (kibibytes_held(), [0; 2]);
    context.write(&total, &[held.unwrap_or(0), held.is_some().into()])?;
    context.reduce(&team, &total, &total, Reduction::Sum)?;
    context.read(&mut sums, &total)?;
    match sums {
        [_, 0] => bench.skip("this kernel's /proc does not say how much memory a process holds"),
        [sum, pes] => {
            bench.add(Row::new("mean of the PEs' processes", sum as f64 / pes as f64, "KiB"))
        }
    }
    Ok([senders, total].into_iter().try_for_each(|array| context.free(array))?)
}

pub fn growth(bench: &mut Bench) -> Result<()> {
    let mut smaller: Option<(usize, f64)> = None;
    for &pes in if bench.quick { &[2, 4][..] } else { &[2, 4, 16, 64, 128] } {
        let Some(held) = footprint_of(pes)? else {
            bench.skip("`farput bench footprint` has no figure here");
            break;
        };
        let row = Row::new(format!("each of {pes} PEs"), held, "KiB");
        bench.add(match smaller.replace((pes, held)) {
            None => row,
            Some((fewer, less)) => row
                .beside(
                    format!("{} times that of {fewer}", pes / fewer),
                    less * (pes / fewer) as f64,
                )
                .target(Target::AtMost(1.0)),
        });
    }
    Ok(())
}

/// Starts a job of fresh processes, since one that has run other jobs keeps their freed memory.
fn footprint_of(pes: usize) -> Result<Option<f64>> {
    let output = crate::launch::run_own_executable(pes, &["--backend", "ipc"])?
        .args(["bench", "footprint", "--json"])
        .stderr(Stdio::inherit())
        .output()
        .context("starting `farput run`")?;
    ensure!(output.status.success(), "a job of {pes} PEs ended with {}", output.status);
    let report: serde_json::Value = serde_json::from_slice(&output.stdout)?;
    Ok(report["sections"][0]["rows"][0]["value"].as_f64())
}
