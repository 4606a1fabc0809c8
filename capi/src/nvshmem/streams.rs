//! What the `_on_stream` calls share. They are farput's own operations on streams.

use std::ffi::c_void;

use farput::{GpuArray, HeapKind, OnStream};
use farput_os::Executable;

use super::library::{Library, Streams};
use crate::shmem::call::Call;

/// Where a call runs: at once, or in the order of a `cudaStream_t`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Queue {
    is_stream: bool,
    stream: *mut c_void,
}

/// Loads the kernels now if the program may use them. Later, that would wait for running kernels,
/// which may be waiting for the very call. An error is kept for the first call that needs them.
pub(super) fn prepare(library: &Library) {
    let imports = |ending: &[u8]| {
        Executable::or_a_library_imports(|name| {
            name.starts_with(b"nvshmem") && name.ends_with(ending)
        })
    };
    // A program that is linked statically, or that looks its calls up, imports neither.
    if library.cuda.is_some() && (imports(b"_on_stream") || !imports(b"_hostlib_init_attr")) {
        library.streams.get_or_init(|| Streams::open(&library.job));
    }
}

impl Library {
    /// The stream of a call. If the CPU stands in for the GPU there is none, and the call runs at once.
    pub fn stream(&self, queue: Queue) -> Option<*mut c_void> {
        (queue.is_stream && self.cuda.is_some()).then_some(queue.stream)
    }

    fn streams(&self, call: Call) -> &Streams {
        call.check(
            self.streams.get_or_init(|| Streams::open(&self.job)).as_ref().map_err(|&error| error),
        )
    }

    /// Operations on `stream`. The program keeps all that they name until they have run.
    pub fn on(&self, call: Call, stream: *mut c_void) -> OnStream<'_> {
        let streams = self.streams(call);
        // SAFETY: NVSHMEM asks that of the program, and finalising waits for all kernels.
        unsafe { streams.device.get().on_stream(&streams.kernels, stream) }
    }

    /// The same for an operation that must follow what the stream's earlier kernels have sent. Those
    /// have a ring of their own, so it is emptied first.
    pub fn after_kernels(&self, call: Call, stream: *mut c_void) -> OnStream<'_> {
        if self.job.heap_kind() == HeapKind::Host
            && let Some(module) = self.runtime().modules().first()
        {
            // SAFETY: the stream is this GPU's, and a module is detached only after its kernels.
            call.check(unsafe { module.quiet_on(stream) });
        }
        self.on(call, stream)
    }

    /// Device memory whose first `len` bytes, one or two, are those of `value`.
    pub fn narrow(&self, call: Call, value: u16, len: usize) -> GpuArray<'_, u8> {
        // SAFETY: the table has an entry for every value, and lasts as long as the library.
        unsafe {
            GpuArray::from_raw(self.streams(call).numbers.address() + 2 * u64::from(value), len)
        }
    }
}

/// The `len` bytes of a local buffer, for an operation on a stream.
pub(super) fn local(
    call: Call,
    name: &str,
    address: *const c_void,
    len: usize,
) -> GpuArray<'static, u8> {
    let address = if len == 0 { 0 } else { call.buffer(name, address).addr().get() as u64 };
    // SAFETY: the program vouches for its buffer.
    unsafe { GpuArray::from_raw(address, len) }
}
