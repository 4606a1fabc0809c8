//! Loading, initialisation and finalisation, and what becomes of a job at `fork`.

use std::ffi::c_int;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Mutex, Once};

use farput::{HeapKind, Job};
use farput_os::{Claim, Executable};

use super::call::Call;
use super::library::Library;
use super::signal_frame::{Interrupted, interrupted};
use super::statics::{self, Statics};
use super::{context, ending, environment, exit};
use crate::locked;

/// How many initialisations have not been matched by a finalisation.
static DEPTH: AtomicUsize = AtomicUsize::new(0);
/// Held while a job starts or ends. It holds the claim while one runs.
static CHANGING: Mutex<Option<Claim>> = Mutex::new(None);
static HAS_RUN: AtomicBool = AtomicBool::new(false);
static IS_FORKED: AtomicBool = AtomicBool::new(false);

/// What only one copy of the library in a process can serve at a time.
const DUTY: &str = "openshmem";
const OTHER_COPY: &str = "another copy of the library in this process is initialised: link the program \
                          and its plug-ins to the shared library, without -static-libfarput";

pub(super) fn is_forked() -> bool {
    IS_FORKED.load(Relaxed)
}

pub(super) fn why_not_running() -> &'static str {
    if IS_FORKED.load(Relaxed) {
        "this process is a forked child of the PE, and cannot use its job"
    } else if exit::has_interrupted_a_call() {
        "this exit handler cannot use the job: `exit` came from a signal that interrupted another call"
    } else if ending::is_exiting() {
        "this exit handler cannot use the job, which has ended"
    } else if CHANGING.try_lock().is_ok_and(|claim| claim.is_none() && Claim::exists(DUTY)) {
        OTHER_COPY
    } else if HAS_RUN.load(Relaxed) {
        "the library is not initialised: this call comes after shmem_finalize"
    } else {
        "the library is not initialised: call shmem_init first"
    }
}

fn start() -> farput::Result<(Job, Option<&'static Statics>, Claim)> {
    let claim = Claim::new(DUTY).ok_or_else(|| farput::Error::Start(OTHER_COPY.into()))?;
    // This comes before the job has threads. Its error comes after the job's, whose need is greater.
    let statics = statics::for_job();
    farput::log_to_stderr();
    let job = farput::command::builder_for_c().heap(HeapKind::Host).start()?;
    let statics = statics?;
    ending::watch(&job)
        .map_err(|cause| farput::Error::Os { action: "start a thread".into(), cause })?;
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

/// Whether a call that only cleans up has nothing left to clean: it may well be an exit handler's.
pub(super) fn is_over() -> bool {
    IS_FORKED.load(Relaxed) || exit::has_left() || ending::is_exiting()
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
    complete_all(call, library);
    // SAFETY: the standard allows no other call beside the last finalisation.
    unsafe { Library::close() };
    ending::stop_watching();
    *changing = None;
}

pub(super) fn complete_all(call: Call, library: &Library) {
    context::quiet_all(call);
    call.check(crate::finish(&library.hold));
}

/// Runs as the library is loaded. `is_called` says that the program is known to initialise it.
#[unsafe(no_mangle)]
extern "C" fn farputi_prepare(is_called: bool) {
    extern "C" fn in_child() {
        statics::fork::make_private();
        IS_FORKED.fetch_or(!Library::withdraw().is_null(), Relaxed);
    }
    // The loader may bind the constructors of several copies to this one function.
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        environment::prepare_mpi();
        let (before, in_parent) = (statics::fork::before_fork, statics::fork::in_parent);
        // Fork handlers nest. These come first, so that a child has static data of its own before
        // any handler of the program's writes to it.
        // SAFETY: the handlers make only system calls.
        unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) };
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
