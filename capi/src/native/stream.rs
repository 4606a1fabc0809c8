//! A device's operations on a stream.

use std::ffi::{c_int, c_void};

use farput::{
    AtomicInteger, AtomicScalar, Element, GpuArray, Number, OnStream, Scalar, Slice, Team, Var,
};

use super::arguments::{by_type, comparison, given, natural, reduction, signal_op};
use super::atomic::Op;
use super::device::DeviceHandle;
use super::error::{Failure, Result, Status, call};
use crate::Handle;

/// The `count` elements of GPU memory at the argument `name`.
pub fn on_gpu<T: Element>(
    address: *const u8,
    count: usize,
    name: &str,
) -> Result<GpuArray<'static, T>> {
    let end = count.checked_mul(size_of::<T>()).and_then(|bytes| address.addr().checked_add(bytes));
    if count > 0 && (address.is_null() || end.is_none() || !address.cast::<T>().is_aligned()) {
        return Err(Failure::invalid(format!(
            "`{name}`, {address:p}, is not an aligned array of {count} elements"
        )));
    }
    // SAFETY: that the GPU reaches them is the caller's promise in the header.
    Ok(unsafe { GpuArray::from_raw(address.addr() as u64, count) })
}

/// What every call here takes.
#[derive(Clone, Copy)]
struct Call {
    handle: &'static DeviceHandle,
    on: OnStream<'static>,
}

impl Call {
    fn new(device: Handle<DeviceHandle>, stream: *mut c_void) -> Result<Self> {
        let handle = given(device, "device")?;
        let missing = || Failure::invalid("call farput_device_load_kernels first");
        // SAFETY: the header asks the caller for this GPU's stream, and to keep all alive.
        let on =
            unsafe { handle.device.on_stream(handle.kernels.get().ok_or_else(missing)?, stream) };
        Ok(Self { handle, on })
    }

