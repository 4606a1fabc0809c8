//! The part of libfabric's ABI that this crate uses, under libfabric's own names.
//!
//! The official binding links the library, so a program built with it could not start where the
//! library is missing. libfabric exports only a few functions, and does everything else through
//! tables of pointers. Its structures only ever grow at the end, so one that libfabric allocates is
//! declared here up to the last field in use. A test compares all of this with the installed headers.

#![allow(non_camel_case_types, dead_code, reason = "unused fields keep the used ones in place")]

use std::ffi::{c_char, c_int, c_void};

use libc::iovec;

/// Declares the items, and lists their values and offsets as C expressions for the test.
macro_rules! abi {
    (
        $(const $constant:ident: $type:ty = $value:expr;)*
        $(struct $name:ident { $($field:ident: $field_type:ty),* $(,)? })*
    ) => {
        $(pub(crate) const $constant: $type = $value;)*
        $(#[repr(C)] #[derive(Clone, Copy, Debug)] pub(crate) struct $name { $(pub(crate) $field: $field_type),* })*

        #[cfg(test)]
        pub(crate) const FACTS: &[(&str, u64)] = &[
            $((stringify!($constant), $constant as u64),)*
            $($((
                concat!("offsetof(struct ", stringify!($name), ", ", stringify!($field), ")"),
                std::mem::offset_of!($name, $field) as u64,
            ),)*)*
        ];
    };
}

/// A pointer to data, or to a function that this crate never calls.
pub(crate) type Ptr = *mut c_void;

abi! {
    const FI_RMA: u64 = 1 << 2;
    const FI_ATOMIC: u64 = 1 << 4;
    const FI_READ: u64 = 1 << 8;
    const FI_WRITE: u64 = 1 << 9;
    const FI_RECV: u64 = 1 << 10;
    const FI_TRANSMIT: u64 = 1 << 11;
    const FI_REMOTE_READ: u64 = 1 << 12;
    const FI_REMOTE_WRITE: u64 = 1 << 13;
    const FI_COMPLETION: u64 = 1 << 24;
    const FI_DELIVERY_COMPLETE: u64 = 1 << 28;
    const FI_HMEM: u64 = 1 << 47;
    const FI_CONTEXT: u64 = 1 << 59;
    const FI_CONTEXT2: u64 = 1 << 52;
    const FI_ORDER_WAW: u64 = 1 << 4;
    const FI_FETCH_ATOMIC: u64 = 1 << 58;
    const FI_COMPARE_ATOMIC: u64 = 1 << 59;
    const FI_MR_LOCAL: c_int = 1 << 2;
    const FI_MR_VIRT_ADDR: c_int = 1 << 4;
    const FI_MR_ALLOCATED: c_int = 1 << 5;
    const FI_MR_PROV_KEY: c_int = 1 << 6;
    const FI_MR_ENDPOINT: c_int = 1 << 9;
    const FI_MR_HMEM: c_int = 1 << 10;
    const FI_SOCKADDR_IN: u32 = 2;
    const FI_SOCKADDR_IN6: u32 = 3;
    const FI_EP_RDM: c_int = 3;
    const FI_AV_TABLE: c_int = 2;
    const FI_PROGRESS_AUTO: c_int = 1;
    const FI_PROGRESS_MANUAL: c_int = 2;
    const FI_THREAD_DOMAIN: c_int = 3;
    const FI_RM_ENABLED: c_int = 2;
    const FI_CQ_FORMAT_CONTEXT: c_int = 1;
    const FI_ENABLE: c_int = 6;
    const FI_OPT_ENDPOINT: c_int = 0;
    const FI_OPT_SHARED_MEMORY_PERMITTED: c_int = 11;
    const FI_HMEM_CUDA: c_int = 1;
    const FI_HMEM_ROCR: c_int = 2;
    const FI_UINT8: c_int = 1;
    const FI_UINT16: c_int = 3;
    const FI_UINT32: c_int = 5;
    const FI_UINT64: c_int = 7;
    const FI_FLOAT: c_int = 8;
    const FI_DOUBLE: c_int = 9;
    const FI_SUM: c_int = 2;
    const FI_BOR: c_int = 6;
    const FI_BAND: c_int = 7;
    const FI_BXOR: c_int = 9;
    const FI_ATOMIC_READ: c_int = 10;
    const FI_ATOMIC_WRITE: c_int = 11;
    const FI_CSWAP: c_int = 12;
    const FI_EAGAIN: c_int = libc::EAGAIN;
    const FI_ERRNO_OFFSET: c_int = 256;
    const FI_EAVAIL: c_int = 259;

    struct fi_info {
        next: *mut fi_info, caps: u64, mode: u64, addr_format: u32,
        src_addrlen: usize, dest_addrlen: usize, src_addr: Ptr, dest_addr: Ptr, handle: Ptr,
        tx_attr: *mut fi_tx_attr, rx_attr: *mut fi_rx_attr, ep_attr: *mut fi_ep_attr,
        domain_attr: *mut fi_domain_attr, fabric_attr: *mut fi_fabric_attr,
    }
    struct fi_tx_attr {
        caps: u64, mode: u64, op_flags: u64, msg_order: u64, comp_order: u64,
        inject_size: usize, size: usize,
    }
    struct fi_rx_attr { caps: u64, mode: u64, op_flags: u64, msg_order: u64 }
    struct fi_ep_attr {
        r#type: c_int, protocol: u32, protocol_version: u32, max_msg_size: usize,
        msg_prefix_size: usize, max_order_raw_size: usize, max_order_war_size: usize,
        max_order_waw_size: usize,
    }
    struct fi_domain_attr {
        domain: Ptr, name: *mut c_char, threading: c_int, control_progress: c_int,
        data_progress: c_int, resource_mgmt: c_int, av_type: c_int, mr_mode: c_int,
        mr_key_size: usize,
    }
    struct fi_fabric_attr { fabric: Ptr, name: *mut c_char, prov_name: *mut c_char }

    struct fid { fclass: usize, context: Ptr, ops: *const fi_ops }
    struct fi_ops {
        size: usize,
        close: unsafe extern "C" fn(*mut fid) -> c_int,
        bind: unsafe extern "C" fn(*mut fid, *mut fid, u64) -> c_int,
        control: unsafe extern "C" fn(*mut fid, c_int, Ptr) -> c_int,
    }
    struct fid_fabric { fid: fid, ops: *const fi_ops_fabric }
    struct fi_ops_fabric {
        size: usize,
        domain: unsafe extern "C" fn(*mut fid_fabric, *mut fi_info, *mut *mut fid_domain, Ptr) -> c_int,
    }
    struct fid_domain { fid: fid, ops: *const fi_ops_domain, mr: *const fi_ops_mr }
    struct fi_ops_domain {
        size: usize,
        av_open: unsafe extern "C" fn(*mut fid_domain, *mut fi_av_attr, *mut *mut fid_av, Ptr) -> c_int,
        cq_open: unsafe extern "C" fn(*mut fid_domain, *mut fi_cq_attr, *mut *mut fid_cq, Ptr) -> c_int,
        endpoint: unsafe extern "C" fn(*mut fid_domain, *mut fi_info, *mut *mut fid_ep, Ptr) -> c_int,
        scalable_ep: Ptr, cntr_open: Ptr, poll_open: Ptr, stx_ctx: Ptr, srx_ctx: Ptr,
        query_atomic: Option<unsafe extern "C" fn(*mut fid_domain, c_int, c_int, *mut fi_atomic_attr, u64) -> c_int>,
    }
    struct fi_atomic_attr { count: usize, size: usize }

    struct fid_mr { fid: fid, mem_desc: Ptr, key: u64 }
    struct fi_ops_mr {
        size: usize, reg: Ptr, regv: Ptr,
        regattr: unsafe extern "C" fn(*mut fid, *const fi_mr_attr, u64, *mut *mut fid_mr) -> c_int,
    }
    struct fi_mr_attr {
        mr_iov: *const iovec, iov_count: usize, access: u64, offset: u64, requested_key: u64,
        context: Ptr, auth_key_size: usize, auth_key: Ptr, iface: c_int, device: u64,
    }

    struct fid_av { fid: fid, ops: *const fi_ops_av }
    struct fi_ops_av {
        size: usize,
        insert: unsafe extern "C" fn(*mut fid_av, *const c_void, usize, *mut u64, u64, Ptr) -> c_int,
    }
    struct fi_av_attr {
        r#type: c_int, rx_ctx_bits: c_int, count: usize, ep_per_node: usize, name: Ptr,
        map_addr: Ptr, flags: u64,
    }

    struct fid_cq { fid: fid, ops: *const fi_ops_cq }
    struct fi_ops_cq {
        size: usize,
        read: unsafe extern "C" fn(*mut fid_cq, Ptr, usize) -> isize,
        readfrom: Ptr,
        readerr: unsafe extern "C" fn(*mut fid_cq, *mut fi_cq_err_entry, u64) -> isize,
    }
    struct fi_cq_attr {
        size: usize, flags: u64, format: c_int, wait_obj: c_int, signaling_vector: c_int,
        wait_cond: c_int, wait_set: Ptr,
    }
    struct fi_cq_err_entry {
        op_context: Ptr, flags: u64, len: usize, buf: Ptr, data: u64, tag: u64, olen: usize,
        err: c_int, prov_errno: c_int, err_data: Ptr, err_data_size: usize,
    }

    struct fid_ep {
        fid: fid, ops: *const fi_ops_ep, cm: *const fi_ops_cm, msg: Ptr, rma: *const fi_ops_rma,
        tagged: Ptr, atomic: *const fi_ops_atomic,
    }
    struct fi_ops_ep {
        size: usize, cancel: Ptr, getopt: Ptr,
        setopt: unsafe extern "C" fn(*mut fid, c_int, c_int, *const c_void, usize) -> c_int,
    }
    struct fi_ops_cm {
        size: usize, setname: Ptr,
        getname: unsafe extern "C" fn(*mut fid, Ptr, *mut usize) -> c_int,
    }
    struct fi_ops_rma {
        size: usize, read: Ptr, readv: Ptr,
        readmsg: unsafe extern "C" fn(*mut fid_ep, *const fi_msg_rma, u64) -> isize,
        write: Ptr, writev: Ptr,
        writemsg: unsafe extern "C" fn(*mut fid_ep, *const fi_msg_rma, u64) -> isize,
    }
    struct fi_rma_iov { addr: u64, len: usize, key: u64 }
    struct fi_msg_rma {
        msg_iov: *const iovec, desc: *mut Ptr, iov_count: usize, addr: u64,
        rma_iov: *const fi_rma_iov, rma_iov_count: usize, context: Ptr, data: u64,
    }
    struct fi_ops_atomic {
        size: usize, write: Ptr, writev: Ptr,
        writemsg: unsafe extern "C" fn(*mut fid_ep, *const fi_msg_atomic, u64) -> isize,
        inject: Ptr, readwrite: Ptr, readwritev: Ptr,
        readwritemsg: unsafe extern "C" fn(*mut fid_ep, *const fi_msg_atomic, *mut fi_ioc, *mut Ptr, usize, u64) -> isize,
        compwrite: Ptr, compwritev: Ptr,
        compwritemsg: unsafe extern "C" fn(*mut fid_ep, *const fi_msg_atomic, *const fi_ioc, *mut Ptr, usize, *mut fi_ioc, *mut Ptr, usize, u64) -> isize,
    }
    struct fi_ioc { addr: Ptr, count: usize }
    struct fi_rma_ioc { addr: u64, count: usize, key: u64 }
    struct fi_msg_atomic {
        msg_iov: *const fi_ioc, desc: *mut Ptr, iov_count: usize, addr: u64,
        rma_iov: *const fi_rma_ioc, rma_iov_count: usize, datatype: c_int, op: c_int,
        context: Ptr, data: u64,
    }
}

/// A zeroed structure for libfabric to read or fill, with room for the fields of later versions.
#[repr(C)]
pub(crate) struct Padded<T> {
    pub(crate) fields: T,
    later_fields: [u64; 8],
}

impl<T> Padded<T> {
    /// # Safety
    ///
    /// `T` holds only integers and raw pointers.
    pub(crate) unsafe fn zeroed() -> Self {
        // SAFETY: zeros are valid for such a type.
        unsafe { std::mem::zeroed() }
    }

    pub(crate) fn as_ptr(&mut self) -> *mut T {
        std::ptr::from_mut(self).cast()
    }
}

/// libfabric's `FI_VERSION`.
pub(crate) const fn version(major: u32, minor: u32) -> u32 {
    major << 16 | minor
}
