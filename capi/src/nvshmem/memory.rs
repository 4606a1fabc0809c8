//! The symmetric heap, and buffers that the program registers.

use std::ffi::{c_int, c_void};
use std::ptr;

use farput::gpu::is_gpu_memory;
use farput::{Error, Symmetric};

use super::library::Registration;
use super::lifecycle::running;
use super::stage::Stage;
use crate::locked;
use crate::shmem::call::Call;

/// As for `cudaMalloc`, which kernels' vector loads rely on.
const ALIGNMENT: usize = 256;
/// `CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED`.
const ALREADY_REGISTERED: i32 = 712;

#[unsafe(no_mangle)]
extern "C" fn farputi_nvshmem_allocate(
    call: Call,
    count: usize,
    each: usize,
    alignment: usize,
    is_zeroed: bool,
) -> *mut c_void {
    let (library, size) = (running(call), count.saturating_mul(each));
    if size == 0 {
        return ptr::null_mut();
    }
    if alignment != 0 && !alignment.is_power_of_two() {
        call.fail(format_args!("the alignment is {alignment}: use a power of two"));
    }
    // NVSHMEM promises a barrier, where the core only synchronises.
    call.check(library.quiet());
    let object = library.job.own::<Symmetric<u8>>(|job| {
        let (context, alignment) = (job.context(), Some(alignment.max(ALIGNMENT)));
        context.alloc_in(context.world().main_heap(), size, alignment, is_zeroed)
    });
    let object = match object {
        // Few programs check for NULL, so a PE says why.
        Err(error @ Error::HeapFull { .. }) if library.context().pe() == 0 => {
            call.say(format_args!(
                "returns NULL: {error}; NVSHMEM_SYMMETRIC_SIZE sizes a heap that cannot grow"
            ));
            return ptr::null_mut();
        }
        Err(Error::HeapFull { .. } | Error::FailedElsewhere { .. }) => return ptr::null_mut(),
        Err(error)
            if error.loss() == farput::Loss::Call
                && !matches!(error, Error::Mismatch { .. } | Error::Disagreement(_)) =>
        {
            call.say(format_args!("returns NULL: {error}"));
            return ptr::null_mut();
        }
        outcome => call.check(outcome),
    };
    let address = library.host().address_of(object.get().into()).expect("it is on the heap");
    locked(&library.objects).insert(address, object);
    ptr::with_exposed_provenance_mut(address)
}

#[unsafe(no_mangle)]
extern "C" fn farputi_nvshmem_free(call: Call, address: *mut c_void) {
    if address.is_null() {
        return;
    }
    let library = running(call);
    let object = locked(&library.objects).remove(&address.addr());
    let object = object.unwrap_or_else(|| {
        call.fail(format_args!("{address:p} is not from nvshmem_malloc, or has been freed already"))
    });
    call.check(library.quiet());
    call.check(object.consume(|job, object| job.context().free(object)));
}

#[unsafe(no_mangle)]
extern "C" fn farputi_nvshmem_ptr(call: Call, address: *const c_void, pe: c_int) -> *mut c_void {
    let Stage::Running(library) = Stage::require(call) else { return ptr::null_mut() };
    let (heaps, is_symmetric) =
        (library.runtime().heaps(), library.host().heap_at(address.addr()).is_some());
    let there = heaps.get(pe as usize).filter(|&&heap| heap != 0 && is_symmetric);
    let place =
        |heap: &u64| (*heap as usize) + (address.addr() - heaps[library.context().pe()] as usize);
    ptr::with_exposed_provenance_mut(there.map_or(0, place))
}

/// Kernels can use any memory that they reach, so only the host's needs anything done.
#[unsafe(no_mangle)]
unsafe extern "C" fn farputi_nvshmem_register(
    call: Call,
    address: *mut c_void,
    len: usize,
) -> bool {
    let (library, host) = (running(call), call.buffer("addr", address));
    let (gpu, mut buffers) = (call.check(library.job.gpu()), locked(&library.buffers));
    if buffers.contains_key(&address.addr()) {
        call.say(format_args!("fails: {address:p} is registered already"));
        return false;
    }
    let is_reached = library.host().heap_at(address.addr()).is_some()
        || is_gpu_memory(address.addr() as u64, len);
    // SAFETY: NVSHMEM asks that a buffer stay allocated until it is unregistered.
    let registration = match (!is_reached).then(|| unsafe { gpu.register(host, len) }) {
        Some(Ok(_)) => Some(Registration(gpu, host)),
        None | Some(Err(Error::System { code: ALREADY_REGISTERED, .. })) => None,
        Some(Err(error)) => {
            call.say(format_args!("fails: {error}"));
            return false;
        }
    };
    buffers.insert(address.addr(), registration);
    true
}

#[unsafe(no_mangle)]
extern "C" fn farputi_nvshmem_unregister(call: Call, address: *mut c_void) -> bool {
    let was_registered = locked(&running(call).buffers).remove(&address.addr()).is_some();
    if !was_registered {
        call.say(format_args!("fails: {address:p} is not registered"));
    }
    was_registered
}

#[unsafe(no_mangle)]
extern "C" fn farputi_nvshmem_unregister_all(call: Call) {
    locked(&running(call).buffers).clear();
}
