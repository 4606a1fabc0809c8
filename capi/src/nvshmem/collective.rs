//! Collectives, at once or on a stream.

use std::ffi::{c_int, c_void};

use farput::untyped::{self, DataType};
use farput::{Reduction, Result, Team};

use super::library::Library;
use super::lifecycle::running;
use super::streams::{Queue, local};
use crate::native::export::Enum;
use crate::shmem::call::Call;

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(C)]
#[expect(dead_code, reason = "C makes them")]
enum Pattern {
    Broadcast,
    FixedCollect,
    AllToAll,
    Reduce,
    ReduceScatter,
}

/// As `struct collective` in `calls.c`. Each pattern uses some of the last fields.
#[repr(C)]
struct Collective {
    pattern: Pattern,
    team: c_int,
    dest: *mut c_void,
    source: *const c_void,
    /// How many elements one member's block has.
    count: usize,
    data_type: Enum<DataType>,
    root: c_int,
    reduction: Enum<Reduction>,
}

impl Collective {
    fn run(&self, call: Call, library: &Library, team: &Team<'_>, queue: Queue) -> Result<()> {
        use Pattern::{AllToAll, Broadcast, FixedCollect, Reduce, ReduceScatter};
        let data_type = self.data_type.known().expect("calls.c names it");
        let reduction = || self.reduction.known().expect("calls.c names it");
        let one = self.count.saturating_mul(data_type.size());
        let blocks = |all: bool| if all { one.saturating_mul(team.size()) } else { one };
        let to_len = blocks(matches!(self.pattern, FixedCollect | AllToAll));
        let from_len = blocks(matches!(self.pattern, AllToAll | ReduceScatter));
        let to = || library.symmetric(call, "dest", self.dest, to_len);
        let from = || library.symmetric(call, "src", self.source, from_len);
        let root = || {
            call.pe(team, self.root);
            self.root as usize
        };
        let Some(stream) = library.stream(queue) else {
            // A source may hold what this PE's kernels have fetched.
            library.quiet_kernels()?;
            let (context, host) = (library.context(), library.host());
            return match self.pattern {
                Broadcast => context.broadcast(team, to(), from(), root()),
                FixedCollect => context.fcollect(team, to(), from()),
                AllToAll => context.alltoall(team, to(), from()),
                Reduce => host.reduce(team, to(), from(), data_type, reduction()),
                ReduceScatter => host.reduce_scatter(team, to(), from(), data_type, reduction()),
            };
        };
        let (on, source) =
            (library.after_kernels(call, stream), local(call, "src", self.source, from_len));
        match self.pattern {
            Broadcast => on.broadcast(team, to(), source, root()),
            FixedCollect => on.fcollect(team, to(), source),
            AllToAll => on.alltoall(team, to(), source),
            Reduce => untyped::stream::reduce(&on, team, to(), from(), data_type, reduction()),
            ReduceScatter => {
                let to = local(call, "dest", self.dest, to_len);
                untyped::stream::reduce_scatter(&on, team, to, from(), data_type, reduction())
            }
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn farputi_nvshmem_collective(call: Call, queue: Queue, collective: &Collective) {
    let library = running(call);
    let team = library.team(call, collective.team);
    call.check(collective.run(call, &library, team.for_collectives(call), queue));
}

/// A barrier if it `quiets`, and otherwise a sync.
#[unsafe(no_mangle)]
extern "C" fn farputi_nvshmem_sync(call: Call, queue: Queue, team: c_int, quiets: bool) {
    let library = running(call);
    let (context, state) = (library.context(), library.team(call, team));
    let team = state.for_collectives(call);
    call.check(match library.stream(queue) {
        Some(stream) if quiets => {
            context.quiet().and_then(|()| library.after_kernels(call, stream).barrier(team))
        }
        Some(stream) => library.on(call, stream).sync(team),
        None if quiets => library.quiet().and_then(|()| context.sync(team)),
        None => context.sync(team),
    });
}
