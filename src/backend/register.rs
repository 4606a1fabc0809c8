//! Adding a backend from outside farput.

use std::sync::Mutex;

use super::list::{REGISTERED, find};
use super::{Backend, Plugin, Setting};
use crate::Result;
use crate::error::cannot_start;
use crate::liveness::lock;
use crate::settings::parse;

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
