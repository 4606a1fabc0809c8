//! Settings: defaults, then the environment, then the builder.

mod choice;
mod nic;
pub mod parse;
mod table;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

pub use choice::{HeapKind, RingFormat, Spin};
pub(crate) use nic::NicSettings;
pub(crate) use table::{Row, TABLE};

use crate::backend::{self, Setting};
use crate::error::bad_setting;
use crate::{Backend, Error, Result};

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
    /// The text of each backend's own [`Setting`] that has been given, by its name.
    pub of_backends: BTreeMap<&'static str, String>,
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
pub(crate) struct Overrides(Vec<(&'static str, Change)>);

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
        self.0.push((row.name, Arc::new(checked)));
    }

    /// Sets the setting `name` from text, as the environment would.
    pub fn set_text(&mut self, name: &str, text: impl Into<String>) {
        let text = text.into();
        if let Some(row) = Row::named(name) {
            self.0.push((row.name, Arc::new(move |settings| row.apply(row.name, &text, settings))));
        } else {
            let setting = backend::settings().find(|setting| setting.name == name);
            let setting = setting.expect("a builder method names a known setting");
            self.0.push((setting.name, Arc::new(move |settings| setting.apply(&text, settings))));
        }
    }

    fn last(&self, name: &str) -> Option<&Change> {
        self.0.iter().rev().find(|(set, _)| *set == name).map(|(_, change)| change)
    }
}

impl fmt::Debug for Overrides {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.0.iter().map(|(name, _)| name)).finish()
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
            parse::word(name).starts_with("farput") && known().all(|(known, _)| known != *name)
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
            match overrides.last(row.name) {
                Some(change) => change(&mut settings)?,
                None => row.read(environment, &mut settings)?,
            }
        }
        for setting in backend::settings() {
            match overrides.last(setting.name) {
                Some(change) => change(&mut settings)?,
                None => setting.read(environment, &mut settings)?,
            }
        }
        settings.is_heap_size_set = Row::named("FARPUT_HEAP_SIZE").is_some_and(|row| {
            overrides.last(row.name).is_some() || row.find_in(environment).is_some()
        });
        settings.inherit_start_timeout(environment, overrides);
        Ok(settings)
    }

    /// Whoever sets `FARPUT_TIMEOUT` alone expects it to bound start-up too.
    pub fn inherit_start_timeout(&mut self, environment: &Environment, overrides: &Overrides) {
        let source = |name| {
            Row::named(name)
                .map(|row| (overrides.last(row.name).is_some(), row.find_in(environment).is_some()))
        };
        if source("FARPUT_START_TIMEOUT") == Some((false, false))
            && source("FARPUT_TIMEOUT") == Some((false, true))
            && let Some(timeout) = self.timeout
        {
            self.start_timeout = timeout.max(SHORTEST_INHERITED);
        }
    }
}

impl Setting {
    /// Its text in `environment`, if it is there.
    pub(crate) fn find_in<'a>(&self, environment: &'a Environment) -> Option<&'a str> {
        environment.get(self.name).filter(|text| !parse::bare(text).is_empty())
    }

    pub(crate) fn read(&self, environment: &Environment, settings: &mut Settings) -> Result<()> {
        self.find_in(environment).map_or(Ok(()), |text| self.apply(text, settings))
    }

    fn apply(&self, text: &str, settings: &mut Settings) -> Result<()> {
        (self.check)(parse::bare(text))
            .map_err(|problem| bad_setting(self.name, text, problem, self.form))?;
        settings.of_backends.insert(self.name, parse::bare(text).into());
        Ok(())
    }
}

/// The name and form of every setting, the backends' own included.
pub(crate) fn known() -> impl Iterator<Item = (&'static str, &'static str)> {
    let of_backends = backend::settings().map(|setting| (setting.name, setting.form));
    TABLE.iter().map(|row| (row.name, row.form)).chain(of_backends)
}

/// The setting that `typed` means, in any case, with any separators, and with no need of a prefix.
pub(crate) fn name_typed_as(typed: &str) -> Result<&'static str> {
    let short = |name| parse::word(name).trim_start_matches("farput").to_owned();
    if let Some((name, _)) = known().find(|(name, _)| short(name) == short(typed)) {
        return Ok(name);
    }
    let form = "one of those that `farput info` lists";
    refuse_near_miss(typed, &format!("farput{}", short(typed)))?;
    Err(bad_setting("name", typed, "is not a setting".into(), form))
}

/// Refuses a name that is close to a setting's. Others, such as `FARPUT_HOME`, are the user's own.
pub(crate) fn check_spelling(name: &str) -> Result<()> {
    refuse_near_miss(name, name)
}

/// The error quotes `shown`, which is how the user wrote `name`.
fn refuse_near_miss(shown: &str, name: &str) -> Result<()> {
    /// What people add to a name.
    const ENDINGS: &[&str] = &["ms", "sec", "secs", "seconds", "mb", "gb", "bytes", "level"];
    // A makefile's folder of headers, though only a slip away from FARPUT_NIC.
    if name == "FARPUT_INC" {
        return Ok(());
    }
    let typed = parse::word(name);
    let near = known().filter_map(|(meant, form)| {
        let known = parse::word(meant);
        let distance = strsim::osa_distance(&typed, &known);
        let letters = known.trim_start_matches("farput").len();
        let extends = typed.strip_prefix(&known).is_some_and(|rest| ENDINGS.contains(&rest));
        (extends || distance <= letters.div_ceil(4)).then_some((distance, meant, form))
    });
    match near.min_by_key(|(distance, ..)| *distance) {
        Some((_, meant, form)) => {
            let text =
                format!("{shown:?} is not a setting: did you mean {meant}, which takes {form}?");
            Err(Error::Setting(farput_os::details(text, crate::Loss::Instance)))
        }
        None => Ok(()),
    }
}
