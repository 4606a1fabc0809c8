//! Finding and attaching the modules of kernels that are linked into the program.
//!
//! `farput/nvshmem.cuh` lists each module that is linked into the program. NVSHMEM's device library
//! says, at `nvshmem_init`, where the calling module keeps its state. A caller that is not on the
//! list was built without the header.

use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::{Arc, Mutex};

use farput::gpu::cuda::Cuda;
use farput::nvshmem::format::attach::Module;
use farput::{Error, Result};

use super::library::Library;
use super::stage::Stage;
use crate::locked;
use crate::shmem::call::Call;

/// Writes the GPU's addresses for the calling module's state and for its transport's.
pub(super) type FindState = unsafe extern "C" fn(*mut *mut c_void, *mut *mut c_void);
/// Makes a GPU the current one, and returns a kernel of a listed module, or null.
type FindKernel = unsafe extern "C" fn(c_int) -> *mut c_void;

struct Listed {
    find: FindKernel,
    /// The address of its state, while it is attached.
    state: Option<u64>,
}

static LISTED: Mutex<Vec<Listed>> = Mutex::new(Vec::new());
/// The modules that have called `nvshmem_init`, and have not yet been found among the attached.
static EXPECTED: Mutex<Vec<FindState>> = Mutex::new(Vec::new());

const NO_HEADER: &str = "the program's kernels were built without farput/nvshmem.cuh: compile \
    every CUDA source with farput-nvcc, or with the CMake target farput::nvshmem";

#[unsafe(no_mangle)]
extern "C" fn farputi_nvshmem_list_module(find: FindKernel, is_loaded: bool) {
    let mut listed = locked(&LISTED);
    if is_loaded {
        return listed.push(Listed { find, state: None });
    }
    let gone = listed.extract_if(.., |module| ptr::fn_addr_eq(module.find, find)).next();
    if let Some((state, Stage::Running(library))) =
        gone.and_then(|gone| gone.state).zip(Stage::get())
    {
        library.runtime().detach(|module| module.state_address() == state);
    }
}

/// Notes that a module has called `nvshmem_init`.
pub(super) fn expect(call: Call, find_state: FindState) {
    if locked(&LISTED).is_empty() {
        call.fail(NO_HEADER);
    }
    locked(&EXPECTED).push(find_state);
}

/// Opens the listed modules that are not attached yet.
pub(super) fn open_listed(cuda: &Arc<Cuda>) -> Result<Vec<Module>> {
    let open = |listed: &mut Listed| {
        // SAFETY: a module stays on the list only while it is loaded.
        let kernel = unsafe { (listed.find)(cuda.ordinal() as c_int) };
        if kernel.is_null() {
            let remedy = "build it for this GPU, with nvcc's -arch";
            return Err(Error::Unsupported {
                what: "the program's device code on this GPU",
                remedy,
            });
        }
        // SAFETY: CUDA's runtime has loaded it into this GPU's primary context.
        let module = Module::open(unsafe { cuda.program_of(kernel) }?, pes())?;
        listed.state = Some(module.state_address());
        Ok(module)
    };
    locked(&LISTED).iter_mut().filter(|listed| listed.state.is_none()).map(open).collect()
}

fn pes() -> usize {
    Stage::get().map_or(1, |stage| stage.job().context().size())
}

/// Attaches `modules`, and refuses any caller of `nvshmem_init` that is still not attached.
pub(super) fn attach(call: Call, library: &Library, modules: Vec<Module>) {
    modules.into_iter().for_each(|module| drop(call.check(library.runtime().attach(module))));
    let attached = library.runtime().modules();
    for find_state in
        std::mem::take(&mut *locked(&EXPECTED)).into_iter().filter(|_| library.cuda.is_some())
    {
        let (mut state, mut transport) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: NVSHMEM's device library has passed it for this use.
        unsafe { find_state(&mut state, &mut transport) };
        if attached.iter().all(|module| module.state_address() != state.addr() as u64) {
            call.fail(NO_HEADER);
        }
    }
}

/// Attaches the modules of libraries that have been loaded since start-up.
pub(super) fn attach_listed(call: Call, library: &Library) {
    attach(call, library, call.check(library.cuda.as_ref().map_or(Ok(Vec::new()), open_listed)));
}

pub(super) fn forget_attachments() {
    locked(&LISTED).iter_mut().for_each(|listed| listed.state = None);
    locked(&EXPECTED).clear();
}
