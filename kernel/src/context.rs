//! The calls.

use core::ptr::NonNull;
use core::time::Duration;

use bytemuck::Pod;

use crate::sys::{self, AtomicOp, Handle};
use crate::values::{
    AtomicInteger, AtomicScalar, Compare, Result, Scalar, SignalOp, Symmetric, check,
};

/// One PE's handle, which a kernel takes by value from the host's `Device::handle`.
///
/// Any number of threads may use it at once. Each call is made by one thread, and orders and
/// completes as the C++ call of the same name does. A call with a bad argument does nothing, and
/// stops the context.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Context {
    handle: Handle,
}

/// A PE number that is too large is still out of range after this, so the call refuses it.
#[inline(always)]
fn target(pe: usize) -> i32 {
    i32::try_from(pe).unwrap_or(-1)
}

impl Context {
    /// This PE's number.
    #[inline(always)]
    pub fn pe(&self) -> usize {
        // SAFETY: only the host makes a handle.
        unsafe { sys::farput_kernel_pe(&self.handle) as usize }
    }

    /// How many PEs the job has.
    #[inline(always)]
    pub fn size(&self) -> usize {
        // SAFETY: only the host makes a handle.
        unsafe { sys::farput_kernel_size(&self.handle) as usize }
    }

    /// The same context, with each wait limited to `timeout`.
    #[inline(always)]
    #[must_use]
    pub fn within(mut self, timeout: Duration) -> Self {
        let whole = timeout.as_secs().saturating_mul(1_000_000_000);
        let nanoseconds = whole.saturating_add(timeout.subsec_nanos().into());
        // SAFETY: only the host makes a handle.
        unsafe { sys::farput_kernel_limit(&mut self.handle, nanoseconds) };
        self
    }

    /// Writes one value to `pe`, all at once. It may not have arrived on return.
    #[inline(always)]
    pub fn p<T: Scalar>(&self, to: Symmetric<T>, value: T, pe: usize) -> Result<()> {
        let (bytes, word) = (size_of::<T>() as u32, value.into_word());
        // SAFETY: the header checks the address and the PE.
        check(unsafe {
            sys::farput_kernel_store(&self.handle, to.address, bytes, word, target(pe))
        })
    }

    /// Reads one value from `pe`.
    #[inline(always)]
    pub fn g<T: Scalar>(&self, from: Symmetric<T>, pe: usize) -> Result<T> {
        let (bytes, mut word) = (size_of::<T>() as u32, 0);
        // SAFETY: the header checks the address and the PE.
        check(unsafe {
            sys::farput_kernel_load(&self.handle, from.address, bytes, &mut word, target(pe))
        })?;
        Ok(T::from_word(word))
    }

    /// Copies `data` to `pe`. On return it may be reused, but it may not have arrived.
    #[inline(always)]
    pub fn put<T: Pod>(&self, to: Symmetric<T>, data: &[T], pe: usize) -> Result<()> {
        // SAFETY: `data` outlives the call, which blocks.
        unsafe { self.start_put(to, data.into(), true, pe) }
    }

