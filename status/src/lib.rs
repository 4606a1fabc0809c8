//! How a job says what its PEs wait for, and where its time goes.
//!
//! Programs use this crate through `farput`. Start reading at [`Recorder`].
//!
//! | Step | Modules |
//! |---|---|
//! | The core tells a PE's recorder of its long waits and timeouts | `observe`, `recorder`, `timeouts` |
//! | `farput status` finds a process of the job, and connects to its socket | `client`, `socket`, `server` |
//! | That process asks every PE what it waits for | `survey`, `wait` |
//! | The answers are grouped and explained | `status`, `findings` |
//! | With `FARPUT_PROFILE`, a PE counts its calls, and the job prints a table as it ends | `profile` |

mod client;
mod findings;
mod observe;
mod pes;
mod profile;
mod recorder;
mod server;
mod socket;
mod status;
mod survey;
mod table;
#[cfg(test)]
mod tests;
mod timeouts;
mod wait;

pub use client::of_process;
pub use findings::{Finding, FindingKind};
pub use observe::WaitWatch;
pub use pes::Pes;
pub use profile::{CallRow, Metered, PathRow, Profile, ProxyKind, ProxyRow};
pub use recorder::{KernelWait, KernelWatch, Recorder, Symbol};
pub use server::Membership;
pub use status::{PeStatus, Status};
pub use wait::{Group, State, Team, Variable, Wait, Waiter};
