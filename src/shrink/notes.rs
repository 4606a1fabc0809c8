//! Sending the agreement's notes, and the new job's id, over the old job's liveness links.

use std::sync::Arc;

use farput_core::{PeerState, Wait};
use farput_rendezvous::{Liveness, UniqueId};
use sha2::{Digest, Sha256};

use super::agreement::{Board, Note};

#[derive(Clone)]
pub struct Notes {
    liveness: Arc<Liveness>,
    /// The old job's secret.
    secret: [u8; 32],
}

impl Notes {
    pub fn new(liveness: Arc<Liveness>, secret: [u8; 32]) -> Self {
        Self { liveness, secret }
    }

    /// Replaces this PE's note. The new job's first member sends the id along with its first note.
    pub fn publish(&self, note: &Note, id: Option<UniqueId>) {
        let mut bytes = bytemuck::bytes_of(note).to_vec();
        bytes.extend(id.into_iter().flat_map(|id| self.mask(note, &id.to_bytes())));
        self.liveness.publish(&bytes);
    }

    /// Fails once a note has been lost, since a wait for it would never end.
    pub fn check_room(&self) -> farput_core::Result<()> {
        let rule = "this job has tried to shrink too often: start a new one with a `UniqueId`";
        farput_core::checks::require(!self.liveness.has_lost_notes(), rule)
    }

    /// The id that came with the latest note of `pe`.
    pub fn id(&self, pe: usize) -> Option<UniqueId> {
        let bytes = self.liveness.note(pe)?;
        let (note, id) = bytes.split_at_checked(size_of::<Note>())?;
        UniqueId::from_bytes(&self.mask(&bytemuck::pod_read_unaligned(note), id)).ok()
    }

    /// Hides or reveals an id. It admits anyone to the new job, and the links are not encrypted.
    /// A note names its attempt and its members, so no two ids get the same mask.
    fn mask(&self, note: &Note, id: &[u8]) -> Vec<u8> {
        let key = Sha256::new_with_prefix(b"farput shrink").chain_update(self.secret);
        let key = key.chain_update(bytemuck::bytes_of(note));
        let mask = (0..=u8::MAX).flat_map(|block| key.clone().chain_update([block]).finalize());
        id.iter().zip(mask).map(|(byte, mask)| byte ^ mask).collect()
    }
}

impl Board for Notes {
    fn note(&self, pe: usize) -> Option<Note> {
        Some(bytemuck::pod_read_unaligned(self.liveness.note(pe)?.get(..size_of::<Note>())?))
    }

    fn is_gone(&self, pe: usize) -> bool {
        self.liveness.peer(pe) != PeerState::Running || self.liveness.farewell(pe).is_some()
    }
}
