//! Attaching a compiled module of NVSHMEM kernels to a PE. It needs the feature `attach`.
//!
//! `farput::nvshmem` takes these steps, and runs the proxy's thread:
//!
//! 1. [`Module::open`] checks the module, and [`agree`] checks that all PEs attach alike.
//! 2. [`SharedState::new`] allocates what kernels share with the host.
//! 3. [`Module::attach`] gives the module its [`Resources`], and
//!    [`Module::describe_team`] each team, whose row of the table comes from [`team_row`].
//! 4. A [`StoppingProxy`] drains the ring.

mod module;
mod proxy;
mod shared;
mod teams;

pub use module::{Module, Resources, TeamSync, Wait};
pub use proxy::StoppingProxy;
pub use shared::{Heaps, SharedState};
pub use teams::{agree, predefined_teams, team_row};
