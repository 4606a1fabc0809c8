//! Host contexts: opening and closing them, waits, and ordering.

use std::ffi::c_int;
use std::time::Duration;

use farput::untyped::DataType;
use farput::{Compare, ContextOptions, OwnedContext};

use super::arguments::{cleared, close, optional, required, symmetric};
use super::error::Result;
use super::export::{Enum, c_functions};
use super::handles::{self, Context, Job};
use crate::{Handle, Out};

c_functions!(
    fn farput_job_context(job: Handle<Job>) -> Handle<Context> {
        job.get().map_or(Handle::NULL, |job| job.default.handle())
    }

    fn farput_context_open(
        job: Handle<Job>,
        timeout_ns: u64,
        context: Out<Handle<Context>>,
    ) -> Result<()> {
        let (context, job) = (cleared(context, "context")?, required(&job, "job")?);
        let mut options = ContextOptions::default();
        options.timeout = (timeout_ns > 0).then(|| Duration::from_nanos(timeout_ns));
        let opened = job.job.own::<OwnedContext>(|job| job.new_context(options))?;
        *context = job.contexts.add(handles::context(&job.job, Some(opened))?)?;
        Ok(())
    }

    fn farput_context_close(job: Handle<Job>, context: Handle<Context>) -> Result<()> {
        let closed = close(&required(&job, "job")?.contexts, context, "context")?;
        Ok(closed.map_or(Ok(()), |host| host.get().context().quiet())?)
    }

    #[first({
        let seen = if seen.is_null() { None } else { Some(seen.place().ok()?) };
        let found = context.get()?.get().wait_at_once(variable.addr(), compare.known()?, value);
        found.map(|found| _ = seen.map(|seen| seen.write(found)))
    })]
    fn farput_wait_until(
        context: Handle<Context>,
        variable: *const u64,
        compare: Enum<Compare>,
        value: u64,
        seen: Out<u64>,
    ) -> Result<()> {
        let host = required(&context, "context")?.get();
        let (variable, seen) = (symmetric(host, variable, 8, "variable")?, optional(seen, "seen")?);
        let value = host.wait_until(variable, DataType::U64, compare.get()?, value)?;
        seen.map(|seen| seen.write(value));
        Ok(())
    }

    #[first({
        let found = context.get()?.get().test_at_once(variable.addr(), compare.known()?, value)?;
        holds.place().ok().map(|holds| _ = holds.write(found.into()))
    })]
    fn farput_test(
        context: Handle<Context>,
        variable: *const u64,
        compare: Enum<Compare>,
        value: u64,
        holds: Out<c_int>,
    ) -> Result<()> {
        let (holds, host) =
            (required(holds, "holds")?.write(0), required(&context, "context")?.get());
        let variable = symmetric(host, variable, 8, "variable")?;
        *holds = host.test(variable, DataType::U64, compare.get()?, value)?.into();
        Ok(())
    }

    #[first(context.get()?.get().context().try_fence().then_some(()))]
    fn farput_fence(context: Handle<Context>) -> Result<()> {
        Ok(required(&context, "context")?.get().context().fence()?)
    }

    #[first(context.get()?.get().context().try_quiet().then_some(()))]
    fn farput_quiet(context: Handle<Context>) -> Result<()> {
        Ok(required(&context, "context")?.get().context().quiet()?)
    }

    fn farput_progress(context: Handle<Context>) -> Result<()> {
        Ok(required(&context, "context")?.get().context().progress()?)
    }
);
