//! How farput behaves inside a process that belongs to another program.
//!
//! The library starts every thread with [`thread::spawn`] and opens every descriptor with
//! [`descriptor::open`], so that the program's signals, standard streams and exit work as they
//! would without it.

pub mod address_space;
mod claim;
pub mod clock;
pub mod debugger;
pub mod descriptor;
mod environment;
pub mod error;
mod executable;
pub mod interrupt;
mod last_thread;
mod loader;
pub mod machine;
pub mod sanitizer;
mod signals;
mod stuck;
pub mod thread;

pub use claim::Claim;
pub use environment::Environment;
pub use error::details;
pub use executable::Executable;
pub use loader::stay_loaded;

use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::sync::{Mutex, MutexGuard, PoisonError};

/// A lock and its value, both of which start afresh in a forked child. The thread that held the
/// parent's lock does not exist there, and would never release it.
#[derive(Debug, Default)]
pub struct PerProcess<T>(AtomicPtr<(u32, Mutex<T>)>);

impl<T: Default + Send> PerProcess<T> {
    /// One that holds the default value.
    pub const fn new() -> Self {
        Self(AtomicPtr::new(std::ptr::null_mut()))
    }

    /// Locks it, even if a holder has panicked.
    pub fn lock(&'static self) -> MutexGuard<'static, T> {
        let process = std::process::id();
        loop {
            let current = self.0.load(Acquire);
            // SAFETY: it is null or a box that is never freed.
            if let Some((_, value)) = unsafe { current.as_ref() }.filter(|own| own.0 == process) {
                return value.lock().unwrap_or_else(PoisonError::into_inner);
            }
            let fresh = Box::into_raw(Box::new((process, Mutex::default())));
            if self.0.compare_exchange(current, fresh, AcqRel, Acquire).is_err() {
                // SAFETY: no other thread has seen it.
                drop(unsafe { Box::from_raw(fresh) });
            }
        }
    }
}
