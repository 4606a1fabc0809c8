//! What the `farput` crate adds to the core: owned contexts, segments and proxy threads.

use std::alloc::{self, Layout};
use std::ptr::NonNull;

use farput::{Builder, Compare, ContextOptions, Error, Result, SignalOp};

fn builder() -> Builder {
    Builder::new().heap_size(1 << 20).timeout(std::time::Duration::from_secs(60))
}

#[test]
fn a_ring_context_delivers_what_the_default_one_does() -> Result<()> {
    builder()
        .spawn(3, |job| {
            let ring = job.new_ring_context(ContextOptions::default())?;
            for pe in [job.context(), ring.context()] {
                let (me, next) = (pe.pe() as u64, (pe.pe() + 1) % 3);
                let (data, words) = (pe.alloc_zeroed::<u64>(100)?, pe.alloc_zeroed::<u64>(2)?);
                pe.put_signal(&data, &[me; 100], words.at(0), SignalOp::Add, 1, next)?;
                pe.wait_until(words.at(0), Compare::Eq, 1)?;
                let mut seen = [9; 100];
                pe.read(&mut seen, &data)?;
                assert_eq!(seen, [(me + 2) % 3; 100]);
                assert!(pe.fetch_add(words.at(1), 1, 0)? < 3);
                pe.barrier_all()?;
                assert_eq!(pe.g(words.at(1), 0)?, 3);
            }
            Ok(())
        })
        .map(drop)
}

#[test]
fn the_callers_pages_are_shared_and_then_private_again() -> Result<()> {
    builder()
        .spawn(2, |job| {
            let (pe, layout) = (job.context(), Layout::from_size_align(1 << 16, 1 << 16).unwrap());
            let team = pe.team_world();
            // SAFETY: the pages are this test's, and are reached only through raw pointers.
            unsafe {
                let pages = NonNull::new(alloc::alloc_zeroed(layout)).unwrap();
                pages.write(10 + pe.pe() as u8);
                let unaligned = job.share_segment(&team, NonNull::slice_from_raw_parts(pages, 100));
                assert!(unaligned.unwrap_err().to_string().contains("whole pages"));
                let segment =
                    job.share_segment(&team, NonNull::slice_from_raw_parts(pages, 1 << 16))?;
                let theirs = pe.g(segment.as_slice::<u8>().at(0), 1 - pe.pe())?;
                pe.p(segment.as_slice::<u8>().at(1), theirs, 1 - pe.pe())?;
                segment.remove()?;
                assert_eq!(pages.cast::<[u8; 2]>().read(), [10 + pe.pe() as u8; 2]);
                alloc::dealloc(pages.as_ptr(), layout);
            }
            Ok(())
        })
        .map(drop)
}

#[test]
fn a_core_that_does_not_exist_is_refused_by_name() -> Result<()> {
    let job = builder().proxy_cores([1000]).start()?;
    let error = job.new_ring_context(ContextOptions::default()).unwrap_err();
    assert!(error.to_string().contains("core 1000 (FARPUT_PROXY_CORES)"), "{error}");
    Ok(())
}

#[test]
fn spawn_returns_the_cause_and_not_its_echo() {
    let outcome = builder().spawn(3, |job| {
        let pe = job.context();
        let array = pe.alloc::<u8>(1)?;
        if pe.pe() == 2 {
            pe.p(array.at(0), 1, 7)?;
        }
        pe.barrier_all()
    });
    assert!(matches!(outcome, Err(Error::BadPe { pe: 7, size: 3 })), "{outcome:?}");
}

#[test]
fn posting_from_kernels_is_refused_without_its_backend() {
    let error = builder().backend(farput::Backend::Ipc).mlx5(1).start().unwrap_err().to_string();
    assert!(error.contains("FARPUT_BACKEND=ibverbs, or FARPUT_MLX5=off"), "{error}");
}

/// Such a format would shift each put by the heap's address, and so into other symmetric memory.
#[test]
fn a_ring_context_refuses_a_format_that_was_made_for_kernels() -> Result<()> {
    let job = builder().start()?;
    let format = farput_backend_ro_mpi::format::ReverseOffload::for_device(1 << 35, 0, 4096);
    let error = job.new_ring_context_in(format, ContextOptions::default()).unwrap_err();
    assert!(error.to_string().contains("made for kernels"), "{error}");
    Ok(())
}
