//! Expert parallelism. Every `unsafe` call of the buffer relies on what the header asks of the
//! caller: this GPU's stream, and arrays of the stated shapes that outlive the kernels.

use std::ffi::{c_int, c_void};
use std::ptr::NonNull;
use std::sync::{Arc, Mutex};

use farput_ep::{Buffer, Pending, Sizes};

use super::arguments::{cleared, close, non_negative, required};
use super::ep_structures::{Combine, Converts, Dispatch, Layout, LowLatencyCombine};
use super::ep_structures::{LowLatencyDispatch, Options, Plan, Shape};
use super::error::{Failure, Result};
use super::export::c_functions;
use super::handles::{Ep, Job, Team};
use crate::sync::locked;
use crate::{Handle, Out};

fn buffer(ep: &Handle<Ep>) -> Result<&Buffer<'_>> {
    Ok(required(ep, "ep")?.buffer.get())
}

/// The structure that the argument `name` points at.
fn given<T: Converts>(structure: Option<&T>, name: &str) -> Result<T::To> {
    required(structure, name)?.convert()
}

fn send(ep: &Handle<Ep>, call: impl FnOnce(&Buffer<'_>) -> farput::Result<Pending>) -> Result<()> {
    let pending = call(buffer(ep)?)?;
    locked(&required(ep, "ep")?.sent).push_back(pending);
    Ok(())
}

/// # Safety
///
/// `options` is null, or points at options that the caller has initialised.
unsafe fn reserve(options: Out<Options>, sizes: Sizes) -> Result<()> {
    // SAFETY: the caller's promise is passed on.
    unsafe { required(options, "options")?.assume_init_mut() }.reserve(sizes);
    Ok(())
}

c_functions!(
    fn farput_ep_reserve_low_latency(
        options: Out<Options>,
        shape: Option<&Shape>,
        ranks: c_int,
    ) -> Result<()> {
        let sizes = Sizes::low_latency(given(shape, "shape")?, non_negative(ranks, "ranks")?)?;
        // SAFETY: the header asks the caller to begin with zeros.
        unsafe { reserve(options, sizes) }
    }

    fn farput_ep_reserve_normal(
        options: Out<Options>,
        row_bytes: usize,
        multiprocessors: usize,
    ) -> Result<()> {
        // SAFETY: the header asks the caller to begin with zeros.
        unsafe { reserve(options, Sizes::normal(row_bytes, multiprocessors)) }
    }

    fn farput_ep_open(
        job: Handle<Job>,
        team: Handle<Team>,
        options: Option<&Options>,
        ep: Out<Handle<Ep>>,
    ) -> Result<()> {
        let arguments = cleared(ep, "ep").and_then(|ep| Ok((ep, given(options, "options")?)));
        let (job, team) = (required(&job, "job")?, required(&team, "team")?);
        let (handle, options) = job.host().fail_together(team.get(), arguments)?;
        let buffer =
            farput::Owned::new(Arc::new((job.job.owner(), team.clone())), |(job, team)| {
                Buffer::new(job, team.get(), &options)
            })?;
        *handle = job.expert_buffers.add(Ep { buffer, sent: Mutex::default() })?;
        Ok(())
    }

    fn farput_ep_close(job: Handle<Job>, ep: Handle<Ep>) -> Result<()> {
        let closed = close(&required(&job, "job")?.expert_buffers, ep, "ep")?;
        Ok(closed.map_or(Ok(()), |ep| ep.buffer.consume(|_, buffer| buffer.close()))?)
    }

    fn farput_ep_check(ep: Handle<Ep>) -> Result<()> {
        Ok(buffer(&ep)?.check()?)
    }

    fn farput_ep_handle_bytes(
        ep: Handle<Ep>,
        shape: Option<&Shape>,
        top_k: usize,
        bytes: Out<usize>,
    ) -> Result<()> {
        let (shape, ranks) = (given(shape, "shape")?, buffer(&ep)?.size());
        // This refuses a shape that no call could have.
        Sizes::low_latency(shape, ranks)?;
        required(bytes, "bytes")?.write(4 * shape.handle_words(ranks, top_k));
        Ok(())
    }

    fn farput_ep_low_latency_dispatch(
        ep: Handle<Ep>,
        stream: *mut c_void,
        args: Option<&LowLatencyDispatch>,
    ) -> Result<()> {
        // SAFETY: see the top of this file.
        Ok(unsafe { buffer(&ep)?.low_latency_dispatch(&given(args, "args")?, stream) }?)
    }

    fn farput_ep_low_latency_combine(
        ep: Handle<Ep>,
        stream: *mut c_void,
        args: Option<&LowLatencyCombine>,
    ) -> Result<()> {
        // SAFETY: see the top of this file.
        Ok(unsafe { buffer(&ep)?.low_latency_combine(&given(args, "args")?, stream) }?)
    }

    fn farput_ep_send_dispatch(
        ep: Handle<Ep>,
        stream: *mut c_void,
        args: Option<&LowLatencyDispatch>,
    ) -> Result<()> {
        let args = given(args, "args")?;
        // SAFETY: see the top of this file.
        send(&ep, |buffer| unsafe { buffer.send_dispatch(&args, stream) })
    }

    fn farput_ep_send_combine(
        ep: Handle<Ep>,
        stream: *mut c_void,
        args: Option<&LowLatencyCombine>,
    ) -> Result<()> {
        let args = given(args, "args")?;
        // SAFETY: see the top of this file.
        send(&ep, |buffer| unsafe { buffer.send_combine(&args, stream) })
    }

    fn farput_ep_receive(ep: Handle<Ep>, stream: *mut c_void) -> Result<()> {
        let oldest = locked(&required(&ep, "ep")?.sent).pop_front();
        let oldest = oldest.ok_or_else(|| Failure::invalid("every send has been received"))?;
        // SAFETY: see the top of this file.
        Ok(unsafe { buffer(&ep)?.receive(oldest, stream) }?)
    }

    fn farput_ep_next_combine_buffer(
        ep: Handle<Ep>,
        shape: Option<&Shape>,
        rows: Out<*const c_void>,
    ) -> Result<()> {
        let rows = cleared(rows, "rows")?;
        let address = buffer(&ep)?.next_combine_buffer(given(shape, "shape")?)?;
        *rows = std::ptr::with_exposed_provenance(address as usize);
        Ok(())
    }

    fn farput_ep_layout(ep: Handle<Ep>, stream: *mut c_void, args: Option<&Layout>) -> Result<()> {
        // SAFETY: see the top of this file.
        Ok(unsafe { buffer(&ep)?.layout(&given(args, "args")?, stream) }?)
    }

    fn farput_ep_plan_bytes(ep: Handle<Ep>, bytes: Out<usize>) -> Result<()> {
        required(bytes, "bytes")?.write(4 * buffer(&ep)?.route_words());
        Ok(())
    }

    fn farput_ep_plan(ep: Handle<Ep>, stream: *mut c_void, args: Option<&Plan>) -> Result<()> {
        // SAFETY: see the top of this file.
        unsafe { buffer(&ep)?.plan(&given(args, "args")?, stream) }?;
        Ok(())
    }

    fn farput_ep_counts(
        ep: Handle<Ep>,
        rows: Out<usize>,
        per_expert: *mut usize,
        local_experts: usize,
    ) -> Result<()> {
        let (rows, list) =
            (required(rows, "rows")?, required(NonNull::new(per_expert), "per_expert")?);
        let counts = buffer(&ep)?.counts()?;
        let right = counts.per_expert.len();
        if local_experts != right {
            let cause = format!("`local_experts` is {local_experts}, but the plan has {right}");
            return Err(Failure::invalid(cause));
        }
        rows.write(counts.rows);
        for (nth, &count) in counts.per_expert.iter().enumerate() {
            // SAFETY: the caller's array has room for `local_experts`.
            unsafe { list.add(nth).write_unaligned(count) };
        }
        Ok(())
    }

    fn farput_ep_dispatch(
        ep: Handle<Ep>,
        stream: *mut c_void,
        plan: Option<&Plan>,
        args: Option<&Dispatch>,
    ) -> Result<()> {
        let route = buffer(&ep)?.route(&given(plan, "plan")?)?;
        // SAFETY: see the top of this file.
        Ok(unsafe { buffer(&ep)?.dispatch(&route, &given(args, "args")?, stream) }?)
    }

    fn farput_ep_combine(
        ep: Handle<Ep>,
        stream: *mut c_void,
        plan: Option<&Plan>,
        args: Option<&Combine>,
    ) -> Result<()> {
        let route = buffer(&ep)?.route(&given(plan, "plan")?)?;
        // SAFETY: see the top of this file.
        Ok(unsafe { buffer(&ep)?.combine(&route, &given(args, "args")?, stream) }?)
    }

    fn farput_ep_set_mask(
        ep: Handle<Ep>,
        stream: *mut c_void,
        rank: c_int,
        masked: c_int,
    ) -> Result<()> {
        // SAFETY: see the top of this file.
        Ok(unsafe { buffer(&ep)?.set_mask(non_negative(rank, "rank")?, masked != 0, stream) }?)
    }

    fn farput_ep_query_masks(
        ep: Handle<Ep>,
        stream: *mut c_void,
        masks: *const c_int,
    ) -> Result<()> {
        // SAFETY: see the top of this file.
        Ok(unsafe { buffer(&ep)?.query_masks(masks.convert()?, stream) }?)
    }

    fn farput_ep_clear_masks(ep: Handle<Ep>, stream: *mut c_void) -> Result<()> {
        locked(&required(&ep, "ep")?.sent).clear();
        // SAFETY: see the top of this file.
        Ok(unsafe { buffer(&ep)?.clear_masks(stream) }?)
    }

    fn farput_ep_barrier(ep: Handle<Ep>, stream: *mut c_void) -> Result<()> {
        // SAFETY: see the top of this file.
        Ok(unsafe { buffer(&ep)?.barrier(stream) }?)
    }
);
