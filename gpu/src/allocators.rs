//! The three kinds of memory that a GPU reaches, as allocators.

use std::alloc::Layout;
use std::marker::PhantomData;
use std::ptr::NonNull;
use std::sync::Arc;

use farput_core::{Allocator, Element, Error, Region, Result};

use crate::Platform;

pub(crate) fn check_align(layout: Layout) -> Result<()> {
    let too_large = Error::Limit {
        what: "bytes of alignment",
        need: layout.align() as u64,
        limit: 256,
        remedy: "ask for less",
    };
    if layout.align() <= 256 { Ok(()) } else { Err(too_large) }
}

/// Allocates host memory that the GPU reaches too.
#[derive(Clone, Debug)]
pub struct Pinned(pub Arc<dyn Platform>);

// SAFETY: the platform vouches for the memory, which is zeroed here.
unsafe impl Allocator for Pinned {
    fn allocate(&self, layout: Layout) -> Result<Region> {
        check_align(layout)?;
        let mut region = self.0.allocate_pinned(layout.size().max(1))?;
        // SAFETY: the region is new.
        region.host.inspect(|host| unsafe { host.write_bytes(0, region.len) });
        region.len = layout.size();
        Ok(region)
    }

    unsafe fn release(&self, region: Region) {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.0.free_pinned(region) }
    }
}

/// Allocates the GPU's own memory, which the CPU cannot address.
#[derive(Clone, Debug)]
pub struct DeviceMemory(pub Arc<dyn Platform>);

// SAFETY: the platform vouches for the memory.
unsafe impl Allocator for DeviceMemory {
    fn allocate(&self, layout: Layout) -> Result<Region> {
        check_align(layout)?;
        Ok(Region::on_device(self.0.allocate_device(layout.size().max(1))?, layout.size()))
    }

    unsafe fn release(&self, region: Region) {
        // SAFETY: the caller's promise is passed on.
        region.device.inspect(|&address| unsafe { self.0.free_device(address, region.len) });
    }

    fn flush(&self) {
        self.0.flush();
    }
}

/// Registers another allocator's memory with the GPU, such as memory that is shared with peers.
#[derive(Clone, Debug)]
pub struct Registered<A>(pub Arc<dyn Platform>, pub A);

// SAFETY: `A` vouches for the memory, and it is unregistered before `A` takes it back.
unsafe impl<A: Allocator> Allocator for Registered<A> {
    fn allocate(&self, layout: Layout) -> Result<Region> {
        let mut region = self.1.allocate(layout)?;
        let host = region.host.ok_or(Error::Invalid { rule: "only host memory can be registered" });
        // SAFETY: the pages stay mapped until `release`.
        let device = host.and_then(|host| unsafe { self.0.register(host, region.len.max(1)) });
        // SAFETY: nobody else has seen the region.
        region.device = Some(device.inspect_err(|_| unsafe { self.1.release(region) })?);
        Ok(region)
    }

    unsafe fn release(&self, region: Region) {
        // SAFETY: the caller's promise is passed on.
        unsafe {
            region.host.inspect(|&host| self.0.unregister(host));
            self.1.release(region);
        }
    }

    fn flush(&self) {
        self.1.flush();
    }
}

/// A region that is released to its allocator when dropped.
#[derive(Debug)]
pub(crate) struct Owned<A: Allocator> {
    allocator: A,
    pub(crate) region: Region,
}

impl<A: Allocator> Owned<A> {
    /// Zeroed memory for `len` values of `T`.
    pub(crate) fn array<T>(allocator: A, len: usize) -> Result<Self> {
        let layout = Layout::array::<T>(len)
            .or(Err(Error::Invalid { rule: "an array must fit in memory" }))?;
        Ok(Self { region: allocator.allocate(layout)?, allocator })
    }

    pub(crate) fn address(&self) -> u64 {
        self.region.device.expect("all allocators of this crate give a device address")
    }
}

impl<A: Allocator> Drop for Owned<A> {
    fn drop(&mut self) {
        // SAFETY: the region is this allocator's. Whoever launched a kernel on it has promised that
        // the kernel has ended.
        unsafe { self.allocator.release(self.region) }
    }
}

/// An array in device memory, for programs that use no other GPU library.
#[derive(Debug)]
pub struct Buffer<T> {
    memory: Owned<DeviceMemory>,
    element: PhantomData<T>,
}

impl<T: Element> Buffer<T> {
    /// `len` zeros.
    pub fn zeroed(platform: &Arc<dyn Platform>, len: usize) -> Result<Self> {
        Ok(Self {
            memory: Owned::array::<T>(DeviceMemory(platform.clone()), len)?,
            element: PhantomData,
        })
    }

    /// A copy of `data`.
    pub fn from_slice(platform: &Arc<dyn Platform>, data: &[T]) -> Result<Self> {
        let buffer = Self::zeroed(platform, data.len())?;
        // SAFETY: the buffer is as long as `data`.
        unsafe {
            platform.upload(buffer.address(), NonNull::from(data).cast(), size_of_val(data))
        }?;
        Ok(buffer)
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.memory.region.len.checked_div(size_of::<T>()).unwrap_or(0)
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Copies the contents to the host.
    pub fn to_vec(&self) -> Result<Vec<T>> {
        let len = self.memory.region.len;
        let mut data = vec![T::zeroed(); self.len()];
        // SAFETY: `data` is as long as the buffer, and any bytes are a `T`.
        unsafe {
            self.memory.allocator.0.download(
                NonNull::from(&mut data[..]).cast(),
                self.address(),
                len,
            )
        }?;
        Ok(data)
    }

    /// Its device address, to pass to a kernel.
    pub fn address(&self) -> u64 {
        self.memory.address()
    }
}
