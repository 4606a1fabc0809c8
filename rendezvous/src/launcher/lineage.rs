//! This process and its ancestors, as far as `/proc` shows them.

use farput_os::descriptor::read_to_string;

/// Ends the walk if process ids are reused meanwhile, which could make it go in a circle.
const MOST_ANCESTORS: usize = 256;

#[derive(Debug, Default)]
pub(super) struct Process {
    /// Its number in `/proc`.
    pub id: u32,
    /// When it started. This tells apart processes that have one number in different namespaces.
    pub started: u64,
    pub name: String,
    /// The variables that it was started with, each followed by a zero. Empty if they are hidden.
    pub environment: String,
}

impl Process {
    /// The value of a variable, read as [`Environment::get`](farput_os::Environment::get) would.
    pub fn get(&self, name: &str) -> Option<&str> {
        let mut variables = self.environment.split('\0');
        let value = variables.find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='))?;
        Some(value.trim()).filter(|value| !value.is_empty())
    }

    /// The process in this folder of `/proc`, and its parent's number.
    fn read(folder: &str) -> Option<(Self, String)> {
        let stat = read_to_string(format!("/proc/{folder}/stat")).ok()?;
        // The line begins "ID (NAME) STATE PARENT", and a name may hold parentheses.
        let (id, rest) = stat.split_once(" (")?;
        let (name, rest) = rest.rsplit_once(") ")?;
        let environment = read_to_string(format!("/proc/{folder}/environ")).unwrap_or_default();
        let (parent, started) = (rest.split(' ').nth(1)?, rest.split(' ').nth(19)?.parse().ok()?);
        Some((
            Self { id: id.parse().ok()?, started, name: name.into(), environment },
            parent.into(),
        ))
    }
}

/// This process, its parent, and so on.
pub(super) fn lineage() -> Vec<Process> {
    let chain = std::iter::successors(Process::read("self"), |(_, parent)| Process::read(parent));
    chain.take(MOST_ANCESTORS).map(|(process, _)| process).collect()
}
