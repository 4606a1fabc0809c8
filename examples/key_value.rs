//! A hash table spread over all PEs, whose lookups are one-sided reads: the PE that holds a key
//! takes no part, and over InfiniBand or RoCE neither does its CPU.
//!
//! ```text
//! farput run -n 4 target/release/examples/key_value [KEYS_PER_PE]
//! ```
//!
//! With no launcher, it runs as three threads.

use std::error::Error;
use std::process::ExitCode;
use std::time::Instant;

use farput::{Context, Job, Symmetric};

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

/// A bucket is four pairs of key and value, which one read fetches. Key 0 marks a free pair.
type Bucket = [u64; WORDS];
const WORDS: usize = 8;

/// How many lookups are in flight at once.
const WINDOW: usize = 256;

struct Table<'a> {
    context: Context<'a>,
    words: Symmetric<'a, u64>,
}

impl<'a> Table<'a> {
    /// All PEs call it together. The table will be about a quarter full.
    fn new(context: Context<'a>, keys_per_pe: usize) -> Result<Self> {
        Ok(Self { context, words: context.alloc_zeroed(keys_per_pe * WORDS)? })
    }

    /// The PE and the first word of the `probe`th bucket where `key` may be.
    fn place(&self, key: u64, probe: usize) -> (usize, usize) {
        let hash = (key.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as usize + probe;
        let pes = self.context.size();
        (hash % pes, hash / pes * WORDS % self.words.len())
    }

    /// Claims a pair with a compare-and-swap. Others can look the key up after the next barrier.
    fn insert(&self, key: u64, value: u64) -> Result<()> {
        for probe in 0..self.words.len() / WORDS * self.context.size() {
            let (pe, first) = self.place(key, probe);
            for word in (first..first + WORDS).step_by(2) {
                let holder = self.context.compare_swap(self.words.at(word), 0, key, pe)?;
                if holder == 0 || holder == key {
                    return Ok(self.context.p(self.words.at(word + 1), value, pe)?);
                }
            }
        }
        Err("the table is full".into())
    }

    /// Reads the buckets of all `keys` at once, and then the next bucket of those that found theirs full.
    fn look_up(&self, keys: &[u64]) -> Result<Vec<Option<u64>>> {
        let (mut values, mut open) = (vec![None; keys.len()], Vec::from_iter(0..keys.len()));
        let mut probe = 0;
        while !open.is_empty() {
            let mut buckets = vec![Bucket::default(); open.len()];
            self.context.batch(|batch| {
                open.iter().zip(&mut buckets).try_for_each(|(&nth, bucket)| {
                    let (pe, first) = self.place(keys[nth], probe);
                    batch.get(bucket, self.words.slice(first..first + WORDS)?, pe)
                })
            })?;
            let mut buckets = buckets.iter();
            open.retain(|&nth| {
                let mut pairs = buckets.next().expect("each open key has a bucket").chunks(2);
                let end = pairs.find(|pair| pair[0] == keys[nth] || pair[0] == 0);
                values[nth] = end.filter(|pair| pair[0] != 0).map(|pair| pair[1]);
                end.is_none()
            });
            probe += 1;
        }
        Ok(values)
    }
}

fn run(job: &Job, keys_per_pe: usize) -> Result<()> {
    let context = job.context();
    let table = Table::new(context, keys_per_pe)?;
    let stored = (keys_per_pe * context.size()) as u64;
    let value_of = |key: u64| (key <= stored).then(|| key.wrapping_mul(key));
    for key in (1..=stored).skip(context.pe()).step_by(context.size()) {
        table.insert(key, key.wrapping_mul(key))?;
    }
    context.barrier_all()?;

    // Every PE asks for every key, and for a tenth as many that nobody stored.
    let (keys, start) = (Vec::from_iter(1..=stored + stored / 10), Instant::now());
    for keys in keys.chunks(WINDOW) {
        for (&key, found) in keys.iter().zip(table.look_up(keys)?) {
            if found != value_of(key) {
                return Err(format!("key {key} gave {found:?}, not {:?}", value_of(key)).into());
            }
        }
    }
    let rate = keys.len() as f64 / start.elapsed().as_secs_f64();
    context.barrier_all()?;
    if context.pe() == 0 {
        let (pes, asked) = (context.size(), keys.len());
        let backend = job.backend().map(|backend| backend.to_string()).unwrap_or_default();
        println!("{pes} PEs over {backend} each looked up {asked} keys, of which {stored} exist");
        println!("all answers are right; PE 0 did {rate:.0} lookups a second");
    }
    Ok(())
}

fn start() -> Result<()> {
    let keys_per_pe = match std::env::args().nth(1).map(|text| text.trim().parse()) {
        None => 10_000,
        Some(Ok(count @ 1..=100_000_000)) => count,
        Some(_) => return Err("KEYS_PER_PE must be a number from 1 to 100000000".into()),
    };
    let job = Job::start()?;
    if job.context().size() > 1 {
        run(&job, keys_per_pe).inspect_err(|_| job.fail())?;
        return Ok(job.finish()?);
    }
    drop(job);
    farput::Builder::new().spawn(3, |job| run(job, keys_per_pe)).map(drop)
}

fn main() -> ExitCode {
    start().map(|()| ExitCode::SUCCESS).unwrap_or_else(|error| {
        eprintln!("key_value: {error}");
        ExitCode::FAILURE
    })
}
