//! Communicators, and their collectives on a stream.

use std::ffi::{c_int, c_void};
use std::ptr::NonNull;
use std::sync::Arc;

use farput::untyped::DataType;
use farput::untyped::communicator::{all_reduce, reduce, reduce_scatter};
use farput::{CommunicatorOnStream, CommunicatorOptions, GpuArray, Reduction};

use super::arguments::{cleared, close, fill, non_negative, on_gpu, or_minus_one, required};
use super::error::Result;
use super::export::{Enum, c_functions};
use super::handles::{Communicator, Job, Team};
use crate::{Handle, Out};

/// A copy of the `count` values at the argument `name`.
///
/// # Safety
///
/// `list` is null, or points at that many.
unsafe fn listed<T>(list: *const T, count: usize, name: &str) -> Result<Vec<T>> {
    let list = required(NonNull::new(list.cast_mut()), name)?;
    // SAFETY: the caller's promise is passed on.
    Ok((0..count).map(|nth| unsafe { list.add(nth).read_unaligned() }).collect())
}

fn bytes_on_gpu<'a>(address: *const c_void, bytes: usize, name: &str) -> Result<GpuArray<'a, u8>> {
    on_gpu(address, bytes, DataType::U8, name)
}

/// The communicator and the stream of a call.
struct Call<'a> {
    on: CommunicatorOnStream<'a>,
    rank: usize,
    size: usize,
}

impl<'a> Call<'a> {
    fn new(communicator: &'a Handle<Communicator>, stream: *mut c_void) -> Result<Self> {
        let group = required(communicator, "communicator")?.get();
        // SAFETY: the header asks the caller for this GPU's stream, and to keep all alive.
        Ok(Self { on: unsafe { group.on_stream(stream) }, rank: group.rank(), size: group.size() })
    }

    /// A length of `each` for every member.
    fn for_all(&self, each: usize) -> usize {
        each.saturating_mul(self.size)
    }
}

