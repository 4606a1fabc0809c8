//! The symmetric heap, whose objects C names by address.

use std::ffi::{c_int, c_void};

use farput::{Context, CoreError, Element, Slice, Symmetric};

use super::arguments::{cleared, given, natural};
use super::error::{Failure, Result, Status, call};
use super::job::JobHandle;
use crate::{Handle, Out, locked};

/// That of every object for which no other is asked.
const ALIGNMENT: usize = 64;

/// Where this PE's heap lies.
#[derive(Clone, Copy)]
pub struct Heap {
    context: Context<'static>,
    address: usize,
    len: usize,
    offset: u64,
    on_device: bool,
}

impl Heap {
    pub fn of(context: Context<'static>) -> Self {
        let heap = context.world().heap();
        let on_host = heap.region.host.map(|host| host.as_ptr().expose_provenance());
        let address = on_host.or(heap.region.device.map(|address| address as usize)).unwrap_or(0);
        Self {
            context,
            address,
            len: heap.region.len,
            offset: heap.start,
            on_device: on_host.is_none(),
        }
    }

    /// The `count` elements that the argument `name` points at.
    #[inline]
    pub fn slice<T: Element>(
        &self,
        address: *const T,
        count: usize,
        name: &str,
    ) -> Result<Slice<'static, T>> {
        // An empty array may be at any address, as in `memcpy`'s common use.
        let within = address.addr().wrapping_sub(self.address);
        let within = if count == 0 && within > self.len { 0 } else { within };
        let bytes = count.saturating_mul(size_of::<T>());
        if within.saturating_add(bytes) > self.len {
            return Err(Failure::invalid(format!(
                "`{name}`, {bytes} bytes at {address:p}, is not within this PE's symmetric heap: \
                 use memory from farput_alloc"
            )));
        }
        // SAFETY: the heap is never removed.
        Ok(unsafe { self.context.slice_at(self.offset + within as u64, count) }?)
    }

    #[inline]
    pub fn holds(&self, address: *const u8) -> bool {
        address.addr().wrapping_sub(self.address) < self.len
    }

    /// Whether `address` is in the heap, and that is device memory.
    #[inline]
    pub fn is_on_device(&self, address: *const u8) -> bool {
        self.on_device && self.holds(address)
    }

    fn address_of(&self, object: &Symmetric<'_, u8>) -> usize {
        self.address + (object.offset() - self.offset) as usize
    }
}

fn allocate(
    job: Handle<JobHandle>,
    address: Out<*const c_void>,
    alloc: impl FnOnce(Context<'static>) -> std::result::Result<Symmetric<'static, u8>, CoreError>,
) -> Result<()> {
    let address = cleared(address, "address");
    let job = given(job, "job")?;
    let address = job.default.together(&job.world, address)?;
    let object = alloc(job.default.context)?;
    let place = job.default.heap.address_of(&object);
    locked(&job.objects).insert(place, object);
    *address = std::ptr::with_exposed_provenance(place);
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn farput_alloc(
    job: Handle<JobHandle>,
    bytes: usize,
    alignment: usize,
    address: Out<*const c_void>,
) -> Status {
    let alignment = if alignment == 0 { ALIGNMENT } else { alignment };
    call("farput_alloc", || allocate(job, address, |pe| pe.alloc_aligned(bytes, alignment)))
}

#[unsafe(no_mangle)]
extern "C" fn farput_alloc_zeroed(
    job: Handle<JobHandle>,
    bytes: usize,
    address: Out<*const c_void>,
) -> Status {
    call("farput_alloc_zeroed", || allocate(job, address, |pe| pe.alloc_zeroed(bytes)))
}

#[unsafe(no_mangle)]
extern "C" fn farput_free(job: Handle<JobHandle>, address: *const u8) -> Status {
    call("farput_free", || {
        let job = given(job, "job")?;
        if address.is_null() {
            return Ok(());
        }
        let (handle, place) = (&job.default, address.addr());
        let unknown = || {
            Failure::invalid(format!("{address:p} is freed already, or is not from farput_alloc"))
        };
        let is_live = locked(&job.objects).contains_key(&place);
        let start = if is_live { handle.heap.slice(address, 0, "address") } else { Err(unknown()) };
        let start = handle.together(&job.world, start)?;
        // A free uses up the object even if it fails, so the PEs first agree which one they mean.
        handle.context.broadcast(&job.world, start, start, 0)?;
        let object = locked(&job.objects).remove(&place).ok_or_else(unknown)?;
        Ok(handle.context.free(object)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn farput_heap_usage(
    job: Handle<JobHandle>,
    size: Out<usize>,
    used: Out<usize>,
    largest_free: Out<usize>,
) -> Status {
    call("farput_heap_usage", || {
        let usage = given(job, "job")?.default.context.heap_usage();
        for (out, name, bytes) in [
            (size, "size", usage.size),
            (used, "used", usage.used),
            (largest_free, "largest_free", usage.largest_free),
        ] {
            if !out.is_null() {
                *cleared(out, name)? = bytes as usize;
            }
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn farput_ptr(
    job: Handle<JobHandle>,
    address: *const u8,
    pe: c_int,
    mapped: Out<*const u8>,
) -> Status {
    call("farput_ptr", || {
        let (mapped, handle) =
            (given(mapped, "mapped")?.write(std::ptr::null()), &given(job, "job")?.default);
        let object = handle.heap.slice(address, 1, "address")?;
        if let Some(address) = handle.context.address(object, natural(pe, "pe")?)? {
            *mapped = address.as_ptr();
        }
        Ok(())
    })
}
