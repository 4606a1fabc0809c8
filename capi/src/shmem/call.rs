//! One call by the program, and the checks of its arguments. A failed check ends the job, since
//! OpenSHMEM's functions cannot return errors.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::fmt::{self, Display};
use std::ptr::NonNull;

use farput::{CoreError, Element, Slice, Team, Var};

use super::library::Library;
use super::{ending, state};
use crate::Out;

/// The likeliest cause of a constant or a built-in handle that the library does not know.
pub(super) const OTHER_HEADER: &str = "if the program was compiled with another library's shmem.h, \
    or an older farput's, rebuild it with oshcc";

/// The name of the function that the program called.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct Call(*const c_char);

impl Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // SAFETY: it is a string constant, of C's or from `named`.
        unsafe { CStr::from_ptr(self.0) }.to_string_lossy().fmt(f)
    }
}

impl Call {
    pub const fn named(name: &'static CStr) -> Self {
        Self(name.as_ptr())
    }

    /// Prints the call, the PE and `text`.
    #[cold]
    pub fn say(self, text: impl Display) {
        ending::say(format_args!("{self} on PE {}: {text}", ending::this_pe()));
    }

    /// Prints the cause, and ends the job.
    #[cold]
    pub fn fail(self, cause: impl Display) -> ! {
        ending::fail(|| {
            self.say(cause);
            farput::command::show_caller();
        })
    }

    /// Fails for an argument that is none of the `expected` constants.
    #[cold]
    pub fn bad_constant(self, name: &str, value: i64, expected: &str) -> ! {
        self.fail(format_args!("{name} is {value}: use {expected}; {OTHER_HEADER}"))
    }

    #[inline]
    pub fn check<T>(self, outcome: Result<T, CoreError>) -> T {
        outcome.unwrap_or_else(|error| self.fail_with(error))
    }

    #[cold]
    pub fn fail_with(self, error: CoreError) -> ! {
        ending::await_explanation(&error);
        self.fail(error)
    }

    #[inline]
    pub(super) fn library(self) -> &'static Library {
        Library::get().unwrap_or_else(|| self.library_at_exit())
    }

    /// An exit handler may still ask for its PE's number or the job's size, since those take no lock
    /// and need no peer. Any other call fails.
    #[cold]
    fn library_at_exit(self) -> &'static Library {
        let name = self.to_string();
        let only_asks = ["_my_pe", "_n_pes", "_num_pes"].iter().any(|end| name.ends_with(end));
        let library = Library::withdrawn().filter(|_| only_asks && !state::is_forked());
        library.unwrap_or_else(|| self.fail(state::why_not_running()))
    }

    /// Writes a result through the program's pointer.
    pub fn give<T: 'static>(self, out: Out<T>, value: T) {
        if let Err(problem) = out.write_checked(value) {
            self.fail(format_args!("the pointer for the result {problem}"));
        }
    }

    /// The world's number for `team`'s PE `rank`.
    #[inline]
    pub fn pe(self, team: &Team<'_>, rank: c_int) -> usize {
        team.pe(rank as usize).unwrap_or_else(|_| {
            self.fail(format_args!("there is no PE {rank}: use one from 0 to {}", team.size() - 1))
        })
    }

    /// The local buffer called `name`, which the caller has found not to be empty.
    #[inline]
    pub fn buffer(self, name: &str, address: *const c_void) -> NonNull<u8> {
        NonNull::new(address.cast_mut().cast())
            .unwrap_or_else(|| self.fail(format_args!("{name} is NULL")))
    }

    /// The local array called `name`, which may be null if it is empty.
    ///
    /// # Safety
    ///
    /// It has `len` elements, which nothing changes during the call.
    pub unsafe fn local<'a, T>(self, name: &str, address: *const T, len: usize) -> &'a [T] {
        if len == 0 {
            return &[];
        }
        // SAFETY: the caller's promise.
        unsafe {
            std::slice::from_raw_parts(self.buffer(name, address.cast()).as_ptr().cast(), len)
        }
    }

    /// The symmetric offset of the argument called `name`. With no bytes, any address will do.
    #[inline]
    pub fn offset(self, name: &str, address: *const c_void, bytes: usize) -> u64 {
        let library = self.library();
        match library.locate(address) {
            _ if bytes == 0 => library.heap.offset,
            Some((offset, room)) if bytes <= room => offset,
            Some((_, room)) => self.fail(format_args!(
                "{name} ({address:p}) is too short for {bytes} bytes: symmetric memory ends {room} \
                 bytes after it"
            )),
            None => self.fail(format_args!(
                "{name} ({address:p}) is not symmetric: {}",
                library.advice(address)
            )),
        }
    }

    /// The same for an argument that is only read, and so may be a constant.
    #[inline]
    pub fn source(self, name: &str, address: *const c_void, bytes: usize) -> u64 {
        let constant = self.library().constants.offset(address, bytes).filter(|_| bytes > 0);
        constant.unwrap_or_else(|| self.offset(name, address, bytes))
    }

    /// The offset of `count` words of `bytes` each, which must be aligned.
    #[inline]
    pub fn words(self, name: &str, address: *const c_void, count: usize, bytes: usize) -> u64 {
        self.aligned(name, address, self.offset(name, address, count.saturating_mul(bytes)), bytes)
    }

    /// The same for one word that is only read.
    #[inline]
    pub fn source_word(self, name: &str, address: *const c_void, bytes: usize) -> u64 {
        self.aligned(name, address, self.source(name, address, bytes), bytes)
    }

    #[inline]
    fn aligned(self, name: &str, address: *const c_void, offset: u64, bytes: usize) -> u64 {
        if !offset.is_multiple_of(bytes as u64) {
            self.fail(format_args!("{name} ({address:p}) is not aligned to its {bytes} bytes"));
        }
        offset
    }

    /// The `len` elements at a symmetric offset that one of the methods above gave.
    #[inline]
    pub fn slice<T: Element>(self, offset: u64, len: usize) -> Slice<'static, T> {
        // SAFETY: no segment is removed before the job ends.
        self.check(unsafe { self.library().context().slice_at(offset, len) })
    }

    /// The symmetric array called `name`.
    #[inline]
    pub fn array<T: Element>(
        self,
        name: &str,
        address: *const c_void,
        len: usize,
    ) -> Slice<'static, T> {
        self.slice(self.words(name, address, len, size_of::<T>()), len)
    }

    /// The symmetric variable called `name`.
    #[inline]
    pub fn variable<T: Element>(self, name: &str, address: *const c_void) -> Var<'static, T> {
        self.array(name, address, 1).at(0)
    }

    /// How many elements lie from the first to the last of `count` blocks of `each`, `stride` apart.
    pub fn extent(self, name: &str, stride: isize, each: usize, count: usize) -> usize {
        match (count.checked_sub(1), usize::try_from(stride)) {
            (None, _) => 0,
            (Some(last), Ok(stride)) if stride >= each => {
                last.saturating_mul(stride).saturating_add(each)
            }
            _ => self.fail(format_args!("the stride {name} is {stride}: use {each} or more")),
        }
    }
}

/// [`Call::give`] for the functions that are written in C.
#[unsafe(no_mangle)]
extern "C" fn farputi_give_int(call: Call, out: Out<c_int>, value: c_int) {
    call.give(out, value);
}

/// Ends the job unless a result can be written to `buffer`, whose first 4 bytes are cleared.
#[unsafe(no_mangle)]
extern "C" fn farputi_check_buffer(call: Call, buffer: Out<[u8; 4]>) {
    call.give(buffer, [0; 4]);
}