    fn symmetric<T: Element>(
        &self,
        address: *const u8,
        count: usize,
        name: &str,
    ) -> Result<Slice<'static, T>> {
        self.handle.heap.slice(address.cast(), count, name)
    }

    fn variable<T: Element>(&self, address: *const u8, name: &str) -> Result<Var<'static, T>> {
        Ok(self.symmetric(address, 1, name)?.at(0))
    }

    /// An array of the heap by the host's address for it, or else any of the GPU's.
    fn local<T: Element>(
        &self,
        address: *const u8,
        count: usize,
        name: &str,
    ) -> Result<GpuArray<'static, T>> {
        match self.handle.heap.holds(address) {
            true => self.symmetric(address, count, name).map(GpuArray::from),
            false => on_gpu(address, count, name),
        }
    }

    fn strided<T: Scalar>(
        &self,
        gets: bool,
        [(to, to_stride), (from, from_stride)]: [(*const u8, usize); 2],
        count: usize,
        pe: usize,
    ) -> Result<()> {
        let [to_len, from_len] =
            [to_stride, from_stride].map(|stride| farput::farput_core::checks::span(count, stride));
        Ok(if gets {
            let (to, from) =
                (self.local::<T>(to, to_len?, "to")?, self.symmetric(from, from_len?, "from")?);
            self.on.get_strided(to, to_stride, from, from_stride, count, pe)
        } else {
            let (to, from) =
                (self.symmetric::<T>(to, to_len?, "to")?, self.local(from, from_len?, "from")?);
            self.on.put_strided(to, to_stride, from, from_stride, count, pe)
        }?)
    }

    /// # Safety
    ///
    /// `value` points at a `T` in host memory.
    unsafe fn wait<T: Scalar>(
        &self,
        variables: *const u8,
        count: usize,
        compare: c_int,
        value: *const u8,
    ) -> Result<()> {
        let value = given(std::ptr::NonNull::new(value.cast_mut()), "value")?;
        // SAFETY: the caller's promise is passed on.
        let value = unsafe { value.cast::<T>().read_unaligned() };
        Ok(self.on.wait_until_all(
            self.symmetric(variables, count, "variables")?,
            comparison(compare)?,
            value,
        )?)
    }

    /// `F` is the float that is as large as the word `W`.
    fn atomic<W: AtomicInteger, F: AtomicScalar>(
        &self,
        address: *const u8,
        op: c_int,
        value: W,
        old: *const u8,
        pe: c_int,
    ) -> Result<()> {
        let (op, on, pe) =
            (Op::chosen(op)?, self.variable::<W>(address, "on")?, natural(pe, "pe")?);
        let (float, addend) = (self.variable::<F>(address, "on")?, F::from_word(value.into_word()));
        let Self { on: stream, .. } = self;
        if old.is_null() {
            return Ok(match op {
                Op::Fetch => {
                    return Err(Failure::invalid("a fetch needs an `old` that is not NULL"));
                }
                Op::Set => stream.set(on, value, pe),
                Op::Add => stream.add(on, value, pe),
                Op::And => stream.and(on, value, pe),
                Op::Or => stream.or(on, value, pe),
                Op::Xor => stream.xor(on, value, pe),
                Op::FloatAdd => stream.add(float, addend, pe),
            }?);
        }
        let (old, old_float) = (self.local::<W>(old, 1, "old")?, self.local::<F>(old, 1, "old")?);
        Ok(match op {
            Op::Fetch => stream.fetch(old, on, pe),
            Op::Set => stream.swap(old, on, value, pe),
            Op::Add => stream.fetch_add(old, on, value, pe),
            Op::And => stream.fetch_and(old, on, value, pe),
            Op::Or => stream.fetch_or(old, on, value, pe),
            Op::Xor => stream.fetch_xor(old, on, value, pe),
            Op::FloatAdd => stream.fetch_add(old_float, float, addend, pe),
        }?)
    }

    fn compare_swap<W: AtomicInteger>(
        &self,
        on: *const u8,
        [expected, value]: [W; 2],
        old: *const u8,
        pe: c_int,
    ) -> Result<()> {
        let (old, on) = (self.local::<W>(old, 1, "old")?, self.variable(on, "on")?);
        Ok(self.on.compare_swap(old, on, expected, value, natural(pe, "pe")?)?)
    }

    fn reduce<T: Number>(
        &self,
        team: &Team<'_>,
        [to, from]: [*const u8; 2],
        count: usize,
        how: c_int,
        scatters: bool,
    ) -> Result<()> {
        let from = self.symmetric::<T>(
            from,
            count.saturating_mul(if scatters { team.size() } else { 1 }),
            "from",
        )?;
        Ok(match scatters {
            true => {
                self.on.reduce_scatter(team, self.local(to, count, "to")?, from, reduction(how)?)
            }
            false => self.on.reduce(team, self.symmetric(to, count, "to")?, from, reduction(how)?),
        }?)
    }
}

#[unsafe(no_mangle)]
extern "C" fn farput_device_load_kernels(device: Handle<DeviceHandle>) -> Status {
    call("farput_device_load_kernels", || {
        let handle = given(device, "device")?;
        if handle.kernels.get().is_none() {
            let kernels = handle.device.stream_kernels()?;
            handle.kernels.get_or_init(|| kernels);
        }
        Ok(())
    })
}

/// Defines calls whose first two arguments are the device and the stream.
macro_rules! on_stream {
    ($(fn $name:ident($call:ident $(, $argument:ident: $type:ty)*) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(device: Handle<DeviceHandle>, stream: *mut c_void $(, $argument: $type)*) -> Status {
            call(stringify!($name), || {
                let $call = Call::new(device, stream)?;
                $body?;
                Ok(())
            })
        }
    )*};
}

type TeamHandle = Handle<Team<'static>>;

