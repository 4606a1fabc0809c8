//! The functions of `farput/c_linkage.hpp`. Each that can fail returns a `farput::Status`.

use core::ffi::c_void;

/// The header's `farput::Context`.
pub type Handle = [u64; 32];

/// The header's `ATOMIC_` constants.
#[derive(Clone, Copy, Debug)]
#[repr(u32)]
pub enum AtomicOp {
    Fetch,
    Swap,
    CompareSwap,
    Add,
    And,
    Or,
    Xor,
    FloatAdd,
}

unsafe extern "C" {
    pub fn farput_kernel_pe(context: &Handle) -> i32;
    pub fn farput_kernel_size(context: &Handle) -> i32;
    pub fn farput_kernel_limit(context: &mut Handle, nanoseconds: u64);
    pub fn farput_kernel_store(context: &Handle, to: u64, bytes: u32, value: u64, pe: i32) -> u32;
    pub fn farput_kernel_load(
        context: &Handle,
        from: u64,
        bytes: u32,
        value: &mut u64,
        pe: i32,
    ) -> u32;
    pub fn farput_kernel_put(
        context: &Handle,
        to: u64,
        from: *const c_void,
        bytes: u64,
        blocks: u32,
        pe: i32,
    ) -> u32;
    pub fn farput_kernel_get(
        context: &Handle,
        into: *mut c_void,
        from: u64,
        bytes: u64,
        blocks: u32,
        pe: i32,
    ) -> u32;
    pub fn farput_kernel_put_signal(
        context: &Handle,
        to: u64,
        from: *const c_void,
        bytes: u64,
        signal: u64,
        op: u32,
        value: u64,
        pe: i32,
    ) -> u32;
    pub fn farput_kernel_signal(context: &Handle, signal: u64, op: u32, value: u64, pe: i32)
    -> u32;
    pub fn farput_kernel_atomic(
        context: &Handle,
        on: u64,
        bytes: u32,
        op: AtomicOp,
        operand: u64,
        comparand: u64,
        old: Option<&mut u64>,
        pe: i32,
    ) -> u32;
    pub fn farput_kernel_wait_until(
        context: &Handle,
        variable: u64,
        bytes: u32,
        is_signed: u32,
        compare: u32,
        value: u64,
        seen: &mut u64,
    ) -> u32;
    pub fn farput_kernel_fence(context: &Handle) -> u32;
    pub fn farput_kernel_quiet(context: &Handle) -> u32;
    pub fn farput_kernel_barrier(context: &Handle) -> u32;
}
