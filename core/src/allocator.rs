//! Where memory comes from, and what it promises.

use core::alloc::Layout;
use core::marker::PhantomData;
use core::ptr::NonNull;
use core::sync::atomic::{AtomicUsize, Ordering};

use crate::{Bootstrap, Error, Result};

/// When the CPU and a device see each other's writes to a [`Region`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Visibility {
    /// Each sees the other's writes by itself, in the order that fences give them.
    Coherent,
    /// Each sees the other's writes only after a call of [`Allocator::flush`].
    Flushed,
}

/// A description of some memory. It owns nothing: its [`Allocator`] does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Region {
    /// Where the CPU reaches it, if it can.
    pub host: Option<NonNull<u8>>,
    /// Where a GPU reaches it, if one can.
    pub device: Option<u64>,
    /// Its size in bytes.
    pub len: usize,
    /// When writes to it are seen.
    pub visibility: Visibility,
    /// A file descriptor that maps it from offset 0, with which another process can share it.
    pub descriptor: Option<i32>,
}

// SAFETY: a region only describes memory; whoever dereferences its address needs `unsafe`.
unsafe impl Send for Region {}
// SAFETY: as for `Send`.
unsafe impl Sync for Region {}

impl Region {
    /// Coherent memory that only the CPU reaches.
    pub const fn on_host(address: NonNull<u8>, len: usize) -> Self {
        Self { host: Some(address), device: None, ..Self::on_device(0, len) }
    }

    /// Memory that only a GPU reaches.
    pub const fn on_device(address: u64, len: usize) -> Self {
        let visibility = Visibility::Coherent;
        Self { host: None, device: Some(address), len, visibility, descriptor: None }
    }
}

/// Hands out [`Region`]s: static buffers, shared mappings, pinned or device memory.
///
/// ```
/// use farput_core::{Allocator, Error, Region, Result};
/// use std::{alloc::{self, Layout}, ptr::NonNull};
///
/// struct Pages;
///
/// // SAFETY: `alloc_zeroed` gives zeroed memory that is ours until `dealloc`.
/// unsafe impl Allocator for Pages {
///     fn allocate(&self, layout: Layout) -> Result<Region> {
///         assert!(layout.size() > 0 && layout.align() <= 4096);
///         let pages = Layout::from_size_align(layout.size(), 4096).unwrap();
///         let address = NonNull::new(unsafe { alloc::alloc_zeroed(pages) });
///         Ok(Region::on_host(address.ok_or(Error::os("allocating", 12))?, layout.size()))
///     }
///     unsafe fn release(&self, region: Region) {
///         let pages = Layout::from_size_align(region.len, 4096).unwrap();
///         unsafe { alloc::dealloc(region.host.unwrap().as_ptr(), pages) }
///     }
/// }
///
/// let region = Pages.allocate(Layout::new::<[u64; 8]>())?;
/// assert_eq!(region.len, 64);
/// unsafe { Pages.release(region) };
/// # Ok::<(), Error>(())
/// ```
///
/// # Safety
///
/// A region from [`allocate`](Self::allocate) is zeroed, has the length and at least the
/// alignment asked for, overlaps no other, and has correct fields. It stays valid, at the same
/// addresses, until it is released or the allocator is dropped, even if the allocator moves.
pub unsafe trait Allocator: Sync {
    /// Returns a zeroed region.
    fn allocate(&self, layout: Layout) -> Result<Region>;

    /// Takes a region back.
    ///
    /// # Safety
    ///
    /// `region` came from this allocator, and nothing, on any CPU or device, uses it again.
    unsafe fn release(&self, region: Region);

    /// Backs part of a region with real memory now, so that touching it later cannot fault.
    /// It changes no contents.
    ///
    /// # Safety
    ///
    /// `region` is a live region of this allocator, and the range lies within it.
    unsafe fn commit(&self, region: &Region, offset: usize, len: usize) -> Result<()> {
        let _ = (region, offset, len);
        Ok(())
    }

