//! Cases for the kernels of calls.cuh.

use std::time::{Duration, Instant};

use farput::gpu::{Buffer, KernelWait, WaitEnd};
use farput::{Awaited, Compare};

use crate::arrays::contents;
use crate::cases::{scramble, with_local_memory};
use crate::form::Rig;
use crate::{Case, Outcome, ensure};

pub const CASES: &[(&str, Case)] = &[
    ("strided", strided),
    ("alignments", alignments),
    ("sets", sets),
    ("channels", channels),
    ("pointers", pointers),
    ("ring path", ring_path),
    ("waits in sight", waits_in_sight),
];

fn strided(rig: &Rig<'_>) -> Outcome {
    let remote = rig.job.context().alloc_zeroed::<[i16; 3]>(3 * 120)?;
    with_local_memory(rig, 6 * remote.len(), |local| {
        let words = [rig.device.address(&remote)?, local];
        // SAFETY: each of the three groups has 120 triples in both arrays.
        unsafe { rig.run("strided", rig.form.grid(3, 70), &words) }?;
        let expected = |i: i16| if i % 3 == 0 { [i % 120 / 3 * 2, -1, i / 120] } else { [0; 3] };
        let seen = contents(rig.job.context(), &remote)?;
        ensure(seen.into_iter().eq((0..360).map(expected)), "every third element, alone, arrived")
    })
}

fn alignments(rig: &Rig<'_>) -> Outcome {
    const ROOM: u64 = 2400;
    let remote = rig.job.context().alloc_zeroed::<u8>(256 * ROOM as usize)?;
    let local = Buffer::<u8>::zeroed(&rig.platform, 2 * remote.len())?;
    let words = [rig.device.address(&remote)?, local.address(), ROOM];
    // SAFETY: each pair has one room in the heap and two on the device.
    unsafe { rig.run("alignments", rig.form.grid(16, 33), &words) }?;
    let expected = |at: u64| {
        let (pair, i) = (at / ROOM, (at % ROOM).wrapping_sub(at / ROOM % 16));
        let bytes = scramble(pair) % if pair % 3 == 0 { 64 } else { ROOM - 16 };
        if i < bytes { scramble(i) as u8 } else { 0 }
    };
    let seen = contents(rig.job.context(), &remote)?;
    ensure(seen.into_iter().eq((0..256 * ROOM).map(expected)), "each put, and no more, arrived")
}

fn sets(rig: &Rig<'_>) -> Outcome {
    let variables = rig.job.context().alloc_zeroed::<i32>(25)?;
    // SAFETY: the kernel uses that many.
    unsafe { rig.run("sets", (1, 1), &[rig.device.address(&variables)?]) }
}

fn channels(rig: &Rig<'_>) -> Outcome {
    let (pe, grid) = (rig.job.context(), rig.form.grid(7, 128));
    // A piece of 64 words for each of 32 channels, from each of at most 24 warps.
    let words = 64 * 32 * 24;
    with_local_memory(rig, 8 * words, |outbox| {
        let (inbox, counts) = (pe.alloc_zeroed::<u64>(words)?, pe.alloc_zeroed::<u64>(32)?);
        let finished = Buffer::<u64>::zeroed(&rig.platform, 32)?;
        let (inbox, counts) = (rig.device.address(&inbox)?, rig.device.address(&counts)?);
        // SAFETY: the arrays are as long as the kernel needs.
        unsafe { rig.run("channels", grid, &[inbox, outbox, counts, finished.address()]) }
    })
}

fn pointers(rig: &Rig<'_>) -> Outcome {
    let (pe, grid) = (rig.job.context(), rig.form.grid(5, 1));
    let words = pe.alloc_zeroed::<u64>(2 * grid.0 as usize)?;
    let mapped = rig.device.maps((pe.pe() + 1) % pe.size()) || pe.size() == 1;
    // SAFETY: each block has two words.
    unsafe { rig.run("pointers", grid, &[rig.device.address(&words)?, mapped.into()]) }
}

fn waits_in_sight(rig: &Rig<'_>) -> Outcome {
    let (pe, device) = (rig.job.context(), &rig.device);
    let words = pe.alloc_zeroed::<u32>(3)?;
    pe.put(&words, &[0, 3, 5], pe.pe())?;
    pe.quiet()?;
    rig.prepare("wait_in_sight")?;
    let tells = |wait: &KernelWait, block: u32, until, seen, end| {
        let awaited = Awaited::Variable { offset: words.offset() + 4 * u64::from(block) };
        (wait.block, wait.awaited, wait.until, wait.seen, wait.end)
            == (block, awaited, Some(until), seen, end)
    };
    let meanwhile = std::thread::scope(|scope| {
        let host = scope.spawn(|| {
            let deadline = Instant::now() + Duration::from_secs(100);
            while device.waits().len() < 2 && Instant::now() < deadline {
                std::thread::sleep(Duration::from_millis(1));
            }
            // The kernel keeps its record up to date, and the job's status has it.
            pe.p(words.at(2), 6, pe.pe()).and_then(|()| pe.quiet())?;
            let is_shown = |wait: &farput::status::Wait| {
                let text = format!(
                    "heap+{:#x} <= 4, but it is 6",
                    words.offset() + 8 - pe.world().heap().start
                );
                wait.waited_ms > 50
                    && wait.to_string() == format!("kernel, block 2, thread 0: wait_until {text}")
            };
            let is_in_status = || rig.job.status().waits_of(pe.pe()).iter().any(is_shown);
            while !is_in_status() && Instant::now() < deadline {
                std::thread::sleep(Duration::from_millis(10));
            }
            let waits = Some(device.waits()).filter(|_| is_in_status());
            pe.p(words.at(2), 4, pe.pe()).and_then(|()| pe.quiet()).map(|()| waits)
        });
        // SAFETY: each block has its word.
        unsafe { rig.run_alone("wait_in_sight", (3, 1), &[device.address(&words)?]) }?;
        Outcome::Ok(host.join().expect("it does not panic")?.ok_or("the status lacks the wait")?)
    })?;
    let right = matches!(&meanwhile[..], [failed, waiting]
        if tells(failed, 1, (Compare::Gt, 6), 3, Some(WaitEnd::Timeout))
            && tells(waiting, 2, (Compare::Le, 4), 6, None));
    ensure(right, &format!("the host sees both waits, not {meanwhile:?}"))?;
    ensure(device.waits() == meanwhile[..1], "only the wait that failed stays")?;
    ensure(meanwhile[0].to_string().ends_with("0x3 to Gt 0x6, and timed out"), "it reads well")?;
    let said = device.check().err().map(|error| error.to_string()).unwrap_or_default();
    let is_explained =
        said.contains("block 1, thread 0: wait_until") && said.contains("> 6, but it is 3)");
    ensure(is_explained, &format!("the host hears of the timeout, not {said:?}"))
}

/// A kernel that names a path of its own, in a file whose other kernels take the automatic one.
fn ring_path(rig: &Rig<'_>) -> Outcome {
    let pe = rig.job.context();
    let words = pe.alloc_zeroed::<u64>(2)?;
    // SAFETY: the kernel uses two words.
    unsafe { rig.run("ring_path", (1, 1), &[rig.device.address(&words)?]) }?;
    ensure(contents(pe, &words)? == [7, 1], "the word and its signal arrived")
}
