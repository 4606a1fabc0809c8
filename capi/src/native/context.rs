//! Host contexts: their lives, waits and ordering.

use std::ffi::c_int;
use std::sync::Arc;
use std::time::Duration;

use farput::{Context, ContextOptions, Element, Job, OwnedContext, Var};

use super::arguments::{cleared, close, comparison, given, optional};
use super::error::{Result, Status, call};
use super::job::JobHandle;
use super::memory::Heap;
use crate::handle::{Handled, Kind};
use crate::{Handle, Out};

/// `farput_context`.
pub struct ContextHandle {
    pub context: Context<'static>,
    pub heap: Heap,
    pub job: &'static Job,
    /// What `context` borrows, unless it is the job's own.
    _state: Option<Arc<OwnedContext<'static>>>,
}

// SAFETY: no other type has this kind.
unsafe impl Handled for ContextHandle {
    const KIND: Kind = Kind::Context;
}

impl ContextHandle {
    pub fn new(job: &'static Job, context: Context<'static>) -> Self {
        Self { context, heap: Heap::of(context), job, _state: None }
    }

    /// The variable that the argument `name` points at.
    #[inline]
    pub fn variable<T: Element>(&self, address: *const T, name: &str) -> Result<Var<'static, T>> {
        Ok(self.heap.slice(address, 1, name)?.at(0))
    }
}

#[unsafe(no_mangle)]
extern "C" fn farput_job_context(job: Handle<JobHandle>) -> Handle<ContextHandle> {
    job.get().map_or(Handle::NULL, |job| job.default.handle())
}

#[unsafe(no_mangle)]
extern "C" fn farput_context_open(
    job: Handle<JobHandle>,
    timeout_ns: u64,
    context: Out<Handle<ContextHandle>>,
) -> Status {
    call("farput_context_open", || {
        let (context, job) = (cleared(context, "context")?, given(job, "job")?);
        let mut options = ContextOptions::default();
        options.timeout = (timeout_ns > 0).then(|| Duration::from_nanos(timeout_ns));
        // SAFETY: the state is kept in the job's handle.
        let lent = unsafe { job.lend() };
        let state = Arc::new(lent.new_context(options)?);
        // SAFETY: the context is kept beside its state, and dropped before it.
        let handle = ContextHandle::new(lent, unsafe { &*Arc::as_ptr(&state) }.context());
        *context = job.contexts.add(ContextHandle { _state: Some(state), ..handle })?;
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn farput_context_close(
    job: Handle<JobHandle>,
    context: Handle<ContextHandle>,
) -> Status {
    call("farput_context_close", || {
        let closed = close(&given(job, "job")?.contexts, context, "context")?;
        closed.map_or(Ok(()), |handle| Ok(handle.context.quiet()?))
    })
}

#[unsafe(no_mangle)]
extern "C" fn farput_wait_until(
    context: Handle<ContextHandle>,
    variable: *const u64,
    compare: c_int,
    value: u64,
    seen: Out<u64>,
) -> Status {
    call("farput_wait_until", || {
        let handle = given(context, "context")?;
        let variable = handle.variable(variable, "variable")?;
        let seen = optional(seen, "seen")?;
        let value = handle.context.wait_until(variable, comparison(compare)?, value)?;
        seen.map(|seen| seen.write(value));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn farput_test(
    context: Handle<ContextHandle>,
    variable: *const u64,
    compare: c_int,
    value: u64,
    holds: Out<c_int>,
) -> Status {
    call("farput_test", || {
        let (holds, handle) = (given(holds, "holds")?.write(0), given(context, "context")?);
        let variable = handle.variable(variable, "variable")?;
        *holds = handle.context.test(variable, comparison(compare)?, value)?.into();
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn farput_fence(context: Handle<ContextHandle>) -> Status {
    call("farput_fence", || Ok(given(context, "context")?.context.fence()?))
}

#[unsafe(no_mangle)]
extern "C" fn farput_quiet(context: Handle<ContextHandle>) -> Status {
    call("farput_quiet", || Ok(given(context, "context")?.context.quiet()?))
}

#[unsafe(no_mangle)]
extern "C" fn farput_progress(context: Handle<ContextHandle>) -> Status {
    call("farput_progress", || Ok(given(context, "context")?.context.progress()?))
}
