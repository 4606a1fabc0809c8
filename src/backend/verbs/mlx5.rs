//! The verbs backend's queue pairs, in the form that kernels post to. Not run on a NIC.

use std::sync::Arc;

use farput_backend_ibverbs::{Verbs, mlx5};
use farput_core::{Bootstrap, Region, Result, World};
use farput_gpu::mlx5::{Keyed, Pair, QueueSet, Registration};

struct NicQueueSet {
    queue_set: mlx5::QueueSet,
    pairs: Vec<Pair>,
}

fn keyed((address, key): (u64, u32)) -> Keyed {
    Keyed { address, key }
}

/// All PEs call it together.
pub(crate) fn connect(
    verbs: &Verbs,
    world: &World<'_>,
    pes: &mut dyn Bootstrap,
) -> Result<Arc<dyn QueueSet>> {
    let queue_set = mlx5::QueueSet::connect(verbs, world.heap().start, pes)?;
    let pair = |(pe, queue): (usize, &mlx5::Mlx5Queue)| Pair {
        number: queue.number,
        entries: queue.entries.0,
        slots: queue.entries.1,
        completions: queue.completions.0,
        completion_slots: queue.completions.1,
        send_record: queue.send_record,
        completion_record: queue.completion_record,
        doorbell: queue.doorbell.0,
        doorbell_step: queue.doorbell.1,
        heap: keyed(queue_set.remote_heap(pe)),
    };
    Ok(Arc::new(NicQueueSet {
        pairs: queue_set.queues().iter().enumerate().map(pair).collect(),
        queue_set,
    }))
}

// SAFETY: the driver keeps the queues mapped while `queue_set` lives, and never posts to or polls them.
unsafe impl QueueSet for NicQueueSet {
    fn pairs(&self) -> &[Pair] {
        &self.pairs
    }

    fn heap(&self) -> Keyed {
        keyed(self.queue_set.local_heap())
    }

    /// The longest message of every mlx5 NIC.
    fn largest_transfer(&self) -> u32 {
        1 << 30
    }

    fn orders_writes(&self) -> bool {
        self.queue_set.orders_writes()
    }

    fn has_registers(&self) -> bool {
        true
    }

    unsafe fn register(&self, region: &Region) -> Result<(Keyed, Registration)> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.queue_set.register(region) }.map(|(memory, held)| (keyed(memory), held))
    }

    fn abandon(&self, pe: usize) {
        self.queue_set.abandon(pe);
    }
}
