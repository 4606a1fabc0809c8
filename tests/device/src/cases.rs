//! Cases that every PE of a job runs together.

use std::alloc::Layout;
use std::time::Duration;

use farput::farput_core::Allocator;
use farput::gpu::{Buffer, Pinned, Registered};
use farput_backend_ipc::SharedMemory;

use crate::arrays::contents;
use crate::form::Rig;
use crate::{Outcome, ensure};

pub const CASES: &[(&str, crate::Case)] = &[
    ("scalars", scalars),
    ("atomics", atomics),
    ("bulk", bulk),
    ("signals", signals),
    ("stress", |rig| stress(rig, 1 << 16, 2)),
    ("timeout", crate::faults::timeout),
];

/// As `scramble` in kernels.cu.
pub fn scramble(seed: u64) -> u64 {
    let mixed = seed.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    mixed ^ mixed >> 29
}

pub fn scalars(rig: &Rig<'_>) -> Outcome {
    let grid = rig.form.grid(8, 200);
    let array = rig.heap.alloc_zeroed::<[u64; 4]>((grid.0 * grid.1) as usize)?;
    // SAFETY: each thread has its 32 bytes.
    unsafe { rig.run("scalars", grid, &[rig.device.address(&array)?]) }?;
    let expected = |thread: u64| {
        [scramble(thread), (-0.5 * thread as f64).to_bits(), 0xfffe_0000_ffff_ffff, 0xfd00]
    };
    ensure(
        contents(rig.job.context(), &array)?.into_iter().eq((0..array.len() as u64).map(expected)),
        "each scalar, and only it, arrived",
    )
}

pub fn atomics(rig: &Rig<'_>) -> Outcome {
    let (pe, device, grid) = (rig.job.context(), &rig.device, rig.form.grid(8, 200));
    let threads = (grid.0 * grid.1) as usize;
    let all = threads * pe.size();
    let (own, counter, tickets) = (
        rig.heap.alloc_zeroed::<[u32; 4]>(threads)?,
        rig.heap.alloc_zeroed::<u64>(1)?,
        rig.heap.alloc_zeroed::<u32>(all)?,
    );
    let (single, double) = (rig.heap.alloc_zeroed::<f32>(1)?, rig.heap.alloc_zeroed::<f64>(1)?);
    let words = [
        device.address(&own)?,
        device.address(&counter)?,
        device.address(&tickets)?,
        device.address(&single)?,
        device.address(&double)?,
    ];
    // The host's atomics contend with the kernels' for one word.
    let host_adds = 200;
    std::thread::scope(|scope| {
        let host = scope.spawn(|| {
            (0..host_adds).try_for_each(|_| {
                pe.add(double.at(0), 1.0, 0).map(|()| std::thread::sleep(Duration::from_micros(20)))
            })
        });
        // SAFETY: each array is as long as the kernel needs.
        unsafe { rig.run("atomics", grid, &words) }?;
        Outcome::Ok(host.join().expect("it does not panic")?)
    })?;
    pe.barrier_all()?;
    ensure(
        contents(pe, &own)?.iter().all(|words| *words == [13, 0, 0, 13]),
        "no atomic touched its neighbour",
    )?;
    if pe.pe() == 0 {
        ensure(
            contents(pe, &tickets)?.iter().all(|&takers| takers == 1),
            "each ticket was taken once",
        )?;
        ensure(contents(pe, &single)? == [all as f32 / 2.0], "the floats add up")?;
        ensure(
            contents(pe, &double)? == [all as f64 / 4.0 + (host_adds * pe.size()) as f64],
            "the doubles add up",
        )?;
    }
    Ok(())
}

/// Runs `case` with `bytes` of local memory: once on the device, and once in the heap.
pub fn with_local_memory(rig: &Rig<'_>, bytes: usize, case: impl Fn(u64) -> Outcome) -> Outcome {
    let (on_device, in_heap) =
        (Buffer::<u8>::zeroed(&rig.platform, bytes)?, rig.job.context().alloc::<u8>(bytes)?);
    case(on_device.address())?;
    case(rig.device.address(&in_heap)?)
}

