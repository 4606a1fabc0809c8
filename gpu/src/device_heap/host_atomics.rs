//! The host's atomics on device memory. Each runs as a kernel of one thread, since the CPU's
//! atomics would not be atomic with respect to the GPU's.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};

use farput_core::{Atomic, Result};

use crate::allocators::Owned;
use crate::{AtomicRequest, AtomicUnit, Pinned, Platform, locked};

/// How many atomics one PE has in flight, over all its contexts.
const SLOTS: usize = 256;

/// One PE's atomic unit and reply slots.
#[derive(Debug)]
pub(crate) struct HostAtomics {
    /// Dropped first, since it writes the replies.
    unit: Box<dyn AtomicUnit>,
    replies: Owned<Pinned>,
    free: Mutex<Vec<usize>>,
    stamps: AtomicU64,
}

impl HostAtomics {
    pub(crate) fn new(
        platform: &Arc<dyn Platform>,
        unit: Box<dyn AtomicUnit>,
    ) -> Result<Arc<Self>> {
        let replies = Owned::array::<[u64; 2]>(Pinned(platform.clone()), SLOTS)?;
        let free = Mutex::new((0..SLOTS).collect());
        Ok(Arc::new(Self { unit, replies, free, stamps: AtomicU64::new(1) }))
    }

    fn free(&self) -> MutexGuard<'_, Vec<usize>> {
        locked(&self.free)
    }

    /// Waits for all atomics, including abandoned ones.
    pub(crate) fn finish(&self) {
        self.unit.finish();
    }

    /// A reply slot for one atomic, unless all are taken.
    pub(crate) fn reserve(self: &Arc<Self>) -> Option<PendingAtomic> {
        let slot = self.free().pop()?;
        Some(PendingAtomic { owner: self.clone(), slot, stamp: self.stamps.fetch_add(1, Relaxed) })
    }
}

/// One atomic and its reply slot. It may be dropped early, because the slot's next atomic runs
/// after this one and waits for a different stamp.
#[derive(Debug)]
pub(crate) struct PendingAtomic {
    owner: Arc<HostAtomics>,
    slot: usize,
    stamp: u64,
}

impl PendingAtomic {
    /// Starts the atomic.
    ///
    /// # Safety
    ///
    /// The word is aligned device memory, which stays until [`HostAtomics::finish`] or its drop.
    pub(crate) unsafe fn start(&self, word: u64, atomic: Atomic) -> Result<()> {
        let reply = self.owner.replies.address() + 16 * self.slot as u64;
        // SAFETY: the caller vouches for the word, and the replies outlive the unit.
        unsafe { self.owner.unit.start(&AtomicRequest { word, atomic, reply, stamp: self.stamp }) }
    }

    /// The old value, once the atomic has been executed.
    pub(crate) fn answer(&self) -> Result<Option<u64>> {
        let replies = self.owner.replies.region.host.expect("it is pinned");
        // SAFETY: the slot is one of the region's, which is only accessed atomically.
        let [old, stamp] = unsafe { replies.cast::<[AtomicU64; 2]>().add(self.slot).as_ref() };
        if stamp.load(Acquire) == self.stamp {
            Ok(Some(old.load(Relaxed)))
        } else {
            self.owner.unit.check().map(|()| None)
        }
    }
}

impl Drop for PendingAtomic {
    fn drop(&mut self) {
        self.owner.free().push(self.slot);
    }
}

#[cfg(test)]
mod tests {
    use farput_core::{AtomicOp, Width};

    use super::*;
    use crate::{Buffer, Cpu};

    /// A GPU that has no room until the test makes some.
    #[derive(Clone, Debug, Default)]
    struct Full(Arc<Mutex<Vec<AtomicRequest>>>);

    impl AtomicUnit for Full {
        unsafe fn start(&self, request: &AtomicRequest) -> Result<()> {
            self.0.lock().unwrap().push(*request);
            Ok(())
        }

        fn check(&self) -> Result<()> {
            Ok(())
        }
    }

    #[test]
    fn a_late_answer_is_not_taken_for_the_next_one_in_its_slot() -> Result<()> {
        let (platform, gpu): (Arc<dyn Platform>, _) = (Arc::new(Cpu), Full::default());
        let word = Buffer::from_slice(&platform, &[5_u64])?;
        let atomics = HostAtomics::new(&platform, Box::new(gpu.clone()))?;
        let one = Atomic::new(AtomicOp::Add, Width::Bits64, 1);
        // SAFETY: the word outlives the unit.
        let start =
            |in_flight: &PendingAtomic| unsafe { in_flight.start(word.address(), one) }.unwrap();
        let add = || atomics.reserve().inspect(start);
        // SAFETY: the request is one of those above.
        let run_one = || unsafe { Cpu.start(&gpu.0.lock().unwrap().remove(0)) };
        drop(add());
        let flights: Vec<PendingAtomic> = std::iter::from_fn(add).collect();
        assert_eq!(flights.len(), SLOTS);
        run_one()?;
        assert_eq!(flights[0].answer(), Ok(None));
        run_one()?;
        assert_eq!([flights[0].answer()?, flights[1].answer()?], [Some(6), None]);
        Ok(())
    }
}
