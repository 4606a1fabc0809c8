//! Counts primes on ordinary machines. The PEs take ranges from a counter on PE 0, which computes
//! like the others: over TCP, a thread of the library answers for it meanwhile.
//!
//! It needs no launcher and no MPI. On each of two machines, with RANK 0 on `first` and 1 on the other:
//!
//! ```text
//! export FARPUT_SECRET=... FARPUT_ROOT_ADDRESS=first FARPUT_JOB=primes FARPUT_SIZE=2
//! FARPUT_RANK=$RANK target/release/examples/work_queue [LIMIT]
//! ```

use anyhow::{Context as _, Result};
use farput::Job;

/// How many numbers a PE takes at once.
const RANGE: u64 = 10_000;

fn is_prime(number: u64) -> bool {
    number >= 2 && (2..=number.isqrt()).all(|divisor| !number.is_multiple_of(divisor))
}

fn main() -> Result<()> {
    let limit = std::env::args().nth(1).map_or(Ok(10_000_000), |text| text.trim().parse::<u32>());
    let limit = u64::from(limit.context("LIMIT must be a whole number below 2^32")?);

    let job = Job::start()?;
    let pe = job.context();
    let counters = pe.alloc_zeroed::<u64>(2)?;
    let (next, total) = (counters.at(0), counters.at(1));
    let mut ranges = 0;
    loop {
        let first = pe.fetch_add(next, RANGE, 0)?;
        if first >= limit {
            break;
        }
        let primes = (first..limit.min(first + RANGE)).filter(|&number| is_prime(number)).count();
        pe.add(total, primes as u64, 0)?;
        ranges += 1;
    }
    println!("PE {} searched {ranges} ranges", pe.pe());

    pe.barrier_all()?;
    if pe.pe() == 0 {
        let backend = job.backend().map(|backend| backend.to_string()).unwrap_or_default();
        let (pes, primes) = (pe.size(), pe.g(total, 0)?);
        println!("{pes} PEs over {backend} found {primes} primes below {limit}");
    }
    pe.free(counters)?;
    Ok(job.finish()?)
}
