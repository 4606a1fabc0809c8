//! Opening a device, and owning the objects of libibverbs.

use std::ffi::{CStr, c_int};
use std::io;
use std::ptr::{self, NonNull};
use std::sync::Mutex;

use farput_core::{Error, Result};
use rdma_sys::*;

use super::library::{self, verbs};
use super::zeroed;
use crate::creator::Creator;

/// An object of libibverbs, and the call that destroys it.
pub(super) struct Owned<T>(NonNull<T>, unsafe extern "C" fn(*mut T) -> c_int, Creator);

// SAFETY: libibverbs is thread safe.
unsafe impl<T> Send for Owned<T> {}
// SAFETY: as for `Send`.
unsafe impl<T> Sync for Owned<T> {}

impl<T> Owned<T> {
    /// Takes what the call named `what` has just returned.
    ///
    /// # Safety
    ///
    /// `object` is null, or is new and for `destroy` to end.
    pub(super) unsafe fn new(
        what: &'static str,
        object: *mut T,
        destroy: unsafe extern "C" fn(*mut T) -> c_int,
    ) -> Result<Self> {
        let errno = || io::Error::last_os_error().raw_os_error().unwrap_or(0);
        NonNull::new(object)
            .map(|object| Self(object, destroy, Creator::here()))
            .ok_or_else(|| Error::os(what, errno()))
    }

    pub(super) fn get(&self) -> *mut T {
        self.0.as_ptr()
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        if self.2.is_forked() {
            return;
        }
        // SAFETY: the object is ours, and this is the call that ends it.
        let code = unsafe { (self.1)(self.get()) };
        if code != 0 {
            log::warn!("destroying a {} failed with error {code}", std::any::type_name::<T>());
        }
    }
}

/// For the calls that return 0 or an `errno`.
pub(super) fn check(what: &'static str, code: c_int) -> Result<()> {
    if code == 0 { Ok(()) } else { Err(Error::os(what, code.abs())) }
}

/// On kernels without copy-on-fork, a fork would leave the NIC with the child's copy of the
/// provider's queues. Newer kernels make this call do nothing.
fn protect_from_forks() {
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = crate::lock(&TURN);
    // SAFETY: it may be called again and again, though not by two threads at once.
    let code = unsafe { (verbs().ibv_fork_init)() };
    // EINVAL says that the program has registered memory already, and is no reason not to start.
    if code != 0 {
        log::info!("ibv_fork_init: {}", io::Error::from_raw_os_error(code));
    }
}

/// Opens each device that `wanted` accepts by name. iWARP devices connect another way, and are left out.
pub(super) fn open(wanted: impl Fn(&str) -> bool) -> Vec<(String, Result<Owned<ibv_context>>)> {
    if library::load().is_err() {
        return Vec::new();
    }
    protect_from_forks();
    let mut count = 0;
    // SAFETY: the list has `count` devices and lives until it is freed; open devices outlive it.
    unsafe {
        let list = (verbs().ibv_get_device_list)(&mut count);
        if list.is_null() {
            return Vec::new();
        }
        let devices = std::slice::from_raw_parts(list, count as usize).iter();
        let opened = devices
            .filter(|&&device| (*device).transport_type == ibv_transport_type::IBV_TRANSPORT_IB)
            .map(|&device| {
                (CStr::from_ptr((verbs().ibv_get_device_name)(device)).to_string_lossy(), device)
            })
            .filter(|(name, _)| wanted(name))
            .map(|(name, device)| {
                (
                    name.into(),
                    Owned::new(
                        "ibv_open_device",
                        (verbs().ibv_open_device)(device),
                        verbs().ibv_close_device,
                    ),
                )
            })
            .collect();
        (verbs().ibv_free_device_list)(list);
        opened
    }
}

pub(super) fn attributes(context: &Owned<ibv_context>) -> Result<ibv_device_attr> {
    // SAFETY: a plain structure, filled in from an open device.
    unsafe {
        let mut attributes = zeroed();
        check("ibv_query_device", (verbs().ibv_query_device)(context.get(), &mut attributes))?;
        Ok(attributes)
    }
}

/// What queues and registrations keep alive. The fields drop in this order.
pub(super) struct Domain {
    pub(super) protection: Owned<ibv_pd>,
    pub(super) context: Owned<ibv_context>,
    pub(super) attributes: ibv_device_attr,
    pub(super) port: u8,
}

impl Domain {
    pub(super) fn has_atomics(&self) -> bool {
        self.attributes.atomic_cap != ibv_atomic_cap::IBV_ATOMIC_NONE
    }

    /// # Safety
    ///
    /// The queue is dropped before the domain.
    pub(super) unsafe fn completion_queue(&self, entries: usize) -> Result<Owned<ibv_cq>> {
        let (context, entries) = (self.context.get(), entries as c_int);
        // SAFETY: the device is open, and the caller keeps it so.
        unsafe {
            let queue =
                (verbs().ibv_create_cq)(context, entries, ptr::null_mut(), ptr::null_mut(), 0);
            Owned::new("ibv_create_cq", queue, verbs().ibv_destroy_cq)
        }
    }

    /// What peers may do to symmetric memory.
    pub(super) fn remote_access(&self) -> u32 {
        let transfers =
            ibv_access_flags::IBV_ACCESS_REMOTE_WRITE | ibv_access_flags::IBV_ACCESS_REMOTE_READ;
        transfers.0
            | if self.has_atomics() { ibv_access_flags::IBV_ACCESS_REMOTE_ATOMIC.0 } else { 0 }
    }
}
