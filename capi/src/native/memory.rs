//! The symmetric heaps, whose objects C names by address.

use std::ffi::{c_int, c_void};

use farput::{HeapKind, HeapUsage, Symmetric};

use super::arguments::{cleared, non_negative, required, symmetric};
use super::error::{Failure, Result};
use super::export::{Enum, c_functions};
use super::handles::Job;
use crate::{Handle, Out, locked};

/// What a new object is like.
enum Contents {
    Zeroed,
    /// Not cleared, and aligned to this many bytes, or for 0 as usual.
    Aligned(usize),
}

/// Allocates on the heap of that `kind`, or for `None` on the main one.
fn allocate(
    job: Handle<Job>,
    kind: Option<Enum<HeapKind>>,
    bytes: usize,
    contents: Contents,
    address: Out<*const c_void>,
) -> Result<()> {
    let arguments = cleared(address, "address")
        .and_then(|address| Ok((address, kind.map(Enum::get).transpose()?)));
    let job = required(&job, "job")?;
    let (address, kind) = job.host().fail_together(job.world.get(), arguments)?;
    let object = job.job.own::<Symmetric<u8>>(|job| {
        let heap = job.heap(kind.unwrap_or(job.heap_kind()))?;
        match contents {
            Contents::Zeroed => heap.alloc_zeroed(bytes),
            Contents::Aligned(0) => heap.alloc(bytes),
            Contents::Aligned(alignment) => heap.alloc_aligned(bytes, alignment),
        }
    })?;
    let place = job.host().address_of(object.get().into()).expect("it is on a heap");
    locked(&job.objects).insert(place, object);
    *address = std::ptr::with_exposed_provenance(place);
    Ok(())
}

/// Writes the figures that the caller wants. A heap that does not exist has none but zeros.
fn give_usage(usage: Option<HeapUsage>, outs: [Out<usize>; 3]) -> Result<()> {
    let figures = usage.map_or([0; 3], |usage| [usage.size, usage.used, usage.largest_free]);
    for ((out, name), bytes) in outs.into_iter().zip(["size", "used", "largest_free"]).zip(figures)
    {
        if !out.is_null() {
            *cleared(out, name)? = bytes as usize;
        }
    }
    Ok(())
}

c_functions!(
    fn farput_alloc(
        job: Handle<Job>,
        bytes: usize,
        alignment: usize,
        address: Out<*const c_void>,
    ) -> Result<()> {
        allocate(job, None, bytes, Contents::Aligned(alignment), address)
    }

    fn farput_alloc_zeroed(
        job: Handle<Job>,
        bytes: usize,
        address: Out<*const c_void>,
    ) -> Result<()> {
        allocate(job, None, bytes, Contents::Zeroed, address)
    }

    fn farput_alloc_in(
        job: Handle<Job>,
        heap: Enum<HeapKind>,
        bytes: usize,
        alignment: usize,
        address: Out<*const c_void>,
    ) -> Result<()> {
        allocate(job, Some(heap), bytes, Contents::Aligned(alignment), address)
    }

    fn farput_alloc_zeroed_in(
        job: Handle<Job>,
        heap: Enum<HeapKind>,
        bytes: usize,
        address: Out<*const c_void>,
    ) -> Result<()> {
        allocate(job, Some(heap), bytes, Contents::Zeroed, address)
    }

    fn farput_free(job: Handle<Job>, address: *const c_void) -> Result<()> {
        let job = required(&job, "job")?;
        if address.is_null() {
            return Ok(());
        }
        let (host, world, place) = (job.host(), job.world.get(), address.addr());
        let unknown = || {
            Failure::invalid(format!("{address:p} is freed already, or is not from farput_alloc"))
        };
        let object = locked(&job.objects).remove(&place);
        let object = host.fail_together(world, object.ok_or_else(unknown))?;
        // SAFETY: the object is dropped here, unless freeing it has failed.
        let freed = unsafe { host.context().free_borrowed(object.get()) };
        Ok(freed.inspect_err(|_| _ = locked(&job.objects).insert(place, object))?)
    }

    fn farput_heap_usage(
        job: Handle<Job>,
        size: Out<usize>,
        used: Out<usize>,
        largest_free: Out<usize>,
    ) -> Result<()> {
        give_usage(
            Some(required(&job, "job")?.job.context().heap_usage()),
            [size, used, largest_free],
        )
    }

    fn farput_heap_usage_in(
        job: Handle<Job>,
        heap: Enum<HeapKind>,
        size: Out<usize>,
        used: Out<usize>,
        largest_free: Out<usize>,
    ) -> Result<()> {
        let heap = required(&job, "job")?.job.existing_heap(heap.get()?);
        give_usage(heap.map(|heap| heap.usage()), [size, used, largest_free])
    }

    #[first({
        let there = job.get()?.host().address_at_once(address.addr(), pe as usize)?;
        mapped.place().ok().map(|mapped| _ = mapped.write(there.as_ptr().cast()))
    })]
    fn farput_ptr(
        job: Handle<Job>,
        address: *const c_void,
        pe: c_int,
        mapped: Out<*const c_void>,
    ) -> Result<()> {
        let (mapped, host) =
            (required(mapped, "mapped")?.write(std::ptr::null()), required(&job, "job")?.host());
        let object = symmetric(host, address, 1, "address")?;
        if let Some(address) = host.context().address(object, non_negative(pe, "pe")?)? {
            *mapped = address.as_ptr().cast();
        }
        Ok(())
    }
);
