//! The host API in whole jobs: the conformance suite, and what only a real heap can show.

use std::alloc::Layout;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use farput::{Backend, Compare, ContextOptions, CoreError, Job, Result, SignalOp};
use farput_backend_ipc::SharedMemory;
use farput_conformance::Copying;
use farput_core::{Allocator, Capabilities, Transfer};
use farput_test_support::suite::{builder, conforms};

#[test]
fn ipc_conforms_from_the_host_and_through_the_ring() {
    for pes in [1, 2, 3, 5, 8] {
        builder().backend(Backend::Ipc).spawn(pes, |job| conforms(job, pes > 3)).unwrap();
    }
}

/// This transport has no atomics, so it needs the builder's progress thread.
#[test]
fn an_outside_transport_conforms_with_and_without_shared_memory_beside_it() {
    for shared_memory in [false, true] {
        let operations = Arc::new(AtomicUsize::new(0));
        let counted = operations.clone();
        let builder = builder().shared_memory(shared_memory).transport(move |_| {
            let (mut transport, counted) = (Copying::default(), counted.clone());
            transport.capabilities = Capabilities::MINIMAL;
            transport.inspect = Box::new(move |_| {
                counted.fetch_add(1, Relaxed);
                Ok(())
            });
            Ok(transport)
        });
        for report in builder.spawn(3, |job| conforms(job, true)).unwrap().concat() {
            assert_eq!(report.unmapped_peers, if shared_memory { 0 } else { 2 });
        }
        assert_eq!(operations.load(Relaxed) == 0, shared_memory);
    }
}

#[test]
fn an_operation_that_the_transport_refuses_is_an_error_by_either_route() -> Result<()> {
    let refusal = CoreError::Unsupported { what: "a test's atomic", remedy: "use a put" };
    let builder = builder().shared_memory(false).transport(move |_| {
        let mut transport = Copying::default();
        transport.inspect = Box::new(move |operation| match operation.transfer {
            Transfer::Atomic { .. } => Err(refusal),
            _ => Ok(()),
        });
        Ok(transport)
    });
    let program = |job: &Job| {
        let (pe, ring) = (job.context(), job.new_ring_context(ContextOptions::default())?);
        let (word, peer) = (pe.alloc_zeroed::<u64>(1)?, 1 - pe.pe());
        assert_eq!(pe.inc(word.at(0), peer), Err(refusal));
        assert_eq!(pe.fetch_inc(word.at(0), peer), Err(refusal));
        let queued = ring.context().inc(word.at(0), peer).and_then(|()| ring.context().quiet());
        assert!(matches!(queued, Err(CoreError::Unsupported { .. })), "{queued:?}");
        assert_eq!(pe.g(word.at(0), peer)?, 0);
        pe.barrier_all()
    };
    builder.spawn(2, program).map(drop)
}

#[test]
fn unallocated_heap_costs_no_memory() -> Result<()> {
    let program = |job: &Job| {
        let pe = job.context();
        let file = format!("/proc/self/fd/{}", pe.world().heap().region.descriptor.unwrap());
        let mebibytes = || std::fs::metadata(&file).unwrap().blocks() * 512 / (1 << 20);
        assert_eq!((pe.heap_usage().largest_free, mebibytes()), (100 << 30, 0));
        let array = pe.alloc::<u8>(4 << 20)?;
        pe.write(&array, &vec![1; 4 << 20])?;
        assert_eq!((pe.heap_usage().used, mebibytes()), (4 << 20, 4));
        Ok(())
    };
    builder().heap_size(100 << 30).spawn(2, program).map(drop)
}

#[test]
fn counters_pass_2_to_the_32() -> Result<()> {
    let program = |job: &Job| {
        let ring = job.new_ring_context(ContextOptions::default())?;
        for pe in [job.context(), ring.context()] {
            let (words, peer) = (pe.alloc::<u64>(2)?, 1 - pe.pe());
            pe.write(&words, &[u32::MAX.into(); 2])?;
            pe.barrier_all()?;
            assert_eq!(pe.fetch_add(words.at(0), 1 << 32, peer)?, (1 << 32) - 1);
            pe.put_signal(&words, &[], words.at(1), SignalOp::Add, 2, peer)?;
            assert_eq!(pe.wait_until(words.at(1), Compare::Gt, 1 << 32)?, (1 << 32) + 1);
            assert_eq!(pe.g(words.at(0), pe.pe())?, (1 << 33) - 1);
        }
        job.context().barrier_all()
    };
    builder().spawn(2, program).map(drop)
}

#[test]
fn later_segments_take_over_the_addresses_of_removed_ones() -> Result<()> {
    let program = |job: &Job| {
        let (pe, mut addresses) = (job.context(), std::collections::HashSet::new());
        let team = pe.team_world();
        for pages in 1..=100 {
            let segment = job.add_segment(&team, pages << 12)?;
            let words = segment.as_slice::<usize>();
            // A segment has two mappings: this PE's own part, and one range for all its peers.
            let peers = (0..pe.size()).filter(|&peer| peer != pe.pe());
            let peers = peers.map(|peer| pe.address(words, peer)).collect::<Result<Vec<_>>>()?;
            addresses.extend([pe.address(words, pe.pe())?, peers.into_iter().min().flatten()]);
            for peer in 0..pe.size() {
                assert_eq!(pe.swap(words.at(words.len() - 1 - pe.pe()), pages, peer)?, 0);
            }
            segment.remove()?;
        }
        // Each mapping moves once for each doubling of the length.
        assert!(addresses.len() <= 2 * 8, "{} mappings", addresses.len());
        Ok(())
    };
    builder().spawn(3, program).map(drop)
}

/// The segment is not committed and the source is untouched zeros, so only the put's target takes
/// real memory.
#[test]
#[ignore = "it needs 4 GiB of memory: scripts/checks/25-host runs it"]
fn offsets_and_lengths_pass_4_gib() -> Result<()> {
    const LEN: usize = (4 << 30) + 4099;
    let memory = SharedMemory::new();
    let program = |job: &Job| {
        let ring = job.new_ring_context(ContextOptions::default())?;
        let team = job.context().team_world();
        let region = memory.allocate(Layout::from_size_align(40 << 30, 64).unwrap());
        // SAFETY: `memory` outlives the job.
        let segment = unsafe { job.context().add_segment(&team, region) }?;
        let (bytes, words) = (segment.as_slice::<u8>(), segment.as_slice::<u64>());
        // It spans the edge between two windows of the offset space.
        let (target, marks) = (bytes.slice((30 << 30) + 1..)?, [0, 4098, 1 << 32, LEN - 1]);
        for (round, pe) in [(1, job.context()), (2, ring.context())] {
            if pe.pe() == 0 {
                let mut source = vec![0; LEN];
                marks.into_iter().for_each(|mark| source[mark] = round);
                pe.put(target, &source, 1)?;
                pe.add(words.at(words.len() - 1), 5, 1)?;
            }
            pe.barrier_all()?;
            for mark in marks {
                assert_eq!([pe.g(target.at(mark), 1)?, pe.g(target.at(mark + 1), 1)?], [round, 0]);
            }
            assert_eq!(pe.fetch(words.at(words.len() - 1), 1)?, 5 * u64::from(round));
            assert_eq!(pe.fetch(words.at((words.len() - 1) % (1 << 29)), 1)?, 0);
            pe.barrier_all()?;
        }
        job.context().remove_segment(segment)
    };
    // Touching that much memory can take minutes on a loaded machine.
    builder().timeout(None).spawn(2, program).map(drop)
}
