//! The conformance suite on a running [`Job`].

use farput::{Context, ContextOptions, Job, OwnedContext, Result};
use farput_backend_ipc::SharedMemory;
use farput_conformance::{Fixture, Outcome, Report, Suite};
use farput_core::Allocator;

/// How a context's operations reach the transport.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    /// The calling thread uses it.
    Host,
    /// They go through a ring and a proxy thread, as a kernel's do.
    Ring,
}

/// Runs `suite` on this PE of `job`. All PEs call it together.
pub fn check(
    job: &Job,
    route: Route,
    suite: &Suite,
    progress: impl FnMut(&Outcome),
) -> Result<Report> {
    let fixture = InJob { job, route, memory: SharedMemory::new() };
    let owned = fixture.open(ContextOptions::default())?;
    Ok(suite.run(owned.context(), &fixture, progress))
}

struct InJob<'a> {
    job: &'a Job,
    route: Route,
    memory: SharedMemory,
}

impl InJob<'_> {
    fn open(&self, options: ContextOptions) -> Result<OwnedContext<'_>> {
        match self.route {
            Route::Host => self.job.new_context(options),
            Route::Ring => self.job.new_ring_context(options),
        }
    }
}

impl Fixture for InJob<'_> {
    fn with_context(
        &self,
        options: ContextOptions,
        body: &mut dyn FnMut(Context<'_>),
    ) -> farput_core::Result<()> {
        let owned = self.open(options)?;
        body(owned.context());
        Ok(())
    }

    fn allocator(&self) -> &dyn Allocator {
        &self.memory
    }
}
