//! The verbs that `verbs.h` defines inline, on top of a context's table of extended calls.
//!
//! `rdma-sys` has wrappers for these, but they compare `abi_compat` with `u32::MAX` where rdma-core
//! sets `UINTPTR_MAX`, and so fail on every 64-bit machine. Of its inline wrappers, only
//! `ibv_post_send` and `ibv_poll_cq` may be used: they go through the basic table.

use std::ffi::c_int;
use std::mem::offset_of;

use farput_core::{Error, Result};
use rdma_sys::{ibv_context, ibv_parent_domain_init_attr, ibv_pd, ibv_td, verbs_context};
use rustix::io::Errno;

use super::domain::Owned;
use super::library::verbs;
use super::zeroed;

/// The `abi_compat` of a context that has the table.
pub(crate) const IS_EXTENDED: usize = usize::MAX;

/// The table that ends with `context`, if it is new enough to have the call at `offset`. It grows
/// at its start, so an older library's lacks the first fields.
///
/// # Safety
///
/// The device is open.
unsafe fn table(context: *mut ibv_context, offset: usize) -> Option<*mut verbs_context> {
    // SAFETY: a context that says so is the last field of a table, which has `sz` just before it.
    unsafe {
        if (*context).abi_compat.addr() != IS_EXTENDED {
            return None;
        }
        let table = context.wrapping_byte_sub(offset_of!(verbs_context, context));
        let table = table.cast::<verbs_context>();
        ((*table).sz >= size_of::<verbs_context>() - offset).then_some(table)
    }
}

/// The extended call `$name` of an open device, if its provider has one.
macro_rules! call {
    ($context:expr, $name:ident) => {
        table($context, offset_of!(verbs_context, $name)).and_then(|table| (*table).$name)
    };
}

const fn missing(what: &'static str) -> Error {
    Error::os(what, Errno::OPNOTSUPP.raw_os_error())
}

/// `ibv_alloc_td`.
///
/// # Safety
///
/// The device stays open until the result is dropped.
pub(super) unsafe fn thread_domain(context: *mut ibv_context) -> Result<Owned<ibv_td>> {
    const WHAT: &str = "ibv_alloc_td";
    // SAFETY: the caller vouches for the device, and the attributes are a plain structure.
    unsafe {
        let allocate = call!(context, alloc_td).ok_or(missing(WHAT))?;
        let free: unsafe extern "C" fn(*mut ibv_td) -> c_int =
            call!(context, dealloc_td).ok_or(missing(WHAT))?;
        Owned::new(WHAT, allocate(context, &mut zeroed()), free)
    }
}

/// `ibv_alloc_parent_domain`.
///
/// # Safety
///
/// Both domains are of this device, and outlive the result.
pub(super) unsafe fn parent_domain(
    context: *mut ibv_context,
    pd: *mut ibv_pd,
    td: *mut ibv_td,
) -> Result<Owned<ibv_pd>> {
    const WHAT: &str = "ibv_alloc_parent_domain";
    // SAFETY: the caller vouches for the objects, and the attributes are a plain structure.
    unsafe {
        let allocate = call!(context, alloc_parent_domain).ok_or(missing(WHAT))?;
        let wanted = &mut ibv_parent_domain_init_attr { pd, td, ..zeroed() };
        Owned::new(WHAT, allocate(context, wanted), verbs().ibv_dealloc_pd)
    }
}
