//! Registrations that nest, for drivers whose own do not.

use std::collections::HashMap;
use std::ptr::NonNull;
use std::sync::Mutex;

use farput_core::Result;

/// How often each host range is registered, by its address.
#[derive(Debug, Default)]
pub(crate) struct Nesting(Mutex<HashMap<usize, usize>>);

impl Nesting {
    /// Counts a registration, and calls `register` if it is the first.
    pub(crate) fn enter(
        &self,
        host: NonNull<u8>,
        register: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let mut counts = crate::locked(&self.0);
        if !counts.contains_key(&host.addr().get()) {
            register()?;
        }
        *counts.entry(host.addr().get()).or_default() += 1;
        Ok(())
    }

    /// Undoes one, and calls `unregister` if it was the last.
    pub(crate) fn leave(&self, host: NonNull<u8>, unregister: impl FnOnce()) {
        let mut counts = crate::locked(&self.0);
        match counts.remove(&host.addr().get()) {
            None => {}
            Some(1) => unregister(),
            Some(count) => drop(counts.insert(host.addr().get(), count - 1)),
        }
    }
}
