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
        link_timeout: Duration::from_secs(120),
        ..Options::default()
    }
}

fn job(options: Options) -> Threads<'static, Libfabric> {
    Threads::connecting(3, move |pes| Libfabric::connect(&options, pes))
}

macro_rules! on_each_provider {
    ($($provider:ident),*) => {$(
        mod $provider {
            use super::*;

            #[test]
            #[ignore = "it needs libfabric"]
            fn conforms() {
                let report = job(on_loopback(stringify!($provider))).run(&Suite::new());
                assert!(report.failed() + report.skipped() == 0, "{report}");
            }

            #[test]
            #[ignore = "it needs libfabric"]
            fn survives_failures() {
                // The dead peer's case waits this long, since these providers retry forever.
                let link_timeout = Duration::from_secs(10);
                let options = Options { link_timeout, ..on_loopback(stringify!($provider)) };
                let report = job(options).run_failures();
                assert!(report.failed() + report.skipped() == 0, "{report}");
            }
        }
    )*};
}

// `shm` needs PEs that are processes, which the workspace's `tests/libfabric.rs` starts.
on_each_provider!(tcp, udp);
