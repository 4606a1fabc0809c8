//! The settings that start-up reads.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

/// The settings that start-up reads. Its messages call them by their environment variables.
#[derive(Clone, Default)]
pub struct Config {
    /// How long to wait for the other PEs (`FARPUT_START_TIMEOUT`).
    pub start_timeout: Duration,
    /// Asked at least every 100 ms while start-up waits. Once it says yes, the wait ends as if its
    /// time had run out.
    pub give_up: Option<Arc<dyn Fn() -> bool + Send + Sync>>,
    /// How long a wait polls before it starts to sleep, or `None` if it never does (`FARPUT_SPIN`).
    pub spin: Option<Duration>,
    /// The name or address of the interface to listen on (`FARPUT_INTERFACE`).
    pub interface: Option<String>,
    /// The host, and perhaps the port, where a job across machines meets (`FARPUT_ROOT_ADDRESS`).
    pub root_address: Option<(String, Option<u16>)>,
    /// What a PE on another machine must prove that it holds (`FARPUT_SECRET`).
    pub secret: Option<String>,
    /// This PE's rank, if the user gives it (`FARPUT_RANK`).
    pub rank: Option<usize>,
    /// The job's size, if the user gives it (`FARPUT_SIZE`).
    pub size: Option<usize>,
    /// The job's name, if the user or `farput run` gives one (`FARPUT_JOB`).
    pub job: Option<String>,
}

impl fmt::Debug for Config {
    /// Leaves out the secret.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Config");
        fields.field("rank", &self.rank).field("size", &self.size).finish_non_exhaustive()
    }
}
