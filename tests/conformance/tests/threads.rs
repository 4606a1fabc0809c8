//! The entry points that a backend in another crate uses.

use farput_conformance::{Copying, Suite, Threads, Verdict, check_transport};
use farput_core::Error;
use farput_core::queue::{Native, Shape};

#[test]
fn an_outside_transport_passes_with_one_call() {
    check_transport(|_, _| Ok(Copying::default()));
}

#[test]
fn only_the_case_of_a_stalled_peer_needs_a_way_to_stall() {
    let report = Threads::new(3, |_| Ok(Copying::default())).run_failures();
    assert_eq!(report.summary(), "5 passed, 0 failed, 1 skipped", "{report}");
}

#[test]
fn a_filter_selects_cases_and_the_report_counts_unmapped_peers() {
    let report =
        Threads::new(3, |_| Ok(Copying::default())).run(&Suite::new().only([" Atomic/FLOATS"]));
    assert_eq!(
        (report.summary().as_str(), report.unmapped_peers),
        ("1 passed, 0 failed, 0 skipped", 2)
    );
}

#[test]
fn a_transport_that_cannot_start_on_one_pe_is_reported_with_its_own_error() {
    let error = Error::os("opening the device", 19);
    let report = Threads::new(3, |pe| if pe == 1 { Err(error) } else { Ok(Copying::default()) })
        .run(&Suite::new());
    assert_eq!(report.outcomes.len(), 1);
    assert_eq!(report.outcomes[0].verdict, Verdict::Failed(error.to_string()));
}

#[test]
fn nothing_changes_when_a_rings_counters_pass_2_to_the_32() {
    let mut shape = Shape::new(1, 64);
    shape.first_index = (1 << 32) - 500;
    let job = Threads::new(2, |_| Ok(Copying::default())).ring_shape(shape);
    job.run_through_ring(&Suite::new().quick(true).only(["rma/", "order/"]), || Native)
        .assert_passed();
}
