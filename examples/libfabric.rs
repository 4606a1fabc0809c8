//! Shows what libfabric's provider can do by itself, and uses it: each PE sends a block with a signal
//! to the next, and adds to a counter on PE 0. The program is the same on every provider, since farput
//! supplies whatever one lacks.
//!
//! ```text
//! cargo build -p farput -p farput-cli --features libfabric --example libfabric --bin farput
//! FI_PROVIDER=tcp target/debug/farput run -n 3 target/debug/examples/libfabric
//! FI_PROVIDER=efa mpirun -n 16 target/debug/examples/libfabric
//! ```

use farput::farput_core::AtomicOp;
use farput::{Backend, Builder, Compare, Result, SignalOp};

const WORDS: usize = 100_000;

fn main() -> Result<()> {
    // Without shared memory, even PEs on one machine go through the provider.
    let job = Builder::new().backend(Backend::Libfabric).shared_memory(false).start()?;
    let pe = job.context();
    let (me, size) = (pe.pe(), pe.size());

    let inbox = pe.alloc::<u64>(WORDS)?;
    let words = pe.alloc_zeroed::<u64>(2)?;
    let (arrived, checked) = (words.at(0), words.at(1));
    let block_of =
        |pe: usize| -> Vec<u64> { (0..WORDS).map(|at| (pe * WORDS + at) as u64).collect() };

    pe.put_signal(&inbox, &block_of(me), arrived, SignalOp::Set, 1, (me + 1) % size)?;
    pe.wait_until(arrived, Compare::Eq, 1)?;
    let mut received = vec![0; WORDS];
    pe.read(&mut received, &inbox)?;
    assert!(received == block_of((me + size - 1) % size), "the signal came before its data");
    pe.inc(checked, 0)?;
    pe.barrier_all()?;

    if me == 0 {
        let provider = pe.world().capabilities();
        let by = |has: bool| if has { "the provider" } else { "farput" };
        println!("writes are ordered by {}", by(provider.fences));
        println!("atomics are done by {}", by(provider.atomics64.contains(AtomicOp::CompareSwap)));
        println!("{} of {size} PEs verified their block", pe.fetch(checked, 0)?);
    }
    job.finish()
}
