//! The one list of backends: farput's own, and those that the program has registered.

use std::fmt;
use std::str::FromStr;
use std::sync::Mutex;

use super::erased::AnyPlugin;
use super::{Plan, Plugin, Setting};
use crate::error::{bad_setting, cannot_start};
use crate::liveness::lock;
use crate::settings::parse::{self, Parsed};
use crate::{Error, Result};

/// What carries data between PEs.
///
/// ```
/// use farput::Backend;
///
/// assert_eq!("RO_MPI".parse::<Backend>()?, Backend::RoMpi);
/// assert_eq!(Backend::RoMpi.to_string(), "ro-mpi");
/// # Ok::<(), farput::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Backend {
    /// Shared mappings, on one machine.
    Ipc,
    /// InfiniBand or RoCE.
    Ibverbs,
    /// A provider of libfabric, such as EFA or Slingshot.
    Libfabric,
    /// MPI windows.
    RoMpi,
    /// TCP sockets.
    Tcp,
    /// One that [`register`] has added, by its name.
    Registered(&'static str),
}

static REGISTERED: Mutex<Vec<&'static dyn AnyPlugin>> = Mutex::new(Vec::new());

impl Backend {
    /// farput's own backends, compiled in or not, in the order in which a job tries them.
    pub const ALL: &[Self] = &[Self::Ipc, Self::Ibverbs, Self::Libfabric, Self::RoMpi, Self::Tcp];

    /// Its implementation, if this program has one.
    pub(super) fn plugin(self) -> Option<&'static dyn AnyPlugin> {
        match self {
            Self::Ipc if cfg!(feature = "ipc") => Some(&super::ipc::IpcPlugin),
            #[cfg(feature = "ibverbs")]
            Self::Ibverbs => Some(&super::verbs::VerbsPlugin),
            #[cfg(feature = "ro-mpi")]
            Self::RoMpi => Some(&super::mpi::MpiPlugin),
            #[cfg(feature = "tcp")]
            Self::Tcp => Some(&super::tcp::TcpPlugin),
            Self::Registered(name) => lock(&REGISTERED).iter().copied().find(|p| p.name() == name),
            _ => None,
        }
    }

    /// What `FARPUT_BACKEND` calls it. For one of farput's own, that is also its Cargo feature.
    pub fn name(self) -> &'static str {
        match self {
            Self::Ipc => "ipc",
            Self::Ibverbs => "ibverbs",
            Self::Libfabric => "libfabric",
            Self::RoMpi => "ro-mpi",
            Self::Tcp => "tcp",
            Self::Registered(name) => name,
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
fn find(word: &str, list: &[Backend]) -> Option<Backend> {
    match word {
        "mpi" => Some(Backend::RoMpi),
        "verbs" => Some(Backend::Ibverbs),
        "ofi" => Some(Backend::Libfabric),
        _ => list.iter().copied().find(|backend| parse::word(backend.name()) == word),
    }
}

/// Adds a backend to this process's list, so that `FARPUT_BACKEND` and
/// [`Builder::backend`](crate::Builder::backend) can name it. Call it before a job starts.
///
/// A job that names no backend tries it after `ipc`, and before farput's own networks.
///
/// It is an error if the name is malformed or taken, or if one of its settings has a name that is
/// taken or a default that fails its check.
pub fn register<P: Plugin>(plugin: &'static P) -> Result<Backend> {
    // Two threads must not both find a name free.
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let _turn = lock(&ONE_AT_A_TIME);
    let refuse = |why: &str| Err(cannot_start(format!("cannot register {:?}: {why}", P::NAME)));
    let in_name = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
    let word = parse::word(P::NAME);
    if word.is_empty() || P::NAME.len() > 32 || !P::NAME.chars().all(in_name) {
        return refuse("a backend's name is 1 to 32 lower-case letters, digits and hyphens");
    }
    if find(&word, &Backend::list()).is_some() || parse::is_auto(&word) {
        return refuse("FARPUT_BACKEND already has a meaning for that name");
    }
    for Setting { name, default, check, .. } in P::SETTINGS {
        if crate::settings::known().any(|(known, _)| known == *name) {
            return refuse(&format!("{name} is already a setting"));
        }
        if let Err(problem) = check(default) {
            return refuse(&format!("the default of {name}, {default:?}, {problem}"));
        }
    }
    lock(&REGISTERED).push(plugin);
    Ok(Backend::Registered(P::NAME))
}

/// The backends' own settings.
pub(crate) fn settings() -> impl Iterator<Item = &'static Setting> {
    Backend::list().into_iter().filter_map(Backend::plugin).flat_map(AnyPlugin::settings)
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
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
