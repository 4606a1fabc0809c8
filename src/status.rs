//! What a job's PEs are waiting for, and where their time goes.
//!
//! [`Job::status`] gives what `farput status` shows, and [`of_process`] asks another process's job.
//! [`Job::profile`] gives this PE's part of what `FARPUT_PROFILE` prints. Both implement `serde`'s
//! `Serialize`.

use std::time::Duration;

use farput_status::KernelWait;
pub use farput_status::{
    CallRow, Finding, FindingKind, Group, KernelWatch, PathRow, PeStatus, Pes, Profile, ProxyKind,
    ProxyRow, State, Status, Symbol, Team, Variable, Wait, Waiter, of_process,
};

use crate::{Awaited, Job};

impl Job {
    /// Asks every PE what it is waiting for. The others make no call for this, and may be stuck.
    ///
    /// Any thread may call it, also while others of this PE wait. It usually takes a few
    /// milliseconds, and a PE that does not answer is given 2 s.
    ///
    /// ```
    /// let job = farput::Job::start()?;
    /// let status = job.status();
    /// assert_eq!(status.pes[0].state, farput::status::State::Running);
    /// println!("{status}");
    /// # Ok::<(), farput::Error>(())
    /// ```
    pub fn status(&self) -> Status {
        self.instance.reports.status()
    }

    /// This PE's counts so far, if it is [profiled](crate::Builder::profile).
    pub fn profile(&self) -> Option<Profile> {
        self.instance.reports.profile()
    }

    /// For a library whose kernels have waits of their own: until the result is dropped, reports
    /// include the PE that `awaited` says its `call` is waiting for, and for how long.
    ///
    /// `awaited` runs on a thread of farput's, and must make no call of the job or of a GPU's driver.
    pub fn watch_kernels(
        &self,
        call: &'static str,
        awaited: impl Fn() -> Option<(usize, Duration)> + Send + 'static,
    ) -> KernelWatch {
        let wait = move |(pe, waited)| {
            let awaited = Awaited::Collective { pe };
            KernelWait { call: Some(call), block_and_thread: None, awaited, until: None, waited }
        };
        self.instance.reports.watch_kernels(move || awaited().map(wait).into_iter().collect())
    }

    /// Has reports name variables outside the heap by what `symbols` says of their symmetric
    /// offsets. It is for OpenSHMEM's static data, so keys of active sets are named as `pSync`s.
    pub fn name_variables(&self, symbols: impl Fn(u64) -> Option<Symbol> + Send + Sync + 'static) {
        self.instance.reports.set_symbols(symbols);
    }
}
