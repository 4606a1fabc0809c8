//! A device's operations on a stream.

use std::ffi::{c_int, c_void};
use std::ptr::NonNull;

use farput::farput_core::checks::span;
use farput::untyped::{self, Atomic, AtomicOp, DataType, Host, Width};
use farput::{Compare, GpuArray, OnStream, Reduction, SignalOp, Slice, Var};

use super::arguments::{non_negative, on_gpu, required, symmetric};
use super::atomic::{compare_swap, fetch_without_old};
use super::error::{Failure, Result};
use super::export::{Enum, c_functions};
use super::handles::{Device, Team, host_of};
use crate::Handle;

/// The device and the stream of a call.
struct Call<'a> {
    host: Host<'a>,
    on: OnStream<'a>,
}

impl<'a> Call<'a> {
    fn new(device: &'a Handle<Device>, stream: *mut c_void) -> Result<Self> {
        let Device { device, kernels } = required(device, "device")?;
        let missing = || Failure::invalid("call farput_device_load_kernels first");
        // SAFETY: the header asks the caller for this GPU's stream, and to keep all alive.
        let on = unsafe { device.get().on_stream(kernels.get().ok_or_else(missing)?, stream) };
        Ok(Self { host: host_of(device), on })
    }

    fn symmetric<T>(&self, address: *const T, bytes: usize, name: &str) -> Result<Slice<'a, u8>> {
        symmetric(&self.host, address, bytes, name)
    }

    fn signal(&self, address: *const u64) -> Result<Var<'a, u64>> {
        Ok(self.symmetric(address, 8, "signal")?.cast()?.at(0))
    }

    /// `count` elements on a heap, by the host's address for them, or else anywhere on the GPU.
    fn local<T>(
        &self,
        address: *const T,
        count: usize,
        element: DataType,
        name: &str,
    ) -> Result<GpuArray<'a, u8>> {
        match self.host.heap_at(address.addr()) {
            Some(_) => Ok(self.symmetric(address, bytes(count, element), name)?.into()),
            None => on_gpu(address, count, element, name),
        }
    }

    fn atomic<W>(&self, on: *const W, atomic: Atomic, old: *const W, pe: c_int) -> Result<()> {
        let word = if atomic.width == Width::Bits32 { DataType::U32 } else { DataType::U64 };
        let (on, pe) = (self.symmetric(on, word.size(), "on")?, non_negative(pe, "pe")?);
        let old = match atomic.op {
            AtomicOp::Fetch if old.is_null() => return Err(fetch_without_old()),
            op if old.is_null() && op != AtomicOp::CompareSwap => None,
            _ => Some(self.local(old, 1, word, "old")?),
        };
        Ok(untyped::stream::atomic(&self.on, old, on, atomic, pe)?)
    }
}

fn bytes(count: usize, element: DataType) -> usize {
    count.saturating_mul(element.size())
}

/// The bits of the one element at the argument `value`.
///
/// # Safety
///
/// `value` is null, or points at such an element in host memory.
unsafe fn read_value(value: *const c_void, element: DataType) -> Result<u64> {
    let value = required(NonNull::new(value.cast_mut()), "value")?;
    // SAFETY: the caller's promise, and each arm reads the element's size.
    Ok(unsafe {
        match element.size() {
            1 => value.cast::<u8>().read().into(),
            2 => value.cast::<u16>().read_unaligned().into(),
            4 => value.cast::<u32>().read_unaligned().into(),
            _ => value.cast().read_unaligned(),
        }
    })
}

