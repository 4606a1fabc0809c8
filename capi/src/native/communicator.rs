//! Communicators. `farput_communicator` is the library's own `Communicator`.

use std::ffi::{c_int, c_void};
use std::ptr::NonNull;

use farput::{Communicator, CommunicatorOnStream, CommunicatorOptions, Number, Team};

use super::arguments::{by_type, cleared, close, given, natural, or_none, reduction};
use super::device::fill;
use super::error::{Failure, Result, Status, call};
use super::job::JobHandle;
use super::stream::on_gpu;
use crate::handle::{Handled, Kind};
use crate::{Handle, Out};

type Group = Communicator<'static>;

// SAFETY: no other type has this kind.
unsafe impl Handled for Group {
    const KIND: Kind = Kind::Communicator;
}

/// A copy of the `count` values at the argument `name`.
///
/// # Safety
///
/// `list` is null, or points at that many.
unsafe fn listed<T>(list: *const T, count: usize, name: &str) -> Result<Vec<T>> {
    let list = given(NonNull::new(list.cast_mut()), name)?;
    // SAFETY: the caller's promise is passed on.
    Ok((0..count).map(|nth| unsafe { list.add(nth).read_unaligned() }).collect())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn farput_communicator_open(
    job: Handle<JobHandle>,
    team: Handle<Team<'static>>,
    ranks: *const c_int,
    count: c_int,
    blocks: c_int,
    workspace_bytes: usize,
    communicator: Out<Handle<Group>>,
) -> Status {
    call("farput_communicator_open", || {
        let arguments = cleared(communicator, "communicator").and_then(|handle| {
            let mut options = CommunicatorOptions::default();
            if !ranks.is_null() {
                // SAFETY: the header asks for `count` ranks.
                let ranks = unsafe { listed(ranks, natural(count, "count")?, "ranks") }?;
                options.ranks = Some(
                    ranks.into_iter().map(|rank| natural(rank, "ranks")).collect::<Result<_>>()?,
                );
            }
            options.blocks = Some(natural(blocks, "blocks")?).filter(|&blocks| blocks > 0);
            if workspace_bytes > 0 {
                options.workspace_bytes = workspace_bytes;
            }
            Ok((handle, options))
        });
        let (job, team) = (given(job, "job")?, given(team, "team")?);
        let (handle, options) = job.default.together(team, arguments)?;
        // SAFETY: the communicator is kept in the job's handle.
        *handle =
            job.communicators.add(unsafe { job.lend() }.communicator_with(team, &options)?)?;
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn farput_communicator_close(
    job: Handle<JobHandle>,
    communicator: Handle<Group>,
) -> Status {
    call("farput_communicator_close", || {
        let closed = close(&given(job, "job")?.communicators, communicator, "communicator")?;
        Ok(closed.map_or(Ok(()), Communicator::close)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn farput_communicator_rank(communicator: Handle<Group>) -> c_int {
    or_none(communicator.get().map(Communicator::rank))
}

#[unsafe(no_mangle)]
extern "C" fn farput_communicator_size(communicator: Handle<Group>) -> c_int {
    or_none(communicator.get().map(Communicator::size))
}

#[unsafe(no_mangle)]
extern "C" fn farput_communicator_check(communicator: Handle<Group>) -> Status {
    call("farput_communicator_check", || Ok(given(communicator, "communicator")?.check()?))
}

#[unsafe(no_mangle)]
extern "C" fn farput_communicator_handle_size() -> usize {
    farput::Communicator::HANDLE_SIZE
}

#[unsafe(no_mangle)]
unsafe extern "C" fn farput_communicator_handle(
    communicator: Handle<Group>,
    handle: *mut u8,
    size: usize,
) -> Status {
    call("farput_communicator_handle", || {
        let ours = given(communicator, "communicator")?.handle();
        // SAFETY: the header asks that of the caller.
        unsafe { fill((handle, size), "handle", "farput::Communicator", ours) }
    })
}

/// What every collective takes.
#[derive(Clone, Copy)]
struct Call {
    group: &'static Group,
    on: CommunicatorOnStream<'static>,
}

/// Who gets the result of a reduction.
enum Receivers {
    All,
    Root(usize),
    EachItsBlock,
}

impl Call {
    /// A length of `each` for every member.
    fn for_all(&self, each: usize) -> usize {
        each.saturating_mul(self.group.size())
    }

    fn reduce<T: Number>(
        &self,
        [to, from]: [*const u8; 2],
        count: usize,
        how: c_int,
        receivers: Receivers,
    ) -> Result<()> {
        let (how, result) = (reduction(how)?, || on_gpu::<T>(to, count, "to"));
        let own = on_gpu(from, count, "from")?;
        Ok(match receivers {
            Receivers::All => self.on.all_reduce(result()?, own, how),
            Receivers::Root(root) if root == self.group.rank() => {
                self.on.reduce(result()?, own, how, root)
            }
            Receivers::Root(root) => self.on.reduce(own, own, how, root),
            Receivers::EachItsBlock => {
                self.on.reduce_scatter(result()?, on_gpu(from, self.for_all(count), "from")?, how)
            }
        }?)
    }
}

/// Defines calls whose first two arguments are the communicator and the stream.
macro_rules! collectives {
    ($(fn $name:ident($call:ident $(, $argument:ident: $type:ty)*) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(communicator: Handle<Group>, stream: *mut c_void $(, $argument: $type)*) -> Status {
            call(stringify!($name), || {
                let group = given(communicator, "communicator")?;
                // SAFETY: the header asks the caller for this GPU's stream, and to keep all alive.
                let $call = Call { group, on: unsafe { group.on_stream(stream) } };
                $body.map_err(Failure::from)
            })
        }
    )*};
}

collectives! {
    fn farput_communicator_all_reduce(
        call, to: *const u8, from: *const u8, count: usize, element: c_int, how: c_int
    ) {
        by_type!(element, numbers, Call::reduce)?(&call, [to, from], count, how, Receivers::All)
    }

    fn farput_communicator_reduce(
        call, to: *const u8, from: *const u8, count: usize, element: c_int, how: c_int, root: c_int
    ) {
        let root = Receivers::Root(natural(root, "root")?);
        by_type!(element, numbers, Call::reduce)?(&call, [to, from], count, how, root)
    }

    fn farput_communicator_reduce_scatter(
        call, to: *const u8, from: *const u8, each: usize, element: c_int, how: c_int
    ) {
        let reduce = by_type!(element, numbers, Call::reduce)?;
        reduce(&call, [to, from], each, how, Receivers::EachItsBlock)
    }

    fn farput_communicator_all_gather(call, to: *const u8, from: *const u8, each: usize) {
        call.on.all_gather(on_gpu::<u8>(to, call.for_all(each), "to")?, on_gpu(from, each, "from")?)
    }

    fn farput_communicator_broadcast(call, to: *const u8, from: *const u8, bytes: usize, root: c_int) {
        let (to, root) = (on_gpu::<u8>(to, bytes, "to")?, natural(root, "root")?);
        let from = if root == call.group.rank() { on_gpu(from, bytes, "from")? } else { to };
        call.on.broadcast(to, from, root)
    }

    fn farput_communicator_all_to_all(call, to: *const u8, from: *const u8, each: usize) {
        let bytes = call.for_all(each);
        call.on.all_to_all(on_gpu::<u8>(to, bytes, "to")?, on_gpu(from, bytes, "from")?)
    }

    fn farput_communicator_all_to_all_uneven(
        call, to: *const u8, to_bytes: *const usize, from: *const u8, from_bytes: *const usize
    ) {
        let side = |array, counts, name, list| {
            // SAFETY: the header asks for a length for each member.
            let counts = unsafe { listed(counts, call.group.size(), list) }?;
            let total = counts.iter().copied().fold(0, usize::saturating_add);
            Ok::<_, Failure>((on_gpu::<u8>(array, total, name)?, counts))
        };
        let (to, to_counts) = side(to, to_bytes, "to", "to_bytes")?;
        let (from, from_counts) = side(from, from_bytes, "from", "from_bytes")?;
        call.on.all_to_all_uneven(to, &to_counts, from, &from_counts)
    }

    fn farput_communicator_barrier(call) {
        call.on.barrier()
    }

    fn farput_communicator_send(call, from: *const u8, bytes: usize, rank: c_int) {
        call.on.send(on_gpu::<u8>(from, bytes, "from")?, natural(rank, "rank")?)
    }

    fn farput_communicator_receive(call, to: *const u8, bytes: usize, rank: c_int) {
        call.on.receive(on_gpu::<u8>(to, bytes, "to")?, natural(rank, "rank")?)
    }

    fn farput_communicator_send_receive(
        call, from: *const u8, from_bytes: usize, destination: c_int, to: *const u8,
        to_bytes: usize, source: c_int
    ) {
        let (from, to) = (on_gpu::<u8>(from, from_bytes, "from")?, on_gpu(to, to_bytes, "to")?);
        let destination = natural(destination, "destination")?;
        call.on.send_receive(from, destination, to, natural(source, "source")?)
    }
}
