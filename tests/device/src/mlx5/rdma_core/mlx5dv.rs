//! `libmlx5`. Its structures are written here as words, apart from farput's own declarations.

use std::ffi::c_int;

use rdma_sys::*;

use super::devices::nic_of;
use super::objects::create_pair;
use super::{refuse, with_cluster};

#[unsafe(no_mangle)]
unsafe extern "C" fn mlx5dv_is_supported(device: *mut ibv_device) -> bool {
    // SAFETY: the device was listed.
    with_cluster(|cluster| cluster.nics[unsafe { nic_of(device) }].is_mlx5)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn mlx5dv_create_qp(
    _: *mut ibv_context,
    wanted: &ibv_qp_init_attr_ex,
    &[mask, flags]: &[u64; 2],
) -> *mut ibv_qp {
    const DISABLE_SCATTER_TO_CQE: u32 = 1 << 3;
    // The model never puts a small read's data in its completion, which is the NIC's default.
    assert_eq!((mask, flags as u32), (1, DISABLE_SCATTER_TO_CQE));
    if wanted.comp_mask != ibv_qp_init_attr_mask::IBV_QP_INIT_ATTR_PD.0 {
        return refuse(libc::EINVAL);
    }
    // SAFETY: the objects are live.
    unsafe { create_pair(wanted.pd, wanted.send_cq, wanted.cap, wanted.qp_type) }
}

/// The start of `mlx5dv_obj`.
#[repr(C)]
struct Objects<'a> {
    pair: &'a ibv_qp,
    /// The record; the send and receive queues; the doorbell; the mask.
    pair_view: &'a mut [u64; 8],
    completions: &'a ibv_cq,
    /// The queue, its record, and its slots and their size.
    completions_view: &'a mut [u64; 3],
}

#[unsafe(no_mangle)]
extern "C" fn mlx5dv_init_obj(objects: &mut Objects<'_>, kinds: u64) -> c_int {
    fn address<T>(pointer: std::ptr::NonNull<T>) -> u64 {
        pointer.as_ptr().expose_provenance() as u64
    }
    assert_eq!((kinds, objects.pair_view[7]), (0b11, 0), "only the basic views are asked for");
    let pair = with_cluster(|cluster| {
        cluster.exposed.insert(objects.completions.handle);
        cluster.model.state().queues[&objects.pair.qp_num].pair
    });
    assert_eq!(
        objects.completions.cqe as u32 + 1,
        pair.completion_slots,
        "the model has that size"
    );
    let sized = |slots: u32| 64 << 32 | u64::from(slots);
    // The receive queue's record comes first.
    let (record, entries) = (address(pair.send_record) - 4, address(pair.entries));
    let (doorbell, step) = (address(pair.doorbell), pair.doorbell_step.into());
    *objects.pair_view = [record, entries, sized(pair.slots), entries, 0, doorbell, step, 0];
    *objects.completions_view =
        [address(pair.completions), address(pair.completion_record), sized(pair.completion_slots)];
    0
}
