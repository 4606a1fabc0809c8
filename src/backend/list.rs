//! The one list of backends: farput's own, and those that the program has registered.

use std::str::FromStr;
use std::sync::Mutex;

use super::erased::AnyPlugin;
use super::{Backend, Plan, Setting};
use crate::error::bad_setting;
use crate::liveness::lock;
use crate::settings::parse::{self, Parsed};
use crate::{Error, Result};

pub(super) static REGISTERED: Mutex<Vec<&'static dyn AnyPlugin>> = Mutex::new(Vec::new());

impl Backend {
    /// Its implementation, if this program has one.
    pub(super) fn plugin(self) -> Option<&'static dyn AnyPlugin> {
        match self {
            Self::Ipc if cfg!(feature = "ipc") => Some(&super::ipc::IpcPlugin),
            #[cfg(feature = "ibverbs")]
            Self::Ibverbs => Some(&super::verbs::VerbsPlugin),
            #[cfg(feature = "libfabric")]
            Self::Libfabric => Some(&super::libfabric::LibfabricPlugin),
            #[cfg(feature = "ro-mpi")]
            Self::RoMpi => Some(&super::mpi::MpiPlugin),
            #[cfg(feature = "tcp")]
            Self::Tcp => Some(&super::tcp::TcpPlugin),
            Self::Registered(name) => lock(&REGISTERED).iter().copied().find(|p| p.name() == name),
            _ => None,
        }
    }

    /// Every backend, in the order in which a job tries them. Registered ones follow `ipc`, since a
    /// program that brings its own network prefers it to farput's.
    pub(crate) fn list() -> Vec<Self> {
        let mut list = Self::ALL.to_vec();
        list.splice(1..1, lock(&REGISTERED).iter().map(|plugin| Self::Registered(plugin.name())));
        list
    }

    /// Whether this program has it.
    pub fn is_compiled_in(self) -> bool {
        self.plugin().is_some()
    }

    /// Whether it can serve the job from this PE, or else why not.
    pub(crate) fn fits(self, plan: &Plan<'_>) -> Result<(), String> {
        match (self.plugin(), self) {
            (Some(plugin), _) => plugin.fits(plan),
            (None, Self::Registered(_)) => Err("not registered: call backend::register".into()),
            (None, _) => Err(format!("not compiled in: build with the feature \"{self}\"")),
        }
    }

    /// Its lines in `farput info`.
    pub(crate) fn describe(self, plan: &Plan<'_>) -> Vec<(String, String)> {
        self.plugin().map_or_else(Vec::new, |plugin| plugin.describe(plan))
    }

    pub(crate) fn parse(text: &str) -> Parsed<Self> {
        let typed = parse::word(text);
        let list = Self::list();
        find(&typed, &list).ok_or_else(|| {
            let registered = list.iter().filter(|backend| !Self::ALL.contains(backend));
            match registered.map(|backend| backend.name()).collect::<Vec<_>>().join(", ") {
                names if names.is_empty() => "is not a backend".into(),
                names => format!("is not a backend of farput's, nor of this program's ({names})"),
            }
        })
    }
}

/// The backend that `word` names, by its own name or by one that people commonly use for it.
pub(super) fn find(word: &str, list: &[Backend]) -> Option<Backend> {
    match word {
        "mpi" => Some(Backend::RoMpi),
        "verbs" => Some(Backend::Ibverbs),
        "ofi" => Some(Backend::Libfabric),
        _ => list.iter().copied().find(|backend| parse::word(backend.name()) == word),
    }
}

/// The backends' own settings.
pub(crate) fn settings() -> impl Iterator<Item = &'static Setting> {
    Backend::list().into_iter().filter_map(Backend::plugin).flat_map(AnyPlugin::settings)
}

impl FromStr for Backend {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::parse(text).map_err(|problem| {
            bad_setting("backend", text, problem, "ipc, ibverbs, libfabric, ro-mpi or tcp")
        })
    }
}

#[test]
fn each_built_in_plugin_has_the_name_of_its_place_in_the_list() {
    for backend in Backend::ALL {
        assert!(backend.plugin().is_none_or(|plugin| plugin.name() == backend.name()), "{backend}");
    }
}
