//! How the two ends of a new connection prove that they belong to the job.
//!
//! The listener sends a [`Challenge`], the caller a [`Hello`], and the listener its own proof. Each
//! proof is an HMAC over both ends' fresh nonces, so the key never travels and an overheard proof is
//! of no use. Each listener has a key of its own, so a caller also knows whom it has reached.

use std::io;
use std::ptr::NonNull;

use bytemuck::{Pod, Zeroable};
use hmac::{Hmac, Mac};
use sha2::Sha256;

use crate::stream::{Stream, piece};

/// The protocol's name and version.
pub const PROTOCOL: [u8; 8] = *b"farput/1";

pub type Nonce = [u8; 16];
pub type Proof = [u8; 32];

pub fn random() -> io::Result<Nonce> {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes)?;
    Ok(bytes)
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Challenge {
    pub protocol: [u8; 8],
    pub nonce: Nonce,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Hello {
    pub pe: [u8; 4],
    pub nonce: Nonce,
    pub proof: Proof,
}

/// What admits a caller to one listener.
#[derive(Clone)]
pub struct Key(Hmac<Sha256>);

impl Key {
    pub fn new(secret: &[u8; 32], listener: &Nonce) -> Self {
        let mac = Hmac::<Sha256>::new_from_slice(secret).expect("HMAC takes any length");
        Self(mac.chain_update(PROTOCOL).chain_update(listener))
    }

    fn over(&self, role: u8, challenge: &Nonce, hello: &Hello) -> Hmac<Sha256> {
        let parts: [&[u8]; 4] = [&[role], challenge, &hello.nonce, &hello.pe];
        parts.iter().fold(self.0.clone(), Mac::chain_update)
    }

    /// The caller's answer to a challenge.
    pub fn hello(&self, challenge: &Nonce, pe: usize) -> io::Result<Hello> {
        let hello = Hello { pe: (pe as u32).to_le_bytes(), nonce: random()?, proof: [0; 32] };
        Ok(Hello { proof: self.over(0, challenge, &hello).finalize().into_bytes().into(), ..hello })
    }

    /// The listener's own proof, if the caller's is right.
    pub fn welcome(&self, challenge: &Nonce, hello: &Hello) -> Option<Proof> {
        self.over(0, challenge, hello).verify_slice(&hello.proof).ok()?;
        Some(self.over(1, challenge, hello).finalize().into_bytes().into())
    }

    pub fn is_welcome(&self, challenge: &Nonce, hello: &Hello, proof: &Proof) -> bool {
        self.over(1, challenge, hello).verify_slice(proof).is_ok()
    }
}

/// Sends a message of the handshake. A new socket always has room for all of it.
pub fn send(stream: &mut impl Stream, message: &impl Pod) -> io::Result<()> {
    let bytes = bytemuck::bytes_of(message);
    // SAFETY: the piece is a slice.
    let sent = unsafe { stream.send(&[piece(bytes.as_ptr(), bytes.len())]) }?;
    if sent == bytes.len() { Ok(()) } else { Err(io::ErrorKind::WriteZero.into()) }
}

/// A message of the handshake that may have arrived only in part.
#[derive(Zeroable)]
pub struct Arriving<T> {
    message: T,
    received: usize,
}

impl<T: Pod> Arriving<T> {
    /// The message, once all of it has come. Nothing after it is read.
    pub fn receive(&mut self, stream: &mut impl Stream) -> io::Result<Option<T>> {
        while let rest @ [_, ..] = &mut bytemuck::bytes_of_mut(&mut self.message)[self.received..] {
            let len = rest.len();
            // SAFETY: the memory is a slice that is not empty.
            match unsafe { stream.receive(NonNull::from(rest).cast(), len) }? {
                0 => return Ok(None),
                received => self.received += received,
            }
        }
        Ok(Some(self.message))
    }
}
