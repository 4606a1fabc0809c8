//! Collectives, on teams and on active sets.

use std::ffi::{c_int, c_void};
use std::num::NonZeroU64;

use farput::farput_core::resumable::{Arrays, Span};
use farput::{Context, CoreError, Team};
use farput_os::sanitizer::Ordered;

use super::call::Call;
use super::open::TeamHandle;
use super::types::{Kind, Operator, reducer};
use crate::Handle;

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(C)]
#[expect(dead_code, reason = "C makes them")]
enum Pattern {
    Broadcast,
    Collect,
    FixedCollect,
    AllToAll,
    Reduce,
    InclusiveScan,
    ExclusiveScan,
}

/// `struct active_set` in `c/define.h`.
#[derive(Clone, Copy)]
#[repr(C)]
struct ActiveSet {
    start: c_int,
    log_stride: c_int,
    size: c_int,
    sync: *const c_void,
}

/// A call that moves `count` elements of `unit` bytes. Each pattern uses some of the later fields.
#[repr(C)]
struct Collective {
    call: Call,
    dest: *mut c_void,
    source: *const c_void,
    count: usize,
    unit: usize,
    pattern: Pattern,
    root: c_int,
    dest_stride: isize,
    source_stride: isize,
    kind: Kind,
    operator: Operator,
}

impl Collective {
    #[inline(always)]
    fn arrays(&self, dest_count: usize, source_count: usize) -> Arrays {
        let [to, from] = [dest_count, source_count].map(|count| count.saturating_mul(self.unit));
        Arrays {
            from: Span { offset: self.call.source("source", self.source, from), len: from },
            to: Span { offset: self.call.offset("dest", self.dest, to), len: to },
            unit: self.unit,
        }
    }

    fn run(&self, team: &Team<'_>) -> Result<(), CoreError> {
        let (context, count) = (self.call.library().context(), self.count);
        let all = count.saturating_mul(team.size());
        match self.pattern {
            Pattern::Broadcast => self.broadcast(&context, team),
            Pattern::Collect => self.collect(&context, team),
            Pattern::FixedCollect => context.fcollect_arrays(team, self.arrays(all, count)),
            Pattern::AllToAll => {
                let arrays = self.arrays(
                    self.call.extent("dst", self.dest_stride, 1, all),
                    self.call.extent("sst", self.source_stride, 1, all),
                );
                let strides = [self.dest_stride, self.source_stride].map(|s| s.max(1) as usize);
                context.alltoall_arrays(team, arrays, strides, count)
            }
            Pattern::Reduce | Pattern::InclusiveScan | Pattern::ExclusiveScan => {
                self.reduce(&context, team)
            }
        }
    }

    fn broadcast(&self, context: &Context<'_>, team: &Team<'_>) -> Result<(), CoreError> {
        self.call.pe(team, self.root);
        context.broadcast_arrays(team, self.arrays(self.count, self.count), self.root as usize)
    }

    /// The destination's length is not known before the members have met, so it is taken to reach to
    /// the end of its segment.
    fn collect(&self, context: &Context<'_>, team: &Team<'_>) -> Result<(), CoreError> {
        let (call, len) = (self.call, self.count.saturating_mul(self.unit));
        let room = call.library().locate(self.dest).map_or(len, |(_, room)| room);
        let to = call.array::<u8>("dest", self.dest, room);
        let from = call.slice(call.source("source", self.source, len), len);
        context.collect(team, to, from).map(drop)
    }

    fn reduce(&self, context: &Context<'_>, team: &Team<'_>) -> Result<(), CoreError> {
        if (self.count as isize) < 0 {
            self.call.fail(format_args!("the number of elements is {}", self.count as isize));
        }
        let arrays = self.arrays(self.count, self.count);
        let reducer = reducer(self.kind, self.unit, self.operator)?;
        if self.pattern == Pattern::Reduce {
            return context.reduce_arrays(team, arrays, &reducer);
        }
        let (call, inclusive) = (Ok((arrays, reducer)), self.pattern == Pattern::InclusiveScan);
        context.block_on_team(async |task| task.scan(team, call, inclusive).await)
    }
}

impl Call {
    /// Nothing is ever stored in `pSync`. If it is symmetric, its address is the key that keeps this
    /// set's collectives apart from others'. If not, the set shares the world team's state.
    #[inline]
    fn active_set(self, set: ActiveSet) -> Team<'static> {
        let ActiveSet { start, log_stride, size, sync } = set;
        let world = self.team(Handle::FIRST);
        let key = self.library().locate(sync).and_then(|(offset, _)| NonZeroU64::new(offset));
        let set = match (start.try_into(), log_stride.try_into(), size.try_into()) {
            (Ok(start), Ok(log_stride), Ok(size)) => match key {
                Some(key) => world.keyed_active_set(start, log_stride, size, key),
                None => world.active_set(start, log_stride, size),
            },
            _ => Err(CoreError::Invalid { rule: "none of them can be negative" }),
        };
        set.unwrap_or_else(|error| {
            self.fail(format_args!(
                "PE_start {start}, logPE_stride {log_stride}, PE_size {size}: {error}"
            ))
        })
    }

    #[inline]
    fn sync(self, team: &Team<'_>, quiet: bool) {
        let _ordered = Ordered::begin();
        let context = self.library().context();
        self.check(if quiet { context.barrier(team) } else { context.sync(team) });
    }
}

#[unsafe(no_mangle)]
extern "C" fn farputi_on_team(collective: &Collective, team: TeamHandle) {
    let _ordered = Ordered::begin();
    let call = collective.call;
    call.check(collective.run(call.team(team)));
}

#[unsafe(no_mangle)]
extern "C" fn farputi_on_set(collective: &Collective, set: ActiveSet) {
    let _ordered = Ordered::begin();
    let call = collective.call;
    call.check(collective.run(&call.active_set(set)));
}

#[unsafe(no_mangle)]
extern "C" fn farputi_sync(call: Call, team: TeamHandle, quiet: bool) {
    call.sync(call.team(team), quiet);
}

#[unsafe(no_mangle)]
extern "C" fn farputi_sync_set(call: Call, set: ActiveSet, quiet: bool) {
    call.sync(&call.active_set(set), quiet);
}
