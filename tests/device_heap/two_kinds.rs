//! Host and device memory in one job, and how much host memory a device registers.

use std::ptr::NonNull;
use std::sync::Arc;

use farput::gpu::Buffer;
use farput::{Builder, CoreError, HeapKind, Job, Result, Symmetric};

use crate::{pes, platform};
use farput_test_support::altered::Altered;

const MIB: usize = 1 << 20;

fn use_both_kinds(job: &Job) -> Result<()> {
    let (pe, me, team) = (job.context(), job.context().pe(), job.context().team_world());
    let on_host = job.heap(HeapKind::Host)?.alloc_zeroed::<u64>(2)?;
    let mut on_device = job.heap(HeapKind::Device)?.alloc_zeroed::<u64>(2)?;
    assert!(pe.address(&on_host, me)?.is_some() && pe.address(&on_device, me)?.is_none());
    pe.write(&on_host, &[10 + me as u64, 0])?;
    pe.put_from(&on_device, &on_host, 1 - me)?;
    pe.barrier_all()?;
    pe.resize(&mut on_device, 5 * MIB)?;
    let segment = job.add_segment_in(HeapKind::Device, &team, MIB)?;
    for counter in [on_host.at(1), on_device.at(1), segment.as_slice().at(1)] {
        pe.inc(counter, 0)?;
        pe.barrier_all()?;
        assert_eq!(pe.g(counter, 0)?, 2);
    }
    assert_eq!(pe.g(on_device.at(0), me)?, 11 - me as u64);
    assert!(job.device_address(segment.as_slice::<u8>(), 1 - me)?.is_some());
    segment.remove()?;
    pe.free(on_device)?;
    let used = [HeapKind::Host, HeapKind::Device].map(|kind| job.heap(kind).unwrap().usage().used);
    assert_eq!(used, [64, 0]);
    pe.barrier_all()
}

#[test]
fn either_heap_can_be_the_second() -> Result<()> {
    for kind in [HeapKind::Host, HeapKind::Device] {
        Builder::new().heap(kind).platform(platform()).spawn(2, use_both_kinds)?;
    }
    Ok(())
}

#[test]
#[ignore = "it needs a GPU, whose IPC handles open a device segment: set TEST_ON_GPU=1"]
fn processes_have_both_kinds_too() -> Result<()> {
    if !pes::is_pe() {
        pes::finish_all(pes::start_all(pes::by_hand(2)));
        return Ok(());
    }
    let job = Builder::new().platform(platform()).start()?;
    use_both_kinds(&job)?;
    job.finish()
}

#[test]
fn members_that_add_different_kinds_of_segment_are_all_refused() -> Result<()> {
    let program = |job: &Job| -> Result<()> {
        let (pe, team) = (job.context(), job.context().team_world());
        let kind = [HeapKind::Host, HeapKind::Device][pe.pe()];
        let refusal = job.add_segment_in(kind, &team, MIB).unwrap_err();
        assert!(matches!(refusal, CoreError::Mismatch { .. }), "{refusal}");
        pes::pass_round(pe)
    };
    Builder::new().platform(platform()).spawn(2, program).map(drop)
}

#[test]
fn a_device_registers_only_the_heap_in_use_and_each_array_in_one_piece() -> Result<()> {
    let gpu = Arc::new(Altered::new(&platform()));
    let pieces = || gpu.registered.lock().unwrap().clone();
    let program = |job: &Job| -> Result<()> {
        let pe = job.context();
        let early = pe.alloc::<u8>(3 * MIB + 64)?;
        // Only one PE has a device, yet both must place their arrays alike.
        let device = (pe.pe() == 1).then(|| job.device()).transpose()?;
        pe.barrier_all()?;
        assert!(pieces().iter().map(|piece| piece.len()).sum::<usize>() <= 2 * 5 * MIB);
        let check = |array: &Symmetric<'_, u8>| -> Result<()> {
            pe.p(array.at(array.len() - 1), 7, 1 - pe.pe())?;
            pe.barrier_all()?;
            assert_eq!(pe.g(array.at(array.len() - 1), pe.pe())?, 7);
            let Some(device) = &device else { return Ok(()) };
            let (first, len) = (device.address(array)? as usize, array.len());
            assert!(pieces().iter().any(|piece| piece.start <= first && first + len <= piece.end));
            // A GPU's driver refuses this copy if it crosses from one piece into the next.
            let to = Buffer::<u8>::zeroed(&job.gpu()?, len)?;
            let from: NonNull<u8> = pe.address(array, 1)?.unwrap();
            // SAFETY: both are `len` bytes long.
            unsafe { job.gpu()?.upload(to.address(), from, len) }
        };
        let mut array = pe.alloc::<u8>(5 * MIB)?;
        check(&array)?;
        pe.resize(&mut array, 7 * MIB)?;
        check(&array)?;
        pe.free(early)?;
        check(&pe.alloc(6 * MIB)?)?;
        pe.barrier_all()
    };
    Builder::new().heap_size(1 << 30).platform(gpu.clone()).spawn(2, program)?;
    assert_eq!(pieces(), []);
    Ok(())
}

#[test]
fn an_array_that_fits_in_no_one_piece_still_gets_the_whole_heap() -> Result<()> {
    let job = Builder::new().heap_size(4 * MIB).platform(platform()).start()?;
    let (device, all) = (job.device()?, job.context().alloc::<u8>(4 * MIB)?);
    assert_eq!(
        device.address(all.slice(4 * MIB - 1..)?)? - device.address(&all)?,
        4 * MIB as u64 - 1
    );
    Ok(())
}

#[test]
fn keeping_arrays_in_one_piece_wastes_next_to_nothing() -> Result<()> {
    for len in [MIB + 64, 600_000, 40_000] {
        let job = Builder::new().heap_size(32 * MIB).platform(platform()).start()?;
        let (pe, _device) = (job.context(), job.device()?);
        pe.alloc::<u8>(1)?;
        while pe.alloc::<u8>(len).is_ok() {}
        assert!(pe.heap_usage().used > 30 * MIB as u64, "{len}: {:?}", pe.heap_usage());
    }
    Ok(())
}
