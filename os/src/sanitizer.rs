//! What ThreadSanitizer has to be told, in a program that was built with it.
//!
//! The library is not instrumented. The sanitiser sees its calls of `malloc` and `memcpy`, but none
//! of the locks and atomics that order them, and would report races.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

type Annotation = unsafe extern "C" fn(*const c_char, c_int);
type OnAddress = unsafe extern "C" fn(*const c_char, c_int, *const c_void);
type OnRange = unsafe extern "C" fn(*const c_char, c_int, *const c_void, usize, *const c_char);

/// The sanitiser's functions. Each takes a file's name and a line first.
#[derive(Debug)]
pub struct ThreadSanitizer {
    begin_ignoring: Annotation,
    end_ignoring: Annotation,
    happens_before: OnAddress,
    happens_after: OnAddress,
    benign_race: OnRange,
}

const FILE: *const c_char = c"farput".as_ptr();

static SANITIZER: OnceLock<Option<ThreadSanitizer>> = OnceLock::new();
static IS_PRESENT: AtomicBool = AtomicBool::new(false);

impl ThreadSanitizer {
    /// The program's, if it has one.
    #[inline]
    pub fn get() -> Option<&'static Self> {
        SANITIZER.get_or_init(Self::find).as_ref()
    }

    #[cold]
    fn find() -> Option<Self> {
        /// # Safety
        ///
        /// `F` is the type of a pointer to that function.
        unsafe fn function<F>(name: &CStr) -> Option<F> {
            // SAFETY: the caller's promise. A failure's text is cleared, since it is not the
            // program's.
            unsafe {
                let address = libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr());
                libc::dlerror();
                (!address.is_null()).then(|| std::mem::transmute_copy(&address))
            }
        }
        // SAFETY: these are the signatures of the sanitiser's interface.
        unsafe {
            function::<unsafe extern "C" fn()>(c"__tsan_init")?;
            IS_PRESENT.store(true, Relaxed);
            Some(Self {
                begin_ignoring: function(c"AnnotateIgnoreWritesBegin")?,
                end_ignoring: function(c"AnnotateIgnoreWritesEnd")?,
                happens_before: function(c"AnnotateHappensBefore")?,
                happens_after: function(c"AnnotateHappensAfter")?,
                benign_race: function(c"AnnotateBenignRaceSized")?,
            })
        }
    }

    /// Has no race on these bytes reported, ever.
    pub fn exempt(&self, start: usize, len: usize) {
        // SAFETY: it only takes note of the range.
        unsafe { (self.benign_race)(FILE, 0, std::ptr::without_provenance(start), len, FILE) }
    }
}

/// Covers a call through which the program's threads may order their own accesses. For the
/// sanitiser, what comes after its end follows all that came before any such call's beginning.
#[derive(Debug)]
#[must_use]
pub struct Ordered(bool);

impl Ordered {
    /// Without a sanitiser, it costs one load. [`ThreadSanitizer::get`] must have been called.
    #[inline]
    pub fn begin() -> Self {
        let is_watched = IS_PRESENT.load(Relaxed);
        if is_watched {
            annotate(|sanitizer| sanitizer.happens_before);
        }
        Self(is_watched)
    }
}

impl Drop for Ordered {
    #[inline]
    fn drop(&mut self) {
        if self.0 {
            annotate(|sanitizer| sanitizer.happens_after);
        }
    }
}

#[cold]
fn annotate(choose: fn(&ThreadSanitizer) -> OnAddress) {
    if let Some(sanitizer) = ThreadSanitizer::get() {
        // SAFETY: the address is only a key.
        unsafe { choose(sanitizer)(FILE, 0, (&raw const SANITIZER).cast()) }
    }
}

/// While it lives, the sanitiser ignores this thread's reads and writes.
#[derive(Debug)]
pub(crate) struct Unwatched(Option<&'static ThreadSanitizer>);

impl Unwatched {
    pub(crate) fn begin(sanitizer: Option<&'static ThreadSanitizer>) -> Self {
        // SAFETY: the drop ends it, on the same thread.
        Self(sanitizer.inspect(|sanitizer| unsafe { (sanitizer.begin_ignoring)(FILE, 0) }))
    }
}

impl Drop for Unwatched {
    fn drop(&mut self) {
        // SAFETY: it ends what `begin` began.
        self.0.inspect(|sanitizer| unsafe { (sanitizer.end_ignoring)(FILE, 0) });
    }
}
