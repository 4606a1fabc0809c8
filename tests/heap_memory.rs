//! How much memory a heap takes from the system, and when it gives that back.

use std::sync::Arc;
use std::time::{Duration, Instant};

use farput::{Backend, Builder, Context, Job, Result, Symmetric};

const MIB: usize = 1 << 20;

fn builder() -> Builder {
    Builder::new().backend(Backend::Ipc).heap_size(256 * MIB)
}

/// How many whole MiB of this PE's heap have memory.
fn held(job: &Job) -> usize {
    use std::os::unix::fs::MetadataExt;
    let file = job.context().world().heap().region.descriptor.unwrap();
    std::fs::metadata(format!("/proc/self/fd/{file}")).unwrap().blocks() as usize * 512 / MIB
}

fn touched(pe: Context<'_>, len: usize) -> Result<Symmetric<'_, u8>> {
    let array = pe.alloc(len)?;
    pe.write(&array, &vec![7; len])?;
    Ok(array)
}

/// Waits, with a limit that only a fault can reach, until the heap holds less than `mebibytes`.
fn await_return(job: &Job, mebibytes: usize) {
    let since = Instant::now();
    while held(job) >= mebibytes {
        assert!(since.elapsed() < Duration::from_secs(300), "freed memory was never returned");
        std::thread::sleep(Duration::from_millis(50));
    }
}

#[test]
fn only_touched_bytes_cost_memory_and_a_zeroed_array_is_zero_over_old_data() {
    let test = |job: &Job| {
        let pe = job.context();
        let (plain, zeroed) = (pe.alloc::<u8>(100 * MIB)?, pe.alloc_zeroed::<u8>(100 * MIB)?);
        assert_eq!(held(job), 0);
        let places = [0, 5 * MIB - 3, 9 * MIB + 1, 100 * MIB - 4];
        places.iter().try_for_each(|&at| pe.write(plain.slice(at..)?, &[7; 4]))?;
        pe.free(plain)?;
        let again = pe.alloc_zeroed::<u8>(100 * MIB)?;
        for at in places {
            let mut found = [1; 4];
            pe.read(&mut found, again.slice(at..)?)?;
            assert_eq!(found, [0; 4]);
        }
        assert!(again.offset() < zeroed.offset() && held(job) < 16);
        Ok(())
    };
    builder().spawn(2, |job| -> Result<()> { test(job) }).unwrap();
}

#[test]
fn a_large_freed_range_goes_back_and_its_neighbours_keep_their_bytes() {
    let test = |job: &Job| {
        let pe = job.context();
        let [before, large, after] = [100, 24 * MIB, 100].map(|len| touched(pe, len).unwrap());
        assert!(held(job) >= 24);
        pe.free(large)?;
        await_return(job, 5);
        for kept in [before, after] {
            let mut found = [0; 100];
            pe.read(&mut found, &kept)?;
            assert_eq!(found, [7; 100]);
        }
        Ok(())
    };
    builder().spawn(2, |job| -> Result<()> { test(job) }).unwrap();
}

/// An unpinned job beside it is the clock: by its second return, the first job's would be overdue.
#[test]
fn a_heap_that_a_peers_gpu_has_pinned_keeps_its_pages() {
    let test = |job: &Job| {
        let pe = job.context();
        let _device = (pe.pe() == 1).then(|| job.device()).transpose()?;
        pe.free(touched(pe, 24 * MIB)?)?;
        builder().spawn(1, |unpinned| -> Result<()> {
            for _ in 0..2 {
                unpinned.context().free(touched(unpinned.context(), 24 * MIB)?)?;
                await_return(unpinned, 5);
            }
            Ok(())
        })?;
        assert!(held(job) >= 24);
        Ok(())
    };
    let builder = builder().platform(Arc::new(farput::gpu::Cpu));
    builder.spawn(2, |job| -> Result<()> { test(job) }).unwrap();
}

#[test]
fn a_shrink_that_times_out_leaves_the_array_whole() {
    let has_timed_out = std::sync::Barrier::new(2);
    let test = |job: &Job| {
        let pe = job.context();
        let mut array = pe.alloc::<u8>(24 * MIB).unwrap();
        let outcome =
            (pe.pe() == 0).then(|| pe.within(Duration::from_millis(1)).resize(&mut array, 1));
        has_timed_out.wait();
        assert!(outcome.is_none_or(|it| matches!(it, Err(farput::Error::Timeout { .. }))));
        assert_eq!((array.len(), pe.heap_usage().used), (24 * MIB, 24 * MIB as u64));
        has_timed_out.wait();
        job.leave();
        Ok(())
    };
    builder().spawn(2, |job| -> Result<()> { test(job) }).unwrap();
}
