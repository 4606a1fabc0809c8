//! What the cases need in addition to a context: more contexts, memory and threads.

use farput_core::{Allocator, Context, ContextOptions, Result};

/// What a PE that runs the suite supplies, since the core cannot do it without an allocator.
pub trait Fixture: Sync {
    /// Opens a context that takes the same route as the one under test, calls `body` with it once,
    /// and closes it. Several may be open at once.
    fn with_context(
        &self,
        options: ContextOptions,
        body: &mut dyn FnMut(Context<'_>),
    ) -> Result<()>;

    /// Gives memory that the transport can attach as a segment.
    fn allocator(&self) -> &dyn Allocator;

    /// Calls `body` with each number below `count`, all at once, and waits for them all.
    fn concurrently(&self, count: usize, body: &(dyn Fn(usize) + Sync)) {
        on_threads(count, body);
    }
}

pub(crate) fn on_threads(count: usize, body: &(dyn Fn(usize) + Sync)) {
    std::thread::scope(|scope| {
        for index in 0..count {
            scope.spawn(move || body(index));
        }
    });
}
