//! Operations in the order of a CUDA or HIP stream.

pub(crate) mod array;
mod atomic;
mod collective;
pub(crate) mod kernels;

use std::ffi::c_void;

use farput_core::{Compare, Element, Error, Result, Scalar, SignalOp, Slice, Team, Var, World};

use crate::Grid;
use crate::layout::stream::{CopyArguments, SignalArguments, StridedArguments, WaitArguments};
use crate::layout::stream::{ElementType, STREAM_BYTES_PER_BLOCK, STREAM_STRIDED_BYTES};
use crate::{Handle, TeamId};
use array::{GpuArray, Located};
use kernels::{BYTES, Kernel, ONE_THREAD, StreamKernels, bits_of, grid_for};

/// What [`OnStream`] needs of the device context whose kernels it launches. `farput::Device` is one.
///
/// # Safety
///
/// The handle, the addresses and the teams are those of one [`DeviceContext`](crate::DeviceContext) of
/// this world, which lasts as long as `self`.
pub unsafe trait StreamDevice: std::fmt::Debug {
    /// The world that it belongs to.
    fn world(&self) -> &World<'_>;

    /// What its kernels take.
    fn handle(&self) -> Handle;

    /// The address by which its kernels name a symmetric array.
    fn address(&self, array: Slice<'_, u8>) -> Result<u64>;

    /// What its kernels take for a team.
    fn team(&self, team: &Team<'_>) -> Result<TeamId>;

    /// Fails if a kernel or a proxy has stopped it. It must not wait for the GPU.
    fn check_running(&self) -> Result<()>;
}

/// Queues operations on one stream, each as a small kernel. A graph can capture and replay them.
///
/// A call checks its arguments and returns at once. The operation starts when the stream reaches it,
/// and is complete at its target before the stream goes on. What goes wrong then, such as a timeout
/// or a failed PE, is reported by `Device::quiet`: call that after synchronising the stream.
#[derive(Clone, Copy, Debug)]
pub struct OnStream<'a> {
    device: &'a dyn StreamDevice,
    kernels: &'a StreamKernels,
    stream: *mut c_void,
}

impl<'a> OnStream<'a> {
    /// What `farput::Device::on_stream` returns.
    ///
    /// # Safety
    ///
    /// The stream, `kernels` and each [`Buffer`](crate::Buffer) that an operation names are on the
    /// device's GPU, and the stream outlives the result. The device, the kernels, and each array and
    /// team that an operation names stay alive until that operation has run for the last time.
    pub unsafe fn new(
        device: &'a dyn StreamDevice,
        kernels: &'a StreamKernels,
        stream: *mut c_void,
    ) -> Self {
        Self { device, kernels, stream }
    }

    /// `call` is the kernel's structure of arguments, which name only checked arrays.
    fn enqueue(
        &self,
        kernel: Kernel,
        element: ElementType,
        grid: Grid,
        call: impl bytemuck::Pod,
    ) -> Result<()> {
        self.device.check_running()?;
        let (queue, call) = ((self.stream, self.device.handle()), [call]);
        // SAFETY: whoever made `self` vouched for the stream, and keeps the arrays alive.
        unsafe { self.kernels.enqueue(queue, (kernel, element), grid, bytemuck::cast_slice(&call)) }
    }

    fn local<'s, T: Element>(&self, array: impl Into<GpuArray<'s, T>>) -> Result<Located> {
        array.into().locate(|array| self.device.address(array.as_bytes()))
    }

