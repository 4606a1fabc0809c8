//! Initialisation and finalisation, and what becomes of a job at `exit` and `fork`.

use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use farput::{Backend, Builder, HeapKind, Job};

use super::call::Call;
use super::library::Library;
use super::statics::{self, Statics};
use super::{context, ending, environment};
use crate::locked;

/// How many initialisations have not been matched by a finalisation.
static DEPTH: AtomicUsize = AtomicUsize::new(0);
/// Held while a job starts or ends.
static CHANGING: Mutex<()> = Mutex::new(());
static HAS_RUN: AtomicBool = AtomicBool::new(false);
static IS_FORKED: AtomicBool = AtomicBool::new(false);
/// The process is exiting, and has left its job.
static HAS_LEFT: AtomicBool = AtomicBool::new(false);
static FINALIZES_AT_EXIT: AtomicBool = AtomicBool::new(false);
static EXITS_WELL: AtomicBool = AtomicBool::new(false);

unsafe extern "C" {
    /// Like `atexit`, but the handler learns the status.
    fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
}

pub(super) fn why_not_running() -> &'static str {
    if IS_FORKED.load(Relaxed) {
        "this process is a forked child of the PE, and cannot use its job"
    } else if HAS_RUN.load(Relaxed) {
        "the library is not initialised: this call comes after shmem_finalize"
    } else {
        "the library is not initialised: call shmem_init first"
    }
}

fn start() -> farput::Result<(Job, Option<&'static Statics>)> {
    // Before the job has threads, which a static link would let write to that very data.
    let statics = statics::share()?;
    farput::log_to_stderr();
    Ok((Builder::new().heap(HeapKind::Host).start()?, statics))
}

#[unsafe(no_mangle)]
extern "C" fn farputi_init(call: Call, may_fail: bool) -> c_int {
    if IS_FORKED.load(Relaxed) {
        call.fail(why_not_running());
    }
    let _changing = locked(&CHANGING);
    if DEPTH.load(Relaxed) == 0 {
        let (job, statics) = match start() {
            Ok(started) => started,
            Err(error) if !may_fail => call.fail(error),
            Err(error) => {
                call.say(error);
                return 1;
            }
        };
        ending::watch(&job);
        if farput::command::needs_mpi_pauses(&job) {
            call.fail(
                "over ro-mpi, a program that calls MPI itself must ask for MPI_THREAD_MULTIPLE",
            );
        }
        environment::report(call, call.check(Library::open(job, statics)));
        // After MPI has registered its own, so that this one runs first.
        if !HAS_RUN.swap(true, Relaxed) {
            // SAFETY: the handler does not unwind, and the library is never unloaded.
            unsafe { on_exit(at_exit, ptr::null_mut()) };
        }
    }
    DEPTH.fetch_add(1, Relaxed);
    0
}

#[unsafe(no_mangle)]
extern "C" fn farputi_start_pes(call: Call) {
    if !farputi_is_initialized() {
        farputi_init(call, false);
        FINALIZES_AT_EXIT.store(true, Relaxed);
    }
}

#[unsafe(no_mangle)]
extern "C" fn farputi_is_initialized() -> bool {
    Library::get().is_some()
}

/// Whether a call that only cleans up has nothing left to clean: it may well be an exit handler's.
pub(super) fn is_over() -> bool {
    IS_FORKED.load(Relaxed) || HAS_LEFT.load(Relaxed) || ending::is_exiting()
}

#[unsafe(no_mangle)]
extern "C" fn farputi_finalize(call: Call) {
    if is_over() {
        return;
    }
    let _changing = locked(&CHANGING);
    if HAS_RUN.load(Relaxed) && DEPTH.load(Relaxed) == 0 {
        return;
    }
    let library = call.library();
    if DEPTH.fetch_sub(1, Relaxed) > 1 {
        return call.check(library.context().barrier_all());
    }
    complete_all(call, library);
    FINALIZES_AT_EXIT.store(false, Relaxed);
    // SAFETY: the standard allows no other call beside the last finalisation.
    unsafe { Library::close() };
    ending::forget_job();
}

fn complete_all(call: Call, library: &Library) {
    context::quiet_all(call);
    call.check(library.context().barrier_all());
}

/// A PE that exits with status 0 has finished, and its peers go on. With any other it has failed.
extern "C" fn at_exit(status: c_int, _: *mut c_void) {
    ending::give_way();
    EXITS_WELL.store(status == 0, Relaxed);
    // MPI's handler comes next. Any other job lasts until the program's own handlers have run.
    if Library::get().is_some_and(|library| library.job.backend() == Some(Backend::RoMpi)) {
        farputi_unload();
    }
}

#[unsafe(no_mangle)]
extern "C" fn farputi_unload() {
    let Some(library) = Library::get().filter(|_| EXITS_WELL.swap(false, Relaxed)) else { return };
    let call = Call::named(c"exit");
    if FINALIZES_AT_EXIT.load(Relaxed) {
        complete_all(call, library);
    } else {
        context::quiet_all(call);
    }
    HAS_LEFT.store(true, Relaxed);
    library.job.leave();
}

/// Fork handlers nest. These are registered as the library is loaded, so that a child has static
/// data of its own before any handler of the program's writes to it.
#[unsafe(no_mangle)]
extern "C" fn farputi_prepare() {
    environment::prepare_mpi();
    statics::note_linkage();
    extern "C" fn in_child() {
        statics::in_child();
        IS_FORKED.fetch_or(!Library::withdraw().is_null(), Relaxed);
    }
    // SAFETY: the handlers make only system calls, and do nothing before the first initialisation.
    unsafe {
        libc::pthread_atfork(Some(statics::before_fork), Some(statics::in_parent), Some(in_child))
    };
}
