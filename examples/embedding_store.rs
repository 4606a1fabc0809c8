//! A table of embeddings that is spread over all PEs, and tokio tasks that look rows up and update
//! them. No task blocks its thread, and the PE that holds a row runs no code of the program for it.
//!
//! ```text
//! farput run -n 4 target/release/examples/embedding_store [STEPS]
//! ```
//!
//! With no launcher, it runs as three threads.

use std::sync::Arc;

use anyhow::{Context as _, Result, ensure};
use farput::{Job, OwnedArray, Reduction, Symmetric};
use tokio::task::JoinSet;

const ROWS_PER_PE: usize = 2000;
const TASKS: usize = 16;
const KEYS_PER_STEP: usize = 32;

/// The first number is the row's key, so that a lookup can be checked.
type Row = [f32; 8];
const GRADIENT: Row = [0.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0];

/// It borrows nothing, so that tasks can share it.
struct Store(OwnedArray<Row>);

impl Store {
    /// All PEs call it together.
    fn new(job: &Job) -> Result<Self> {
        let rows = job.own::<Symmetric<Row>>(|job| job.context().alloc(ROWS_PER_PE))?;
        let pe = job.context();
        for (index, row) in pe.local(rows.get())?.iter().enumerate() {
            row.store([(index * pe.size() + pe.pe()) as f32, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0]);
        }
        pe.barrier_all()?;
        Ok(Self(rows))
    }

    /// Looks up random rows and updates them, `steps` times.
    async fn train(&self, seed: usize, steps: usize) -> Result<()> {
        let (rows, pe) = (self.0.get(), self.0.owner().context());
        let (pes, mut random) = (pe.size(), fastrand::Rng::with_seed(seed as u64));
        for _ in 0..steps {
            let keys = [(); KEYS_PER_STEP].map(|()| random.usize(..pes * ROWS_PER_PE));
            let places = keys.map(|key| (key % pes, key / pes));
            let found =
                pe.nonblocking().gather(vec![Row::default(); keys.len()], rows, &places).await?;
            ensure!(found.iter().map(|row| row[0] as usize).eq(keys), "a lookup gave a wrong row");
            pe.nonblocking().scatter_add(rows, [GRADIENT; KEYS_PER_STEP], &places).await?;
        }
        Ok(())
    }

    /// How many updates the whole table has had. All PEs call it together.
    async fn updates(&self) -> Result<usize> {
        let (pe, world) = (self.0.owner().context(), self.0.owner().context().team_world());
        pe.nonblocking().barrier(&world).await?;
        let here: usize = pe.local(self.0.get())?.iter().map(|row| row.load()[7] as usize).sum();
        Ok(pe.nonblocking().reduce_value(&world, here, Reduction::Sum).await?)
    }
}

fn run(job: &Job, steps: usize) -> Result<()> {
    let (store, pe) = (Arc::new(Store::new(job)?), job.context());
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).build()?;
    let updates = runtime.block_on(async {
        let mut tasks = JoinSet::new();
        for seed in pe.pe() * TASKS..(pe.pe() + 1) * TASKS {
            let store = store.clone();
            tasks.spawn(async move { store.train(seed, steps).await });
        }
        while let Some(outcome) = tasks.join_next().await {
            outcome??;
        }
        store.updates().await
    })?;
    ensure!(updates == pe.size() * TASKS * steps * KEYS_PER_STEP, "updates were lost");
    if pe.pe() == 0 {
        let backend = job.backend().map(|backend| backend.to_string()).unwrap_or_default();
        println!("{} PEs over {backend} made {updates} lookups and updates: verified", pe.size());
    }
    Ok(())
}

fn main() -> Result<()> {
    let steps = std::env::args().nth(1).map_or(Ok(20), |text| text.trim().parse());
    let (steps, job) = (steps.context("STEPS must be a whole number")?, Job::start()?);
    if job.context().size() == 1 {
        return farput::Builder::new().spawn(3, |job| run(job, steps)).map(drop);
    }
    run(&job, steps).inspect_err(|_| job.fail())?;
    Ok(job.finish()?)
}