    /// Reserves memory for a new object of a heap. By default this commits the range.
    ///
    /// An allocator that backs pages only when they are touched returns true to ask for a call of
    /// [`check_reserved`](Self::check_reserved), in which it checks that they will all fit.
    ///
    /// # Safety
    ///
    /// As for [`commit`](Self::commit).
    unsafe fn reserve(&self, region: &Region, offset: usize, len: usize) -> Result<bool> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.commit(region, offset, len) }.map(|()| false)
    }

    /// Checks that there is room for all that the PEs have reserved. They all call it together.
    /// `largest` is a collective to which each PE gives a number below 2⁴⁰, and which returns the
    /// largest. It is far cheaper than an all-gather through `members`.
    fn check_reserved(
        &self,
        members: &mut dyn Bootstrap,
        largest: &dyn Fn(u64) -> Result<u64>,
    ) -> Result<()> {
        let _ = (members, largest);
        Ok(())
    }

    /// Tells the allocator that a range of a heap holds no object any more. It may discard the contents.
    ///
    /// # Safety
    ///
    /// As for `commit`, and nothing uses the range until it is reserved again.
    unsafe fn unreserve(&self, region: &Region, offset: usize, len: usize) {
        let _ = (region, offset, len);
    }

    /// Fills a reserved range with zeros in a cheaper way than by writing them, such as by dropping
    /// its pages. If it returns false, the core writes them.
    ///
    /// # Safety
    ///
    /// As for `commit`, and nothing else uses the range during the call.
    unsafe fn zero(&self, region: &Region, offset: usize, len: usize) -> bool {
        let _ = (region, offset, len);
        false
    }

    /// Makes the CPU and the device see each other's earlier writes to this allocator's
    /// [`Visibility::Flushed`] regions.
    fn flush(&self) {}
}

// SAFETY: every call goes to `A`, which outlives the reference.
unsafe impl<A: Allocator + ?Sized> Allocator for &A {
    fn allocate(&self, layout: Layout) -> Result<Region> {
        (**self).allocate(layout)
    }

    unsafe fn release(&self, region: Region) {
        // SAFETY: the caller's promise is passed on.
        unsafe { (**self).release(region) }
    }

    unsafe fn commit(&self, region: &Region, offset: usize, len: usize) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        unsafe { (**self).commit(region, offset, len) }
    }

    unsafe fn reserve(&self, region: &Region, offset: usize, len: usize) -> Result<bool> {
        // SAFETY: the caller's promise is passed on.
        unsafe { (**self).reserve(region, offset, len) }
    }

    fn check_reserved(
        &self,
        members: &mut dyn Bootstrap,
        largest: &dyn Fn(u64) -> Result<u64>,
    ) -> Result<()> {
        (**self).check_reserved(members, largest)
    }

    unsafe fn unreserve(&self, region: &Region, offset: usize, len: usize) {
        // SAFETY: the caller's promise is passed on.
        unsafe { (**self).unreserve(region, offset, len) }
    }

    unsafe fn zero(&self, region: &Region, offset: usize, len: usize) -> bool {
        // SAFETY: the caller's promise is passed on.
        unsafe { (**self).zero(region, offset, len) }
    }

    fn flush(&self) {
        (**self).flush();
    }
}

/// Carves regions out of a borrowed buffer, and never reuses them.
#[derive(Debug)]
pub struct StaticAllocator<'a> {
    whole: Region,
    used: AtomicUsize,
    buffer: PhantomData<&'a mut [u8]>,
}

impl<'a> StaticAllocator<'a> {
    /// Takes over `buffer`.
    pub fn new(buffer: &'a mut [u8]) -> Self {
        let len = buffer.len();
        let whole = Region::on_host(NonNull::from(buffer).cast(), len);
        Self { whole, used: AtomicUsize::new(0), buffer: PhantomData }
    }
}

// SAFETY: `used` only grows, so regions are disjoint parts of the borrowed buffer; each is zeroed.
unsafe impl Allocator for StaticAllocator<'_> {
    fn allocate(&self, layout: Layout) -> Result<Region> {
        let base = self.whole.host.expect("a slice has an address");
        let start = |used: usize| {
            (base.addr().get() + used).next_multiple_of(layout.align()) - base.addr().get()
        };
        let end = |used: usize| start(used).saturating_add(layout.size());
        let fits = |used: usize| Some(end(used)).filter(|&end| end <= self.whole.len);
        let used =
            self.used.fetch_update(Ordering::Relaxed, Ordering::Relaxed, fits).map_err(|used| {
                Error::Limit {
                    what: "bytes of static memory",
                    need: end(used) as u64,
                    limit: self.whole.len as u64,
                    remedy: "pass a larger buffer",
                }
            })?;
        // SAFETY: the update above reserved this part of the buffer for us alone.
        let address = unsafe {
            let address = base.add(start(used));
            address.write_bytes(0, layout.size());
            address
        };
        Ok(Region::on_host(address, layout.size()))
    }

    unsafe fn release(&self, _region: Region) {}
}
