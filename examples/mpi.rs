//! An MPI program that adds farput for one job: sharing out work that takes uneven time.
//!
//! Rank 0 only collects. The other ranks form a sub-communicator, on which farput runs. They take
//! ranges of numbers from one shared counter, with no rank in charge of handing them out, and count
//! the primes in each. MPI then sums the counts as it always did.
//!
//! ```sh
//! cargo build --release --features ro-mpi --example mpi
//! mpirun -n 4 target/release/examples/mpi
//! ```

use std::error::Error;

use farput::{Backend, Builder, Job};
use mpi::Threading;
use mpi::collective::SystemOperation;
use mpi::topology::{Color, SimpleCommunicator};
use mpi::traits::*;

const LIMIT: u64 = 1_000_000;
const PRIMES_BELOW_LIMIT: u64 = 78_498;
const RANGE: u64 = 10_000;

fn is_prime(n: &u64) -> bool {
    *n >= 2 && (2..=n.isqrt()).all(|divisor| !n.is_multiple_of(divisor))
}

/// Takes ranges until none is left, and returns how many primes this PE found.
fn count_primes(job: &Job) -> farput::Result<u64> {
    let pe = job.context();
    let next = pe.alloc_zeroed::<u64>(1)?;
    let mut primes = 0;
    loop {
        let first = pe.fetch_add(next.at(0), RANGE, 0)?;
        if first >= LIMIT {
            pe.barrier_all()?;
            return Ok(primes);
        }
        primes += (first..first + RANGE).filter(is_prime).count() as u64;
    }
}

fn start_farput(workers: &SimpleCommunicator) -> farput::Result<Job> {
    let builder = Builder::new().backend(Backend::RoMpi).heap_size(1 << 20);
    // SAFETY: the communicator is live.
    unsafe { builder.start_with_communicator(mpi::ffi::RSMPI_Comm_c2f(workers.as_raw())) }
}

fn main() -> Result<(), Box<dyn Error>> {
    // SAFETY: the program has one thread.
    unsafe { farput::mpi::prepare() };
    let (universe, _) =
        mpi::initialize_with_threading(Threading::Serialized).ok_or("MPI is already running")?;
    let world = universe.world();
    let (rank, size) = (world.rank(), world.size());

    let works = rank > 0 || size == 1;
    let workers =
        world.split_by_color(if works { Color::with_value(0) } else { Color::undefined() });
    // Declared after the universe, so that the job ends before MPI does.
    let job = workers.as_ref().map(start_farput).transpose()?;
    let mine = job.as_ref().map_or(Ok(0), count_primes)?;

    let mut total = 0_u64;
    {
        // farput's progress thread calls MPI too, so it must pause while the program does.
        let _paused = farput::mpi::pause();
        world.all_reduce_into(&mine, &mut total, SystemOperation::sum());
    }
    if total != PRIMES_BELOW_LIMIT {
        return Err(format!("counted {total} primes, not {PRIMES_BELOW_LIMIT}").into());
    }
    if rank == 0 {
        println!(
            "{total} primes below {LIMIT}, counted by {} of {size} ranks: verified",
            1.max(size - 1)
        );
    }
    Ok(())
}
