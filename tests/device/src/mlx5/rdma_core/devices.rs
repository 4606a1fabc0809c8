//! Listing, opening and asking devices.

use std::ffi::{c_char, c_int};
use std::mem::offset_of;
use std::ptr;

use rdma_sys::*;

use super::{MACHINE, Nic, blank, objects, posting, with_cluster};

/// `verbs_device`, which is private to rdma-core.
#[repr(C)]
struct Device {
    public: ibv_device,
    nic: usize,
}

/// The index of a device's NIC.
///
/// # Safety
///
/// It is from [`ibv_get_device_list`].
pub(super) unsafe fn nic_of(device: *mut ibv_device) -> usize {
    // SAFETY: devices are never freed.
    unsafe { (*device.cast::<Device>()).nic }
}

/// # Safety
///
/// The device is open.
unsafe fn describe(context: *mut ibv_context) -> Nic {
    // SAFETY: the caller vouches for it.
    with_cluster(|cluster| cluster.nics[unsafe { nic_of((*context).device) }].clone())
}

// SAFETY, for this and every function of the libraries: it has the type that rdma-core's header gives
// it, and its caller keeps the rules of its manual page.
#[unsafe(no_mangle)]
extern "C" fn ibv_fork_init() -> c_int {
    with_cluster(|cluster| {
        cluster.is_fork_safe |= !cluster.has_registered;
        if cluster.is_fork_safe { 0 } else { libc::EINVAL }
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_device_list(count: &mut c_int) -> *mut *mut ibv_device {
    let device = |(index, nic): (usize, &Nic)| {
        let mut device = Box::new(Device { public: blank(), nic: index });
        device.public.transport_type = ibv_transport_type::IBV_TRANSPORT_IB;
        device.public.name.iter_mut().zip(nic.name.bytes()).for_each(|(c, byte)| *c = byte as _);
        Box::into_raw(device).cast()
    };
    let mut list: Vec<*mut ibv_device> = with_cluster(|cluster| {
        let here = cluster.nics.iter().enumerate().filter(|(_, nic)| nic.machine == MACHINE.get());
        here.map(device).collect()
    });
    *count = list.len() as c_int;
    list.push(ptr::null_mut());
    list.leak().as_mut_ptr()
}

/// Open devices outlive their list, and tests are short, so nothing is freed.
#[unsafe(no_mangle)]
extern "C" fn ibv_free_device_list(_: *mut *mut ibv_device) {}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_device_name(device: &ibv_device) -> *const c_char {
    device.name.as_ptr()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_open_device(device: *mut ibv_device) -> *mut ibv_context {
    let mut table: Box<verbs_context> = Box::new(blank());
    // SAFETY: the device was listed.
    let is_new = with_cluster(|cluster| cluster.nics[unsafe { nic_of(device) }].has_thread_domains);
    // An older table ends sooner, counted back from the context.
    let missing = if is_new { 0 } else { offset_of!(verbs_context, alloc_td) + 8 };
    table.sz = size_of::<verbs_context>() - missing;
    table.alloc_td = Some(objects::alloc_td);
    table.dealloc_td = Some(objects::dealloc_td);
    table.alloc_parent_domain = Some(objects::alloc_parent_domain);
    let context = &mut table.context;
    (context.device, context.abi_compat) = (device, ptr::without_provenance_mut(usize::MAX));
    context.ops.post_send = Some(posting::post_send);
    context.ops.poll_cq = Some(posting::poll_cq);
    context.cmd_fd = with_cluster(|cluster| cluster.create(&[])) as c_int;
    Box::into_raw(table).wrapping_byte_add(offset_of!(verbs_context, context)).cast()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_close_device(context: *mut ibv_context) -> c_int {
    let table = context.wrapping_byte_sub(offset_of!(verbs_context, context));
    // SAFETY: `ibv_open_device` made it.
    with_cluster(|cluster| unsafe {
        cluster.destroy(table.cast::<verbs_context>(), (*context).cmd_fd as u32)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_query_device(
    context: *mut ibv_context,
    out: &mut ibv_device_attr,
) -> c_int {
    // SAFETY: the device is open.
    let Nic { max_qp, max_cqe, .. } = unsafe { describe(context) };
    *out = ibv_device_attr {
        max_qp,
        max_cqe,
        max_qp_rd_atom: 16,
        max_qp_init_rd_atom: 16,
        atomic_cap: ibv_atomic_cap::IBV_ATOMIC_HCA,
        phys_port_cnt: 1,
        ..blank()
    };
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_query_port(
    context: *mut ibv_context,
    _: u8,
    out: &mut ibv_port_attr,
) -> c_int {
    // SAFETY: the device is open.
    let nic = unsafe { describe(context) };
    (out.state, out.active_mtu) = (ibv_port_state::IBV_PORT_ACTIVE, ibv_mtu::IBV_MTU_4096);
    (out.gid_tbl_len, out.pkey_tbl_len) = (8, 8);
    (out.link_layer, out.lid, out.flags) = if nic.ethernet { (2, 0, 1) } else { (1, nic.lid, 0) };
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_query_gid(
    context: *mut ibv_context,
    _: u8,
    index: c_int,
    out: &mut [u8; 16],
) -> c_int {
    // SAFETY: the device is open.
    let nic = unsafe { describe(context) };
    // InfiniBand's unused entries keep the subnet's prefix.
    let unused = if nic.ethernet { 0 } else { nic.gids[0].to_bits() >> 64 << 64 };
    *out = nic.gids.get(index as usize).map_or(unused, |gid| gid.to_bits()).to_be_bytes();
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_query_pkey(
    context: *mut ibv_context,
    _: u8,
    index: c_int,
    out: &mut u16,
) -> c_int {
    // SAFETY: the device is open.
    let keys = unsafe { describe(context) }.partition_keys;
    *out = keys.get(index as usize).map_or(0, |key| key.to_be());
    0
}
