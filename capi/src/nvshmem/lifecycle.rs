//! Initialisation in its two stages, finalisation, and an exit without that.

use std::ffi::{c_int, c_uint, c_void};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Once};

use farput::gpu::cuda::Cuda;
use farput::{HeapKind, Job, Loss, Result};
use farput_os::error::could_not;

use super::join::{self, Attributes};
use super::library::Library;
use super::modules::{self, FindState};
use super::stage::Stage;
use super::watcher::Watcher;
use super::{all_agree, environment, heap_choice, streams};
use crate::locked;
use crate::shared_job::SharedJob;
use crate::shmem::call::Call;
use crate::shmem::ending;

const JOB_NAME: &str = "nvshmem";

/// Held while the stage changes. It counts the initialisations that no finalisation has matched.
static DEPTH: Mutex<usize> = Mutex::new(0);
/// Whether the process that started the job is exiting with status 0.
static EXITS_WELL: AtomicBool = AtomicBool::new(false);
static WATCHER: Mutex<Option<Watcher>> = Mutex::new(None);

/// The library, for any call that needs more than the PEs' numbers. The first such call takes the
/// current GPU, and all PEs make it together.
pub(super) fn running(call: Call) -> Arc<Library> {
    if let Stage::Running(library) = Stage::require(call) {
        return library;
    }
    let _changing = locked(&DEPTH);
    set_up(call, Cuda::current())
}

/// Ends this process when `job` cannot go on.
fn watch(job: &Job) -> Result<()> {
    ending::watch(JOB_NAME, job).map_err(could_not("start a thread", Loss::Instance))
}

/// The second stage, unless it is over. The caller holds `DEPTH`.
fn set_up(call: Call, gpu: Option<usize>) -> Arc<Library> {
    let mut job = match Stage::require(call) {
        Stage::Met(job) => job,
        Stage::Running(library) => return library,
    };
    // CUDA's runtime uses GPU 0 until it is told otherwise.
    let gpu = (!environment::is_on_cpu(call)).then(|| gpu.unwrap_or(0));
    if let Some(Err(error)) = gpu.map(|gpu| job.choose_cuda(gpu)) {
        let is_late = matches!(error, farput::Error::Mismatch { .. });
        let advice = if is_late {
            ": the network needed it, so call cudaSetDevice before nvshmem_init"
        } else {
            ""
        };
        call.fail(format_args!("{error}{advice}"));
    }
    if let Some(on_device) = call.check(heap_choice::device_job(call, &job, gpu)) {
        call.check(watch(&on_device));
        call.check(std::mem::replace(&mut job, SharedJob::new(on_device)).finish_shared());
    }
    let cuda = gpu.map(|_| call.check(job.cuda()));
    let own = call.check(cuda.as_ref().map_or(Ok(Vec::new()), modules::open_listed));
    let library = Arc::new(call.check(Library::open(call, job, cuda, own.first())));
    modules::attach(call, &library, own);
    streams::prepare(&library);
    // No kernel sends to a PE whose own are not served yet.
    call.check(library.context().barrier_all());
    environment::report(call, &library.job);
    *locked(&WATCHER) = Some(call.check(Watcher::start(library.clone())));
    Stage::replace(Some(Stage::Running(library.clone())));
    library
}

/// `find_state` comes from the device library of the module that calls. That library calls without
/// it before a collective launch, which `needs_gpu`.
#[unsafe(no_mangle)]
unsafe extern "C" fn farputi_nvshmem_init(
    call: Call,
    flags: c_uint,
    attributes: Option<&Attributes>,
    find_state: Option<FindState>,
    needs_gpu: bool,
) {
    let mut depth = locked(&DEPTH);
    *depth += 1;
    find_state.inspect(|&find_state| modules::expect(call, find_state));
    let gpu = attributes.and_then(Attributes::gpu).or_else(Cuda::current);
    match Stage::get() {
        Some(Stage::Running(library)) => modules::attach_listed(call, &library),
        Some(Stage::Met(_)) if needs_gpu => drop(set_up(call, gpu)),
        Some(Stage::Met(_)) => {}
        None => {
            farput::log_to_stderr();
            let gpu = gpu.filter(|_| !environment::is_on(call, "BOOTSTRAP_TWO_STAGE"));
            let builder = environment::builder(call, HeapKind::Host);
            let builder = gpu.into_iter().fold(builder, |builder, gpu| builder.gpu(gpu));
            // SAFETY: the program vouches for its attributes.
            let job = SharedJob::new(
                call.check(unsafe { join::join(call, &builder, flags, attributes) }),
            );
            call.check(watch(&job));
            prepare_for_exit();
            let all_have_gpus = call.check(all_agree(job.context(), gpu.is_some()));
            Stage::replace(Some(Stage::Met(job)));
            if all_have_gpus {
                set_up(call, gpu);
            }
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn farputi_nvshmem_finalize(call: Call) {
    let mut depth = locked(&DEPTH);
    let is_last = *depth == 1;
    *depth = depth.saturating_sub(1);
    let Some(stage) = Stage::get().filter(|_| is_last) else { return };
    let job = stage.job().clone();
    if let Stage::Running(library) = &stage {
        call.check(job.gpu()).virtual_memory().inspect(|memory| memory.wait_for_kernels());
        call.check(library.quiet());
    }
    call.check(job.context().barrier_all());
    locked(&WATCHER).take();
    drop((stage, Stage::replace(None)));
    modules::forget_attachments();
    call.check(farput::command::check_program_mpi().and_then(|()| job.finish_shared()));
    ending::stop_watching(JOB_NAME);
}

fn prepare_for_exit() {
    unsafe extern "C" {
        /// Like `atexit`, but the handler learns the status.
        fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
    }
    extern "C" fn at_exit(status: c_int, process: *mut c_void) {
        // A forked child has neither the job nor its threads.
        if process.addr() == std::process::id() as usize {
            ending::give_way();
            EXITS_WELL.store(status == 0, Relaxed);
        }
    }
    static ONCE: Once = Once::new();
    let process = std::ptr::without_provenance_mut(std::process::id() as usize);
    // SAFETY: the handler does not unwind, and the library is never unloaded.
    ONCE.call_once(|| _ = unsafe { on_exit(at_exit, process) });
}

/// Runs after the program's destructors, which may still finalise. A PE that exits with status 0 has
/// finished, and with any other it has failed.
#[unsafe(no_mangle)]
extern "C" fn farputi_nvshmem_unload() {
    let Some(stage) = EXITS_WELL.load(Relaxed).then(Stage::get).flatten() else { return };
    locked(&WATCHER).take();
    if let Stage::Running(library) = &stage {
        Call::named(c"exit").check(library.quiet_kernels());
    }
    stage.job().leave();
    ending::stop_watching(JOB_NAME);
}

/// As `nvshmemx_init_status_t`.
#[unsafe(no_mangle)]
extern "C" fn farputi_nvshmem_status() -> c_int {
    Stage::get().map_or(0, |stage| if let Stage::Met(_) = stage { 1 } else { 2 })
}

#[unsafe(no_mangle)]
extern "C" fn farputi_nvshmem_global_exit(status: c_int) -> ! {
    ending::exit_at_once(status)
}

#[unsafe(no_mangle)]
extern "C" fn farputi_nvshmem_refuse(call: Call, instead: Call) -> ! {
    call.fail(format_args!("farput does not serve this call: {instead}"))
}
