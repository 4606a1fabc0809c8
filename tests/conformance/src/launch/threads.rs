//! The suite on PEs that are threads of this process.

use std::sync::OnceLock;
use std::time::{Duration, Instant};

use farput_core::queue::{Encode, Native, Shape};
use farput_core::{Allocator, Error, Result, Transport};

use super::crew::{Crew, Scheduler};
use super::pages::Pages;
use super::pe::{Pe, Sizes};
use crate::fixture::on_threads;
use crate::{Outcome, Report, Suite, Verdict};

/// Runs every case on 1, 2, 3 and 5 PEs, from the host and through the native ring, and panics with
/// the report of the first run in which one fails. `transport` is given the PE and the job's size.
#[track_caller]
pub fn check_transport<T: Transport>(transport: impl Fn(usize, usize) -> Result<T> + Sync) {
    for pes in [1, 2, 3, 5] {
        let job = Threads::new(pes, |pe| transport(pe, pes));
        for (route, report) in [
            ("from the host", job.run(&Suite::new())),
            ("through the ring", job.run_through_ring(&Suite::new(), || Native)),
        ] {
            assert!(report.failed() == 0, "on {pes} PEs, {route}:\n{report}");
        }
    }
}

/// A job whose PEs are threads, each with a transport of its own.
#[must_use]
pub struct Threads<'a, T> {
    pes: usize,
    transport: Box<dyn Fn(usize) -> Result<T> + Sync + 'a>,
    allocator: Option<&'a dyn Allocator>,
    sizes: Sizes,
}

impl<T> std::fmt::Debug for Threads<'_, T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Threads").field("pes", &self.pes).finish_non_exhaustive()
    }
}

impl<'a, T: Transport> Threads<'a, T> {
    /// A job of `pes` PEs. At the start of each run, each calls `transport` with its number.
    pub fn new(pes: usize, transport: impl Fn(usize) -> Result<T> + Sync + 'a) -> Self {
        Self { pes, transport: Box::new(transport), allocator: None, sizes: Sizes::default() }
    }

    /// Takes symmetric memory from `allocator`, not from the process's heap.
    pub fn allocator(self, allocator: &'a dyn Allocator) -> Self {
        Self { allocator: Some(allocator), ..self }
    }

    /// Gives rings this shape. At first they have 256 units, so that cases fill them.
    pub fn ring_shape(self, ring: Shape) -> Self {
        Self { sizes: Sizes { ring, ..self.sizes }, ..self }
    }

    /// Runs `suite` on contexts that call the transport themselves.
    pub fn run(&self, suite: &Suite) -> Report {
        self.run_with::<Native>(suite, None)
    }

    /// Runs `suite` on contexts that each write to a ring, which a proxy thread drains.
    pub fn run_through_ring<F: Encode>(
        &self,
        suite: &Suite,
        format: impl Fn() -> F + Sync,
    ) -> Report {
        self.run_with(suite, Some(&format))
    }

    fn run_with<F: Encode>(
        &self,
        suite: &Suite,
        format: Option<&(dyn Fn() -> F + Sync)>,
    ) -> Report {
        let (scheduler, pages) = (System(Instant::now()), Pages::default());
        let crew = Crew::new(&scheduler, self.pes);
        let reports: Vec<OnceLock<Result<Report>>> = vec![OnceLock::new(); self.pes];
        on_threads(self.pes, &|pe| {
            let (member, allocator) = (crew.member(pe), self.allocator.unwrap_or(&pages));
            reports[pe].get_or_init(|| {
                let transport = &(self.transport)(pe)?;
                Pe { transport, allocator, format, sizes: self.sizes }
                    .run(member, |context, fixture| suite.run(context, fixture, |_| ()))
            });
        });
        most_telling(reports.into_iter().filter_map(OnceLock::into_inner))
    }
}

/// One report for a job: the first PE's, unless another could not start or saw more go wrong.
pub(crate) fn most_telling(reports: impl DoubleEndedIterator<Item = Result<Report>>) -> Report {
    let weight = |report: &Result<Report>| match report {
        Ok(report) => (0, report.failed()),
        Err(Error::PeerFailed { .. } | Error::FailedElsewhere { .. }) => (1, 0),
        Err(_) => (2, 0),
    };
    let none = Err(Error::Invalid { rule: "a job needs at least one PE" });
    reports.rev().max_by_key(weight).unwrap_or(none).unwrap_or_else(|error| {
        let verdict = Verdict::Failed(error.to_string());
        Report { outcomes: vec![Outcome { case: "suite/start", verdict }], unmapped_peers: 0 }
    })
}

/// The operating system's scheduler and clock.
struct System(Instant);

impl Scheduler for System {
    /// It sleeps rather than yields: on a loaded machine a yield costs a whole time slice.
    fn pause(&self, rounds: u32) {
        match rounds {
            0..16 => std::hint::spin_loop(),
            _ => std::thread::sleep(Duration::from_micros(u64::from(rounds).min(200))),
        }
    }

    fn now(&self) -> Duration {
        self.0.elapsed()
    }

    fn concurrently(&self, count: usize, body: &(dyn Fn(usize) + Sync)) {
        on_threads(count, body);
    }

    fn beside(&self, helper: &(dyn Fn() + Sync), main: &mut dyn FnMut()) {
        std::thread::scope(|scope| {
            scope.spawn(helper);
            main();
        });
    }
}
