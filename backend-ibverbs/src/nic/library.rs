//! The calls of `libibverbs` that are used. The library is loaded at run time, so that a program built
//! with this backend also starts on a machine that lacks it.
//!
//! `rdma-sys` supplies the types, and the inline wrappers that go through a device's own table of
//! calls. Calling any of its `extern` functions would make the program depend on the library.

use std::ffi::{c_char, c_int, c_void};
use std::sync::OnceLock;

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};
use rdma_sys::*;

const NAME: &str = "libibverbs.so.1";

type RegisterDmaBuf =
    unsafe extern "C" fn(*mut ibv_pd, u64, usize, u64, c_int, c_int) -> *mut ibv_mr;

macro_rules! calls {
    ($($name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        pub(crate) struct Calls {
            $(pub(crate) $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
            /// rdma-core has it from version 34 on.
            pub(crate) ibv_reg_dmabuf_mr: Option<RegisterDmaBuf>,
        }

        impl Calls {
            /// # Safety
            ///
            /// `scope` has libibverbs in it, which stays loaded.
            unsafe fn find_in(scope: &Library) -> Result<Self, libloading::Error> {
                // SAFETY: each signature is checked against the bindings below.
                unsafe {
                    Ok(Self {
                        $($name: *scope.get(stringify!($name).as_bytes())?,)*
                        ibv_reg_dmabuf_mr: scope.get(b"ibv_reg_dmabuf_mr").ok().map(|call| *call),
                    })
                }
            }
        }

        // This compiles only if the signatures are those of the bindings. It emits no code.
        const _: Calls = Calls { $($name,)* ibv_reg_dmabuf_mr: Some(ibv_reg_dmabuf_mr) };
    };
}

calls! {
    ibv_fork_init() -> c_int;
    ibv_get_device_list(*mut c_int) -> *mut *mut ibv_device;
    ibv_free_device_list(*mut *mut ibv_device);
    ibv_get_device_name(*mut ibv_device) -> *const c_char;
    ibv_open_device(*mut ibv_device) -> *mut ibv_context;
    ibv_close_device(*mut ibv_context) -> c_int;
    ibv_query_device(*mut ibv_context, *mut ibv_device_attr) -> c_int;
    ibv_query_port(*mut ibv_context, u8, *mut _compat_ibv_port_attr) -> c_int;
    ibv_query_gid(*mut ibv_context, u8, c_int, *mut ibv_gid) -> c_int;
    ibv_query_pkey(*mut ibv_context, u8, c_int, *mut u16) -> c_int;
    ibv_alloc_pd(*mut ibv_context) -> *mut ibv_pd;
    ibv_dealloc_pd(*mut ibv_pd) -> c_int;
    ibv_reg_mr(*mut ibv_pd, *mut c_void, usize, c_int) -> *mut ibv_mr;
    ibv_dereg_mr(*mut ibv_mr) -> c_int;
    ibv_create_cq(*mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int) -> *mut ibv_cq;
    ibv_destroy_cq(*mut ibv_cq) -> c_int;
    ibv_create_qp(*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp;
    ibv_destroy_qp(*mut ibv_qp) -> c_int;
    ibv_modify_qp(*mut ibv_qp, *mut ibv_qp_attr, c_int) -> c_int;
}

/// Loads the library at the first call, or says why it cannot.
pub(crate) fn load() -> Result<&'static Calls, &'static str> {
    static LOADED: OnceLock<Result<Calls, String>> = OnceLock::new();
    LOADED.get_or_init(|| load_from(NAME)).as_ref().map_err(String::as_str)
}

fn load_from(name: &str) -> Result<Calls, String> {
    // The calls are looked up in the whole process, as they would be if the library were linked, so
    // that a tracer in `LD_PRELOAD` still sees them.
    // SAFETY: loading it has no effect but to register it, and it is never unloaded.
    let calls = unsafe {
        let library = Library::open(Some(name), RTLD_NOW | RTLD_GLOBAL);
        library.map(Library::into_raw).and_then(|_| Calls::find_in(&Library::this()))
    };
    calls.map_err(|error| format!("{error}: install rdma-core (libibverbs1 and ibverbs-providers)"))
}

/// The calls, for code that holds a device and so has loaded them.
pub(super) fn verbs() -> &'static Calls {
    load().expect("a device comes from the library")
}

#[test]
fn a_missing_library_is_named_with_the_package_that_has_it() {
    let why = load_from("libibverbs.so.absent").err().unwrap();
    assert!(why.contains("libibverbs.so.absent") && why.contains("install rdma-core"), "{why}");
    assert!(load().is_ok_and(|calls| calls.ibv_reg_dmabuf_mr.is_some()));
}
