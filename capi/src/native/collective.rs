//! Collectives.

use std::ffi::c_int;

use farput::{Context, CoreError, Element, Number, Reduction, Slice, Team};

use super::arguments::{by_type, given, natural, reduction};
use super::context::ContextHandle;
use super::error::{Result, Status, call};
use crate::Handle;

impl ContextHandle {
    /// The checked `arguments` of a collective call. If they are wrong, this PE still meets the
    /// others, so that the call fails on all and none waits for it.
    pub fn together<T>(&self, team: &Team<'_>, arguments: Result<T>) -> Result<T> {
        if arguments.is_err() {
            let refusal = Err(CoreError::Invalid { rule: "an argument is wrong" });
            // The others learn that this PE differs; its own error says how.
            let _ = self.context.block_on_team(async |task| task.fcollect(team, refusal).await);
        }
        arguments
    }
}

/// What every collective on two arrays takes.
#[derive(Clone, Copy)]
struct Call<'a> {
    handle: &'a ContextHandle,
    context: Context<'static>,
    team: &'a Team<'a>,
    to: *const u8,
    from: *const u8,
}

impl<'a> Call<'a> {
    fn new(
        handle: Handle<ContextHandle>,
        team: Handle<Team<'static>>,
        [to, from]: [*const u8; 2],
    ) -> Result<Self> {
        let handle = given(handle, "context")?;
        Ok(Self { handle, context: handle.context, team: given(team, "team")?, to, from })
    }

    fn checked<T>(&self, arguments: Result<T>) -> Result<T> {
        self.handle.together(self.team, arguments)
    }

    /// A length of `each` for every member.
    fn for_all(&self, each: usize) -> usize {
        each.saturating_mul(self.team.size())
    }

    /// The destination and the source, with these lengths.
    fn arrays<T: Element>(&self, to: usize, from: usize) -> Result<[Slice<'static, T>; 2]> {
        let heap = &self.handle.heap;
        let to = heap.slice(self.to.cast(), to, "to");
        self.checked(to.and_then(|to| Ok([to, heap.slice(self.from.cast(), from, "from")?])))
    }

    fn reduce_as<T: Number>(&self, count: usize, how: Reduction, scatter: bool) -> Result<()> {
        let [to, from] =
            self.arrays::<T>(count, if scatter { self.for_all(count) } else { count })?;
        Ok(match scatter {
            true => self.context.reduce_scatter(self.team, to, from, how),
            false => self.context.reduce(self.team, to, from, how),
        }?)
    }

    fn reduce(&self, count: usize, element: c_int, how: c_int, scatter: bool) -> Result<()> {
        let reduce = self.checked(by_type!(element, numbers, Self::reduce_as))?;
        reduce(self, count, self.checked(reduction(how))?, scatter)
    }
}

#[unsafe(no_mangle)]
extern "C" fn farput_barrier_all(context: Handle<ContextHandle>) -> Status {
    call("farput_barrier_all", || Ok(given(context, "context")?.context.barrier_all()?))
}

#[unsafe(no_mangle)]
extern "C" fn farput_barrier(
    context: Handle<ContextHandle>,
    team: Handle<Team<'static>>,
) -> Status {
    call("farput_barrier", || {
        Ok(given(context, "context")?.context.barrier(given(team, "team")?)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn farput_broadcast(
    context: Handle<ContextHandle>,
    team: Handle<Team<'static>>,
    to: *const u8,
    from: *const u8,
    bytes: usize,
    root: c_int,
) -> Status {
    call("farput_broadcast", || {
        let call = Call::new(context, team, [to, from])?;
        let ([to, from], root) = (call.arrays::<u8>(bytes, bytes)?, natural(root, "root"));
        Ok(call.context.broadcast(call.team, to, from, call.checked(root)?)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn farput_fcollect(
    context: Handle<ContextHandle>,
    team: Handle<Team<'static>>,
    to: *const u8,
    from: *const u8,
    bytes_each: usize,
) -> Status {
    call("farput_fcollect", || {
        let call = Call::new(context, team, [to, from])?;
        let [to, from] = call.arrays::<u8>(call.for_all(bytes_each), bytes_each)?;
        Ok(call.context.fcollect(call.team, to, from)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn farput_alltoall(
    context: Handle<ContextHandle>,
    team: Handle<Team<'static>>,
    to: *const u8,
    from: *const u8,
    bytes_each: usize,
) -> Status {
    call("farput_alltoall", || {
        let call = Call::new(context, team, [to, from])?;
        let [to, from] = call.arrays::<u8>(call.for_all(bytes_each), call.for_all(bytes_each))?;
        Ok(call.context.alltoall(call.team, to, from)?)
    })
}

macro_rules! reductions {
    ($($name:ident, scatter: $scatter:literal;)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name(
            context: Handle<ContextHandle>,
            team: Handle<Team<'static>>,
            to: *const u8,
            from: *const u8,
            count: usize,
            element: c_int,
            reduction: c_int,
        ) -> Status {
            call(stringify!($name), || {
                Call::new(context, team, [to, from])?.reduce(count, element, reduction, $scatter)
            })
        }
    )*};
}

reductions! {
    farput_reduce, scatter: false;
    farput_reduce_scatter, scatter: true;
}
