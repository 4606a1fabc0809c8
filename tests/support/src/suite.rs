//! The conformance suite in whole jobs.

use std::time::Duration;

use farput::{Builder, Job, Result, Spin};
use farput_conformance::{Report, Suite};

use crate::fixture::{self, Route};

/// Waits sleep at once: on a loaded machine, each yield would cost a time slice.
pub fn builder() -> Builder {
    let builder = Builder::new().spin(Spin::For(Duration::ZERO));
    builder.heap_size(16 << 20).timeout(Duration::from_secs(120))
}

/// Runs the suite on this PE by both routes, and gives the reports. Every case must pass, but for
/// those that a lone PE skips.
pub fn conforms(job: &Job, quick: bool) -> Result<Vec<Report>> {
    let mut reports = Vec::new();
    for route in [Route::Host, Route::Ring] {
        let report = fixture::check(job, route, &Suite::new().quick(quick), |_| ())?;
        report.assert_passed();
        assert!(job.context().size() == 1 || report.skipped() == 0, "{report}");
        reports.push(report);
    }
    job.context().barrier_all()?;
    Ok(reports)
}
