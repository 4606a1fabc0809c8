//! A logger for programs that have none.

use std::io::Write;

use log::{Log, Metadata, Record};

use crate::settings::{Environment, Row, Settings};

struct Stderr;

impl Log for Stderr {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.target().starts_with("farput")
    }

    fn log(&self, record: &Record<'_>) {
        if self.enabled(record.metadata()) {
            // One write, so that the lines of several PEs do not mingle.
            let line =
                format!("farput[{}] {}: {}\n", std::process::id(), record.level(), record.args());
            let _ = std::io::stderr().write_all(line.as_bytes());
        }
    }

    fn flush(&self) {}
}

/// Sends farput's log to standard error, at the level in `FARPUT_LOG`.
///
/// farput logs through the `log` facade and prints nothing unless this is called. It does nothing
/// when `FARPUT_LOG` is unset or off, or when the program already has a logger.
///
/// ```
/// farput::log_to_stderr();
/// ```
pub fn log_to_stderr() {
    let mut settings = Settings::default();
    // A wrong value is reported when a job starts.
    let _ = Row::named("FARPUT_LOG").map(|row| row.read(&Environment::of_process(), &mut settings));
    if let Some(level) = settings.log
        && log::set_logger(&Stderr).is_ok()
    {
        log::set_max_level(level.to_level_filter());
    }
}
