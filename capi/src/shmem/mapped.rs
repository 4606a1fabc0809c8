//! The table behind the fast path in `c/mapped.h`.

use std::ffi::c_int;
use std::sync::atomic::Ordering::Release;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicUsize, Ordering::Relaxed};

use farput::command::Ending;
use farput::{Context, Job, Team};
use farput_os::sanitizer::ThreadSanitizer;

use super::area::Area;

#[repr(C)]
struct Window {
    start: AtomicUsize,
    len: AtomicUsize,
    /// The address of an array that has, for each PE, where its part is mapped.
    of_pe: AtomicUsize,
}

#[repr(C)]
struct Table {
    /// 0 unless the table is open and every PE is mapped.
    pes: AtomicUsize,
    /// The heap, and the static data.
    windows: [Window; 2],
    me: AtomicI32,
    /// Whether `me` and the windows' bounds are set.
    is_open: AtomicBool,
    /// Whether every PE is mapped, and none has failed, finished or said farewell.
    is_calm: AtomicBool,
}

unsafe extern "C" {
    safe static farputi_table: Table;
}

/// A context's team as an arithmetic progression of PEs: its size, start and stride. Where all PEs
/// are mapped the shared team is the world, so every team is one. It is empty where there is no
/// fast path.
pub(super) fn progression(team: &Team<'_>) -> [c_int; 3] {
    if farputi_table.pes.load(Relaxed) == 0 {
        return [0; 3];
    }
    let pe = |rank| team.pe(rank).unwrap_or(0) as c_int;
    [team.size() as c_int, pe(0), pe(1) - pe(0)]
}

/// The heap and the static data and, if every PE is mapped, where each PE's part of them is.
pub(super) struct Tables {
    areas: [Area; 2],
    bases: Option<[Vec<usize>; 2]>,
}

impl Tables {
    pub fn new(context: &Context<'_>, [heap, statics]: [&Area; 2]) -> Self {
        let bases = |area: &Area| -> Option<Vec<usize>> {
            (0..context.size()).map(|pe| address(context, area.offset, pe)).collect()
        };
        let both = || Some([bases(heap)?, bases(statics)?]);
        let bases = if context.world().is_networked() { None } else { both() };
        Self { areas: [heap.clone(), statics.clone()], bases }
    }

    /// Opens the fast path, which must be [withdrawn](withdraw) before these are dropped.
    pub fn publish(&self, job: &Job) {
        // The sanitiser learns of the order between threads only on the path through Rust, and
        // only there are calls counted.
        if ThreadSanitizer::get().is_some() || job.profile().is_some() {
            return;
        }
        for (window, area) in farputi_table.windows.iter().zip(&self.areas) {
            window.start.store(area.addresses.start, Relaxed);
            window.len.store(area.addresses.len(), Relaxed);
        }
        farputi_table.me.store(job.context().pe() as c_int, Relaxed);
        farputi_table.is_open.store(true, Release);
        let Some(bases) = &self.bases else { return };
        for (window, bases) in farputi_table.windows.iter().zip(bases) {
            window.of_pe.store(bases.as_ptr().expose_provenance(), Relaxed);
        }
        farputi_table.is_calm.store(true, Relaxed);
        Ending::of(job).on_departure(|| farputi_table.is_calm.store(false, Relaxed));
        farputi_table.pes.store(bases[0].len(), Release);
    }
}

pub(super) fn withdraw() {
    farputi_table.pes.store(0, Release);
    farputi_table.is_open.store(false, Release);
    farputi_table.is_calm.store(false, Release);
}

/// Where this process has `pe`'s byte at `offset` mapped, if it has.
pub(super) fn address(context: &Context<'_>, offset: u64, pe: usize) -> Option<usize> {
    // SAFETY: the slice is not kept.
    let byte = unsafe { context.slice_at::<u8>(offset, 1) }.ok()?;
    Some(context.address(byte, pe).ok()??.as_ptr().expose_provenance())
}
