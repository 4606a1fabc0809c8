//! The host API on a device heap, which the `Cpu` platform hides from the core, as a GPU would.
//! With `TEST_ON_GPU=1` the same tests run on the first NVIDIA GPU.

mod growth;
mod two_kinds;

use std::ptr::NonNull;
use std::sync::Arc;
use std::time::Duration;

use farput::gpu::{Cpu, DeviceHeap, Platform};
use farput::{Builder, CoreError, HeapKind, Job, Result, SignalOp};
use farput_backend_ipc::Ipc;
use farput_core::{AtomicSet, Capabilities};
use farput_test_support::altered::Altered;
use farput_test_support::{mixed, pes, suite};

fn platform() -> Arc<dyn Platform> {
    #[cfg(feature = "cuda")]
    if std::env::var_os("TEST_ON_GPU").is_some() {
        return farput::gpu::cuda::Cuda::new(0).unwrap();
    }
    Arc::new(Cpu)
}

fn mapped() -> Builder {
    suite::builder().heap(HeapKind::Device).platform(platform())
}

fn mixed() -> Builder {
    mixed::cluster(&mapped(), &platform())
}

fn conforms(builder: &Builder, pes: usize, quick: bool) {
    let program = |job: &Job| {
        assert_eq!(job.context().world().mapped_heap(job.context().pe()), None);
        suite::conforms(job, quick)
    };
    builder.spawn(pes, program).unwrap();
}

#[test]
fn mapped_heaps_conform() {
    for pes in [1, 3, 5] {
        conforms(&mapped(), pes, pes > 3);
    }
}

#[test]
fn heaps_whose_copies_may_block_conform() {
    conforms(&mapped().platform(Arc::new(Altered::new(&platform()))), 1, true);
}

#[test]
fn heaps_beside_a_network_conform() {
    conforms(&mixed(), 3, true);
}

#[test]
fn overlapping_copies_keep_their_bytes_and_zeroing_keeps_to_its_array() -> Result<()> {
    const LEN: usize = 200_003;
    let program = |job: &Job| -> Result<()> {
        let (pe, me) = (job.context(), job.context().pe());
        let mut want: Vec<u8> = (0..LEN).map(|at| (at % 251) as u8 + 1).collect();
        let (array, mut got) = (pe.alloc::<u8>(LEN)?, vec![0; LEN]);
        let after = pe.alloc::<u8>(1)?;
        pe.write(&after, &[7])?;
        pe.write(&array, &want)?;
        for (to, from) in [(5, 0), (0, 40_000)] {
            let len = LEN - to.max(from);
            pe.put_from(array.slice(to..)?, array.slice(from..from + len)?, me)?;
            want.copy_within(from..from + len, to);
            pe.read(&mut got, &array)?;
            assert!(got == want, "a copy from {from} to {to}");
        }
        let place = array.offset();
        pe.free(array)?;
        let zeros = pe.alloc_zeroed::<u8>(LEN)?;
        pe.read(&mut got, &zeros)?;
        assert!(zeros.offset() == place && got == [0; LEN]);
        assert_eq!(pe.g(after.at(0), me)?, 7);
        pe.barrier_all()
    };
    [mapped(), mixed()].iter().try_for_each(|builder| builder.spawn(2, program).map(drop))
}