pub fn bulk(rig: &Rig<'_>) -> Outcome {
    // This is longer than one staging buffer.
    const ROOM: usize = 36_000;
    let remote = rig.heap.alloc_zeroed::<u8>(3 * ROOM)?;
    with_local_memory(rig, 6 * ROOM, |local| {
        // SAFETY: each of the three groups has its room.
        unsafe {
            rig.run(
                "bulk",
                rig.form.grid(3, 100),
                &[rig.device.address(&remote)?, local, ROOM as u64],
            )
        }?;
        let last = (0..ROOM)
            .map(|i| if i < ROOM - 16 { scramble((ROOM - 16 + i) as u64) as u8 } else { 0 });
        ensure(
            contents(rig.job.context(), &remote)? == last.collect::<Vec<u8>>().repeat(3),
            "the last put, and nothing more, arrived",
        )
    })
}

pub fn signals(rig: &Rig<'_>) -> Outcome {
    const WORDS: usize = 5000;
    let (pe, grid, rounds) = (rig.job.context(), rig.form.grid(4, 128), 24);
    let blocks = grid.0 as usize;
    with_local_memory(rig, 8 * WORDS * blocks, |outbox| {
        let (inbox, flags) =
            (rig.heap.alloc::<u64>(WORDS * blocks)?, rig.heap.alloc_zeroed::<u64>(2 * blocks)?);
        let words = [
            rig.device.address(&inbox)?,
            outbox,
            rig.device.address(&flags)?,
            WORDS as u64,
            rounds,
        ];
        // SAFETY: each block has its part of each array.
        unsafe { rig.run("signals", grid, &words) }?;
        ensure(
            contents(pe, &flags)?.iter().all(|&flag| flag == rounds),
            "every round was signalled",
        )
    })
}

/// `passes` times, PE 0 sends two commands for each of `count` words. A put that is lost or torn
/// shows in its word, and an add that is lost, repeated or torn shows in the sums.
pub fn stress(rig: &Rig<'_>, count: u64, passes: u64) -> Outcome {
    let pe = rig.job.context();
    let (words, sums) = (pe.alloc::<u64>(count as usize)?, pe.alloc_zeroed::<u64>(4096)?);
    let (mut expected, mut seen) = ([0_u64; 4096], vec![0; count as usize]);
    for pass in 0..passes {
        let arguments = [
            rig.device.address(&words)?,
            rig.device.address(&sums)?,
            if pe.pe() == 0 { count } else { 0 },
            pass,
        ];
        // SAFETY: the arrays are as long as is said.
        unsafe { rig.run("stress", rig.form.grid(1024, 256), &arguments) }?;
        if pe.pe() == 1 % pe.size() {
            pe.read(&mut seen, &words)?;
            for (&word, value) in seen.iter().zip((pass * count..).map(scramble)) {
                ensure(word == value, "every put arrived whole")?;
                expected[value as usize % 4096] =
                    expected[value as usize % 4096].wrapping_add(value);
            }
            ensure(contents(pe, &sums)? == expected, "every add arrived whole, and once")?;
        }
    }
    Ok(())
}

pub fn allocators(rig: &Rig<'_>) -> Outcome {
    let (pinned, registered) =
        (Pinned(rig.platform.clone()), Registered(rig.platform.clone(), SharedMemory::new()));
    for allocator in [&pinned as &dyn Allocator, &registered] {
        let region = allocator.allocate(Layout::new::<[u64; 2]>())?;
        let (host, device) = region.host.zip(region.device).ok_or("both sides have an address")?;
        // SAFETY: the region holds two words, which nothing else uses.
        let seen = unsafe {
            host.cast::<u64>().write(41);
            rig.run("increment", (1, 1), &[device])?;
            let seen = host.cast::<[u64; 2]>().read();
            allocator.release(region);
            seen
        };
        ensure(seen == [42, 0], "the host and the kernel share the memory")?;
    }
    Ok(())
}
