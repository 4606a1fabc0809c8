//! A model of mlx5 NICs, for PEs that are threads. One thread plays them all.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use farput::Builder;
use farput::farput_core::{Bootstrap, Region, Result, World};
use farput::gpu::mlx5::{Keyed, Pair, QueueSet, Registration};

use super::memory::Memory;
use super::queue::{Behaviour, Queue, Tally};
use crate::{Outcome, ensure};

#[derive(Default)]
pub struct State {
    pub behaviour: Behaviour,
    pub tally: Tally,
    pub memory: Memory,
    /// By number.
    pub queues: BTreeMap<u32, Queue>,
    pairs_made: u32,
}

#[derive(Clone)]
pub struct Model(Arc<Mutex<State>>);

impl Model {
    pub fn new(behaviour: Behaviour) -> Self {
        let model = Self(Arc::new(Mutex::new(State { behaviour, ..State::default() })));
        let (weak, mut idle) = (Arc::downgrade(&model.0), 0_u32);
        std::thread::spawn(move || {
            let step = |model: Self| (model.step(), model.state().queues.is_empty());
            while let Some((worked, is_unused)) = weak.upgrade().map(Self).map(step) {
                idle = if worked { 0 } else { idle.saturating_add(1) };
                if is_unused {
                    // A model is made long before its cases run.
                    std::thread::sleep(Duration::from_millis(1));
                } else if idle < 2000 {
                    std::thread::yield_now();
                } else {
                    std::thread::sleep(Duration::from_micros(50));
                }
            }
        });
        model
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().expect("the model does not panic")
    }

    /// Does a bounded amount of work, and says whether anything completed.
    pub fn step(&self) -> bool {
        let State { behaviour, tally, memory, queues, .. } = &mut *self.state();
        queues
            .values_mut()
            .fold(false, |worked, queue| queue.step(memory, behaviour, tally) | worked)
    }

    /// `builder`, on these NICs. Its transport's atomics must be the CPU's, or hold `mixed::ATOMICS`.
    pub fn serve(&self, builder: &Builder) -> Builder {
        let (model, contexts) = (self.clone(), self.state().behaviour.contexts);
        builder
            .clone()
            .mlx5(contexts)
            .mlx5_model(Arc::new(move |world, pes| model.connect(world, pes)))
    }

    /// Fails if an entry, a record or a doorbell has broken a rule.
    pub fn verdict(&self) -> Outcome {
        self.state().tally.violations.first().map_or(Ok(()), |first| Err(first.as_str().into()))
    }

    /// Fails too unless there have been entries of every kind.
    pub fn has_seen_all(&self) -> Outcome {
        let Tally { executed, fenced, .. } = self.state().tally;
        self.verdict().and(ensure(!executed.contains(&0) && fenced > 0, "all kinds were posted"))
    }

    fn register(&self, pe: usize, region: &Region, remote: bool) -> (Keyed, Registration) {
        let keyed = self.state().memory.register(pe, region, remote);
        (keyed, Box::new(Deregister(self.clone(), keyed.key)))
    }

    fn connect(&self, world: &World<'_>, pes: &mut dyn Bootstrap) -> Result<Arc<dyn QueueSet>> {
        let (pe, region) = (world.pe(), world.heap_and_reserve().region);
        let [(heap, local), (offered, remote)] =
            [false, true].map(|far| self.register(pe, &region, far));
        let mut offers = vec![[0_u64; 2]; world.size()];
        let offer = [offered.address, offered.key.into()];
        pes.all_gather(bytemuck::bytes_of(&offer), bytemuck::cast_slice_mut(&mut offers))?;
        let mut queue_set = ModelQueueSet {
            model: self.clone(),
            pe,
            pairs: Vec::new(),
            heap,
            _heap_keys: [local, remote],
        };
        for (to, [address, key]) in offers.into_iter().enumerate() {
            let mut state = self.state();
            state.pairs_made += 1;
            let (number, heap) = (0xa0_b0c0 + state.pairs_made, Keyed { address, key: key as u32 });
            let queue = Queue::new(pe, to, number, heap, &state.behaviour)?;
            queue_set.pairs.push(queue.pair);
            state.queues.insert(number, queue);
        }
        Ok(Arc::new(queue_set))
    }
}

struct Deregister(Model, u32);

impl Drop for Deregister {
    fn drop(&mut self) {
        self.0.state().memory.deregister(self.1);
    }
}

struct ModelQueueSet {
    model: Model,
    pe: usize,
    pairs: Vec<Pair>,
    heap: Keyed,
    _heap_keys: [Registration; 2],
}

// SAFETY: the queues last until the queue set is dropped, and the model checks every entry.
unsafe impl QueueSet for ModelQueueSet {
    fn pairs(&self) -> &[Pair] {
        &self.pairs
    }

    fn heap(&self) -> Keyed {
        self.heap
    }

    fn largest_transfer(&self) -> u32 {
        self.model.state().behaviour.largest
    }

    fn orders_writes(&self) -> bool {
        self.model.state().behaviour.ordered_writes
    }

    fn has_registers(&self) -> bool {
        false
    }

    unsafe fn register(&self, region: &Region) -> Result<(Keyed, Registration)> {
        Ok(self.model.register(self.pe, region, false))
    }

    fn abandon(&self, pe: usize) {
        let mut state = self.model.state();
        state.queues.get_mut(&self.pairs[pe].number).expect("the queue set has it").failed = true;
    }
}

impl Drop for ModelQueueSet {
    fn drop(&mut self) {
        let mut state = self.model.state();
        self.pairs.iter().for_each(|pair| drop(state.queues.remove(&pair.number)));
    }
}
