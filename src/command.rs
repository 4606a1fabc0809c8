//! What a launcher, or a library that owns its whole process, needs beside the rest of the API.
//!
//! | For | See |
//! |---|---|
//! | Launchers such as `farput run` | [`check_settings`], [`Overseer`] |
//! | Reports such as `farput info` | [`Info`] |
//! | Libraries such as OpenSHMEM's, in which a failure ends the process | [`Ending`], [`Reprieve`], [`show_caller`], [`end_mpi`] |
//! | Bindings whose programs may call MPI themselves | [`builder_for_c`], [`check_program_mpi`] |
//! | Bindings whose waits should end on Ctrl-C | [`interrupt_when`] |

pub use farput_os::interrupt::{interrupt_when, is_interrupted};
use std::backtrace::Backtrace;
use std::io::Write;

pub use farput_rendezvous::launcher::outer_tags;
pub use farput_rendezvous::overseer::{Overseer, Reprieve};

use crate::Builder;
pub use crate::bootstrap::{check_program_mpi, may_share_mpi, reserve_rank};
pub use crate::ending::{End, Ending};
pub use crate::info::{BackendInfo, Info, Limit, Setting};
use crate::settings::parse::word;
pub use crate::settings::parse::{Parsed, cores, count, limit, show_size, size, switch};
use crate::settings::{Environment, Overrides, Row, Settings};

/// Checks the settings that the PEs of a new job would inherit, except those in `replaced`.
/// Returns the variables that look like settings but are not.
pub fn check_settings(replaced: &[&str]) -> crate::Result<Vec<String>> {
    // The PEs check the backend, since their program may register one that is unknown here.
    let environment = Environment::of_process().without(replaced).without(&["FARPUT_BACKEND"]);
    Settings::resolve_in(&environment, &Overrides::default())?;
    Ok(crate::settings::unknown_names(&environment).map(str::to_owned).collect())
}

/// The builder for a C program, which has no way to pause farput's MPI calls for its own.
pub fn builder_for_c() -> Builder {
    let mut builder = Builder::new();
    builder.is_for_c = true;
    builder
}

/// Whether a launcher has started this process as a PE.
pub fn is_launched() -> crate::Result<bool> {
    Ok(launched_rank()?.is_some())
}

/// The rank that a launcher has given this process, if one has.
pub fn launched_rank() -> crate::Result<Option<usize>> {
    let settings = Settings::resolve(&Overrides::default())?;
    let launch = farput_rendezvous::launcher::detect(&crate::bootstrap::config(&settings))?;
    Ok(launch.map(|launch| launch.rank))
}

/// For a library that is about to end the job because of a call of the program's, and has said why.
/// It prints a backtrace if `FARPUT_BACKTRACE` asks for one, and stops in a debugger if one is attached.
pub fn show_caller() {
    let mut settings = Settings::default();
    // A wrong value is reported when a job starts.
    let _ = Row::named("FARPUT_BACKTRACE")
        .map(|row| row.read(&Environment::of_process(), &mut settings));
    if settings.backtrace {
        // One write, so that the lines of several PEs do not mingle.
        let _ = std::io::stderr().write_all(Backtrace::force_capture().to_string().as_bytes());
    }
    farput_os::debugger::stop_if_attached();
}

/// Ends PMIx and MPI as `exit` would, if farput began them, for a process that will skip its exit handlers.
pub fn end_mpi() {
    farput_rendezvous::launcher::end_pmix_session();
    #[cfg(feature = "ro-mpi")]
    farput_backend_ro_mpi::finalise();
}

/// The InfiniBand or RoCE port that the environment selects, or why there is none.
#[cfg(feature = "ibverbs")]
pub fn verbs_port() -> crate::Result<farput_backend_ibverbs::Port> {
    crate::backend::verbs::port(&Settings::resolve(&Overrides::default())?)
}

/// Sets a setting from text, as the environment would, or the builder's `job_name` or `platform`.
/// The name may be typed loosely.
pub fn with_setting(builder: Builder, name: &str, text: &str) -> crate::Result<Builder> {
    Ok(match (word(name).trim_start_matches("farput"), word(text).as_str()) {
        ("jobname", _) => builder.job_name(text),
        ("platform", "cpu") => builder.platform(std::sync::Arc::new(farput_gpu::Cpu)),
        ("platform", "gpu" | "auto") => builder,
        ("platform", _) => {
            return Err(crate::error::bad_setting(
                name,
                text,
                "is no platform".into(),
                "gpu or cpu",
            ));
        }
        _ => builder.setting(name, text)?,
    })
}