c_functions!(
    fn farput_device_load_kernels(device: Handle<Device>) -> Result<()> {
        let Device { device, kernels } = required(&device, "device")?;
        if kernels.get().is_none() {
            let loaded = device.get().stream_kernels()?;
            kernels.get_or_init(|| loaded);
        }
        Ok(())
    }

    fn farput_stream_put(
        device: Handle<Device>,
        stream: *mut c_void,
        to: *const c_void,
        from: *const c_void,
        bytes: usize,
        pe: c_int,
    ) -> Result<()> {
        let call = Call::new(&device, stream)?;
        let to = call.symmetric(to, bytes, "to")?;
        Ok(call.on.put(
            to,
            call.local(from, bytes, DataType::U8, "from")?,
            non_negative(pe, "pe")?,
        )?)
    }

    fn farput_stream_get(
        device: Handle<Device>,
        stream: *mut c_void,
        to: *const c_void,
        from: *const c_void,
        bytes: usize,
        pe: c_int,
    ) -> Result<()> {
        let call = Call::new(&device, stream)?;
        let to = call.local(to, bytes, DataType::U8, "to")?;
        Ok(call.on.get(to, call.symmetric(from, bytes, "from")?, non_negative(pe, "pe")?)?)
    }

    fn farput_stream_put_strided(
        device: Handle<Device>,
        stream: *mut c_void,
        to: *const c_void,
        to_stride: usize,
        from: *const c_void,
        from_stride: usize,
        count: usize,
        r#type: Enum<DataType>,
        pe: c_int,
    ) -> Result<()> {
        let (call, element, pe) =
            (Call::new(&device, stream)?, r#type.get()?, non_negative(pe, "pe")?);
        let to = (call.symmetric(to, bytes(span(count, to_stride)?, element), "to")?, to_stride);
        let from = (call.local(from, span(count, from_stride)?, element, "from")?, from_stride);
        Ok(untyped::stream::put_strided(&call.on, to, from, count, element, pe)?)
    }

    fn farput_stream_get_strided(
        device: Handle<Device>,
        stream: *mut c_void,
        to: *const c_void,
        to_stride: usize,
        from: *const c_void,
        from_stride: usize,
        count: usize,
        r#type: Enum<DataType>,
        pe: c_int,
    ) -> Result<()> {
        let (call, element, pe) =
            (Call::new(&device, stream)?, r#type.get()?, non_negative(pe, "pe")?);
        let to = (call.local(to, span(count, to_stride)?, element, "to")?, to_stride);
        let from = call.symmetric(from, bytes(span(count, from_stride)?, element), "from")?;
        Ok(untyped::stream::get_strided(&call.on, to, (from, from_stride), count, element, pe)?)
    }

    fn farput_stream_put_signal(
        device: Handle<Device>,
        stream: *mut c_void,
        to: *const c_void,
        from: *const c_void,
        bytes: usize,
        signal: *const u64,
        op: Enum<SignalOp>,
        value: u64,
        pe: c_int,
    ) -> Result<()> {
        let call = Call::new(&device, stream)?;
        let to = call.symmetric(to, bytes, "to")?;
        let (from, signal) = (call.local(from, bytes, DataType::U8, "from")?, call.signal(signal)?);
        Ok(call.on.put_signal(to, from, signal, op.get()?, value, non_negative(pe, "pe")?)?)
    }

    fn farput_stream_signal(
        device: Handle<Device>,
        stream: *mut c_void,
        signal: *const u64,
        op: Enum<SignalOp>,
        value: u64,
        pe: c_int,
    ) -> Result<()> {
        let call = Call::new(&device, stream)?;
        Ok(call.on.signal(call.signal(signal)?, op.get()?, value, non_negative(pe, "pe")?)?)
    }

    fn farput_stream_wait_until(
        device: Handle<Device>,
        stream: *mut c_void,
        variables: *const c_void,
        count: usize,
        r#type: Enum<DataType>,
        compare: Enum<Compare>,
        value: *const c_void,
    ) -> Result<()> {
        let (call, element) = (Call::new(&device, stream)?, r#type.get()?);
        // SAFETY: the header asks for a value of that type.
        let value = unsafe { read_value(value, element) }?;
        let variables = call.symmetric(variables, bytes(count, element), "variables")?;
        Ok(untyped::stream::wait_until_all(&call.on, variables, element, compare.get()?, value)?)
    }

    fn farput_stream_atomic32(
        device: Handle<Device>,
        stream: *mut c_void,
        on: *const u32,
        op: Enum<AtomicOp>,
        value: u32,
        old: *const u32,
        pe: c_int,
    ) -> Result<()> {
        let call = Call::new(&device, stream)?;
        call.atomic(on, Atomic::new(op.get()?, Width::Bits32, value.into()), old, pe)
    }

    fn farput_stream_atomic64(
        device: Handle<Device>,
        stream: *mut c_void,
        on: *const u64,
        op: Enum<AtomicOp>,
        value: u64,
        old: *const u64,
        pe: c_int,
    ) -> Result<()> {
        let call = Call::new(&device, stream)?;
        call.atomic(on, Atomic::new(op.get()?, Width::Bits64, value), old, pe)
    }

    fn farput_stream_compare_swap32(
        device: Handle<Device>,
        stream: *mut c_void,
        on: *const u32,
        expected: u32,
        value: u32,
        old: *const u32,
        pe: c_int,
    ) -> Result<()> {
        let atomic = compare_swap(Width::Bits32, expected.into(), value.into());
        Call::new(&device, stream)?.atomic(on, atomic, old, pe)
    }

    fn farput_stream_compare_swap64(
        device: Handle<Device>,
        stream: *mut c_void,
        on: *const u64,
        expected: u64,
        value: u64,
        old: *const u64,
        pe: c_int,
    ) -> Result<()> {
        Call::new(&device, stream)?.atomic(
            on,
            compare_swap(Width::Bits64, expected, value),
            old,
            pe,
        )
    }

    fn farput_stream_quiet(device: Handle<Device>, stream: *mut c_void) -> Result<()> {
        Ok(Call::new(&device, stream)?.on.quiet()?)
    }

    fn farput_stream_sync(
        device: Handle<Device>,
        stream: *mut c_void,
        team: Handle<Team>,
    ) -> Result<()> {
        Ok(Call::new(&device, stream)?.on.sync(required(&team, "team")?.get())?)
    }

    fn farput_stream_barrier(
        device: Handle<Device>,
        stream: *mut c_void,
        team: Handle<Team>,
    ) -> Result<()> {
        Ok(Call::new(&device, stream)?.on.barrier(required(&team, "team")?.get())?)
    }

    fn farput_stream_broadcast(
        device: Handle<Device>,
        stream: *mut c_void,
        team: Handle<Team>,
        to: *const c_void,
        from: *const c_void,
        bytes: usize,
        root: c_int,
    ) -> Result<()> {
        let (call, team) = (Call::new(&device, stream)?, required(&team, "team")?.get());
        let to = call.symmetric(to, bytes, "to")?;
        let from = call.local(from, bytes, DataType::U8, "from")?;
        Ok(call.on.broadcast(team, to, from, non_negative(root, "root")?)?)
    }

    fn farput_stream_fcollect(
        device: Handle<Device>,
        stream: *mut c_void,
        team: Handle<Team>,
        to: *const c_void,
        from: *const c_void,
        bytes_each: usize,
    ) -> Result<()> {
        let (call, team) = (Call::new(&device, stream)?, required(&team, "team")?.get());
        let to = call.symmetric(to, bytes_each.saturating_mul(team.size()), "to")?;
        Ok(call.on.fcollect(team, to, call.local(from, bytes_each, DataType::U8, "from")?)?)
    }

    fn farput_stream_alltoall(
        device: Handle<Device>,
        stream: *mut c_void,
        team: Handle<Team>,
        to: *const c_void,
        from: *const c_void,
        bytes_each: usize,
    ) -> Result<()> {
        let (call, team) = (Call::new(&device, stream)?, required(&team, "team")?.get());
        let bytes = bytes_each.saturating_mul(team.size());
        let to = call.symmetric(to, bytes, "to")?;
        Ok(call.on.alltoall(team, to, call.local(from, bytes, DataType::U8, "from")?)?)
    }

    fn farput_stream_reduce(
        device: Handle<Device>,
        stream: *mut c_void,
        team: Handle<Team>,
        to: *const c_void,
        from: *const c_void,
        count: usize,
        r#type: Enum<DataType>,
        reduction: Enum<Reduction>,
    ) -> Result<()> {
        let (call, team) = (Call::new(&device, stream)?, required(&team, "team")?.get());
        let (element, reduction) = (r#type.get()?, reduction.get()?);
        let from = call.symmetric(from, bytes(count, element), "from")?;
        let to = call.symmetric(to, from.len(), "to")?;
        Ok(untyped::stream::reduce(&call.on, team, to, from, element, reduction)?)
    }

    fn farput_stream_reduce_scatter(
        device: Handle<Device>,
        stream: *mut c_void,
        team: Handle<Team>,
        to: *const c_void,
        from: *const c_void,
        count_each: usize,
        r#type: Enum<DataType>,
        reduction: Enum<Reduction>,
    ) -> Result<()> {
        let (call, team) = (Call::new(&device, stream)?, required(&team, "team")?.get());
        let (element, reduction) = (r#type.get()?, reduction.get()?);
        let from =
            call.symmetric(from, bytes(count_each.saturating_mul(team.size()), element), "from")?;
        let to = call.local(to, count_each, element, "to")?;
        Ok(untyped::stream::reduce_scatter(&call.on, team, to, from, element, reduction)?)
    }
);
