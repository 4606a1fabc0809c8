//! A rank belongs to the first process that joins with it, for as long as that process lives.
//!
//! Its children inherit the launcher's variables, and must not join in its place. The process
//! therefore holds two abstract socket names, which need no change to the environment and vanish
//! with it: one that its descendants look for, and one that no second process can take.

use std::io;
use std::sync::Mutex;

use super::lineage::Process;
use crate::liveness::lock;
use crate::wire::{Key, Name, digest};
use crate::{Error, Result};

/// The states that a process shows by holding a [`mark`]: it has joined a job, or is going to.
const JOINED: &[u8] = b"joined";
const RESERVED: &[u8] = b"reserved";

/// The mark that this process holds until it joins. A forked child has a copy, but not the name.
static RESERVATION: Mutex<Option<([u8; 16], Name)>> = Mutex::new(None);

/// The socket name that `process` holds while it is in `state`, under launchers with these `signatures`.
fn mark(state: &[u8], signatures: &str, process: &Process) -> [u8; 16] {
    let (id, started) = (process.id.to_le_bytes(), process.started.to_le_bytes());
    digest(&[state, signatures.as_bytes(), &id, &started])
}

/// Shows this process's children that it means to join.
pub(super) fn reserve(signatures: &str, lineage: &[Process]) {
    let name = lineage.first().map(|process| mark(RESERVED, signatures, process));
    if let Some(held) = name.and_then(|name| Some((name, Name::hold(name).ok()?))) {
        *lock(&RESERVATION) = Some(held);
    }
}

/// The ancestor, if any, that has joined a job with just the variables that this process has.
///
/// One that has yet to join may have meant this process to join in its place, or to run alone.
/// Nothing shows which, so that is an error, unless this process is only a fork of it.
pub(super) fn joined_ancestor<'a>(
    signatures: &str,
    lineage: &'a [Process],
) -> Result<Option<&'a Process>> {
    let inherited = lock(&RESERVATION).as_ref().map(|(name, _)| *name);
    for ancestor in lineage.iter().skip(1) {
        if Name::is_held(mark(JOINED, signatures, ancestor)) {
            return Ok(Some(ancestor));
        }
        let reservation = mark(RESERVED, signatures, ancestor);
        if inherited != Some(reservation) && Name::is_held(reservation) {
            return Err(Error::Start(format!(
                "this process has inherited the rank of its parent {:?}, an OpenSHMEM program that \
                 has not called shmem_init yet: start it after that call, or set FARPUT_RANK=0 and \
                 FARPUT_SIZE=1 to run it alone; to let it take the rank, replace the parent by exec",
                ancestor.name
            )));
        }
    }
    Ok(None)
}

/// This process's own [`mark`], before it is held. There is none without a launcher's variables.
#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct Claim(Option<[u8; 16]>);

impl Claim {
    pub fn new(signatures: &str, lineage: &[Process]) -> Self {
        Self(lineage.first().map(|process| mark(JOINED, signatures, process)))
    }

    /// Takes `rank`. With the `job`'s key, no other process of that job can take it too.
    pub fn take(&self, rank: usize, job: Option<Key>) -> Result<()> {
        static HELD: Mutex<Vec<Name>> = Mutex::new(Vec::new());
        let hold = |name| match Name::hold(name) {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => Ok(None),
            held => held.map(Some).map_err(Error::os("open a local socket")),
        };
        let mut held = lock(&HELD);
        // Only this process can hold its own mark. If that is taken, an earlier job has taken the rank.
        let Some(mark) = self.0.map_or(Ok(None), hold)? else { return Ok(()) };
        if let Some(job) = job {
            let proof = job.prove(&[b"rank", &rank.to_le_bytes()]);
            held.push(hold(digest(&[&proof]))?.ok_or_else(|| taken(rank))?);
        }
        held.push(mark);
        *lock(&RESERVATION) = None;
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
