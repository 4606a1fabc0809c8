//! A NIC that moves nothing and completes at once, so that a benchmark measures only farput's own cost.

use std::mem::MaybeUninit;

use farput_core::Result;
use rdma_sys::{ibv_send_flags, ibv_send_wr, ibv_wc};

use super::{Keys, Memory, Nic, NicLimits, Path, Queues, zeroed};

#[derive(Default)]
pub(crate) struct NullNic {
    signalled: Vec<u64>,
}

impl Nic for NullNic {
    fn limits(&self) -> NicLimits {
        NicLimits { atomics: true, fetches: 16, queue_pairs: u64::MAX }
    }

    unsafe fn register(&self, _: Memory<'_>) -> Result<Keys> {
        Ok(Keys { local: 1, remote: 1, _registration: Box::new(()) })
    }

    fn create_queues(&self, _: usize) -> Result<Box<dyn Queues>> {
        Ok(Box::new(Self::default()))
    }
}

impl Queues for NullNic {
    fn create(&mut self, _: usize) -> Result<u32> {
        Ok(1)
    }

    fn connect(&mut self, _: usize, _: &Path) -> Result<()> {
        Ok(())
    }

    fn max_inline(&self) -> usize {
        64
    }

    unsafe fn post(&mut self, _: usize, mut chain: *mut ibv_send_wr) -> Result<()> {
        // SAFETY: the chain is well formed.
        while let Some(request) = unsafe { chain.as_ref() } {
            if request.send_flags & ibv_send_flags::IBV_SEND_SIGNALED.0 != 0 {
                self.signalled.push(request.wr_id);
            }
            chain = request.next;
        }
        Ok(())
    }

    fn poll(&mut self, completions: &mut [MaybeUninit<ibv_wc>]) -> Result<usize> {
        let count = self.signalled.len().min(completions.len());
        for (completion, wr_id) in completions.iter_mut().zip(self.signalled.drain(..count)) {
            // SAFETY: a plain structure, whose status 0 is success.
            completion.write(ibv_wc { wr_id, ..unsafe { zeroed() } });
        }
        Ok(count)
    }

    fn reset(&mut self, _: usize) {}
}
