//! The teams, contexts, objects and locks that the program has open.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::mem::ManuallyDrop;
use std::sync::Mutex;
use std::thread::ThreadId;

use farput::{Job, LockGuard, Owned, OwnedArray, OwnedContext, OwnedTeam};

use crate::Handle;
use crate::handle::{Handled, Handles, Kind};

pub(super) type TeamHandle = Handle<TeamState>;

pub(super) static TEAMS: Handles<TeamState> = Handles::new();

/// `shmem_team_config_t`. It is only remembered: a team can have any number of contexts.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(super) struct Config {
    num_contexts: c_int,
}

pub(super) struct TeamState {
    pub team: OwnedTeam,
    pub config: Config,
}

// SAFETY: no other type has this kind.
unsafe impl Handled for TeamState {
    const KIND: Kind = Kind::ShmemTeam;
}

impl TeamState {
    pub fn new(team: OwnedTeam) -> Self {
        Self { team, config: Config::default() }
    }
}

pub(super) type ContextHandle = Handle<TeamContext>;

pub(super) static CONTEXTS: Handles<TeamContext> = Handles::new();

pub(super) struct TeamContext {
    pub owned: Owned<OwnedContext<'static>, Job>,
    pub team: TeamHandle,
}

// SAFETY: no other type has this kind.
unsafe impl Handled for TeamContext {
    const KIND: Kind = Kind::ShmemContext;
}

pub(super) type Object = OwnedArray<u8>;

/// The live objects, by address.
pub(super) type Objects = Mutex<BTreeMap<usize, Object>>;

/// The locks that this PE holds, by address, and who took each. The guards borrow the global
/// library that holds them. They are never dropped, since the job's end releases no lock.
pub(super) type Held = Mutex<BTreeMap<usize, (ManuallyDrop<LockGuard<'static>>, ThreadId)>>;
