//! What Open MPI needs beyond the standard.

use std::path::PathBuf;
use std::{env, fs};

use super::library::library_version;

/// Which one-sided components Open MPI may use.
const SETTING: &str = "OMPI_MCA_osc";

fn is_version_4_or_older() -> bool {
    let version = library_version();
    let major = version.strip_prefix("Open MPI v").and_then(|rest| rest.split('.').next());
    major.and_then(|major| major.parse::<u32>().ok()).is_some_and(|major| major <= 4)
}

/// Lets Open MPI 4 make windows over TCP. Call it before your own `MPI_Init_thread`.
///
/// Only the component `pt2pt` makes them, and Debian and Ubuntu switch it off. This switches it back
/// on, as the last choice, by setting `OMPI_MCA_osc`. It does nothing if that is set already, or
/// with another library.
///
/// # Safety
///
/// As for [`std::env::set_var`], and as for `MPI_Init_thread` itself, which also sets variables.
pub unsafe fn prepare() {
    if env::var_os(SETTING).is_some() || !is_version_4_or_older() {
        return;
    }
    let own = env::home_dir().map(|home| home.join(".openmpi/mca-params.conf"));
    let files = own.into_iter().chain([PathBuf::from("/etc/openmpi/openmpi-mca-params.conf")]);
    let configured = files.filter_map(|file| components(&fs::read_to_string(file).ok()?)).next();
    if let Some(list) = configured.as_deref().and_then(allowing_tcp) {
        // SAFETY: the caller's promise.
        unsafe { env::set_var(SETTING, list) };
    }
}

/// The value of `osc` in a parameter file.
fn components(file: &str) -> Option<String> {
    let mut settings = file.lines().rev().filter_map(|line| line.split_once('='));
    settings.find(|(name, _)| name.trim() == "osc").map(|(_, value)| value.trim().into())
}

/// Removes `pt2pt` from a list of excluded components, or returns `None` if it is not excluded.
fn allowing_tcp(list: &str) -> Option<String> {
    let excluded = list.strip_prefix('^')?.split(',').map(str::trim);
    let (needed, others): (Vec<_>, Vec<_>) = excluded.partition(|name| *name == "pt2pt");
    let rest = if others.is_empty() { String::new() } else { format!("^{}", others.join(",")) };
    (!needed.is_empty()).then_some(rest)
}

/// Whether the library's atomics can be used. Over shared memory, the component `rdma` crashes on a
/// compare-and-swap that a rank aims at itself, and a CPU atomic in its place would not be atomic
/// with respect to peers'.
pub(super) fn has_sound_atomics(window_name: &str, on_one_machine: bool) -> bool {
    !(on_one_machine && window_name.starts_with("rdma") && is_version_4_or_older())
}

/// Whether the window's component always waits in Open MPI's own progress engine. The component
/// `ucx` sometimes waits inside UCX.
pub(super) fn waits_in_its_progress_engine(window_name: &str) -> bool {
    ["pt2pt", "rdma"].iter().any(|component| window_name.starts_with(component))
}

/// Whether `MPI_Rput` and `MPI_Rget` can block. They make a UCX fence, which may be a flush.
pub(super) fn waits_to_start_a_request(window_name: &str) -> bool {
    window_name.starts_with("ucx") && is_version_4_or_older()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_exclusion_of_pt2pt_is_lifted() {
        let debian = "# osc = rdma\npml = ^ucx\nosc = ^ucx,pt2pt\nosc_base_verbose = 1\n";
        assert_eq!(components(debian).as_deref(), Some("^ucx,pt2pt"));
        assert_eq!(components("# osc = rdma\n"), None);
        assert_eq!(allowing_tcp("^ucx, pt2pt").as_deref(), Some("^ucx"));
        assert_eq!(allowing_tcp("^pt2pt").as_deref(), Some(""));
        assert_eq!(allowing_tcp("^ucx"), None);
        assert_eq!(allowing_tcp("ucx"), None);
    }
}
