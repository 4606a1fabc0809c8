//! Pointers through which a C call gives a result.

use std::mem::MaybeUninit;
use std::ops::Range;

/// Linux maps nothing below this address, so a smaller pointer is null or made up.
const LOWEST_ADDRESS: usize = 1 << 16;

/// What is wrong with an argument, as the end of a sentence that begins with its name.
pub type Problem = &'static str;

const NOT_WRITABLE: Problem = "does not point to writable memory of its type";

thread_local! {
    /// The addresses that this thread's stack may have.
    static STACK: Range<usize> = own_stack();
}

/// It is empty if the C library does not say.
fn own_stack() -> Range<usize> {
    // For the main thread, the C library opens a file.
    let _held = farput_os::descriptor::hold_standard();
    let (mut attributes, mut lowest, mut len) = (MaybeUninit::uninit(), std::ptr::null_mut(), 0);
    // SAFETY: the attributes are used only if the first call has filled them in.
    unsafe {
        if libc::pthread_getattr_np(libc::pthread_self(), attributes.as_mut_ptr()) == 0 {
            libc::pthread_attr_getstack(attributes.as_ptr(), &mut lowest, &mut len);
            libc::pthread_attr_destroy(attributes.as_mut_ptr());
        }
    }
    lowest.addr()..lowest.addr() + len
}

/// Whether `address` is in the frame of one of this thread's callers. That is the only memory which
/// no other thread or earlier call can have unmapped.
fn is_in_callers_frame(address: usize) -> bool {
    let here = std::ptr::from_ref(&address).addr();
    STACK.with(|stack| stack.contains(&here) && (here..stack.end).contains(&address))
}

/// Where C wants a `T`.
#[repr(transparent)]
pub struct Out<T>(*mut MaybeUninit<T>);

impl<T> Copy for Out<T> {}
impl<T> Clone for Out<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T: 'static> Out<T> {
    #[inline]
    pub fn is_null(&self) -> bool {
        self.0.is_null()
    }

    /// The raw pointer, for a result that is an array.
    pub fn as_ptr(&self) -> *mut T {
        self.0.cast()
    }

    /// The place, after those checks that cost a fast call nothing.
    #[inline]
    pub fn place(self) -> Result<&'static mut MaybeUninit<T>, Problem> {
        if self.0.addr() < LOWEST_ADDRESS || !self.0.is_aligned() {
            return Err(if self.is_null() { "is NULL" } else { NOT_WRITABLE });
        }
        // SAFETY: the pointer is aligned, and C promises that it is the call's to write through.
        Ok(unsafe { &mut *self.0 })
    }

    /// Writes `value`, after asking the kernel whether the memory is writable. It need not ask
    /// about a local variable, so a loop of allocations into one makes no system call.
    pub fn write_checked(self, value: T) -> Result<&'static mut T, Problem> {
        const { assert!(size_of::<T>() >= size_of::<u32>()) };
        if is_in_callers_frame(self.0.addr()) {
            return Ok(self.place()?.write(value));
        }
        let null = std::ptr::null_mut::<u32>();
        // This is the cheapest system call that writes to a given address. Where a store of ours
        // would crash, it fails with `EFAULT`.
        // SAFETY: it writes 4 bytes at most, which are about to be overwritten.
        let failed = unsafe { libc::syscall(libc::SYS_getcpu, self.0, null, null) } != 0;
        if failed && std::io::Error::last_os_error().raw_os_error() == Some(libc::EFAULT) {
            return Err(NOT_WRITABLE);
        }
        Ok(self.place()?.write(value))
    }
}

#[test]
fn a_page_that_was_writable_is_refused_once_it_is_not() {
    use rustix::mm::{MapFlags, MprotectFlags, ProtFlags, mmap_anonymous, mprotect, munmap};

    let (anywhere, access) = (std::ptr::null_mut(), ProtFlags::READ | ProtFlags::WRITE);
    // SAFETY: the page is the test's own. It is protected and not unmapped between the two writes,
    // since another test's thread could be given the same address.
    unsafe {
        let page = mmap_anonymous(anywhere, 8, access, MapFlags::PRIVATE).unwrap();
        assert_eq!(Out(page.cast()).write_checked(7_u64), Ok(&mut 7));
        mprotect(page, 8, MprotectFlags::empty()).unwrap();
        assert_eq!(Out(page.cast()).write_checked(8_u64), Err(NOT_WRITABLE));
        assert!(!is_in_callers_frame(page.addr()));
        munmap(page, 8).unwrap();
    }
}