#[test]
fn the_gpu_has_addresses_for_just_the_peers_that_it_maps() -> Result<()> {
    let program = |job: &Job| -> Result<Vec<Option<usize>>> {
        let pe = job.context();
        let words = pe.alloc::<usize>(3)?;
        pe.write(&words, &[0, 0, 10 + pe.pe()])?;
        pe.barrier_all()?;
        let last = words.slice(2..)?;
        let gpu = job.gpu()?;
        let read = |at: u64| {
            let mut word = 0_usize;
            // SAFETY: both are the address of a word.
            unsafe { gpu.download(NonNull::from(&mut word).cast(), at, 8) }.unwrap();
            word
        };
        let seen = (0..3).map(|peer| Ok(job.device_address(last, peer)?.map(read))).collect();
        assert!(job.device_address(last, 3).is_err());
        pe.barrier_all()?;
        seen
    };
    let (zero, one, two) = (Some(10), Some(11), Some(12));
    assert_eq!(mapped().spawn(3, program)?, [[zero, one, two]; 3]);
    assert_eq!(
        mixed().spawn(3, program)?,
        [[zero, one, None], [zero, one, None], [None, None, two]]
    );
    let apart = mixed().shared_memory(false).spawn(3, program)?;
    assert_eq!(apart, [[zero, None, None], [None, one, None], [None, None, two]]);
    let on_host = mapped().heap(HeapKind::Host).spawn(3, program).unwrap_err();
    assert!(on_host.to_string().contains("Device::address"), "{on_host}");
    Ok(())
}

#[test]
fn a_network_that_cannot_serve_a_device_heap_is_refused_at_the_start() {
    let refused = [
        (mixed::cluster_with(&mapped(), &platform(), Capabilities::MINIMAL), "atomics of its own"),
        // One refuses to attach the heap, and the other attaches it and then cannot reach it.
        (mapped().transport(|_| Ok(Ipc::new())), "cannot reach"),
        (mapped().transport(|_| Ok(Ipc::nearby())), "cannot reach"),
    ];
    for (builder, cause) in refused {
        let message = builder.spawn(2, |_| -> Result<()> { Ok(()) }).unwrap_err().to_string();
        assert!(message.contains(cause) && message.ends_with("FARPUT_HEAP=host"), "{message}");
    }
}

#[test]
fn a_width_that_the_network_lacks_is_refused_and_harms_nothing() -> Result<()> {
    let mut network = Capabilities::SHARED_MEMORY;
    network.atomics32 = AtomicSet::NONE;
    let program = |job: &Job| -> Result<()> {
        let pe = job.context();
        let (narrow, wide) = (pe.alloc_zeroed::<u32>(1)?, pe.alloc_zeroed::<u64>(1)?);
        assert!(matches!(pe.inc(narrow.at(0), 0), Err(CoreError::Unsupported { .. })));
        pe.inc(wide.at(0), 0)?;
        pe.barrier_all()?;
        assert_eq!((pe.g(narrow.at(0), 0)?, pe.g(wide.at(0), 0)?), (0, 2));
        pe.barrier_all()
    };
    mixed::cluster_with(&mapped(), &platform(), network).spawn(2, program).map(drop)
}

#[test]
fn a_deadline_shorter_than_one_look_at_a_variable_loses_only_the_call() -> Result<()> {
    let job = mapped().start()?;
    let (ring, flag) = (job.new_ring_context(Default::default())?, job.context().alloc_zeroed(1)?);
    let hasty = ring.context().within(Duration::ZERO);
    let (awaited, after) = (farput::Awaited::Variable { offset: flag.offset() }, Duration::ZERO);
    for _ in 0..5 {
        // Lets the proxy fall asleep.
        std::thread::sleep(Duration::from_millis(10));
        let outcome = hasty.wait_until(flag.at(0), farput::Compare::Eq, 1_u64);
        assert_eq!(outcome, Err(CoreError::Timeout { awaited, after }));
    }
    Ok(())
}