    /// Starts a [`put`](Self::put).
    ///
    /// # Safety
    ///
    /// `data` is global memory, which stays valid and unchanged until a quiet.
    #[inline(always)]
    pub unsafe fn put_nbi<T: Pod>(
        &self,
        to: Symmetric<T>,
        data: NonNull<[T]>,
        pe: usize,
    ) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.start_put(to, data, false, pe) }
    }

    /// # Safety
    ///
    /// `data` is valid during the call, and until a quiet unless it `blocks`.
    #[inline(always)]
    unsafe fn start_put<T>(
        &self,
        to: Symmetric<T>,
        data: NonNull<[T]>,
        blocks: bool,
        pe: usize,
    ) -> Result<()> {
        let (from, bytes) = (data.as_ptr().cast(), (data.len() * size_of::<T>()) as u64);
        // SAFETY: the caller vouches for the source, and the header checks the rest.
        check(unsafe {
            sys::farput_kernel_put(&self.handle, to.address, from, bytes, blocks.into(), target(pe))
        })
    }

    /// Fills `into` from `pe`.
    #[inline(always)]
    pub fn get<T: Pod>(&self, into: &mut [T], from: Symmetric<T>, pe: usize) -> Result<()> {
        // SAFETY: `into` outlives the call, which blocks.
        unsafe { self.start_get(into.into(), from, true, pe) }
    }

    /// Starts a [`get`](Self::get).
    ///
    /// # Safety
    ///
    /// `into` is global memory, which stays valid and unused until a quiet.
    #[inline(always)]
    pub unsafe fn get_nbi<T: Pod>(
        &self,
        into: NonNull<[T]>,
        from: Symmetric<T>,
        pe: usize,
    ) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.start_get(into, from, false, pe) }
    }

    /// # Safety
    ///
    /// `into` is valid during the call, and until a quiet unless it `blocks`.
    #[inline(always)]
    unsafe fn start_get<T>(
        &self,
        into: NonNull<[T]>,
        from: Symmetric<T>,
        blocks: bool,
        pe: usize,
    ) -> Result<()> {
        let (to, bytes) = (into.as_ptr().cast(), (into.len() * size_of::<T>()) as u64);
        // SAFETY: the caller vouches for the destination, and the header checks the rest.
        check(unsafe {
            sys::farput_kernel_get(&self.handle, to, from.address, bytes, blocks.into(), target(pe))
        })
    }

    /// A [`put`](Self::put), and then an update of `signal` on the same PE. Whoever sees the update
    /// sees the data.
    #[inline(always)]
    pub fn put_signal<T: Pod>(
        &self,
        to: Symmetric<T>,
        data: &[T],
        signal: Symmetric<u64>,
        op: SignalOp,
        value: u64,
        pe: usize,
    ) -> Result<()> {
        let (from, bytes) = (data.as_ptr().cast(), size_of_val(data) as u64);
        let (handle, op) = (&self.handle, op as u32);
        // SAFETY: `data` outlives the call, which blocks, and the header checks the rest.
        check(unsafe {
            sys::farput_kernel_put_signal(
                handle,
                to.address,
                from,
                bytes,
                signal.address,
                op,
                value,
                target(pe),
            )
        })
    }

    /// The update alone. Only after a fence does it follow earlier puts.
    #[inline(always)]
    pub fn signal(
        &self,
        signal: Symmetric<u64>,
        op: SignalOp,
        value: u64,
        pe: usize,
    ) -> Result<()> {
        // SAFETY: the header checks the address and the PE.
        check(unsafe {
            sys::farput_kernel_signal(&self.handle, signal.address, op as u32, value, target(pe))
        })
    }

    #[inline(always)]
    fn atomic<T: AtomicScalar>(
        &self,
        on: Symmetric<T>,
        op: AtomicOp,
        values: [T; 2],
        old: Option<&mut u64>,
        pe: usize,
    ) -> Result<()> {
        let (handle, bytes) = (&self.handle, size_of::<T>() as u32);
        let [operand, comparand] = values.map(T::into_word);
        // SAFETY: the header checks the address and the PE.
        check(unsafe {
            sys::farput_kernel_atomic(
                handle,
                on.address,
                bytes,
                op,
                operand,
                comparand,
                old,
                target(pe),
            )
        })
    }

    #[inline(always)]
    fn fetching<T: AtomicScalar>(
        &self,
        on: Symmetric<T>,
        op: AtomicOp,
        values: [T; 2],
        pe: usize,
    ) -> Result<T> {
        let mut old = 0;
        self.atomic(on, op, values, Some(&mut old), pe)?;
        Ok(T::from_word(old))
    }

    /// Reads a variable of `pe` atomically.
    #[inline(always)]
    pub fn fetch<T: AtomicScalar>(&self, on: Symmetric<T>, pe: usize) -> Result<T> {
        self.fetching(on, AtomicOp::Fetch, [T::zeroed(); 2], pe)
    }

    /// Stores `value` if the variable equals `expected`. Returns the old value either way.
    #[inline(always)]
    pub fn compare_swap<T: AtomicInteger>(
        &self,
        on: Symmetric<T>,
        expected: T,
        value: T,
        pe: usize,
    ) -> Result<T> {
        self.fetching(on, AtomicOp::CompareSwap, [value, expected], pe)
    }

    /// Waits until this PE's `variable` compares so with `value`, and returns what it then held.
    /// What was put before a signal is visible afterwards.
    #[inline(always)]
    pub fn wait_until<T: AtomicInteger>(
        &self,
        variable: Symmetric<T>,
        compare: Compare,
        value: T,
    ) -> Result<T> {
        let (handle, bytes, mut seen) = (&self.handle, size_of::<T>() as u32, 0);
        let (is_signed, compare, value) = (T::IS_SIGNED.into(), compare as u32, value.into_word());
        // SAFETY: the header checks the address.
        check(unsafe {
            sys::farput_kernel_wait_until(
                handle,
                variable.address,
                bytes,
                is_signed,
                compare,
                value,
                &mut seen,
            )
        })?;
        Ok(T::from_word(seen))
    }

    /// Delivers earlier puts and atomics to each PE before later ones to that same PE. It covers
    /// this thread's, and those of threads that it has synchronised with.
    #[inline(always)]
    pub fn fence(&self) -> Result<()> {
        // SAFETY: only the host makes a handle.
        check(unsafe { sys::farput_kernel_fence(&self.handle) })
    }

    /// Waits until the same operations, and gets too, are complete and visible to every PE.
    #[inline(always)]
    pub fn quiet(&self) -> Result<()> {
        // SAFETY: only the host makes a handle.
        check(unsafe { sys::farput_kernel_quiet(&self.handle) })
    }

    /// A [`quiet`](Self::quiet), and then a wait until one thread of every PE has called it.
    #[inline(always)]
    pub fn barrier(&self) -> Result<()> {
        // SAFETY: only the host makes a handle.
        check(unsafe { sys::farput_kernel_barrier(&self.handle) })
    }
}

/// The atomics that take one operand, each in its plain and its fetching form.
macro_rules! with_operand {
    ($($what:literal: $plain:ident, $fetching:ident, $bound:ident, $op:expr;)*) => {
        impl Context {$(
            #[doc = concat!($what, " atomically. It may finish as late as the next quiet.")]
            #[inline(always)]
            pub fn $plain<T: $bound>(&self, on: Symmetric<T>, value: T, pe: usize) -> Result<()> {
                self.atomic(on, $op, [value, T::zeroed()], None, pe)
            }

            #[doc = concat!($what, " atomically, and returns the old value.")]
            #[inline(always)]
            pub fn $fetching<T: $bound>(&self, on: Symmetric<T>, value: T, pe: usize) -> Result<T> {
                self.fetching(on, $op, [value, T::zeroed()], pe)
            }
        )*}
    };
}

with_operand! {
    "Stores `value`": set, swap, AtomicScalar, AtomicOp::Swap;
    "Adds `value`": add, fetch_add, AtomicScalar, if T::IS_FLOAT { AtomicOp::FloatAdd } else { AtomicOp::Add };
    "Keeps the bits that `value` has": and, fetch_and, AtomicInteger, AtomicOp::And;
    "Sets the bits that `value` has": or, fetch_or, AtomicInteger, AtomicOp::Or;
    "Flips the bits that `value` has": xor, fetch_xor, AtomicInteger, AtomicOp::Xor;
}
