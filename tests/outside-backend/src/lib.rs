//! A backend that uses nothing but farput's public API. Its PEs must be threads of one process.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use farput::backend::{Members, Plan, Plugin, Setting, parse};
use farput_conformance::Copying;

const PIECE: Setting = Setting {
    name: "FARPUT_COPYING_PIECE",
    meaning: "The most that the copying backend moves at once",
    form: "a size from 64 to 1M",
    default: "4 KiB",
    check: |text| piece(text).map(drop),
};

fn piece(text: &str) -> Result<usize, String> {
    parse::size(text, 64..=1 << 20)
}

/// Reaches peers with `memcpy`, through an endpoint.
#[derive(Debug)]
pub struct CopyingPlugin;

/// How many of its transports have been closed.
pub static CLOSED: AtomicUsize = AtomicUsize::new(0);

impl Plugin for CopyingPlugin {
    type Transport = Copying;
    const NAME: &'static str = "copying";
    const SETTINGS: &'static [Setting] = &[PIECE];

    fn fits(&self, plan: &Plan<'_>) -> Result<(), String> {
        if plan.spans_machines() { Err("its PEs must share a process".into()) } else { Ok(()) }
    }

    fn open(&self, plan: &Plan<'_>, _: &mut Members<'_>) -> farput::Result<Copying> {
        let mut transport = Copying::default();
        transport.capabilities.max_transfer = piece(plan.setting(&PIECE)).expect("it is checked");
        Ok(transport)
    }

    fn close(&self, _: &Copying, _: &dyn Fn(Duration) -> bool) -> farput::farput_core::Result<()> {
        CLOSED.fetch_add(1, Relaxed);
        Ok(())
    }

    fn describe(&self, plan: &Plan<'_>) -> Vec<(String, String)> {
        vec![("piece".into(), plan.setting(&PIECE).into())]
    }
}
