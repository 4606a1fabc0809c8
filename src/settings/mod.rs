//! Settings: defaults, then the environment, then the builder.

mod choice;
mod nic;
pub mod parse;
mod table;
#[cfg(test)]
mod tests;
mod values;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

pub use choice::{HeapKind, RingFormat, Spin};
pub(crate) use farput_os::Environment;
pub(crate) use nic::NicSettings;
pub(crate) use table::{Row, TABLE};
pub(crate) use values::{Secret, Settings};

use crate::backend::{self, Setting};
use crate::error::bad_setting;
use crate::{Error, Result};

/// A deadline meant for operations may be far too short for processes to start in.
const SHORTEST_INHERITED: Duration = Duration::from_secs(5);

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

/// The variables that start like a setting and are none.
pub(crate) fn unknown_names(environment: &Environment) -> impl Iterator<Item = &str> {
    environment.names().filter(|name| {
        parse::word(name).starts_with("farput") && known().all(|(known, _)| known != *name)
    })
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
        for name in unknown_names(environment) {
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
