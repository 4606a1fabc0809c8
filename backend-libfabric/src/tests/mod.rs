//! Tests on the installed libfabric, with PEs that are threads. They are ignored unless asked for,
//! since building this crate does not need the library. `scripts/test libfabric` runs them.

mod abi;
mod choice;
mod cut_off;
mod stand_in;

use std::net::Ipv4Addr;
use std::time::Duration;

use farput_conformance::{Suite, Threads};

use crate::{Libfabric, Options};

fn on_loopback(provider: &str) -> Options {
    Options {
        provider: Some(provider.into()),
        spans_machines: false,
        addresses: vec![Ipv4Addr::LOCALHOST.into()],
        // The dead peer's case waits this long on providers that retry forever.
        link_timeout: Duration::from_secs(10),
        ..Options::default()
    }
}

fn job(pes: usize, provider: &str) -> Threads<'static, Libfabric> {
    let options = on_loopback(provider);
    Threads::connecting(pes, move |pes| Libfabric::connect(&options, pes))
}

macro_rules! on_each_provider {
    ($($provider:ident),*) => {$(
        mod $provider {
            use super::*;

            #[test]
            #[ignore = "it needs libfabric"]
            fn conforms() {
                let report = job(3, stringify!($provider)).run(&Suite::new());
                assert!(report.failed() + report.skipped() == 0, "{report}");
            }

            #[test]
            #[ignore = "it needs libfabric"]
            fn survives_failures() {
                let report = job(3, stringify!($provider)).run_failures();
                assert!(report.failed() + report.skipped() == 0, "{report}");
            }
        }
    )*};
}

// `shm` needs PEs that are processes, which the workspace's `tests/libfabric.rs` starts.
on_each_provider!(tcp, udp);
