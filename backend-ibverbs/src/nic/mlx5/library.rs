//! The three calls of `libmlx5` that are used. It is loaded at run time, since only the users of one
//! vendor's NICs have it.

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;

use farput_core::{Error, Result};
use rdma_sys::{ibv_context, ibv_cq, ibv_device, ibv_qp, ibv_qp_init_attr_ex};

pub(crate) const WITH_CREATE_FLAGS: u64 = 1 << 0;
pub(crate) const NO_SCATTER_TO_COMPLETION: u32 = 1 << 3;
pub(crate) const PAIR_AND_COMPLETIONS: u64 = 1 << 0 | 1 << 1;
/// Which word of a queue pair's doorbell record is the send queue's.
pub(crate) const SEND_RECORD: usize = 1;

/// `mlx5dv_qp_init_attr`.
#[derive(Default)]
#[repr(C)]
pub(crate) struct Mlx5QpInitAttr {
    pub(crate) comp_mask: u64,
    pub(crate) create_flags: u32,
    pub(crate) dc_init_attr: [u64; 2],
    pub(crate) send_ops_flags: u64,
}

/// A work queue within an `mlx5dv_qp`.
#[repr(C)]
pub(crate) struct WorkQueue {
    pub(crate) buf: *mut u64,
    pub(crate) wqe_cnt: u32,
    pub(crate) stride: u32,
}

/// The doorbell within an `mlx5dv_qp`.
#[repr(C)]
pub(crate) struct Register {
    pub(crate) reg: *mut u64,
    pub(crate) size: u32,
}

/// `mlx5dv_qp`. What follows `comp_mask` is written only if the mask asks for it.
#[repr(C)]
pub(crate) struct Mlx5Qp {
    pub(crate) dbrec: *mut u32,
    pub(crate) sq: WorkQueue,
    pub(crate) rq: WorkQueue,
    pub(crate) bf: Register,
    pub(crate) comp_mask: u64,
}

/// `mlx5dv_cq`.
#[repr(C)]
pub(crate) struct Mlx5Cq {
    pub(crate) buf: *mut u64,
    pub(crate) dbrec: *mut u32,
    pub(crate) cqe_cnt: u32,
    pub(crate) cqe_size: u32,
    pub(crate) cq_uar: *mut c_void,
    pub(crate) cqn: u32,
    pub(crate) comp_mask: u64,
}

/// `mlx5dv_obj`, as far as [`PAIR_AND_COMPLETIONS`] makes the library read it.
#[repr(C)]
pub(crate) struct Mlx5Obj {
    pub(crate) qp_in: *mut ibv_qp,
    pub(crate) qp_out: *mut Mlx5Qp,
    pub(crate) cq_in: *mut ibv_cq,
    pub(crate) cq_out: *mut Mlx5Cq,
}

type CreatePair = unsafe extern "C" fn(
    *mut ibv_context,
    *mut ibv_qp_init_attr_ex,
    *mut Mlx5QpInitAttr,
) -> *mut ibv_qp;

pub(crate) struct Library {
    pub(crate) is_supported: unsafe extern "C" fn(*mut ibv_device) -> bool,
    pub(crate) create_qp: CreatePair,
    pub(crate) init_obj: unsafe extern "C" fn(*mut Mlx5Obj, u64) -> c_int,
    _code: libloading::Library,
}

impl Library {
    /// It stays loaded: libibverbs uses it too.
    pub(crate) fn get() -> Result<&'static Self> {
        static LOADED: OnceLock<Option<Library>> = OnceLock::new();
        let loaded = LOADED.get_or_init(|| Self::load().inspect_err(|e| log::warn!("{e}")).ok());
        loaded.as_ref().ok_or(Error::Unsupported {
            what: "posting from kernels without libmlx5.so.1",
            remedy: "install rdma-core's providers (ibverbs-providers), or set FARPUT_MLX5=off",
        })
    }

    fn load() -> Result<Self, libloading::Error> {
        // SAFETY: loading it only registers a provider, and these are the types in `mlx5dv.h`.
        unsafe {
            let code = libloading::Library::new("libmlx5.so.1")?;
            Ok(Self {
                is_supported: *code.get(b"mlx5dv_is_supported")?,
                create_qp: *code.get(b"mlx5dv_create_qp")?,
                init_obj: *code.get(b"mlx5dv_init_obj")?,
                _code: code,
            })
        }
    }
}
