//! Modules that the program loads itself.

use std::ffi::c_void;

use farput::gpu::cuda::Program;
use farput::nvshmem::format::attach::Module;

use super::lifecycle::running;
use crate::shmem::call::Call;

/// Attaches or detaches a `CUmodule` or a `CUlibrary` that the program has loaded.
#[unsafe(no_mangle)]
unsafe extern "C" fn farputi_nvshmem_module(
    call: Call,
    handle: *mut c_void,
    is_library: bool,
    attaches: bool,
) {
    let (library, handle) = (running(call), call.buffer("the module", handle).as_ptr().cast());
    let Some(cuda) = &library.cuda else {
        call.fail("there is no GPU, since the CPU stands in for it")
    };
    // SAFETY: the program vouches for the handle, and NVSHMEM has it detach a module before unloading.
    let program: Program = unsafe {
        if is_library {
            call.check(cuda.program_of_library(handle))
        } else {
            cuda.program_of_module(handle)
        }
    };
    let state = call.check(program.variable("nvshmemi_device_state_d")).map(|(address, _)| address);
    let is_it = |module: &Module| Some(module.state_address()) == state;
    // A module that was unloaded without being detached may have had the same address.
    library.runtime().detach(is_it);
    if attaches {
        call.check(
            Module::open(program, library.context().size())
                .and_then(|module| library.runtime().attach(module)),
        );
    }
}
