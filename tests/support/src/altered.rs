//! A platform that differs from a real one as other machines' GPUs do.

use std::ops::Range;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, RwLock};

use farput::farput_core::{Error, Region, Result};
use farput::gpu::{
    AtomicUnit, CompileError, Exported, GpuId, Kernels, Link, Platform, VirtualMemory,
};

type Compiler = fn() -> Result<Box<dyn Kernels>, CompileError>;

/// Wraps a real platform, and changes what its fields say.
#[derive(Clone, Debug)]
pub struct Altered {
    gpu: Arc<dyn Platform>,
    /// What it says of its link to every GPU.
    pub link: Link,
    /// The most bytes that it can map at once.
    pub free: usize,
    /// While its write lock is held, copies block, as they do behind a running kernel.
    pub kernel: Arc<RwLock<()>>,
    /// The host memory that is registered now.
    pub registered: Arc<Mutex<Vec<Range<usize>>>>,
    /// Gives the kernels for any source, in place of the real platform's compiler.
    pub compiler: Option<Compiler>,
}

impl Altered {
    /// A wrapper that behaves as `gpu` does, until a field is changed.
    pub fn new(gpu: &Arc<dyn Platform>) -> Self {
        let (kernel, registered) = Default::default();
        Self {
            gpu: gpu.clone(),
            link: Link::SAME_GPU,
            free: usize::MAX,
            kernel,
            registered,
            compiler: None,
        }
    }

    /// GPUs that map each other but have no atomics there, as over PCIe.
    pub fn without_peer_atomics(gpu: &Arc<dyn Platform>) -> Arc<dyn Platform> {
        Arc::new(Self { link: Link { is_visible: true, atomics: false }, ..Self::new(gpu) })
    }

    fn memory(&self) -> Arc<dyn VirtualMemory> {
        self.gpu.clone().virtual_memory().expect("the real platform has it")
    }

    fn after_kernel(&self) -> &dyn Platform {
        drop(self.kernel.read());
        &*self.gpu
    }

    fn real(&self) -> &dyn Platform {
        &*self.gpu
    }
}

macro_rules! pass_to {
    ($real:ident: $($(@$unsafe:tt)? $name:ident($($argument:ident: $type:ty),*) -> $output:ty;)*) => {$(
        $($unsafe)? fn $name(&self, $($argument: $type),*) -> $output {
            // SAFETY: the caller's promise is passed on.
            $($unsafe)? { self.$real().$name($($argument),*) }
        }
    )*};
}

// SAFETY: the real platform does all the work.
unsafe impl Platform for Altered {
    pass_to! { real:
        allocate_pinned(len: usize) -> Result<Region>;
        @unsafe free_pinned(region: Region) -> ();
        allocate_device(len: usize) -> Result<u64>;
        @unsafe free_device(address: u64, len: usize) -> ();
        keeps_host_addresses() -> bool;
        owns(address: u64) -> bool;
        id() -> Result<GpuId>;
        multiprocessors() -> Result<u32>;
        export(address: u64) -> Result<Exported>;
        import(exported: &Exported) -> Result<u64>;
        @unsafe close(exported: &Exported, address: u64) -> ();
    }

    pass_to! { after_kernel:
        @unsafe upload(to: u64, from: NonNull<u8>, len: usize) -> Result<()>;
        @unsafe download(to: NonNull<u8>, from: u64, len: usize) -> Result<()>;
        @unsafe copy_between(to: u64, from: u64, len: usize) -> Result<()>;
    }

    unsafe fn register(&self, host: NonNull<u8>, len: usize) -> Result<u64> {
        self.registered.lock().unwrap().push(host.addr().get()..host.addr().get() + len);
        // SAFETY: the caller's promise is passed on.
        unsafe { self.gpu.register(host, len) }
    }

    unsafe fn unregister(&self, host: NonNull<u8>) {
        self.registered.lock().unwrap().retain(|piece| piece.start != host.addr().get());
        // SAFETY: the caller's promise is passed on.
        unsafe { self.gpu.unregister(host) }
    }

    fn link_to(&self, _: GpuId) -> Link {
        self.link
    }

    fn virtual_memory(self: Arc<Self>) -> Option<Arc<dyn VirtualMemory>> {
        Some(self)
    }

    fn atomic_unit(self: Arc<Self>) -> Result<Box<dyn AtomicUnit>> {
        self.gpu.clone().atomic_unit()
    }

    fn kernels(
        self: Arc<Self>,
        source: &str,
        options: &[&str],
    ) -> Result<Box<dyn Kernels>, CompileError> {
        match self.compiler {
            Some(compile) => compile(),
            None => self.gpu.clone().kernels(source, options),
        }
    }
}

// SAFETY: the real platform does all the work.
unsafe impl VirtualMemory for Altered {
    pass_to! { memory:
        total() -> Result<usize>;
        reserve(len: usize) -> Result<u64>;
        @unsafe unreserve(start: u64, len: usize) -> ();
        @unsafe import(address: u64, len: usize, file: BorrowedFd<'_>) -> Result<()>;
        @unsafe allow(address: u64, len: usize) -> Result<()>;
        @unsafe unmap(address: u64, len: usize) -> ();
    }

    unsafe fn create(&self, address: u64, len: usize) -> Result<OwnedFd> {
        let (need, limit) = (len as u64, self.free as u64);
        if need > limit {
            return Err(Error::Limit { what: "bytes of free GPU memory", need, limit, remedy: "" });
        }
        // SAFETY: the caller's promise is passed on.
        unsafe { self.memory().create(address, len) }
    }
}
