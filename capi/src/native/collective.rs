//! Collectives. A member whose arguments are wrong still meets the others, so that all fail.

use std::ffi::{c_int, c_void};

use farput::untyped::{DataType, Host};
use farput::{Reduction, Slice};

use super::arguments::{non_negative, required, symmetric};
use super::error::Result;
use super::export::{Enum, c_functions};
use super::handles::{Context, Team};
use crate::Handle;

/// The context and the team of a collective.
struct Call<'a> {
    host: &'a Host<'a>,
    team: &'a farput::Team<'a>,
}

impl<'a> Call<'a> {
    fn new(context: &'a Handle<Context>, team: &'a Handle<Team>) -> Result<Self> {
        Ok(Self { host: required(context, "context")?.get(), team: required(team, "team")?.get() })
    }

    fn checked<T>(&self, argument: Result<T>) -> Result<T> {
        self.host.fail_together(self.team, argument)
    }

    /// A length of `each` for every member.
    fn for_all(&self, each: usize) -> usize {
        each.saturating_mul(self.team.size())
    }

    /// The destination and the source, each from its address and its length in bytes.
    fn arrays(&self, [to, from]: [(*const c_void, usize); 2]) -> Result<[Slice<'a, u8>; 2]> {
        let to = self.checked(symmetric(self.host, to.0, to.1, "to"))?;
        Ok([to, self.checked(symmetric(self.host, from.0, from.1, "from"))?])
    }
}

c_functions!(
    fn farput_barrier_all(context: Handle<Context>) -> Result<()> {
        Ok(required(&context, "context")?.get().context().barrier_all()?)
    }

    fn farput_barrier(context: Handle<Context>, team: Handle<Team>) -> Result<()> {
        let Call { host, team } = Call::new(&context, &team)?;
        Ok(host.context().barrier(team)?)
    }

    fn farput_broadcast(
        context: Handle<Context>,
        team: Handle<Team>,
        to: *const c_void,
        from: *const c_void,
        bytes: usize,
        root: c_int,
    ) -> Result<()> {
        let call = Call::new(&context, &team)?;
        let [to, from] = call.arrays([(to, bytes), (from, bytes)])?;
        Ok(call.host.context().broadcast(
            call.team,
            to,
            from,
            call.checked(non_negative(root, "root"))?,
        )?)
    }

    fn farput_fcollect(
        context: Handle<Context>,
        team: Handle<Team>,
        to: *const c_void,
        from: *const c_void,
        bytes_each: usize,
    ) -> Result<()> {
        let call = Call::new(&context, &team)?;
        let [to, from] = call.arrays([(to, call.for_all(bytes_each)), (from, bytes_each)])?;
        Ok(call.host.context().fcollect(call.team, to, from)?)
    }

    fn farput_alltoall(
        context: Handle<Context>,
        team: Handle<Team>,
        to: *const c_void,
        from: *const c_void,
        bytes_each: usize,
    ) -> Result<()> {
        let call = Call::new(&context, &team)?;
        let [to, from] = call.arrays([to, from].map(|array| (array, call.for_all(bytes_each))))?;
        Ok(call.host.context().alltoall(call.team, to, from)?)
    }

    fn farput_reduce(
        context: Handle<Context>,
        team: Handle<Team>,
        to: *const c_void,
        from: *const c_void,
        count: usize,
        r#type: Enum<DataType>,
        reduction: Enum<Reduction>,
    ) -> Result<()> {
        let call = Call::new(&context, &team)?;
        let (element, reduction) = (call.checked(r#type.get())?, call.checked(reduction.get())?);
        let bytes = count.saturating_mul(element.size());
        let [to, from] = call.arrays([(to, bytes), (from, bytes)])?;
        Ok(call.host.reduce(call.team, to, from, element, reduction)?)
    }

    fn farput_reduce_scatter(
        context: Handle<Context>,
        team: Handle<Team>,
        to: *const c_void,
        from: *const c_void,
        count_each: usize,
        r#type: Enum<DataType>,
        reduction: Enum<Reduction>,
    ) -> Result<()> {
        let call = Call::new(&context, &team)?;
        let (element, reduction) = (call.checked(r#type.get())?, call.checked(reduction.get())?);
        let bytes = count_each.saturating_mul(element.size());
        let [to, from] = call.arrays([(to, bytes), (from, call.for_all(bytes))])?;
        Ok(call.host.reduce_scatter(call.team, to, from, element, reduction)?)
    }
);
