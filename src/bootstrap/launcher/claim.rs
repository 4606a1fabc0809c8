//! A rank belongs to the first process that joins with it, for as long as that process lives.
//!
//! Its children inherit the launcher's variables, and must not join in its place. The process
//! therefore holds two abstract socket names, which need no change to the environment and vanish
//! with it: one that its descendants look for, and one that no second process can take.

use std::io;
use std::sync::Mutex;

use super::Launch;
use super::lineage::Process;
use crate::bootstrap::wire::{Name, digest};
use crate::liveness::lock;
use crate::settings::Settings;
use crate::{Error, Result};

/// The name held by a `process` that has joined under these launchers' `signatures`.
fn mark(signatures: &str, process: &Process) -> [u8; 16] {
    digest(&[
        b"joined",
        signatures.as_bytes(),
        &process.id.to_le_bytes(),
        &process.started.to_le_bytes(),
    ])
}

/// The ancestor, if any, that has joined a job with just the variables that this process has.
pub(super) fn joined_ancestor<'a>(signatures: &str, lineage: &'a [Process]) -> Option<&'a Process> {
    lineage.iter().skip(1).find(|ancestor| Name::is_held(mark(signatures, ancestor)))
}

/// This process's own [`mark`], before it is held. There is none without a launcher's variables.
#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct Claim(Option<[u8; 16]>);

impl Claim {
    pub fn new(signatures: &str, lineage: &[Process]) -> Self {
        Self(lineage.first().map(|process| mark(signatures, process)))
    }

    /// Takes the rank. Several processes may share one if their jobs have names of their own.
    pub fn take(&self, launch: &Launch, own_name: &str, settings: &Settings) -> Result<()> {
        static HELD: Mutex<Vec<Name>> = Mutex::new(Vec::new());
        let hold = |name| match Name::hold(name) {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => Ok(None),
            held => held.map(Some).map_err(Error::os("open a local socket")),
        };
        let mut held = lock(&HELD);
        // Only this process can hold its mark, so it has been here before.
        let Some(mark) = self.0.map_or(Ok(None), hold)? else { return Ok(()) };
        if launch.size > 1 && launch.is_identified(settings) && own_name.is_empty() {
            let proof = launch.key("", settings).prove(&[b"rank", &launch.rank.to_le_bytes()]);
            held.push(hold(digest(&[&proof]))?.ok_or_else(|| taken(launch.rank))?);
        }
        held.push(mark);
        Ok(())
    }
}

fn taken(rank: usize) -> Error {
    Error::Start(format!(
        "this job already has a PE {rank}. If this process has only inherited the variables of \
         that one, set FARPUT_RANK=0 and FARPUT_SIZE=1 to run it alone; otherwise give each PE its \
         own rank, and each job its own FARPUT_JOB"
    ))
}