#[test]
fn gpus_without_peer_atomics_refuse_those_and_do_all_else() -> Result<()> {
    let program = |job: &Job| -> Result<()> {
        let (pe, me) = (job.context(), job.context().pe());
        let (data, signal) = (pe.alloc_zeroed::<u64>(1)?, pe.alloc_zeroed::<u64>(1)?);
        for refusal in [pe.inc(data.at(0), 0), pe.fetch_add(data.at(0), 1, 1).map(drop)] {
            assert!(refusal.unwrap_err().to_string().contains("native peer atomics"));
        }
        pe.put_signal(&data, &[10 + me as u64], signal.at(0), SignalOp::Set, 1, 1 - me)?;
        pe.wait_until(signal.at(0), farput::Compare::Eq, 1)?;
        pe.reduce(&pe.team_world(), &data, &data, farput::Reduction::Sum)?;
        assert_eq!(pe.g(data.at(0), me)?, 21);
        pe.barrier_all()
    };
    let pcie = Altered::without_peer_atomics(&platform());
    let mut hidden = Altered::new(&platform());
    hidden.link = farput::gpu::Link::NONE;
    for gpu in [pcie, Arc::new(hidden)] {
        mapped().platform(gpu).spawn(2, program)?;
    }
    Ok(())
}

/// A GPU whose addresses are not valid on the CPU.
#[derive(Debug)]
struct UnmappedGpu;

// SAFETY: the job is refused before anything uses its memory.
unsafe impl Platform for UnmappedGpu {
    fn allocate_device(&self, _: usize) -> farput_core::Result<u64> {
        Ok(4096)
    }
    unsafe fn free_device(&self, _: u64, _: usize) {}
    fn allocate_pinned(&self, _: usize) -> farput_core::Result<farput_core::Region> {
        Err(CoreError::Stopped)
    }
    unsafe fn free_pinned(&self, _: farput_core::Region) {}
    unsafe fn register(&self, _: NonNull<u8>, _: usize) -> farput_core::Result<u64> {
        Err(CoreError::Stopped)
    }
    unsafe fn unregister(&self, _: NonNull<u8>) {}
    unsafe fn upload(&self, _: u64, _: NonNull<u8>, _: usize) -> farput_core::Result<()> {
        Err(CoreError::Stopped)
    }
    unsafe fn download(&self, _: NonNull<u8>, _: u64, _: usize) -> farput_core::Result<()> {
        Err(CoreError::Stopped)
    }
}

#[test]
fn the_cpu_platform_never_follows_another_platforms_addresses() {
    for heap in [DeviceHeap::new(Arc::new(Cpu)), DeviceHeap::nearby(Arc::new(Cpu), 0)] {
        let builder = mapped().platform(Arc::new(UnmappedGpu)).transport(move |_| Ok(heap.clone()));
        let refusal = builder.start().unwrap_err().to_string();
        assert!(refusal.contains("the platform whose memory the heap is"), "{refusal}");
    }
}

#[test]
fn host_calls_keep_their_deadline_while_the_driver_waits_for_a_kernel() -> Result<()> {
    let gpu = Arc::new(Altered::new(&platform()));
    let job = mapped().platform(gpu.clone()).start()?;
    let pe = job.context();
    let (array, other) = (pe.alloc_zeroed::<u8>(3 << 20)?, pe.alloc_zeroed::<u8>(3 << 20)?);
    let contexts = [(); 3].map(|()| job.new_context(Default::default()).unwrap());
    let hasty = contexts.each_ref().map(|own| own.context().within(Duration::from_millis(20)));
    let (mut sent, mut got) = (vec![1; array.len()], vec![7; array.len()]);
    let kernel = gpu.kernel.write().unwrap();
    let outcomes = [
        hasty[0].put(&array, &sent, 0),
        hasty[1].get(&mut got, &array, 0),
        hasty[2].put_from(&other, &array, 0),
    ];
    assert!(outcomes.iter().all(|o| matches!(o, Err(CoreError::Timeout { .. }))), "{outcomes:?}");
    // Both buffers are the caller's again: the put has its own copy, and the get's data is dropped.
    sent.fill(2);
    drop(kernel);
    let mut delivered = vec![0; array.len()];
    pe.get(&mut delivered, &array, 0)?;
    assert!(delivered == vec![1; array.len()] && got == vec![7; array.len()]);
    Ok(())
}
