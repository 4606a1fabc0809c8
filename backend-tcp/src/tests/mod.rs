mod connections;
mod pipe;
mod protocol;

use farput_conformance::{Suite, Threads};

use crate::{Options, Tcp};

/// `scripts/check-network` runs the whole suite, on more PEs and across a link.
#[test]
fn it_conforms() {
    let job = Threads::new(3, |_| Tcp::new(Options::default()));
    let report = job.run(&Suite::new().quick(true));
    assert!(report.failed() == 0 && report.unmapped_peers > 0, "{report}");
}
