//! A hash table that is spread over all PEs, on atomics and locks.
//!
//! `cargo run --example hash_table` runs four threads as PEs. Under a launcher, each process is one.
//!
//! A key takes its slot with one compare-and-swap and never leaves it, so finding a key needs no
//! lock. Its record has several words, so a lock guards each update.

use std::error::Error;

use farput::{Context, CoreError, Job, Reduction, Slice, Symmetric};

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

/// What is kept for a key: how many samples it has had, their sum, and the largest.
type Record = [u64; 3];

/// Slot `i` of the table is slot `i / pes` of PE `i % pes`.
struct Table<'a> {
    pe: Context<'a>,
    /// 0 marks a free slot.
    keys: Symmetric<'a, u64>,
    records: Symmetric<'a, Record>,
    locks: Symmetric<'a, u64>,
}

impl<'a> Table<'a> {
    /// All PEs call it together.
    fn new(pe: Context<'a>, slots_per_pe: usize) -> Result<Self> {
        let (keys, records) = (pe.alloc_zeroed(slots_per_pe)?, pe.alloc_zeroed(slots_per_pe)?);
        Ok(Self { pe, keys, records, locks: pe.alloc_zeroed(8 * pe.size())? })
    }

    /// The PEs and slots where `key` may be, in the order of search.
    fn probes(&self, key: u64) -> impl Iterator<Item = (usize, usize)> {
        let (pes, slots) = (self.pe.size(), self.pe.size() * self.keys.len());
        let first = (key.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as usize % slots;
        (first..slots).chain(0..first).map(move |slot| (slot % pes, slot / pes))
    }

    /// Runs `action` on a slot's record while holding its lock. Unlocking completes its puts.
    fn locked<T>(
        &self,
        key: u64,
        slot: usize,
        action: impl FnOnce(Slice<'_, Record>) -> std::result::Result<T, CoreError>,
    ) -> Result<T> {
        let guard = self.pe.lock(self.locks.at(key as usize % self.locks.len()))?;
        let value = action(self.records.slice(slot..=slot)?)?;
        guard.unlock()?;
        Ok(value)
    }

    /// Adds a sample to the record of `key`, which is not 0.
    fn add(&self, key: u64, sample: u64) -> Result<()> {
        for (owner, slot) in self.probes(key) {
            if [0, key].contains(&self.pe.compare_swap(self.keys.at(slot), 0, key, owner)?) {
                return self.locked(key, slot, |record| {
                    let mut old = [Record::default()];
                    self.pe.get(&mut old, record, owner)?;
                    self.pe.put(record, &[with_sample(old[0], sample)], owner)
                });
            }
        }
        Err("the table is full".into())
    }

    fn get(&self, key: u64) -> Result<Option<Record>> {
        for (owner, slot) in self.probes(key) {
            match self.pe.fetch(self.keys.at(slot), owner)? {
                0 => break,
                found if found == key => {
                    let mut copy = [Record::default()];
                    self.locked(key, slot, |record| self.pe.get(&mut copy, record, owner))?;
                    return Ok(Some(copy[0]));
                }
                _ => {}
            }
        }
        Ok(None)
    }

    /// How many keys it holds. All PEs call it together, after a barrier.
    fn count(&self) -> Result<usize> {
        let (pe, mut keys) = (self.pe, vec![0; self.keys.len()]);
        let total = pe.alloc::<usize>(1)?;
        pe.read(&mut keys, &self.keys)?;
        pe.write(&total, &[keys.iter().filter(|&&key| key != 0).count()])?;
        pe.reduce(&pe.team_world(), &total, &total, Reduction::Sum)?;
        let count = pe.g(total.at(0), pe.pe())?;
        pe.free(total)?;
        Ok(count)
    }
}

fn with_sample([count, sum, largest]: Record, sample: u64) -> Record {
    [count + 1, sum + sample, largest.max(sample)]
}

/// Every PE adds a sample to each of `keys` keys, and then checks its share of the records.
fn fill_and_check(pe: Context<'_>, keys: u64) -> Result<usize> {
    let table = Table::new(pe, (2 * keys as usize).div_ceil(pe.size()))?;
    let sample = |pe: usize, key: u64| key * (pe as u64 + 3) % 101;
    (1..=keys).try_for_each(|key| table.add(key, sample(pe.pe(), key)))?;
    pe.barrier_all()?;

    for key in (1..=2 * keys).skip(pe.pe()).step_by(pe.size()) {
        let samples = (0..pe.size()).map(|pe| sample(pe, key));
        let expected = (key <= keys).then(|| samples.fold(Record::default(), with_sample));
        let found = table.get(key)?;
        if found != expected {
            return Err(format!("key {key} has {found:?}, not {expected:?}").into());
        }
    }
    table.count()
}

fn main() -> Result<()> {
    let run = |job: &Job| -> Result<()> {
        let (pe, keys) = (job.context(), fill_and_check(job.context(), 500)?);
        if pe.pe() == 0 {
            println!("{} PEs hold {keys} keys, and every record is right", pe.size());
        }
        Ok(())
    };
    let job = Job::start()?;
    if job.context().size() == 1 {
        return farput::Builder::new().spawn(4, run).map(drop);
    }
    run(&job)?;
    Ok(job.finish()?)
}

#[test]
fn it_is_right_on_networks_that_reorder() {
    use farput_conformance::Simulator;
    for seed in 0..5 {
        let simulator = Simulator::new(3).seed(seed);
        let others =
            [Simulator::EFA, Simulator::COMPARE_SWAP_ONLY].map(|c| simulator.capabilities(c));
        for simulator in others.into_iter().chain([simulator]) {
            assert_eq!(simulator.run(|node| fill_and_check(node.context(), 20)), Ok(vec![20; 3]));
        }
    }
}
