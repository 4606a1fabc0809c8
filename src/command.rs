//! What the `farput` command needs of the library. None of it is promised to anyone else.

pub use crate::bootstrap::overseer::Overseer;
pub use crate::info::{Info, Limit, Setting};
pub use crate::settings::parse::{Parsed, cores, count, limit, show_size, size};
use crate::settings::{Environment, Overrides, Settings};

/// Checks the settings that the PEs of a new job would inherit, but for those in `replaced`.
/// Gives the names that look like settings and are none.
pub fn check_settings(replaced: &[&str]) -> crate::Result<Vec<String>> {
    let environment = Environment::of_process().without(replaced);
    Settings::resolve_in(&environment, &Overrides::default())?;
    Ok(environment.strangers().map(str::to_owned).collect())
}

/// Whether a launcher has started this process as a PE.
pub fn is_launched() -> crate::Result<bool> {
    let settings = Settings::resolve(&Overrides::default())?;
    Ok(crate::bootstrap::launcher::detect(&Environment::of_process(), &settings)?.is_some())
}

/// The InfiniBand or RoCE port that the environment selects, or why there is none.
#[cfg(feature = "ibverbs")]
pub fn verbs_port() -> crate::Result<farput_backend_ibverbs::Port> {
    crate::backend::verbs::port(&Settings::resolve(&Overrides::default())?)
}
