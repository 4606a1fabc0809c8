//! Rings in device memory, on a stand-in for an AMD GPU: the CPU and the kernels each have their own
//! copy of that memory, and see each other's writes only across a flush.

use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use farput::farput_core::{Region, Result};
use farput::gpu::{Cpu, Platform};
use farput::{Builder, HeapKind, Job};

use crate::form::{Form, Rig};
use crate::{Case, Outcome, Suite, cases, ensure, network};

/// A flush compares this many words at a time, to skip those that nobody has written.
const STRIDE: usize = 64;

/// Device memory is aligned to 256 bytes.
const ALIGN_WORDS: usize = 32;

/// One allocation's words: the kernels', the CPU's, and what both held after the last flush.
#[derive(Debug)]
struct Copies {
    device: u64,
    host: Vec<AtomicU64>,
    agreed: Vec<u64>,
}

#[derive(Debug, Default)]
struct IncoherentGpu {
    gpu: Cpu,
    /// Each device allocation's address and length.
    lengths: Mutex<Vec<(u64, usize)>>,
    mapped: Mutex<Vec<Copies>>,
    is_broken: AtomicBool,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("nothing panics")
}

/// Gives `to` the bytes in which `from` differs from `agreed`, and returns what `from` holds.
fn copy_changes(from: &AtomicU64, to: &AtomicU64, agreed: u64) -> u64 {
    let new = from.load(SeqCst);
    let changed = (new ^ agreed).to_ne_bytes().map(|byte| if byte == 0 { 0 } else { 0xff });
    let merge = |old: u64| old & !u64::from_ne_bytes(changed) | new & u64::from_ne_bytes(changed);
    if new != agreed {
        to.fetch_update(SeqCst, SeqCst, |old| Some(merge(old))).expect("it always gives a value");
    }
    new
}

/// The aligned part of the CPU's words.
fn view(host: &[AtomicU64]) -> &[AtomicU64] {
    &host[host.as_ptr().align_offset(8 * ALIGN_WORDS)..]
}

impl Copies {
    fn flush(&mut self) {
        let first = ptr::with_exposed_provenance::<AtomicU64>(self.device as usize);
        // SAFETY: the allocation is live and that long, and kernels' accesses to it are atomic.
        let device = unsafe { std::slice::from_raw_parts(first, self.agreed.len()) };
        let parts = self.agreed.chunks_mut(STRIDE).zip(device.chunks(STRIDE));
        // The copy runs backwards, so that no code can rely on low addresses arriving first.
        for ((agreed, device), host) in
            parts.zip(view(&self.host)[..device.len()].chunks(STRIDE)).rev()
        {
            // SAFETY: both are that long. A write that races with this crosses in the next flush.
            let differs = |side: &[AtomicU64]| unsafe {
                libc::memcmp(side.as_ptr().cast(), agreed.as_ptr().cast(), size_of_val(side)) != 0
            };
            if differs(device) || differs(host) {
                for ((agreed, device), host) in agreed.iter_mut().zip(device).zip(host).rev() {
                    *agreed = copy_changes(device, host, copy_changes(host, device, *agreed));
                }
            }
        }
    }
}

// SAFETY: the CPU platform does all the work, and a view lives as long as its allocation.
unsafe impl Platform for IncoherentGpu {
    farput_test_support::pass_on! {
        allocate_pinned(len: usize) -> Result<Region>;
        @unsafe free_pinned(region: Region) -> ();
        @unsafe register(host: NonNull<u8>, len: usize) -> Result<u64>;
        @unsafe unregister(host: NonNull<u8>) -> ();
        @unsafe upload(to: u64, from: NonNull<u8>, len: usize) -> Result<()>;
        @unsafe download(to: NonNull<u8>, from: u64, len: usize) -> Result<()>;
    }

    fn allocate_device(&self, len: usize) -> Result<u64> {
        self.gpu.allocate_device(len).inspect(|&address| lock(&self.lengths).push((address, len)))
    }

    unsafe fn free_device(&self, address: u64, len: usize) {
        lock(&self.lengths).retain(|&(known, _)| known != address);
        lock(&self.mapped).retain(|copies| copies.device != address);
        // SAFETY: the caller's promise is passed on.
        unsafe { self.gpu.free_device(address, len) }
    }

    fn host_view(&self, device: u64) -> Option<NonNull<u8>> {
        let words = lock(&self.lengths).iter().find(|(known, _)| *known == device)?.1 / 8;
        let host: Vec<_> = (0..words + ALIGN_WORDS).map(|_| AtomicU64::new(0)).collect();
        let first = NonNull::from(view(&host)).cast();
        lock(&self.mapped).push(Copies { device, host, agreed: vec![0; words] });
        Some(first)
    }

    fn flush(&self) {
        if !self.is_broken.load(Relaxed) {
            lock(&self.mapped).iter_mut().for_each(Copies::flush);
        }
    }
}

/// Runs `case` with this PE's rings on `gpu`.
fn on(gpu: &Arc<IncoherentGpu>, job: &Job, form: &Form, case: Case) -> Outcome {
    let mut rig = Rig::new(job, form)?;
    rig.device = job.device_on(&(gpu.clone() as _))?;
    ensure(!lock(&gpu.mapped).is_empty(), "the rings are in device memory")?;
    job.context().barrier_all()?;
    case(&rig)?;
    Ok(job.context().barrier_all()?)
}

pub fn add(suite: &mut Suite, base: &Builder) {
    // Small rings go round often, and are quick to flush.
    let flushed = base.clone().ring_memory(HeapKind::Device).ring_size(4096).direct(false);
    if suite.is_on_gpu() {
        return suite.add("rings in an NVIDIA GPU's memory", move |_| {
            let refusal = flushed.start()?.device().err().ok_or("a device is refused")?;
            ensure(refusal.to_string().contains("FARPUT_RING_MEMORY=host"), "it names the setting")
        });
    }
    let mut all = suite.common_cases(HeapKind::Host);
    all.retain(|(name, _)| *name != "stress");
    all.push(("stress", |rig| cases::stress(rig, 1 << 10, 2)));
    for (name, case) in all {
        let builder = network::between_all(&flushed);
        suite.add(&format!("{name} [flushed rings]"), move |form| {
            builder.spawn(2, |job| on(&Arc::default(), job, form, case)).map(drop)
        });
    }
    suite.add("no flush [flushed rings]", move |form| {
        let gpu = Arc::new(IncoherentGpu { is_broken: true.into(), ..IncoherentGpu::default() });
        let builder = flushed.timeout(Duration::from_millis(50));
        let outcome = builder.spawn(1, |job| on(&gpu, job, form, cases::scalars));
        let said = outcome.err().ok_or("a kernel gets no reply")?.to_string();
        ensure(said.contains("timed out"), &format!("it times out: {said}"))
    });
}
