//! The standard's environment variables. Each may also begin with the deprecated `SMA_`.

use std::io::Write;

use farput::command::{may_share_mpi, show_size};

use super::call::Call;
use super::library::Library;
use super::statics;

const VARIABLES: [(&str, &str); 4] = [
    ("VERSION", "If set, print the library's version at start-up"),
    ("INFO", "If set, print this text at start-up"),
    ("SYMMETRIC_SIZE", "The size of each PE's heap, such as 512M; FARPUT_HEAP_SIZE wins over it"),
    ("DEBUG", "If set, each PE prints its backend and symmetric memory; FARPUT_LOG says more"),
];

fn read(name: &str) -> Option<String> {
    let value = |prefix| std::env::var_os(format!("{prefix}_{name}"));
    value("SHMEM").or_else(|| value("SMA")).map(|value| value.to_string_lossy().into_owned())
}

/// Makes a program's plain `MPI_Init` allow farput's own MPI calls beside it, if the job is to run
/// over MPI. That call comes before `shmem_init`, so this is done as the library is loaded.
pub(super) fn prepare_mpi() {
    if !may_share_mpi() {
        return;
    }
    let levels = [
        (c"OMPI_MPI_THREAD_LEVEL", c"3"),
        (c"MPIR_CVAR_DEFAULT_THREAD_LEVEL", c"MPI_THREAD_MULTIPLE"),
    ];
    // A library that `dlopen` brings among running threads must leave the environment alone.
    for (name, level) in levels.into_iter().filter(|_| statics::has_one_thread()) {
        // SAFETY: there is no other thread to read the environment.
        unsafe { libc::setenv(name.as_ptr(), level.as_ptr(), 0) };
    }
}

/// Prints what the variables ask for.
pub(super) fn report(call: Call, library: &Library) {
    let (context, heap) = (library.context(), &library.heap.addresses);
    let mut text = String::new();
    if read("VERSION").or_else(|| read("INFO")).is_some() {
        text += &format!("farput {}, OpenSHMEM 1.5\n", env!("CARGO_PKG_VERSION"));
    }
    if read("INFO").is_some() {
        for (name, meaning) in VARIABLES {
            let value = read(name).map_or("unset".into(), |value| format!("{value:?}"));
            text += &format!("  SHMEM_{name:<15} {meaning} (now {value})\n");
        }
        let size = show_size(heap.len());
        text += &format!("The heap has {size}. `farput info` lists farput's own settings.\n");
    }
    if context.pe() == 0 {
        let mut output = std::io::stdout();
        let _ = output.write_all(text.as_bytes()).and_then(|()| output.flush());
    }
    if read("DEBUG").is_some() {
        let backend = library.job.backend().expect("the builder was given no transport");
        let statics: Vec<_> = library.statics.iter().map(|area| &area.addresses).collect();
        let pes = context.size();
        call.say(format_args!(
            "{pes} PEs over {backend}, heap at {heap:x?}, static data at {statics:x?}"
        ));
    }
}
