//! The kernel route of `farput check`, on a stand-in for GPUs that have no peer atomics.

use std::sync::Arc;
use std::time::Duration;

use farput::gpu::Cpu;
use farput::{Builder, HeapKind};
use farput_conformance::Verdict;
use farput_test_support::altered::Altered;

#[test]
fn refused_atomics_are_skipped_by_name_and_all_else_passes() -> farput::Result<()> {
    let gpu = Altered::without_peer_atomics(&(Arc::new(Cpu) as _));
    let builder =
        Builder::new().heap(HeapKind::Device).platform(gpu).timeout(Duration::from_secs(120));
    let check = |job: &farput::Job| {
        let mut paths = String::new();
        let report = super::check(job, super::CASES, true, |line| paths = line, |_| ());
        Ok::<_, farput::Error>((paths, report))
    };
    for (paths, report) in builder.spawn(2, check)? {
        assert!(paths.ends_with("2 of 2 peers by loads and stores; atomics refused"), "{paths}");
        for outcome in report.outcomes {
            let adds = outcome.case.contains("adds") || outcome.case.contains("atomics");
            match &outcome.verdict {
                Verdict::Skipped(reason) if adds => assert!(reason.contains("peer atomics")),
                verdict => assert!(*verdict == Verdict::Passed && !adds, "{outcome}"),
            }
        }
    }
    Ok(())
}
