//! Heaps that grow, and the GPUs on which they cannot.

use std::sync::Arc;

use farput::gpu::{Link, Platform};
use farput::{Builder, CoreError, HeapKind, Job, Loss, Result, ThreadSeat};

use crate::{pes, platform};
use farput_test_support::altered::Altered;

const MIB: usize = 1 << 20;

/// A device heap whose size is not set.
fn unsized_on(platform: Arc<dyn Platform>) -> Builder {
    Builder::new().heap(HeapKind::Device).platform(platform)
}

/// Allocates far past the default size, and checks old and new memory on the next PE.
fn grow_and_check(job: &Job) -> Result<()> {
    let (pe, me) = (job.context(), job.context().pe());
    let (next, previous) = ((me + 1) % pe.size(), (me + pe.size() - 1) % pe.size());
    let first = pe.alloc::<usize>(1)?;
    pe.p(first.at(0), me, next)?;
    let addresses = || (0..pe.size()).map(|peer| Ok(job.device_address(&first, peer)?.unwrap()));
    let before = addresses().collect::<Result<Vec<u64>>>()?;
    assert!(before.windows(3).all(|three| three[1] - three[0] == three[2] - three[1]));

    let mut large = pe.alloc::<u8>(300 * MIB)?;
    // This piece lies across the end of the memory that the heap started with.
    let (piece, at) = (vec![me as u8 + 1; 2 * MIB], 31 * MIB);
    pe.put(large.slice(at..)?, &piece, next)?;
    let place = large.offset();
    pe.resize(&mut large, 400 * MIB)?;
    let last = pe.alloc_zeroed::<u64>(5 * MIB)?;
    let counter = last.at(last.len() - 1);
    pe.inc(counter, 0)?;
    pe.p(large.at(400 * MIB - 1), me as u8, next)?;
    pe.barrier_all()?;

    let mut got = vec![0; piece.len()];
    pe.get(&mut got, large.slice(at..)?, next)?;
    assert!(got == piece && large.offset() == place);
    assert_eq!(pe.g(large.at(400 * MIB - 1), me)?, previous as u8);
    assert_eq!((pe.g(first.at(0), me)?, pe.g(counter, 0)?), (previous, pe.size() as u64));
    assert_eq!(addresses().collect::<Result<Vec<u64>>>()?, before);
    pe.barrier_all()
}

#[test]
fn heaps_of_threads_grow_in_place_and_stay_evenly_spaced() -> Result<()> {
    unsized_on(platform()).spawn(3, grow_and_check).map(drop)
}

#[test]
fn heaps_of_processes_grow_in_place_and_stay_evenly_spaced() -> Result<()> {
    if !pes::is_pe() {
        pes::finish_all(pes::start_all(pes::by_hand(3)));
        return Ok(());
    }
    let job = unsized_on(platform()).start()?;
    grow_and_check(&job)?;
    job.finish()
}

#[test]
fn memory_that_was_never_allocated_is_refused_and_harms_nothing() -> Result<()> {
    let job = unsized_on(platform()).start()?;
    let (pe, word) = (job.context(), job.context().alloc::<u64>(1)?);
    // SAFETY: the heap is never removed.
    let beyond = unsafe { pe.slice_at::<u64>(word.offset() + 100 * MIB as u64, 1) }?;
    assert!(pe.g(beyond.at(0), 0).unwrap_err().to_string().contains("never been allocated"));
    pe.p(word.at(0), 7, 0)?;
    pe.quiet()?;
    assert_eq!(pe.g(word.at(0), 0)?, 7);
    Ok(())
}

#[test]
fn a_heap_whose_size_is_set_is_mapped_whole_and_does_not_grow() -> Result<()> {
    let job = unsized_on(platform()).heap_size(100 * MIB + 64).start()?;
    let pe = job.context();
    // SAFETY: the heap is never removed.
    let last = unsafe { pe.slice_at::<u64>(pe.world().heap().start + 100 * MIB as u64, 1) }?;
    assert_eq!(pe.g(last.at(0), 0)?, 0);
    assert!(matches!(pe.alloc::<u8>(101 * MIB), Err(CoreError::HeapFull { .. })));
    Ok(())
}

#[test]
fn a_gpu_that_runs_out_of_memory_fails_just_that_allocation_on_all() {
    let program = |seat: ThreadSeat| -> Result<()> {
        let mut gpu = Altered::new(&platform());
        gpu.free = if seat.rank() == 1 { 64 * MIB } else { usize::MAX };
        let job = unsized_on(Arc::new(gpu)).start_in_seat(seat)?;
        let pe = job.context();
        let mut kept = pe.alloc::<u8>(MIB)?;
        for error in
            [pe.alloc::<u8>(200 * MIB).unwrap_err(), pe.resize(&mut kept, 200 * MIB).unwrap_err()]
        {
            let cause = if pe.pe() == 1 { "free GPU memory" } else { "on PE 1" };
            assert!(error.to_string().contains(cause) && error.loss() == Loss::Call, "{error}");
        }
        assert_eq!(pe.heap_usage().used, MIB as u64);
        let smaller = pe.alloc::<u8>(60 * MIB)?;
        pe.p(smaller.at(59 * MIB), 7, 1 - pe.pe())?;
        pe.barrier_all()?;
        assert_eq!(pe.g(smaller.at(59 * MIB), pe.pe())?, 7);
        job.finish()
    };
    std::thread::scope(|scope| {
        for seat in ThreadSeat::group(2) {
            scope.spawn(move || program(seat).unwrap());
        }
    });
}

#[test]
fn gpus_that_are_hidden_from_each_other_share_heaps_of_the_default_size() -> Result<()> {
    let mut gpu = Altered::new(&platform());
    gpu.link = Link { is_visible: false, atomics: true };
    let program = |job: &Job| -> Result<u64> {
        pes::pass_round(job.context())?;
        Ok(job.context().heap_usage().size)
    };
    assert_eq!(unsized_on(Arc::new(gpu)).spawn(2, program)?, [256 << 20; 2]);
    Ok(())
}
