//! What a sanitiser has to be told, in a program that was built with one.
//!
//! The library is not instrumented. ThreadSanitizer sees its calls of `malloc` and `memcpy`, but none
//! of the locks and atomics that order them, and would report races.

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::MaybeUninit;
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

thread_local! {
    /// How many calls of `ignore` are in effect on this thread.
    static IGNORED: Cell<usize> = const { Cell::new(0) };
}

/// # Safety
///
/// `F` is the type of a pointer to that function.
unsafe fn function<F>(name: &CStr) -> Option<F> {
    // SAFETY: the caller's promise. A failure's text is cleared, since it is not the program's.
    unsafe {
        let address = libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr());
        libc::dlerror();
        (!address.is_null()).then(|| std::mem::transmute_copy(&address))
    }
}

type OnRegion = unsafe extern "C" fn(*const c_void, usize);

/// What the sanitisers are told about a thread of the library's.
#[derive(Clone, Copy)]
pub(crate) struct Checkers {
    /// LeakSanitizer's functions that add and remove a place in which it looks for pointers.
    roots: Option<(OnRegion, OnRegion)>,
}

impl Checkers {
    /// Call it before the thread starts. The new thread must not wait for the loader's lock, since
    /// it may be started from a constructor that `dlopen` runs.
    pub(crate) fn find() -> Self {
        static FOUND: OnceLock<Checkers> = OnceLock::new();
        ThreadSanitizer::get();
        // SAFETY: these are the signatures of the sanitiser's interface.
        *FOUND.get_or_init(|| unsafe {
            let add = function(c"__lsan_register_root_region");
            Self { roots: add.zip(function(c"__lsan_unregister_root_region")) }
        })
    }

    /// Runs the thread's `work`, with ThreadSanitizer ignoring it. The stack is registered with
    /// LeakSanitizer, since in a forked child the thread is gone and all that it held would seem
    /// leaked.
    pub(crate) fn run<T>(self, work: impl FnOnce() -> T) -> T {
        let roots = self.roots.map(|functions| (functions, own_stack()));
        // SAFETY: the sanitiser only reads those parts of the range that are mapped.
        roots.inspect(|((add, _), (start, len))| unsafe { add(*start, *len) });
        ignore();
        let outcome = work();
        end_ignoring();
        // SAFETY: it is the range that was added above.
        roots.inspect(|((_, remove), (start, len))| unsafe { remove(*start, *len) });
        outcome
    }
}

/// The calling thread's stack, which also holds its thread-local variables.
fn own_stack() -> (*mut c_void, usize) {
    let (mut attributes, mut stack) = (MaybeUninit::uninit(), (std::ptr::null_mut(), 0));
    // SAFETY: the attributes are used only once they have been filled in.
    unsafe {
        if libc::pthread_getattr_np(libc::pthread_self(), attributes.as_mut_ptr()) == 0 {
            libc::pthread_attr_getstack(attributes.as_ptr(), &mut stack.0, &mut stack.1);
            libc::pthread_attr_destroy(attributes.as_mut_ptr());
        }
    }
    stack
}

impl ThreadSanitizer {
    /// The program's ThreadSanitizer, if it was built with one.
    #[inline]
    pub fn get() -> Option<&'static Self> {
        SANITIZER.get_or_init(Self::find).as_ref()
    }

    #[cold]
    fn find() -> Option<Self> {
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

    /// Permanently suppresses reports of races on these bytes.
    pub fn exempt(&self, start: usize, len: usize) {
        // SAFETY: it only takes note of the range.
        unsafe { (self.benign_race)(FILE, 0, std::ptr::without_provenance(start), len, FILE) }
    }
}

/// Wraps a call that the program's threads may use to synchronise. ThreadSanitizer is told that the
/// start of any such call happens before the end of this one, and ignores the library's accesses in
/// between.
#[derive(Debug)]
#[must_use]
pub struct Ordered(bool);

impl Ordered {
    /// Whether calls need to be wrapped. [`ThreadSanitizer::get`] must have been called.
    #[inline]
    pub fn is_needed() -> bool {
        IS_PRESENT.load(Relaxed)
    }

    /// Without a sanitiser, it costs one load. [`ThreadSanitizer::get`] must have been called.
    #[inline]
    pub fn begin() -> Self {
        let is_watched = IS_PRESENT.load(Relaxed);
        if is_watched {
            annotate(|sanitizer| sanitizer.happens_before);
            ignore();
        }
        Self(is_watched)
    }
}

impl Drop for Ordered {
    #[inline]
    fn drop(&mut self) {
        if self.0 {
            end_ignoring();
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

/// Has ThreadSanitizer ignore this thread's reads and writes, until [`end_ignoring`].
#[cold]
fn ignore() {
    if let Some(Some(sanitizer)) = SANITIZER.get() {
        IGNORED.set(IGNORED.get() + 1);
        // SAFETY: it only changes a counter of the sanitiser's.
        unsafe { (sanitizer.begin_ignoring)(FILE, 0) }
    }
}

#[cold]
fn end_ignoring() {
    if let (Some(Some(sanitizer)), Some(left)) = (SANITIZER.get(), IGNORED.get().checked_sub(1)) {
        IGNORED.set(left);
        // SAFETY: it undoes one call of `ignore` on this thread.
        unsafe { (sanitizer.end_ignoring)(FILE, 0) }
    }
}

/// Call it before ending the process. ThreadSanitizer objects to an exit by a thread that it ignores.
pub fn prepare_for_exit() {
    (0..IGNORED.get()).for_each(|_| end_ignoring());
}
