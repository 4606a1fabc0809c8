//! An open NIC, and the memory registered with it.

use std::ffi::{CStr, c_int};
use std::io;
use std::os::fd::AsRawFd;
use std::ptr::{self, NonNull};
use std::sync::{Arc, Mutex};

use farput_core::{Error, Result};
use rdma_sys::*;

use super::mlx5::ExposedPairs;
use super::queues::QueuePairs;
use super::{Abilities, Exposed, Keys, Memory, Nic, Unconnected, blank};
use crate::Port;
use crate::origin::Origin;

/// An object of libibverbs, and the call that destroys it.
pub(super) struct Owned<T>(NonNull<T>, unsafe extern "C" fn(*mut T) -> c_int, Origin);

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
            .map(|object| Self(object, destroy, Origin::here()))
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
    let code = unsafe { ibv_fork_init() };
    // EINVAL says that the program has registered memory already, and is no reason not to start.
    if code != 0 {
        log::info!("ibv_fork_init: {}", io::Error::from_raw_os_error(code));
    }
}

/// Opens each device that `wanted` accepts by name. iWARP devices connect another way, and are left out.
pub(super) fn open(wanted: impl Fn(&str) -> bool) -> Vec<(String, Result<Owned<ibv_context>>)> {
    protect_from_forks();
    let mut count = 0;
    // SAFETY: the list has `count` devices and lives until it is freed; open devices outlive it.
    unsafe {
        let list = ibv_get_device_list(&mut count);
        if list.is_null() {
            return Vec::new();
        }
        let devices = std::slice::from_raw_parts(list, count as usize).iter();
        let opened = devices
            .filter(|&&device| (*device).transport_type == ibv_transport_type::IBV_TRANSPORT_IB)
            .map(|&device| (CStr::from_ptr(ibv_get_device_name(device)).to_string_lossy(), device))
            .filter(|(name, _)| wanted(name))
            .map(|(name, device)| {
                (
                    name.into(),
                    Owned::new("ibv_open_device", ibv_open_device(device), ibv_close_device),
                )
            })
            .collect();
        ibv_free_device_list(list);
        opened
    }
}

pub(super) fn attributes(context: &Owned<ibv_context>) -> Result<ibv_device_attr> {
    // SAFETY: a plain structure, filled in from an open device.
    unsafe {
        let mut attributes = blank();
        check("ibv_query_device", ibv_query_device(context.get(), &mut attributes))?;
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
    fn has_atomics(&self) -> bool {
        self.attributes.atomic_cap != ibv_atomic_cap::IBV_ATOMIC_NONE
    }

    /// # Safety
    ///
    /// The queue is dropped before the domain.
    pub(super) unsafe fn completion_queue(&self, entries: usize) -> Result<Owned<ibv_cq>> {
        let (context, entries) = (self.context.get(), entries as c_int);
        // SAFETY: the device is open, and the caller keeps it so.
        unsafe {
            let queue = ibv_create_cq(context, entries, ptr::null_mut(), ptr::null_mut(), 0);
            Owned::new("ibv_create_cq", queue, ibv_destroy_cq)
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

/// A port of a real NIC.
pub(crate) struct Device(Arc<Domain>);

impl Device {
    pub(crate) fn open(port: &Port) -> Result<Self> {
        let gone = Error::os("ibv_open_device", rustix::io::Errno::NODEV.raw_os_error());
        let context = open(|name| name == port.device).pop().ok_or(gone)?.1?;
        // SAFETY: the device is open, and `Domain` closes it last.
        let protection =
            unsafe { Owned::new("ibv_alloc_pd", ibv_alloc_pd(context.get()), ibv_dealloc_pd) }?;
        let attributes = attributes(&context)?;
        Ok(Self(Arc::new(Domain { protection, context, attributes, port: port.number })))
    }
}

impl Nic for Device {
    fn abilities(&self) -> Abilities {
        let ibv_device_attr { max_qp, max_qp_rd_atom, max_qp_init_rd_atom, .. } = self.0.attributes;
        let fetches = max_qp_rd_atom.min(max_qp_init_rd_atom).clamp(1, 16) as u8;
        Abilities { atomics: self.0.has_atomics(), fetches, queue_pairs: max_qp as u64 }
    }

    unsafe fn register(
        &self,
        Memory { address, len, dma_buf, remote }: Memory<'_>,
    ) -> Result<Keys> {
        // Relaxed ordering is never asked for: a read or an atomic must push earlier writes ahead.
        let remote = if remote { self.0.remote_access() } else { 0 };
        let access = (ibv_access_flags::IBV_ACCESS_LOCAL_WRITE.0 | remote) as c_int;
        let domain = self.0.protection.get();
        // SAFETY: the caller vouches for the memory, and the keys hold the domain.
        unsafe {
            let (what, region) = match dma_buf {
                Some((file, offset)) => (
                    "ibv_reg_dmabuf_mr",
                    ibv_reg_dmabuf_mr(domain, offset, len, address, file.as_raw_fd(), access),
                ),
                None => ("ibv_reg_mr", ibv_reg_mr(domain, address as _, len, access)),
            };
            let region = Owned::new(what, region, ibv_dereg_mr)?;
            let (local, remote) = ((*region.get()).lkey, (*region.get()).rkey);
            Ok(Keys { local, remote, _registration: Box::new((region, self.0.clone())) })
        }
    }

    fn create_queues(&self, pes: usize) -> Result<Box<dyn Unconnected>> {
        Ok(Box::new(QueuePairs::new(self.0.clone(), pes)?))
    }

    fn expose_queues(&self, pes: usize) -> Result<Box<dyn Exposed>> {
        Ok(Box::new(ExposedPairs::new(self.0.clone(), pes)?))
    }
}
