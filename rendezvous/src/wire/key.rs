//! The key that a job's PEs share, and proofs of holding it.

use std::io;

use hmac::{Hmac, Mac};
use sha2::Sha256;

use super::frame::Proof;

pub fn random<const N: usize>() -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes)?;
    Ok(bytes)
}

/// A short name for `parts`, from which they cannot be recovered.
pub fn digest(parts: &[&[u8]]) -> [u8; 16] {
    let whole = Key::new(b"farput", false).prove(parts);
    std::array::from_fn(|at| whole[at])
}

#[derive(Clone)]
pub struct Key {
    mac: Hmac<Sha256>,
    /// Whether others cannot guess it. A key that they can admits only this user's processes.
    pub is_secret: bool,
}

impl Key {
    pub fn new(bytes: &[u8], is_secret: bool) -> Self {
        Self { mac: Hmac::new_from_slice(bytes).expect("HMAC takes any length"), is_secret }
    }

    /// A key for one `purpose`, whose proofs are good for no other.
    pub fn narrowed(&self, purpose: &[u8]) -> Self {
        Self::new(&self.prove(&[b"key", purpose]), self.is_secret)
    }

    pub fn prove(&self, parts: &[&[u8]]) -> Proof {
        self.over(parts).finalize().into_bytes().into()
    }

    /// Takes the same time wherever a wrong proof differs.
    pub fn accepts(&self, parts: &[&[u8]], proof: &Proof) -> bool {
        self.over(parts).verify_slice(proof).is_ok()
    }

    fn over(&self, parts: &[&[u8]]) -> Hmac<Sha256> {
        let mut mac = self.mac.clone();
        for part in parts {
            mac.update(&(part.len() as u32).to_le_bytes());
            mac.update(part);
        }
        mac
    }
}
