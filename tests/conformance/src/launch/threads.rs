//! The suite on PEs that are threads of this process.

use std::sync::OnceLock;
use std::time::{Duration, Instant};

use farput_core::queue::{Encode, Native, Shape};
use farput_core::{Allocator, Bootstrap, Error, Result, Transport};

use super::pages::Pages;
use super::pe::{Pe, Sizes};
use super::roster::{Roster, Scheduler};
use crate::failure::{self, Stage, StallHook};
use crate::fixture::on_threads;
use crate::{Outcome, Report, Suite, Verdict};

/// Runs every case on 1, 2, 3 and 5 PEs, from the host and through the native ring, and then
/// the [failure cases](Threads::run_failures). It panics with the report of the first run in which
/// a case fails. `transport` is given the PE and the job's size.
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
    let report = Threads::new(3, |pe| transport(pe, 3)).run_failures();
    assert!(report.failed() == 0, "with a PE that fails:\n{report}");
}

/// A job whose PEs are threads, each with a transport of its own.
#[must_use]
pub struct Threads<'a, T> {
    pes: usize,
    connect: Box<Connect<'a, T>>,
    stall: Option<Box<StallHook<'a, T>>>,
    allocator: Option<&'a dyn Allocator>,
    sizes: Sizes,
}

type Connect<'a, T> = dyn Fn(&mut dyn Bootstrap) -> Result<T> + Sync + 'a;

impl<T> std::fmt::Debug for Threads<'_, T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Threads").field("pes", &self.pes).finish_non_exhaustive()
    }
}

impl<'a, T: Transport> Threads<'a, T> {
    /// A job of `pes` PEs. At the start of each run, each calls `transport` with its number.
    pub fn new(pes: usize, transport: impl Fn(usize) -> Result<T> + Sync + 'a) -> Self {
        Self::connecting(pes, move |bootstrap| transport(bootstrap.rank()))
    }

    /// As [`new`](Self::new), for transports that exchange addresses while they are made.
    pub fn connecting(
        pes: usize,
        connect: impl Fn(&mut dyn Bootstrap) -> Result<T> + Sync + 'a,
    ) -> Self {
        let connect = Box::new(connect);
        Self { pes, connect, stall: None, allocator: None, sizes: Sizes::default() }
    }

    /// Tells the failure cases how to stall a PE. After `stall(transport, true)` that transport
    /// must serve no peer, as if its process were stopped, until `stall(transport, false)`.
    ///
    /// A transport that serves peers only within [`progress`](farput_core::Endpoint::progress)
    /// needs no such hook.
    pub fn stall_with(self, stall: impl Fn(&T, bool) + Sync + 'a) -> Self {
        Self { stall: Some(Box::new(stall)), ..self }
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

    /// Runs the cases in which a peer stalls, dies or detaches a segment, and in which operations
    /// are abandoned. They need 3 PEs. Each case makes new transports, and a PE dies by having its
    /// transport dropped, which the others must notice within a minute.
    pub fn run_failures(&self) -> Report {
        let (scheduler, pages) = (System(Instant::now()), Pages::default());
        let stage = Stage {
            pes: self.pes,
            scheduler: &scheduler,
            allocator: self.allocator.unwrap_or(&pages),
            connect: &*self.connect,
            stall: self.stall.as_deref(),
            deadline: Duration::from_secs(60),
        };
        failure::run(&stage, "")
    }

    fn run_with<F: Encode>(
        &self,
        suite: &Suite,
        format: Option<&(dyn Fn() -> F + Sync)>,
    ) -> Report {
        let (scheduler, pages) = (System(Instant::now()), Pages::default());
        let roster = Roster::new(&scheduler, self.pes);
        let reports: Vec<OnceLock<Result<Report>>> = vec![OnceLock::new(); self.pes];
        on_threads(self.pes, &|pe| {
            reports[pe].get_or_init(|| {
                let (mut member, allocator) = (roster.member(pe), self.allocator.unwrap_or(&pages));
                let transport = &(self.connect)(&mut member)?;
                Pe { transport, allocator, format, sizes: self.sizes }
                    .run(member, |context, fixture| suite.run(context, fixture, |_| ()))
            });
        });
        worst_report(reports.into_iter().filter_map(OnceLock::into_inner))
    }
}

/// Picks a job's report: the first PE's, unless another PE could not start or has more failures.
pub(crate) fn worst_report(reports: impl DoubleEndedIterator<Item = Result<Report>>) -> Report {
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