    fn symmetric<'s, T: Element>(&self, array: impl Into<Slice<'s, T>>) -> Result<Located> {
        self.local(array.into())
    }

    fn variable<T: Element>(&self, variable: Var<'_, T>) -> Result<u64> {
        self.device.address(variable.as_slice()?.as_bytes())
    }

    fn peer(&self, pe: usize) -> Result<u64> {
        let size = self.device.world().size();
        if pe < size { Ok(pe as u64) } else { Err(Error::BadPe { pe, size }) }
    }

    /// Checks a copy's PE, and that a local copy's source and destination do not overlap.
    fn between(&self, to: Located, from: Located, pe: usize) -> Result<CopyArguments> {
        if pe == self.device.world().pe() {
            to.apart_from(from)?;
        }
        let (bytes, peer) = (to.bytes() as u64, self.peer(pe)?);
        Ok(CopyArguments { to: to.address, from: from.address, bytes, peer })
    }

    fn copy(&self, kernel: Kernel, to: Located, from: Located, pe: usize) -> Result<()> {
        let call = self.between(to, from, pe)?;
        self.enqueue(kernel, BYTES, grid_for(call.bytes), call)
    }

    /// Copies `from` to the start of `to` on `pe`. A large one takes many blocks.
    pub fn put<'s, T: Element>(
        &self,
        to: impl Into<Slice<'s, T>>,
        from: impl Into<GpuArray<'s, T>>,
        pe: usize,
    ) -> Result<()> {
        let from = self.local(from)?;
        self.copy(Kernel::PUT, self.symmetric(to)?.first(from.len)?, from, pe)
    }

    /// Fills `into` from the start of `from` on `pe`.
    pub fn get<'s, T: Element>(
        &self,
        into: impl Into<GpuArray<'s, T>>,
        from: impl Into<Slice<'s, T>>,
        pe: usize,
    ) -> Result<()> {
        let into = self.local(into)?;
        self.copy(Kernel::GET, into, self.symmetric(from)?.first(into.len)?, pe)
    }

    fn strided<T: Scalar>(
        &self,
        kernel: Kernel,
        arrays: [(Located, usize); 2],
        count: usize,
        pe: usize,
    ) -> Result<()> {
        let [(to, to_stride), (from, from_stride)] = arrays;
        let (to, from) = (to.strided(count, to_stride)?, from.strided(count, from_stride)?);
        let call = StridedArguments {
            to: to.address,
            from: from.address,
            to_stride: to_stride as u64,
            from_stride: from_stride as u64,
            count: count as u64,
            peer: self.peer(pe)?,
        };
        self.enqueue(kernel, bits_of::<T>(), grid_for(call.count * STREAM_STRIDED_BYTES), call)
    }

    /// Copies `from[i * from_stride]` to `to[i * to_stride]` on `pe`, for each `i` below `count`.
    pub fn put_strided<'s, T: Scalar>(
        &self,
        to: impl Into<Slice<'s, T>>,
        to_stride: usize,
        from: impl Into<GpuArray<'s, T>>,
        from_stride: usize,
        count: usize,
        pe: usize,
    ) -> Result<()> {
        let arrays = [(self.symmetric(to)?, to_stride), (self.local(from)?, from_stride)];
        self.strided::<T>(Kernel::PUT_STRIDED, arrays, count, pe)
    }

    /// Copies `from[i * from_stride]` on `pe` to `into[i * into_stride]`, for each `i` below `count`.
    pub fn get_strided<'s, T: Scalar>(
        &self,
        into: impl Into<GpuArray<'s, T>>,
        into_stride: usize,
        from: impl Into<Slice<'s, T>>,
        from_stride: usize,
        count: usize,
        pe: usize,
    ) -> Result<()> {
        let arrays = [(self.local(into)?, into_stride), (self.symmetric(from)?, from_stride)];
        self.strided::<T>(Kernel::GET_STRIDED, arrays, count, pe)
    }

    /// A [`put`](Self::put), and then a [`signal`](Self::signal) to the same PE.
    pub fn put_signal<'s, T: Element>(
        &self,
        to: impl Into<Slice<'s, T>>,
        from: impl Into<GpuArray<'s, T>>,
        signal: Var<'_, u64>,
        op: SignalOp,
        value: u64,
        pe: usize,
    ) -> Result<()> {
        let (from, signal) = (self.local(from)?, self.variable(signal)?);
        let to = self.symmetric(to)?.first(from.len)?;
        let mut put = self.between(to, from, pe)?;
        // The signal must follow all blocks of the put, and only the end of a kernel orders those.
        if put.bytes > STREAM_BYTES_PER_BLOCK {
            self.copy(Kernel::PUT, to, from, pe)?;
            put.bytes = 0;
        }
        let call = SignalArguments { put, signal, op: op as u64, value };
        self.enqueue(Kernel::SIGNAL, BYTES, grid_for(put.bytes), call)
    }

    /// Updates `signal` on `pe`, after all that the stream's earlier kernels have put to that PE.
    pub fn signal(&self, signal: Var<'_, u64>, op: SignalOp, value: u64, pe: usize) -> Result<()> {
        let nothing = signal.as_slice()?.slice(..0)?;
        self.put_signal(nothing, nothing, signal, op, value, pe)
    }

    /// Blocks the stream until this PE's `variable` satisfies the comparison with `value`. Data put
    /// before a signal is visible to the kernels that follow.
    pub fn wait_until<T: Scalar>(
        &self,
        variable: Var<'_, T>,
        compare: Compare,
        value: T,
    ) -> Result<()> {
        self.wait_until_all(variable.as_slice()?, compare, value)
    }

    /// Like `wait_until`, for each of `variables`. They need not all satisfy it at the same
    /// instant.
    pub fn wait_until_all<'s, T: Scalar>(
        &self,
        variables: impl Into<Slice<'s, T>>,
        compare: Compare,
        value: T,
    ) -> Result<()> {
        let Located { address, len, .. } = self.symmetric(variables)?;
        let (compare, value) = (compare as u64, value.into_word());
        let call = WaitArguments { variables: address, count: len as u64, compare, value };
        self.enqueue(Kernel::WAIT, ElementType::of::<T>(), ONE_THREAD, call)
    }

    /// Completes what the stream's earlier kernels have left in flight.
    pub fn quiet(&self) -> Result<()> {
        // The call has no fields, but an empty C++ structure still takes up space.
        self.enqueue(Kernel::QUIET, BYTES, ONE_THREAD, 0_u64)
    }
}
