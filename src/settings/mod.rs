//! Settings: defaults, then the environment, then the builder.

mod choice;
mod nic;
pub(crate) mod parse;
mod table;
#[cfg(test)]
mod tests;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

pub use choice::{Backend, HeapKind, RingFormat, Spin};
pub(crate) use nic::NicSettings;
pub(crate) use table::{Row, TABLE};

use crate::{Error, Result};

/// A deadline meant for operations may be far too short for processes to start in.
const SHORTEST_INHERITED: Duration = Duration::from_secs(5);

/// Every setting's value. A new one needs a field here and a row in [`TABLE`], which gives its
/// meaning and its default.
#[derive(Clone, Debug, Default)]
pub(crate) struct Settings {
    pub backend: Option<Backend>,
    pub heap_size: usize,
    /// If not, a device heap grows where it can.
    pub is_heap_size_set: bool,
    pub heap: HeapKind,
    pub timeout: Option<Duration>,
    pub start_timeout: Duration,
    pub gpu: Option<usize>,
    pub proxy_threads: usize,
    pub proxy_cores: Vec<usize>,
    pub spin: Spin,
    pub ring_size: usize,
    pub ring_format: RingFormat,
    pub ring_memory: HeapKind,
    pub direct: bool,
    pub shared_memory: bool,
    pub topology: crate::Topology,
    pub nic: NicSettings,
    pub interface: Option<String>,
    pub root_address: Option<(String, Option<u16>)>,
    pub secret: Option<Secret>,
    pub log: Option<log::Level>,
    pub rank: Option<usize>,
    pub size: Option<usize>,
    pub job: Option<String>,
}

/// Text that is never shown.
#[derive(Clone)]
pub(crate) struct Secret(pub String);

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("(hidden)")
    }
}

/// What a builder has set. A setting that is here is not read from the environment.
#[derive(Clone, Default)]
pub(crate) struct Overrides(Vec<(&'static Row, Change)>);

type Change = Arc<dyn Fn(&mut Settings) -> Result<()> + Send + Sync>;

impl Overrides {
    /// Sets the setting `name`, as in `set("FARPUT_GPU", move |s| s.gpu = Some(gpu))`. The value
    /// must keep to the same limits as one from the environment.
    pub fn set(&mut self, name: &str, change: impl Fn(&mut Settings) + Send + Sync + 'static) {
        let row = Row::named(name).expect("a builder method names a row of the table");
        let checked = move |settings: &mut Settings| {
            change(settings);
            row.apply(row.name, &(row.show)(settings), &mut settings.clone())
        };
        self.0.push((row, Arc::new(checked)));
    }

    /// Sets the setting `name` from text, as the environment would.
    pub fn set_text(&mut self, name: &str, text: impl Into<String>) {
        let row = Row::named(name).expect("a builder method names a row of the table");
        let text = text.into();
        self.0.push((row, Arc::new(move |settings| row.apply(row.name, &text, settings))));
    }

    fn last(&self, row: &Row) -> Option<&Change> {
        self.0.iter().rev().find(|(set, _)| set.name == row.name).map(|(_, change)| change)
    }
}

impl fmt::Debug for Overrides {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.0.iter().map(|(row, _)| row.name)).finish()
    }
}

/// A copy of the environment's variables.
#[derive(Clone, Debug, Default)]
pub(crate) struct Environment(Vec<(String, String)>);

impl Environment {
    pub fn of_process() -> Self {
        let text = |os: std::ffi::OsString| os.to_string_lossy().into_owned();
        Self(std::env::vars_os().map(|(name, value)| (text(name), text(value))).collect())
    }

    #[cfg(test)]
    pub fn of(pairs: &[(&str, &str)]) -> Self {
        Self(pairs.iter().map(|&(name, value)| (name.into(), value.into())).collect())
    }

    pub fn without(mut self, names: &[&str]) -> Self {
        self.0.retain(|(name, _)| !names.contains(&name.as_str()));
        self
    }

    /// The value without surrounding space. An empty variable counts as unset.
    pub fn get(&self, name: &str) -> Option<&str> {
        let (_, value) = self.0.iter().find(|(known, _)| known == name)?;
        Some(value.trim()).filter(|value| !value.is_empty())
    }

    /// The variables that start like a setting and are none.
    pub fn strangers(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|(name, _)| name.as_str()).filter(|name| {
            parse::word(name).starts_with("farput") && TABLE.iter().all(|row| row.name != *name)
        })
    }
}

impl Settings {
    /// The defaults, changed by this process's environment and then by `overrides`.
    pub fn resolve(overrides: &Overrides) -> Result<Self> {
        Self::resolve_in(&Environment::of_process(), overrides)
    }

    /// The defaults alone.
    pub fn defaults() -> Self {
        let mut settings = Self::default();
        for row in TABLE {
            row.apply(row.name, row.default, &mut settings).expect("the defaults are well formed");
        }
        settings
    }

    pub fn resolve_in(environment: &Environment, overrides: &Overrides) -> Result<Self> {
        for name in environment.strangers() {
            check_spelling(name)?;
            log::warn!("{name:?} is not a setting, and is ignored: `farput info` lists them");
        }
        let mut settings = Self::defaults();
        for row in TABLE {
            match overrides.last(row) {
                Some(change) => change(&mut settings)?,
                None => row.read(environment, &mut settings)?,
            }
        }
        settings.is_heap_size_set = Row::named("FARPUT_HEAP_SIZE")
            .is_some_and(|row| overrides.last(row).is_some() || row.find_in(environment).is_some());
        settings.inherit_start_timeout(environment, overrides);
        Ok(settings)
    }

    /// Whoever sets `FARPUT_TIMEOUT` alone expects it to bound start-up too.
    pub fn inherit_start_timeout(&mut self, environment: &Environment, overrides: &Overrides) {
        let source = |name| {
            Row::named(name)
                .map(|row| (overrides.last(row).is_some(), row.find_in(environment).is_some()))
        };
        if source("FARPUT_START_TIMEOUT") == Some((false, false))
            && source("FARPUT_TIMEOUT") == Some((false, true))
            && let Some(timeout) = self.timeout
        {
            self.start_timeout = timeout.max(SHORTEST_INHERITED);
        }
    }
}

/// Refuses a name that is close to a setting's. Others, such as `FARPUT_HOME`, are the user's own.
pub(crate) fn check_spelling(name: &str) -> Result<()> {
    /// What people add to a name.
    const ENDINGS: &[&str] = &["ms", "sec", "secs", "seconds", "mb", "gb", "bytes", "level"];
    // A makefile's folder of headers, though only a slip away from FARPUT_NIC.
    if name == "FARPUT_INC" {
        return Ok(());
    }
    let typed = parse::word(name);
    let near = TABLE.iter().filter_map(|row| {
        let known = parse::word(row.name);
        let distance = strsim::osa_distance(&typed, &known);
        let letters = known.len() - "farput".len();
        let extends = typed.strip_prefix(&known).is_some_and(|rest| ENDINGS.contains(&rest));
        (extends || distance <= letters.div_ceil(4)).then_some((distance, row))
    });
    match near.min_by_key(|(distance, _)| *distance) {
        Some((_, row)) => {
            Err(Error::Misspelt { name: name.into(), meant: row.name, form: row.form })
        }
        None => Ok(()),
    }
}
