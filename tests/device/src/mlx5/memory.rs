//! The memory that the model's NICs may touch, and what a request does to it.

use std::ptr::NonNull;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Release, SeqCst};

use farput::farput_core::{Region, Transfer};
use farput::gpu::mlx5::Keyed;

use super::request::{Place, Request, Verb, Violation, require};

/// The model's addresses are not the CPU's or the GPU's, so that mixing them up fails a test.
const SKEW: u64 = 1 << 60;
const FIRST_KEY: u32 = 0x8123_4500;

struct Registered {
    pe: usize,
    first: u64,
    len: u64,
    remote: bool,
    live: bool,
}

/// Each registration that there has been, in the order of their keys.
pub struct Memory {
    known: Vec<Registered>,
    skew: u64,
}

impl Default for Memory {
    fn default() -> Self {
        Self { known: Vec::new(), skew: SKEW }
    }
}

/// A request whose two sides were found to be registered.
pub struct Checked {
    pub request: Request,
    remote: NonNull<u8>,
    local: NonNull<u8>,
}

impl Memory {
    /// Makes the NICs name memory by the CPU's addresses, as verbs does.
    #[cfg(feature = "ibverbs")]
    pub fn use_real_addresses(&mut self) {
        self.skew = 0;
    }

    /// A key is valid either for this PE's own entries or for its peers', never for both.
    pub fn register(&mut self, pe: usize, region: &Region, remote: bool) -> Keyed {
        let host = region.host.map(|host| host.as_ptr().expose_provenance() as u64);
        let first = host.or(region.device).expect("a region has an address") + self.skew;
        self.known.push(Registered { pe, first, len: region.len as u64, remote, live: true });
        Keyed { address: first, key: FIRST_KEY + self.known.len() as u32 - 1 }
    }

    pub fn deregister(&mut self, key: u32) {
        self.known[(key - FIRST_KEY) as usize].live = false;
    }

    /// Gives none for a key that has been given back.
    fn find(
        &self,
        place: Place,
        len: usize,
        (pe, remote): (usize, bool),
    ) -> Result<Option<NonNull<u8>>, Violation> {
        let known = self.known.get(place.key.wrapping_sub(FIRST_KEY) as usize);
        let known = known.ok_or("a key is one that was given out")?;
        require((known.pe, known.remote) == (pe, remote), "a key is of the right PE and kind")?;
        let within = place.address.wrapping_sub(known.first);
        let fits = within <= known.len && len as u64 <= known.len - within;
        require(fits, "a request stays within its key's memory")?;
        let address = std::ptr::with_exposed_provenance_mut((place.address - self.skew) as usize);
        Ok(NonNull::new(address).filter(|_| known.live))
    }

    /// Gives none if either side has gone, so that the request gets no answer.
    pub fn check(
        &self,
        request: Request,
        from: usize,
        to: usize,
    ) -> Result<Option<Checked>, Violation> {
        let remote = match request.len {
            0 => Some(NonNull::dangling()),
            len => self.find(request.remote, len, (to, true))?,
        };
        let local = match request.local() {
            Some(place) => self.find(place, request.len, (from, false))?,
            None => Some(NonNull::dangling()),
        };
        Ok(remote.zip(local).map(|(remote, local)| Checked { request, remote, local }))
    }
}

impl Checked {
    /// # Safety
    ///
    /// Nothing has been deregistered since the check.
    pub unsafe fn execute(&self) {
        let Self { request: Request { verb, len, .. }, remote, local } = *self;
        // SAFETY: both sides are registered for `len` bytes, and an atomic's are aligned.
        unsafe {
            let word = || AtomicU64::from_ptr(remote.cast().as_ptr());
            let deliver = |old: u64| AtomicU64::from_ptr(local.cast().as_ptr()).store(old, Release);
            // Earlier writes are seen before this one.
            std::sync::atomic::fence(Release);
            match verb {
                _ if len == 0 => {}
                Verb::Inline(data)
                    if len <= 8 && len.is_power_of_two() && remote.addr().get() % len == 0 =>
                {
                    let value = u64::from_le_bytes(*data.first_chunk().expect("it has 28 bytes"));
                    Transfer::Store { value, len }.execute(remote);
                }
                Verb::Inline(data) => {
                    Transfer::Put { source: NonNull::from(&data).cast(), len }.execute(remote);
                }
                Verb::Write(_) => Transfer::Put { source: local, len }.execute(remote),
                Verb::Read(_) => Transfer::Get { destination: local, len }.execute(remote),
                Verb::FetchAdd { operand, .. } => deliver(word().fetch_add(operand, SeqCst)),
                Verb::CompareSwap { value, expected, .. } => {
                    let (Ok(old) | Err(old)) =
                        word().compare_exchange(expected, value, SeqCst, SeqCst);
                    deliver(old);
                }
            }
        }
    }
}