c_functions!(
    fn farput_communicator_open(
        job: Handle<Job>,
        team: Handle<Team>,
        ranks: *const c_int,
        count: c_int,
        blocks: c_int,
        workspace_bytes: usize,
        communicator: Out<Handle<Communicator>>,
    ) -> Result<()> {
        let arguments = cleared(communicator, "communicator").and_then(|handle| {
            let mut options = CommunicatorOptions::default();
            if !ranks.is_null() {
                // SAFETY: the header asks for `count` ranks.
                let ranks = unsafe { listed(ranks, non_negative(count, "count")?, "ranks") }?;
                let ranks = ranks.into_iter().map(|rank| non_negative(rank, "ranks"));
                options.ranks = Some(ranks.collect::<Result<_>>()?);
            }
            options.blocks = Some(non_negative(blocks, "blocks")?).filter(|&blocks| blocks > 0);
            if workspace_bytes > 0 {
                options.workspace_bytes = workspace_bytes;
            }
            Ok((handle, options))
        });
        let (job, team) = (required(&job, "job")?, required(&team, "team")?);
        let (handle, options) = job.host().fail_together(team.get(), arguments)?;
        let opened =
            Communicator::new(Arc::new((job.job.owner(), team.clone())), |(job, team)| {
                job.communicator_with(team.get(), &options)
            })?;
        *handle = job.communicators.add(opened)?;
        Ok(())
    }

    fn farput_communicator_close(
        job: Handle<Job>,
        communicator: Handle<Communicator>,
    ) -> Result<()> {
        let closed = close(&required(&job, "job")?.communicators, communicator, "communicator")?;
        Ok(closed.map_or(Ok(()), |group| group.consume(|_, group| group.close()))?)
    }

    fn farput_communicator_rank(communicator: Handle<Communicator>) -> c_int {
        or_minus_one(communicator.get().map(|group| group.get().rank()))
    }

    fn farput_communicator_size(communicator: Handle<Communicator>) -> c_int {
        or_minus_one(communicator.get().map(|group| group.get().size()))
    }

    fn farput_communicator_check(communicator: Handle<Communicator>) -> Result<()> {
        Ok(required(&communicator, "communicator")?.get().check()?)
    }

    fn farput_communicator_handle_size() -> usize {
        farput::Communicator::HANDLE_SIZE
    }

    fn farput_communicator_handle(
        communicator: Handle<Communicator>,
        handle: *mut c_void,
        size: usize,
    ) -> Result<()> {
        let ours = required(&communicator, "communicator")?.get().handle();
        // SAFETY: the header asks that of the caller.
        unsafe { fill((handle, size), "handle", "farput::Communicator", ours) }
    }

    fn farput_communicator_all_reduce(
        communicator: Handle<Communicator>,
        stream: *mut c_void,
        to: *const c_void,
        from: *const c_void,
        count: usize,
        r#type: Enum<DataType>,
        reduction: Enum<Reduction>,
    ) -> Result<()> {
        let (call, element) = (Call::new(&communicator, stream)?, r#type.get()?);
        let (reduction, from) = (reduction.get()?, on_gpu(from, count, element, "from")?);
        Ok(all_reduce(&call.on, on_gpu(to, count, element, "to")?, from, element, reduction)?)
    }

    fn farput_communicator_reduce(
        communicator: Handle<Communicator>,
        stream: *mut c_void,
        to: *const c_void,
        from: *const c_void,
        count: usize,
        r#type: Enum<DataType>,
        reduction: Enum<Reduction>,
        root: c_int,
    ) -> Result<()> {
        let (call, root) = (Call::new(&communicator, stream)?, non_negative(root, "root")?);
        let (element, reduction) = (r#type.get()?, reduction.get()?);
        let from = on_gpu(from, count, element, "from")?;
        let to = if root == call.rank { on_gpu(to, count, element, "to")? } else { from };
        Ok(reduce(&call.on, to, from, element, reduction, root)?)
    }

    fn farput_communicator_reduce_scatter(
        communicator: Handle<Communicator>,
        stream: *mut c_void,
        to: *const c_void,
        from: *const c_void,
        count_each: usize,
        r#type: Enum<DataType>,
        reduction: Enum<Reduction>,
    ) -> Result<()> {
        let (call, element) = (Call::new(&communicator, stream)?, r#type.get()?);
        let (reduction, to) = (reduction.get()?, on_gpu(to, count_each, element, "to")?);
        let from = on_gpu(from, call.for_all(count_each), element, "from")?;
        Ok(reduce_scatter(&call.on, to, from, element, reduction)?)
    }

    fn farput_communicator_all_gather(
        communicator: Handle<Communicator>,
        stream: *mut c_void,
        to: *const c_void,
        from: *const c_void,
        bytes_each: usize,
    ) -> Result<()> {
        let call = Call::new(&communicator, stream)?;
        let to = bytes_on_gpu(to, call.for_all(bytes_each), "to")?;
        Ok(call.on.all_gather(to, bytes_on_gpu(from, bytes_each, "from")?)?)
    }

    fn farput_communicator_broadcast(
        communicator: Handle<Communicator>,
        stream: *mut c_void,
        to: *const c_void,
        from: *const c_void,
        bytes: usize,
        root: c_int,
    ) -> Result<()> {
        let call = Call::new(&communicator, stream)?;
        let (to, root) = (bytes_on_gpu(to, bytes, "to")?, non_negative(root, "root")?);
        let from = if root == call.rank { bytes_on_gpu(from, bytes, "from")? } else { to };
        Ok(call.on.broadcast(to, from, root)?)
    }

    fn farput_communicator_all_to_all(
        communicator: Handle<Communicator>,
        stream: *mut c_void,
        to: *const c_void,
        from: *const c_void,
        bytes_each: usize,
    ) -> Result<()> {
        let call = Call::new(&communicator, stream)?;
        let bytes = call.for_all(bytes_each);
        Ok(call
            .on
            .all_to_all(bytes_on_gpu(to, bytes, "to")?, bytes_on_gpu(from, bytes, "from")?)?)
    }

    fn farput_communicator_all_to_all_uneven(
        communicator: Handle<Communicator>,
        stream: *mut c_void,
        to: *const c_void,
        to_bytes: *const usize,
        from: *const c_void,
        from_bytes: *const usize,
    ) -> Result<()> {
        let call = Call::new(&communicator, stream)?;
        let side = |array, counts, name, list| -> Result<_> {
            // SAFETY: the header asks for a length for each member.
            let counts = unsafe { listed(counts, call.size, list) }?;
            let total = counts.iter().copied().fold(0, usize::saturating_add);
            Ok((bytes_on_gpu(array, total, name)?, counts))
        };
        let (to, to_counts) = side(to, to_bytes, "to", "to_bytes")?;
        let (from, from_counts) = side(from, from_bytes, "from", "from_bytes")?;
        Ok(call.on.all_to_all_uneven(to, &to_counts, from, &from_counts)?)
    }

    fn farput_communicator_barrier(
        communicator: Handle<Communicator>,
        stream: *mut c_void,
    ) -> Result<()> {
        Ok(Call::new(&communicator, stream)?.on.barrier()?)
    }

    fn farput_communicator_send(
        communicator: Handle<Communicator>,
        stream: *mut c_void,
        from: *const c_void,
        bytes: usize,
        rank: c_int,
    ) -> Result<()> {
        let call = Call::new(&communicator, stream)?;
        Ok(call.on.send(bytes_on_gpu(from, bytes, "from")?, non_negative(rank, "rank")?)?)
    }

    fn farput_communicator_receive(
        communicator: Handle<Communicator>,
        stream: *mut c_void,
        to: *const c_void,
        bytes: usize,
        rank: c_int,
    ) -> Result<()> {
        let call = Call::new(&communicator, stream)?;
        Ok(call.on.receive(bytes_on_gpu(to, bytes, "to")?, non_negative(rank, "rank")?)?)
    }

    fn farput_communicator_send_receive(
        communicator: Handle<Communicator>,
        stream: *mut c_void,
        from: *const c_void,
        from_bytes: usize,
        destination: c_int,
        to: *const c_void,
        to_bytes: usize,
        source: c_int,
    ) -> Result<()> {
        let call = Call::new(&communicator, stream)?;
        let (from, to) =
            (bytes_on_gpu(from, from_bytes, "from")?, bytes_on_gpu(to, to_bytes, "to")?);
        let destination = non_negative(destination, "destination")?;
        Ok(call.on.send_receive(from, destination, to, non_negative(source, "source")?)?)
    }
);
