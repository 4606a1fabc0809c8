//! Puts, gets and signals, on any path.

use std::ffi::{c_int, c_void};
use std::ptr::NonNull;

use farput::farput_core::{Signal, Strided, Transfer};
use farput::{Context, SignalOp};
use farput_os::sanitizer::Ordered;

use super::call::Call;
use super::open::ContextHandle;

/// `SHMEM_SIGNAL_SET` and `SHMEM_SIGNAL_ADD`.
const SIGNAL_SET: c_int = 0x4661;
const SIGNAL_ADD: c_int = 0x4662;

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(C)]
#[expect(dead_code, reason = "C makes them")]
enum Way {
    Put,
    Get,
    PutNbi,
    GetNbi,
}

/// `count` blocks of `each` elements of `unit` bytes. The strides are in elements.
#[repr(C)]
struct Blocks {
    dest_stride: isize,
    source_stride: isize,
    unit: usize,
    each: usize,
    count: usize,
}

/// A put of `len` bytes. An aligned scalar is stored whole, since a wait may be watching it.
///
/// # Safety
///
/// `source` is valid for `len` bytes.
#[inline]
unsafe fn put(source: NonNull<u8>, offset: u64, len: usize) -> Transfer {
    // SAFETY: the caller's promise, and each arm reads `len` bytes.
    let value = unsafe {
        match len {
            8 if offset.is_multiple_of(8) => source.cast::<u64>().read_unaligned(),
            4 if offset.is_multiple_of(4) => source.cast::<u32>().read_unaligned().into(),
            2 if offset.is_multiple_of(2) => source.cast::<u16>().read_unaligned().into(),
            _ => return Transfer::Put { source, len },
        }
    };
    Transfer::Store { value, len }
}

impl Call {
    /// # Safety
    ///
    /// The buffer is valid for this call if it `blocks`, and otherwise until a quiet. A store,
    /// atomic or signal is aligned.
    #[inline]
    pub(super) unsafe fn issue(
        self,
        (context, pe): (Context<'_>, usize),
        offset: u64,
        transfer: Transfer,
        signal: Option<Signal>,
        blocks: bool,
    ) {
        // SAFETY: the caller's promise is passed on.
        self.check(unsafe {
            if blocks {
                context.transfer(pe, offset, transfer, signal)
            } else {
                context.start_transfer(pe, offset, transfer, signal)
            }
        });
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn farputi_copy(to: NonNull<u8>, source: NonNull<u8>, len: usize) {
    // SAFETY: the fast path has checked the symmetric side, and the program vouches for the other.
    unsafe { Transfer::Put { source, len }.execute(to) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn farputi_transfer(
    call: Call,
    context: ContextHandle,
    dest: *mut c_void,
    source: *const c_void,
    len: usize,
    pe: c_int,
    way: Way,
) {
    let target = call.target(context, pe);
    if len == 0 {
        return;
    }
    // SAFETY: the local buffer has `len` bytes, for as long as the standard says. `put` sees to a
    // store's alignment.
    unsafe {
        let (offset, transfer) = if matches!(way, Way::Put | Way::PutNbi) {
            let offset = call.offset("dest", dest, len);
            (offset, put(call.buffer("source", source), offset, len))
        } else {
            let destination = call.buffer("dest", dest);
            (call.source("source", source, len), Transfer::Get { destination, len })
        };
        call.issue(target, offset, transfer, None, matches!(way, Way::Put | Way::Get));
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn farputi_put_signal(
    call: Call,
    context: ContextHandle,
    dest: *mut c_void,
    source: *const c_void,
    len: usize,
    variable: *mut u64,
    value: u64,
    op: c_int,
    pe: c_int,
    way: Way,
) {
    let _ordered = Ordered::begin();
    let target = call.target(context, pe);
    let op = match op {
        SIGNAL_SET => SignalOp::Set,
        SIGNAL_ADD => SignalOp::Add,
        _ => call.bad_constant("sig_op", op.into(), "SHMEM_SIGNAL_SET or SHMEM_SIGNAL_ADD"),
    };
    let signal = Signal { offset: call.words("sig_addr", variable.cast(), 1, 8), op, value };
    let offset = call.offset("dest", dest, len);
    let source = if len == 0 { NonNull::dangling() } else { call.buffer("source", source) };
    // SAFETY: as in `farputi_transfer`, and the signal is aligned.
    unsafe { call.issue(target, offset, put(source, offset, len), Some(signal), way == Way::Put) };
}

#[unsafe(no_mangle)]
unsafe extern "C" fn farputi_strided(
    call: Call,
    handle: ContextHandle,
    dest: *mut c_void,
    source: *const c_void,
    &Blocks { dest_stride, source_stride, unit, each, count }: &Blocks,
    rank: c_int,
    way: Way,
) {
    let (context, pe) = call.target(handle, rank);
    if each == 0 || count == 0 {
        return;
    }
    let bytes = |name, stride| call.extent(name, stride, each, count).saturating_mul(unit);
    let (dest_len, source_len) = (bytes("dst", dest_stride), bytes("sst", source_stride));
    let len = each.saturating_mul(unit);
    if dest_len == len.saturating_mul(count) && source_len == dest_len {
        // SAFETY: the blocks are one range.
        return unsafe { farputi_transfer(call, handle, dest, source, dest_len, rank, way) };
    }
    // `extent` has checked the strides.
    let steps = [dest_stride, source_stride].map(|stride| (stride as usize).saturating_mul(unit));
    let (offset, local, [remote_step, local_step]) = match way {
        Way::Put => (call.offset("dest", dest, dest_len), call.buffer("source", source), steps),
        _ => (
            call.source("source", source, source_len),
            call.buffer("dest", dest),
            [steps[1], steps[0]],
        ),
    };
    let blocks = Strided { pe, offset, remote_step, local, local_step, len, count };
    // SAFETY: the local buffer holds every block, as the standard says.
    call.check(unsafe { context.transfer_strided(&blocks, way == Way::Put) });
}
