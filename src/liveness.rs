//! Which peers have gone, and how to wait for those that have not.

use std::time::Duration;

pub(crate) use farput_rendezvous::{Liveness, Pause, lock};

use crate::Spin;

/// How long a wait polls before it starts to sleep, or `None` if it never does.
impl From<Spin> for Option<Duration> {
    fn from(spin: Spin) -> Self {
        match spin {
            Spin::For(time) => Some(time),
            Spin::Forever => None,
        }
    }
}
