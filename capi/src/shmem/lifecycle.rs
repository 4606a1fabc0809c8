//! Loading, initialisation and finalisation, and what becomes of a job at `fork`.

use std::ffi::c_int;
use std::sync::Once;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use farput::{HeapKind, Job, Loss};
use farput_os::error::{cannot_start, could_not};
use farput_os::{Claim, Executable};

use super::call::Call;
use super::library::Library;
use super::signal_frame::{Interrupted, interrupted};
use super::state::{
    CHANGING, CLAIM_NAME, HAS_RUN, IS_FORKED, OTHER_COPY, is_over, why_not_running,
};
use super::statics::{self, Statics};
use super::{context, ending, environment, exit};
use crate::locked;

/// How many calls of `shmem_init` have not been matched by a `shmem_finalize`.
static DEPTH: AtomicUsize = AtomicUsize::new(0);

fn start() -> farput::Result<(Job, Option<&'static Statics>, Claim)> {
    let claim = Claim::new(CLAIM_NAME).ok_or_else(|| cannot_start(OTHER_COPY))?;
    // Static data can only be shared before the job has threads. If both fail, the job's error is
    // reported, since it names the larger need.
    let statics = statics::for_job();
    farput::log_to_stderr();
    let job = farput::command::builder_for_c().heap(HeapKind::Host).start()?;
    let statics = statics?;
    ending::watch(CLAIM_NAME, &job).map_err(could_not("start a thread", Loss::Instance))?;
    Ok((job, statics, claim))
}

#[unsafe(no_mangle)]
extern "C" fn farputi_init(call: Call, may_fail: bool) -> c_int {
    if IS_FORKED.load(Relaxed) {
        call.fail(why_not_running());
    }
    let mut changing = locked(&CHANGING);
    if DEPTH.load(Relaxed) == 0 {
        let (job, statics, claim) = match start() {
            Ok(started) => started,
            Err(error) if !may_fail => call.fail(error),
            Err(error) => {
                call.say(error);
                return 1;
            }
        };
        *changing = Some(claim);
        environment::report(call, call.check(Library::open(job, statics)));
        HAS_RUN.store(true, Relaxed);
        exit::prepare();
    }
    DEPTH.fetch_add(1, Relaxed);
    0
}

#[unsafe(no_mangle)]
extern "C" fn farputi_start_pes(call: Call) {
    if !farputi_is_initialized() {
        farputi_init(call, false);
        exit::finalize_too();
    }
}

#[unsafe(no_mangle)]
extern "C" fn farputi_is_initialized() -> bool {
    Library::get().is_some()
}

#[unsafe(no_mangle)]
extern "C" fn farputi_finalize(call: Call) {
    if is_over() {
        return;
    }
    if DEPTH.load(Relaxed) == 1 && interrupted() == Interrupted::Call {
        exit::finalize_too();
        return exit::leave_from_handler();
    }
    let mut changing = locked(&CHANGING);
    if HAS_RUN.load(Relaxed) && DEPTH.load(Relaxed) == 0 {
        return;
    }
    let library = call.library();
    if DEPTH.fetch_sub(1, Relaxed) > 1 {
        return call.check(library.context().barrier_all());
    }
    if let Err(error) = farput::command::check_program_mpi() {
        call.fail(error);
    }
    context::complete_all(call, library);
    // SAFETY: the standard allows no other call beside the last finalisation.
    unsafe { Library::close() };
    ending::stop_watching(CLAIM_NAME);
    *changing = None;
}

/// Registers the fork handlers, once. Handlers nest, so these must be the first: a child then has
/// static data of its own before any other handler writes to it.
#[unsafe(no_mangle)]
extern "C" fn farputi_handle_forks() {
    extern "C" fn in_child() {
        statics::fork::make_private();
        IS_FORKED.fetch_or(!Library::withdraw().is_null(), Relaxed);
    }
    // A `Once` would deadlock, since `pthread_atfork` calls this function again.
    static IS_DONE: AtomicBool = AtomicBool::new(false);
    if !IS_DONE.swap(true, Relaxed) {
        let (before, in_parent) = (statics::fork::before_fork, statics::fork::in_parent);
        // SAFETY: the handlers make only system calls.
        unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) };
    }
}

/// Runs as the library is loaded. `is_called` says that the program is known to initialise it, and
/// `sees_fork_handlers` that every `pthread_atfork` passes through it.
#[unsafe(no_mangle)]
extern "C" fn farputi_prepare(is_called: bool, sees_fork_handlers: bool) {
    // The loader may bind the constructors of several copies to this one function.
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        farputi_handle_forks();
        environment::prepare_mpi();
        let registers = |name: &[u8]| matches!(name, b"__register_atfork" | b"pthread_atfork");
        if !sees_fork_handlers && Executable::or_an_earlier_library_imports(registers) {
            statics::note_earlier_fork_handlers();
        }
    });
    let initialises = |name: &[u8]| {
        matches!(
            name.strip_prefix(b"p").unwrap_or(name),
            b"shmem_init" | b"shmem_init_thread" | b"start_pes"
        )
    };
    if is_called || Executable::or_a_library_imports(initialises) {
        statics::share();
        farput::command::reserve_rank();
    }
}
