//! Pointers through which a C call gives a result.

use std::cell::Cell;
use std::mem::MaybeUninit;

/// Linux maps nothing below this address, so a smaller pointer is null or made up.
const LOWEST_ADDRESS: usize = 1 << 16;

/// What is wrong with an argument, as the end of a sentence that begins with its name.
pub type Problem = &'static str;

const NOT_WRITABLE: Problem = "does not point to writable memory of its type";

/// The smallest page of any machine.
const PAGE: usize = 4096;

thread_local! {
    /// The number of the page that this thread last found writable.
    static WRITABLE: Cell<usize> = const { Cell::new(0) };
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

    /// Writes `value`, after asking the kernel whether the memory is writable. It does not ask about
    /// the same page twice in a row, so that a loop of allocations makes no system call.
    pub fn write_checked(self, value: T) -> Result<&'static mut T, Problem> {
        const { assert!(size_of::<T>() >= size_of::<u32>()) };
        if WRITABLE.get() == self.0.addr() / PAGE {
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
        WRITABLE.set(self.0.addr() / PAGE);
        Ok(self.place()?.write(value))
    }
}
