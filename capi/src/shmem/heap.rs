//! The symmetric heap, and queries about symmetric addresses.

use std::ffi::{c_int, c_void};
use std::ptr;

use farput::{Context, CoreError, Symmetric};
use farput_os::sanitizer::Ordered;

use super::call::Call;
use super::open::{Object, TeamHandle};
use super::{mapped, state};
use crate::locked;

impl Call {
    /// Keeps `object`, and gives its address.
    fn keep(self, object: Object) -> *mut c_void {
        let library = self.library();
        let address =
            library.heap.addresses.start + (object.get().offset() - library.heap.offset) as usize;
        locked(&library.objects).insert(address, object);
        ptr::with_exposed_provenance_mut(address)
    }

    fn take(self, address: *mut c_void) -> Object {
        let object = locked(&self.library().objects).remove(&address.addr());
        object.unwrap_or_else(|| {
            self.fail(format_args!(
                "{address:p} is not from shmem_malloc, or has been freed already"
            ))
        })
    }

    /// `None` if there was no memory, on every PE. Few programs check, so one PE says why.
    fn unless_full<T>(self, outcome: Result<T, CoreError>) -> Option<T> {
        match outcome {
            Err(CoreError::HeapFull { need, largest }) => {
                if self.library().context().pe() == 0 {
                    self.say(format_args!(
                        "returns NULL: the symmetric heap has no room for {need} bytes (its largest \
                         free block is {largest}): raise SHMEM_SYMMETRIC_SIZE or FARPUT_HEAP_SIZE"
                    ));
                }
            }
            Err(
                error @ (CoreError::Limit { .. } | CoreError::Refused { source_name: "OS", .. }),
            ) => {
                self.say(format_args!("returns NULL: {error}"));
            }
            Err(CoreError::FailedElsewhere { .. }) => {}
            outcome => return Some(self.check(outcome)),
        }
        None
    }

    fn allocate(
        self,
        size: usize,
        allocate: impl FnOnce(Context<'_>) -> Result<Symmetric<'_, u8>, CoreError>,
    ) -> *mut c_void {
        let _ordered = Ordered::begin();
        let context = self.library().context();
        if size == 0 {
            return ptr::null_mut();
        }
        // The standard promises a barrier, where the core only synchronises.
        self.check(context.quiet_before_collective());
        let object = self.library().job.own::<Symmetric<u8>>(|job| allocate(job.context()));
        self.unless_full(object).map_or(ptr::null_mut(), |object| self.keep(object))
    }
}

#[unsafe(no_mangle)]
extern "C" fn farputi_malloc(call: Call, size: usize) -> *mut c_void {
    call.allocate(size, |context| context.alloc(size))
}

#[unsafe(no_mangle)]
extern "C" fn farputi_calloc(call: Call, count: usize, each: usize) -> *mut c_void {
    let size = count.saturating_mul(each);
    call.allocate(size, |context| context.alloc_zeroed(size))
}

#[unsafe(no_mangle)]
extern "C" fn farputi_align(call: Call, alignment: usize, size: usize) -> *mut c_void {
    call.allocate(size, |context| context.alloc_aligned(size, alignment))
}

#[unsafe(no_mangle)]
extern "C" fn farputi_realloc(call: Call, address: *mut c_void, size: usize) -> *mut c_void {
    let _ordered = Ordered::begin();
    if address.is_null() {
        return farputi_malloc(call, size);
    }
    if size == 0 {
        farputi_free(call, address);
        return ptr::null_mut();
    }
    let mut object = call.take(address);
    let resized =
        call.unless_full(object.with_mut(|job, object| job.context().resize(object, size)));
    let address = call.keep(object);
    resized.map_or(ptr::null_mut(), |()| address)
}

#[unsafe(no_mangle)]
extern "C" fn farputi_free(call: Call, address: *mut c_void) {
    let _ordered = Ordered::begin();
    if !address.is_null() && !state::is_over() {
        call.check(call.take(address).consume(|job, object| job.context().free(object)));
    }
}

#[unsafe(no_mangle)]
extern "C" fn farputi_addr_accessible(call: Call, address: *const c_void, pe: c_int) -> c_int {
    let library = call.library();
    let is_symmetric = library.locate(address).is_some() || library.is_constant(address);
    (is_symmetric && (pe as usize) < library.context().size()).into()
}

#[unsafe(no_mangle)]
extern "C" fn farputi_ptr(
    call: Call,
    team: TeamHandle,
    address: *const c_void,
    pe: c_int,
) -> *const c_void {
    let library = call.library();
    let context = library.context();
    let there = || {
        let pe = call.team_if_valid(team)?.pe(pe as usize).ok()?;
        if library.is_constant(address) {
            return Some(address);
        }
        let (offset, _) = library.locate(address)?;
        // Static data has a second view, by which the program would not know it.
        if pe == context.pe() {
            return Some(address);
        }
        mapped::address(&context, offset, pe).map(ptr::with_exposed_provenance)
    };
    there().unwrap_or(ptr::null())
}
