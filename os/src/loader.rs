//! Keeping the library's code mapped.

use std::mem::MaybeUninit;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

/// Makes `dlclose` leave the shared object that holds this code in place. Call it before starting
/// anything that can run later: a thread, an exit handler, or a thread's destructor.
pub fn stay_loaded() {
    static IS_DONE: AtomicBool = AtomicBool::new(false);
    if IS_DONE.swap(true, Relaxed) {
        return;
    }
    let (mut own, mut program) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: `dladdr` fills in a record where it succeeds, and `RTLD_NOLOAD` loads nothing.
    unsafe {
        let headers = libc::getauxval(libc::AT_PHDR) as *const libc::c_void;
        if libc::dladdr((&raw const IS_DONE).cast(), own.as_mut_ptr()) != 0
            && libc::dladdr(headers, program.as_mut_ptr()) != 0
            && own.assume_init().dli_fbase != program.assume_init().dli_fbase
        {
            let flags = libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE;
            libc::dlopen(own.assume_init().dli_fname, flags);
        }
    }
}
