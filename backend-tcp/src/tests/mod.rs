mod connections;
mod protocol;

use std::sync::{Mutex, mpsc};

use farput_conformance::{Suite, Threads};

use crate::{Options, Tcp};

/// `scripts/check-network` runs the whole suite, on more PEs and across a link.
#[test]
fn it_conforms() {
    let job = Threads::new(3, |_| Tcp::new(Options::default()));
    let report = job.run(&Suite::new().quick(true));
    assert!(report.failed() == 0 && report.unmapped_peers > 0, "{report}");
}

#[test]
fn it_passes_the_failure_cases() {
    // A PE is stalled by a thread that holds its lock until this sender is dropped.
    let release = Mutex::new(None);
    let stall = |tcp: &Tcp, is_stalled: bool| {
        *release.lock().unwrap() = is_stalled.then(|| {
            let (shared, (release, released)) = (tcp.shared.clone(), mpsc::sync_channel(0));
            std::thread::spawn(move || {
                let engine = shared.lock().unwrap();
                while released.recv().is_ok() {}
                drop(engine);
            });
            release.send(()).unwrap();
            release
        });
    };
    let report = Threads::new(3, |_| Tcp::new(Options::default())).stall_with(stall).run_failures();
    assert!(report.failed() == 0 && report.skipped() == 0, "{report}");
}