on_stream! {
    fn farput_stream_put(call, to: *const u8, from: *const u8, bytes: usize, pe: c_int) {
        let to = call.symmetric::<u8>(to, bytes, "to")?;
        call.on.put(to, call.local(from, bytes, "from")?, natural(pe, "pe")?)
    }

    fn farput_stream_get(call, to: *const u8, from: *const u8, bytes: usize, pe: c_int) {
        let to = call.local::<u8>(to, bytes, "to")?;
        call.on.get(to, call.symmetric(from, bytes, "from")?, natural(pe, "pe")?)
    }

    fn farput_stream_put_strided(
        call, to: *const u8, to_stride: usize, from: *const u8, from_stride: usize, count: usize,
        element: c_int, pe: c_int
    ) {
        let arrays = [(to, to_stride), (from, from_stride)];
        by_type!(element, scalars, Call::strided)?(&call, false, arrays, count, natural(pe, "pe")?)
    }

    fn farput_stream_get_strided(
        call, to: *const u8, to_stride: usize, from: *const u8, from_stride: usize, count: usize,
        element: c_int, pe: c_int
    ) {
        let arrays = [(to, to_stride), (from, from_stride)];
        by_type!(element, scalars, Call::strided)?(&call, true, arrays, count, natural(pe, "pe")?)
    }

    fn farput_stream_put_signal(
        call, to: *const u8, from: *const u8, bytes: usize, signal: *const u8, op: c_int,
        value: u64, pe: c_int
    ) {
        let (to, from) = (call.symmetric::<u8>(to, bytes, "to")?, call.local(from, bytes, "from")?);
        let signal = call.variable(signal, "signal")?;
        call.on.put_signal(to, from, signal, signal_op(op)?, value, natural(pe, "pe")?)
    }

    fn farput_stream_signal(call, signal: *const u8, op: c_int, value: u64, pe: c_int) {
        call.on.signal(call.variable(signal, "signal")?, signal_op(op)?, value, natural(pe, "pe")?)
    }

    fn farput_stream_wait_until(
        call, variables: *const u8, count: usize, element: c_int, compare: c_int, value: *const u8
    ) {
        let wait = by_type!(element, scalars, Call::wait)?;
        // SAFETY: the header asks for a value of that type.
        unsafe { wait(&call, variables, count, compare, value) }
    }

    fn farput_stream_atomic32(call, on: *const u8, op: c_int, value: u32, old: *const u8, pe: c_int) {
        call.atomic::<u32, f32>(on, op, value, old, pe)
    }

    fn farput_stream_atomic64(call, on: *const u8, op: c_int, value: u64, old: *const u8, pe: c_int) {
        call.atomic::<u64, f64>(on, op, value, old, pe)
    }

    fn farput_stream_compare_swap32(
        call, on: *const u8, expected: u32, value: u32, old: *const u8, pe: c_int
    ) {
        call.compare_swap(on, [expected, value], old, pe)
    }

    fn farput_stream_compare_swap64(
        call, on: *const u8, expected: u64, value: u64, old: *const u8, pe: c_int
    ) {
        call.compare_swap(on, [expected, value], old, pe)
    }

    fn farput_stream_quiet(call) {
        call.on.quiet()
    }

    fn farput_stream_sync(call, team: TeamHandle) {
        call.on.sync(given(team, "team")?)
    }

    fn farput_stream_barrier(call, team: TeamHandle) {
        call.on.barrier(given(team, "team")?)
    }

    fn farput_stream_broadcast(
        call, team: TeamHandle, to: *const u8, from: *const u8, bytes: usize, root: c_int
    ) {
        let (to, from) = (call.symmetric::<u8>(to, bytes, "to")?, call.local(from, bytes, "from")?);
        call.on.broadcast(given(team, "team")?, to, from, natural(root, "root")?)
    }

    fn farput_stream_fcollect(call, team: TeamHandle, to: *const u8, from: *const u8, each: usize) {
        let team = given(team, "team")?;
        let to = call.symmetric::<u8>(to, each.saturating_mul(team.size()), "to")?;
        call.on.fcollect(team, to, call.local(from, each, "from")?)
    }

    fn farput_stream_alltoall(call, team: TeamHandle, to: *const u8, from: *const u8, each: usize) {
        let team = given(team, "team")?;
        let bytes = each.saturating_mul(team.size());
        let to = call.symmetric::<u8>(to, bytes, "to")?;
        call.on.alltoall(team, to, call.local(from, bytes, "from")?)
    }

    fn farput_stream_reduce(
        call, team: TeamHandle, to: *const u8, from: *const u8, count: usize, element: c_int,
        how: c_int
    ) {
        let reduce = by_type!(element, numbers, Call::reduce)?;
        reduce(&call, given(team, "team")?, [to, from], count, how, false)
    }

    fn farput_stream_reduce_scatter(
        call, team: TeamHandle, to: *const u8, from: *const u8, each: usize, element: c_int,
        how: c_int
    ) {
        let reduce = by_type!(element, numbers, Call::reduce)?;
        reduce(&call, given(team, "team")?, [to, from], each, how, true)
    }
}
