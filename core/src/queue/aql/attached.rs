//! A producer for a queue that an HSA runtime owns.

use core::ffi::c_void;
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::{Relaxed, Release};

use super::Packet;
use crate::Result;
use crate::error::require;

/// `hsa_queue_t`, whose `type` is `kind` here.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct HsaQueue {
    /// Whether it takes one producer or many.
    pub kind: u32,
    /// A mask of the kinds of dispatch that it takes.
    pub features: u32,
    /// Its packets.
    pub base_address: *mut c_void,
    /// The handle of the signal that takes each new packet's index.
    pub doorbell_signal: u64,
    /// How many packets it holds: a power of two.
    pub size: u32,
    /// Zero.
    pub reserved1: u32,
    /// Its number, unique in the process.
    pub id: u64,
}

impl HsaQueue {
    /// The `kind` of a queue that takes one producer, whose doorbell values only rise.
    pub const SINGLE_PRODUCER: u32 = 1;
}

/// The functions of an HSA runtime that reach a queue's indices and its doorbell.
#[derive(Clone, Copy, Debug)]
pub struct Runtime {
    /// `hsa_queue_load_read_index_scacquire`.
    pub load_read_index: unsafe extern "C" fn(*const HsaQueue) -> u64,
    /// `hsa_queue_load_write_index_relaxed`.
    pub load_write_index: unsafe extern "C" fn(*const HsaQueue) -> u64,
    /// `hsa_queue_cas_write_index_relaxed`.
    pub cas_write_index: unsafe extern "C" fn(*const HsaQueue, u64, u64) -> u64,
    /// `hsa_signal_store_screlease`.
    pub store_signal: unsafe extern "C" fn(u64, i64),
}

/// Orders this thread's earlier stores before its later ones, for a device. A queue in device memory
/// is mapped write-combining, where a release store may pass the stores before it.
#[inline(always)]
fn fence_device_stores() {
    cfg_if::cfg_if! {
        if #[cfg(all(target_arch = "x86_64", not(miri)))] {
            // SAFETY: it only orders stores.
            unsafe { core::arch::asm!("sfence", options(nostack, preserves_flags)) };
        } else if #[cfg(all(target_arch = "aarch64", not(miri)))] {
            // SAFETY: it only orders stores.
            unsafe { core::arch::asm!("dmb oshst", options(nostack, preserves_flags)) };
        } else {
            core::sync::atomic::fence(core::sync::atomic::Ordering::SeqCst);
        }
    }
}

/// Submits packets to an existing `hsa_queue_t`. With the feature `hip`, `farput::hsa::attach` makes
/// one for AMD's runtime. Not run on hardware.
#[derive(Debug)]
pub struct Attached<'q> {
    queue: &'q HsaQueue,
    runtime: Runtime,
}

// SAFETY: a queue's fields never change, and HSA's queue functions may be called from any thread.
unsafe impl Send for Attached<'_> {}

impl<'q> Attached<'q> {
    /// Attaches to `queue`.
    ///
    /// # Safety
    ///
    /// The queue is a live one of `runtime`. If it takes a single producer, it has no other.
    pub unsafe fn new(queue: &'q HsaQueue, runtime: Runtime) -> Result<Self> {
        require(queue.size.is_power_of_two(), "an HSA queue's size must be a power of two")?;
        let base = queue.base_address.addr();
        let aligned = base != 0 && base.is_multiple_of(size_of::<Packet>());
        require(aligned, "an HSA queue's packets must be aligned to 64 bytes")?;
        Ok(Self { queue, runtime })
    }

    /// Another producer for another thread, unless the queue takes only one.
    pub fn try_clone(&self) -> Result<Self> {
        let shared = self.queue.kind != HsaQueue::SINGLE_PRODUCER;
        require(shared, "an HSA queue of the type SINGLE takes one producer")?;
        Ok(Self { ..*self })
    }

    /// Writes a packet, rings the doorbell and returns the packet's id, or `None` if the queue is
    /// full.
    ///
    /// # Safety
    ///
    /// The queue's agent may do what the packet says: its addresses and signals are valid.
    pub unsafe fn submit(&mut self, packet: impl Into<Packet>) -> Result<Option<u64>> {
        let packet = packet.into();
        packet.check()?;
        let Some(id) = self.claim() else { return Ok(None) };
        let slots = self.queue.base_address.cast::<[AtomicU32; 16]>();
        // SAFETY: the slot lies within the queue's aligned array, and the claim makes it ours.
        let [header, words @ ..] = unsafe { &*slots.add((id as u32 % self.queue.size) as usize) };
        let [first, body @ ..]: [u32; 16] = bytemuck::cast(packet);
        words.iter().zip(body).for_each(|(word, value)| word.store(value, Relaxed));
        // Orders the body before the header, for the packet processor.
        fence_device_stores();
        header.store(first, Release);
        // SAFETY: the doorbell is this runtime's.
        unsafe { (self.runtime.store_signal)(self.queue.doorbell_signal, id as i64) };
        Ok(Some(id))
    }

    /// Takes the next id only if its slot is free, since an id cannot be given back.
    fn claim(&self) -> Option<u64> {
        let Self { queue, runtime } = *self;
        // SAFETY: the queue is a live one of this runtime.
        unsafe {
            let mut id = (runtime.load_write_index)(queue);
            // Signed, since a stale id may be behind the read index; the exchange then fails.
            while (id.wrapping_sub((runtime.load_read_index)(queue)) as i64) < queue.size.into() {
                match (runtime.cas_write_index)(queue, id, id.wrapping_add(1)) {
                    seen if seen == id => return Some(id),
                    seen => id = seen,
                }
            }
        }
        None
    }
}
