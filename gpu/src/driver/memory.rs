//! A GPU as a [`Platform`].

use std::collections::hash_map::Entry;
use std::ptr::NonNull;
use std::sync::Arc;

use farput_core::{Error, Region, Result};

use super::atomic::AtomicKernel;
use super::release::allocating;
use super::{Direction, Driver, Gpu, Raw};
use crate::sharing::sharers;
use crate::{
    AtomicUnit, CompileError, Exported, GpuId, Kernels, Link, Platform, VirtualMemory, locked,
};

fn address_of(host: NonNull<u8>) -> u64 {
    host.as_ptr().expose_provenance() as u64
}

/// Adds the remedy, a host heap, to a driver's refusal to open a peer's memory.
pub(crate) fn suggest_host_heap(error: Error) -> Error {
    let what = "the GPUs may lack peer access, so set FARPUT_HEAP=host: opening a peer's memory";
    match error {
        Error::System { source_name, code, .. } => Error::System { what, source_name, code },
        other => other,
    }
}

impl<D: Driver> Gpu<D> {
    /// # Safety
    ///
    /// As for [`Platform::register`].
    unsafe fn register_as(&self, host: NonNull<u8>, len: usize, is_io: bool) -> Result<u64> {
        // SAFETY: the caller keeps the pages mapped.
        self.with(|driver| unsafe {
            self.registered.enter(host, || driver.register(host, len, is_io))?;
            driver.device_address(host).inspect_err(|_| self.unregister(host))
        })
    }

    /// # Safety
    ///
    /// Both ranges are valid.
    unsafe fn copy(&self, way: Direction, to: u64, from: u64, len: usize) -> Result<()> {
        // SAFETY: the caller vouches for both ranges, and the copy ends within this call.
        self.complete(|driver, stream| unsafe { driver.copy(stream, way, to, from, len) })
    }

    /// Lets this GPU reach the memory of another GPU in this process.
    fn enable_peer(&self, ordinal: usize) -> Result<()> {
        if let Entry::Vacant(place) = locked(&self.peers).entry(ordinal) {
            let peer = D::open(ordinal)?;
            self.with(|driver| driver.enable_peer(&peer))?;
            place.insert(peer);
        }
        Ok(())
    }
}

// SAFETY: the driver vouches for the memory, and each copy is waited for.
unsafe impl<D: Driver> Platform for Gpu<D> {
    fn allocate_pinned(&self, len: usize) -> Result<Region> {
        let host = allocating(|| self.with(|driver| driver.allocate_pinned(len)))?;
        let mut region = Region::on_host(host, len);
        // SAFETY: the memory has just been pinned, and nobody else has seen it.
        unsafe {
            let address = self.with(|driver| driver.device_address(host));
            region.device = Some(address.inspect_err(|_| self.free_pinned(region))?);
        }
        Ok(region)
    }

    unsafe fn free_pinned(&self, region: Region) {
        let Some(host) = region.host.map(|host| Raw(host.as_ptr().cast())) else { return };
        // SAFETY: the caller's promise is passed on.
        self.release(move |driver| unsafe { driver.free_pinned({ host }.0) });
    }

    fn allocate_device(&self, len: usize) -> Result<u64> {
        let address = allocating(|| self.with(|driver| driver.allocate_device(len)))?;
        // SAFETY: only the new memory is cleared or freed.
        unsafe {
            let cleared = self.complete(|driver, stream| driver.zero(stream, address, len));
            cleared.map(|()| address).inspect_err(|_| self.free_device(address, len))
        }
    }

    unsafe fn free_device(&self, address: u64, len: usize) {
        if sharers::leave(address, len).is_some() {
            // SAFETY: the caller's promise is passed on, and no other PE uses the memory.
            self.release(move |driver| unsafe { driver.free_device(address) });
        }
    }

    unsafe fn register(&self, host: NonNull<u8>, len: usize) -> Result<u64> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.register_as(host, len, false) }
    }

    /// Not run on hardware.
    unsafe fn register_io(&self, host: NonNull<u8>, len: usize) -> Result<u64> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.register_as(host, len, true) }
    }

    unsafe fn unregister(&self, host: NonNull<u8>) {
        // This cannot be deferred to the release thread, since the caller may unmap the pages next.
        // SAFETY: the caller's promise is passed on.
        let unregister = || self.with(|driver| unsafe { driver.unregister(host) }).unwrap_or(());
        self.registered.leave(host, unregister);
    }

    unsafe fn upload(&self, to: u64, from: NonNull<u8>, len: usize) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.copy(Direction::HostToDevice, to, address_of(from), len) }?;
        // The driver may have written through the host data path.
        self.flush();
        Ok(())
    }

    unsafe fn download(&self, to: NonNull<u8>, from: u64, len: usize) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.copy(Direction::DeviceToHost, address_of(to), from, len) }
    }

    fn host_view(&self, address: u64) -> Option<NonNull<u8>> {
        let view = NonNull::new(std::ptr::with_exposed_provenance_mut(address as usize));
        view.filter(|_| self.driver.maps_device_memory())
    }

    fn flush(&self) {
        self.driver.flush();
    }

    unsafe fn copy_between(&self, to: u64, from: u64, len: usize) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.copy(Direction::DeviceToDevice, to, from, len) }
    }

    fn keeps_host_addresses(&self) -> bool {
        self.with(|driver| Ok(driver.keeps_host_addresses())) == Ok(true)
    }

    fn owns(&self, address: u64) -> bool {
        self.with(|driver| Ok(driver.is_device_memory(address))) == Ok(true)
    }

    fn multiprocessors(&self) -> Result<u32> {
        Self::multiprocessors(self)
    }

    fn id(&self) -> Result<GpuId> {
        self.pci_address().map(|address| GpuId::new(&address))
    }

    fn link_to(&self, peer: GpuId) -> Link {
        if self.id() == Ok(peer) {
            return Link::SAME_GPU;
        }
        self.with(|driver| Ok(driver.link_to(peer.as_c_str()))).unwrap_or(Link::NONE)
    }

    fn virtual_memory(self: Arc<Self>) -> Option<Arc<dyn VirtualMemory>> {
        D::virtual_memory(self)
    }

    fn atomic_unit(self: Arc<Self>) -> Result<Box<dyn AtomicUnit>> {
        Ok(Box::new(AtomicKernel::load(&self)?))
    }

    fn kernels(
        self: Arc<Self>,
        source: &str,
        options: &[&str],
    ) -> Result<Box<dyn Kernels>, CompileError> {
        Ok(Box::new(self.compile(source, options)?))
    }

    fn export(&self, address: u64) -> Result<Exported> {
        let handle = self.with(|driver| driver.export(address))?;
        sharers::offer(address);
        Ok(Exported::new(self.ordinal, address, handle))
    }

    fn import(&self, exported: &Exported) -> Result<u64> {
        if !exported.is_ours() {
            return self.with(|driver| driver.import(exported.handle)).map_err(suggest_host_heap);
        }
        if exported.gpu != self.ordinal as u64 {
            self.enable_peer(exported.gpu as usize).map_err(suggest_host_heap)?;
        }
        sharers::join(exported.address)
    }

    unsafe fn close(&self, exported: &Exported, address: u64) {
        if exported.is_ours() {
            // SAFETY: it is freed only once no PE uses it.
            unsafe { self.free_device(address, 0) };
        } else {
            // SAFETY: the caller's promise is passed on.
            self.release(move |driver| unsafe { driver.close(address) });
        }
    }
}
