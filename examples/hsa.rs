//! Submits AQL packets to a queue of the HSA runtime, as a runtime for AMD GPUs does. Not run on
//! hardware.
//!
//! ```text
//! cargo run --release --features hip --example hsa
//! ```

use std::ffi::c_void;
use std::ptr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use farput::farput_core::queue::aql::{Barrier, Header, HsaQueue, PacketType, Scope};

/// Several laps of the queue.
const PACKETS: i64 = 1000;
const QUEUE_SIZE: u32 = 64;

// From `hsa.h`, in which agents and signals are 64-bit handles.
const AGENT_INFO_DEVICE: u32 = 17;
const DEVICE_TYPE_GPU: u32 = 1;

#[link(name = "hsa-runtime64")]
unsafe extern "C" {
    fn hsa_init() -> u32;
    fn hsa_shut_down() -> u32;
    fn hsa_iterate_agents(
        each: extern "C" fn(u64, &mut Option<u64>) -> u32,
        data: *mut c_void,
    ) -> u32;
    fn hsa_agent_get_info(agent: u64, attribute: u32, value: &mut u32) -> u32;
    fn hsa_queue_create(
        agent: u64,
        size: u32,
        kind: u32,
        on_error: *const c_void,
        data: *mut c_void,
        private_segment_size: u32,
        group_segment_size: u32,
        queue: &mut *mut HsaQueue,
    ) -> u32;
    fn hsa_queue_destroy(queue: *mut HsaQueue) -> u32;
    fn hsa_signal_create(value: i64, consumers: u32, agents: *const u64, signal: &mut u64) -> u32;
    fn hsa_signal_destroy(signal: u64) -> u32;
    fn hsa_signal_load_scacquire(signal: u64) -> i64;
    fn hsa_signal_store_screlease(signal: u64, value: i64);
}

/// Calls the runtime, and names the call in the error.
macro_rules! hsa {
    ($call:ident($($argument:expr),*)) => {{
        let status = $call($($argument),*);
        ensure!(status == 0, "{} failed with status {status:#x}", stringify!($call));
    }};
}

extern "C" fn note_first_gpu(agent: u64, gpu: &mut Option<u64>) -> u32 {
    let mut kind = 0;
    // SAFETY: the agent is the runtime's, and this attribute has 32 bits.
    let status = unsafe { hsa_agent_get_info(agent, AGENT_INFO_DEVICE, &mut kind) };
    *gpu = gpu.or((kind == DEVICE_TYPE_GPU).then_some(agent));
    status
}

/// Sends barrier packets that each wait for `gate` to be 0, and then take 1 from `remaining`.
///
/// # Safety
///
/// The queue and the signals are live, and the queue has no other producer.
unsafe fn submit_all(queue: &HsaQueue, gate: u64, remaining: u64) -> Result<()> {
    let packet = Barrier {
        header: Header::new(PacketType::BarrierAnd, Scope::System, Scope::System),
        dep_signal: [gate, 0, 0, 0, 0],
        completion_signal: remaining,
        ..Barrier::default()
    };
    let (deadline, mut sent) = (Instant::now() + Duration::from_secs(30), 0);
    // SAFETY: the caller vouches for the queue and the signals.
    unsafe {
        let mut producer = farput::hsa::attach(queue)?;
        // The gate holds back the first packet, so the queue fills up.
        while sent < PACKETS && producer.submit(packet)?.is_some() {
            sent += 1;
        }
        ensure!(hsa_signal_load_scacquire(remaining) == PACKETS, "a packet has passed the gate");
        hsa_signal_store_screlease(gate, 0);
        while hsa_signal_load_scacquire(remaining) > 0 {
            ensure!(Instant::now() < deadline, "the queue has stopped after {sent} packets");
            if sent < PACKETS && producer.submit(packet)?.is_some() {
                sent += 1;
            } else {
                std::thread::yield_now();
            }
        }
    }
    ensure!(sent == PACKETS, "{PACKETS} packets completed, though only {sent} were sent");
    Ok(())
}

fn main() -> Result<()> {
    let (mut gpu, mut queue, mut gate, mut remaining) = (None::<u64>, ptr::null_mut(), 0, 0);
    // SAFETY: each call gets what `hsa.h` asks for, and nothing is used after it is destroyed.
    unsafe {
        hsa!(hsa_init());
        hsa!(hsa_iterate_agents(note_first_gpu, (&raw mut gpu).cast()));
        let (gpu, kind) = (gpu.context("no AMD GPU was found")?, HsaQueue::SINGLE_PRODUCER);
        let (on_error, data, any) = (ptr::null(), ptr::null_mut(), u32::MAX);
        hsa!(hsa_queue_create(gpu, QUEUE_SIZE, kind, on_error, data, any, any, &mut queue));
        hsa!(hsa_signal_create(1, 0, ptr::null(), &mut gate));
        hsa!(hsa_signal_create(PACKETS, 0, ptr::null(), &mut remaining));
        submit_all(&*queue, gate, remaining)?;
        hsa!(hsa_queue_destroy(queue));
        hsa!(hsa_signal_destroy(gate));
        hsa!(hsa_signal_destroy(remaining));
        hsa!(hsa_shut_down());
    }
    println!("{PACKETS} packets verified");
    Ok(())
}
