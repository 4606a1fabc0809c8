//! Kernels on heaps that grow, on a second heap and on added segments.

use std::sync::{Arc, Mutex};

use farput::gpu::{Buffer, Grid, Platform};
use farput::{Builder, Compare, CoreError, HeapKind, RingFormat, Slice};

use crate::arrays::{contents, expect};
use crate::faults::cause;
use crate::form::{Form, Rig};
use crate::streams::queue::Queue;
use crate::{Case, Outcome, Suite, cases, ensure, network, teams};
use farput_test_support::altered::Altered;

pub fn add(suite: &mut Suite, base: &Builder, platform: &Arc<dyn Platform>) {
    // These are the settings of `base`, except that the heap's size is not set.
    let no_size = Builder::new().ring_format(suite.format).platform(platform.clone());
    let on_host = no_size.timeout(std::time::Duration::from_secs(60));
    let on_device = on_host.clone().heap(HeapKind::Device);
    let on_second: [(_, Case); 4] = [
        ("scalars", cases::scalars),
        ("atomics", cases::atomics),
        ("bulk", cases::bulk),
        ("signals", cases::signals),
    ];
    for (name, builder, second) in
        [("host heap", &on_host, HeapKind::Device), ("device heap", &on_device, HeapKind::Host)]
    {
        suite.on_threads(&format!("memory: later arrays [{name}]"), builder, 2, later_arrays);
        for (case, run) in on_second {
            let name = format!("memory: {case} on the second heap [beside a {name}]");
            suite.on_threads(&name, builder, 2, move |rig| {
                run(&Rig { heap: rig.job.heap(second)?, ..Rig::new(rig.job, rig.form)? })
            });
        }
        suite.with_builder(
            &format!("memory: an error while holding it [{name}]"),
            builder,
            fail_holding_memory,
        );
    }
    if suite.format == RingFormat::Native {
        let name = "memory: an older graph [device heap]";
        suite.gpu_only(|suite| suite.on_threads(name, &on_device, 2, older_graph));
    }
    let far = network::between_all(base);
    suite.on_threads("memory: a host segment [network]", &far, 2, |rig| {
        on_segment(rig, rig.device.handle().to_words(), HeapKind::Host)
    });
    let pcie = base.clone().heap(HeapKind::Device);
    let pcie = pcie.platform(Altered::without_peer_atomics(platform));
    suite.on_threads("memory: no peer atomics", &pcie, 2, without_peer_atomics);
}

/// Has the kernel `scalars` fill `array` on every PE, with a handle that may be old.
fn fill(rig: &Rig<'_>, handle: [u64; 32], array: Slice<'_, [u64; 4]>) -> Outcome {
    let arguments = rig.arguments(&[rig.device.address(array)?]);
    rig.prepare("scalars")?;
    // SAFETY: the one thread has its 32 bytes.
    unsafe { rig.form.run("scalars", (1, 1), handle, arguments) }?;
    rig.verdict()?;
    rig.device.quiet()?;
    let pe = rig.job.context();
    pe.barrier_all()?;
    let mut got = [[0; 4]];
    pe.read(&mut got, array)?;
    ensure(got[0][0] == cases::scramble(0), "the kernel's store arrived")
}

fn on_segment(rig: &Rig<'_>, handle: [u64; 32], kind: HeapKind) -> Outcome {
    let team = rig.job.context().team_world();
    let segment = rig.job.add_segment_in(kind, &team, 1 << 20)?;
    fill(rig, handle, segment.as_slice().slice(1000..1001)?)?;
    Ok(segment.remove()?)
}

/// A handle, as a graph keeps it, reaches memory that the job did not have when it was made.
fn later_arrays(rig: &Rig<'_>) -> Outcome {
    let old = rig.device.handle().to_words();
    for kind in [HeapKind::Host, HeapKind::Device] {
        let heap = rig.job.heap(kind)?;
        let _filler = heap.alloc::<u8>(33 << 20)?;
        let array = heap.alloc_zeroed(1)?;
        fill(rig, old, (&array).into())?;
        // The second takes the first one's place in the kernels' table.
        (0..2).try_for_each(|_| on_segment(rig, old, kind))?;
    }
    ensure(rig.device.handle().to_words() != old, "a new handle knows of the growth")
}

/// Uses four words at the address that `table` holds when it runs: first this PE's by plain accesses,
/// and then the other PE's by each kind of call.
const FOLLOW: &str = r#"
#include <farput/device.hpp>
using farput::u64;
extern "C" __global__ void follow(farput::Context pe, u64* const* table) {
    u64* words = *table;
    const int other = 1 - pe.pe();
    words[0] = 10 + pe.pe();
    pe.put(words + 1, words, 8, other);
    pe.p(words + 2, pe.g(words + 1, other).value + 10, other);
    pe.fetch_add(words + 3, u64{1}, other);
    pe.quiet();
}"#;

/// A graph is captured and uploaded, then the heap grows, and then the graph runs on the new memory.
fn older_graph(rig: &Rig<'_>) -> Outcome {
    const TIMES: u64 = 3;
    let (pe, kernel) = (rig.job.context(), rig.platform.clone().kernels(FOLLOW, &[])?);
    let (table, old) = (pe.alloc::<u64>(1)?, rig.device.handle().to_words());
    let (queue, mut later) = (Queue::bare(rig)?, None);
    let handle = rig.device.handle();
    let arguments =
        [bytemuck::cast_slice(handle.as_bytes()), &[rig.device.address(&table)?][..]].concat();
    // SAFETY: these are the kernel's arguments, and the table is filled before the graph runs.
    let capture =
        || Ok(unsafe { kernel.enqueue(queue.raw(), c"follow", Grid::new(1, 1), &arguments) }?);
    queue.replay_after(TIMES as usize, capture, || {
        let (_, words) = later.insert((pe.alloc::<u8>(70 << 20)?, pe.alloc_zeroed::<u64>(4)?));
        let address = rig.device.address(&*words)?;
        ensure(address > rig.device.address(&table)? + (64 << 20), "the words are in new memory")?;
        Ok(pe.write(&table, &[address])?)
    })?;
    ensure(rig.device.handle().to_words() != old, "the heap has grown")?;
    let ((_, words), [own, other]) = (later.ok_or("it ran")?, [pe.pe() as u64, 1 - pe.pe() as u64]);
    expect(pe, &words, [10 + own, 10 + other, 20 + other, TIMES])
}

fn without_peer_atomics(rig: &Rig<'_>) -> Outcome {
    cases::scalars(rig)?;
    cases::bulk(rig)?;
    teams::CASES.iter().try_for_each(|(_, case)| case(rig))?;
    let (pe, words) = (rig.job.context(), rig.job.context().alloc_zeroed::<u64>(8)?);
    let address = rig.device.address(&words)?;
    // SAFETY: each of the kernel's five arrays has room for one thread.
    let ran = unsafe { rig.run_alone("atomics", (1, 1), &[address; 5]) };
    pe.barrier_all()?;
    ensure(ran.is_err() && rig.error_text().contains("atomics"), "atomics are refused by name")?;
    ensure(contents(pe, &words)? == [0; 8], "no atomic was executed")
}

/// PE 1 returns an error while it holds a device and a buffer, whose frees wait for PE 0's kernel.
/// That runs until it hears of the failure, or for 5 s.
fn fail_holding_memory(builder: &Builder, form: &Form) -> Outcome {
    let verdict = Mutex::new(Err("the kernel did not run".into()));
    let outcome = builder.spawn(2, |job| {
        let (word, rig) = (job.context().alloc_zeroed::<u64>(1)?, Rig::new(job, form)?);
        let _held = Buffer::<u8>::zeroed(&rig.platform, 1 << 22)?;
        rig.prepare("outlive")?;
        if job.context().pe() == 1 {
            job.context().wait_until(word.at(0), Compare::Eq, 1)?;
            return Err("PE 1 gives up".into());
        }
        let limit_ns = if form.is_gpu() { 5_000_000_000 } else { 60_000_000_000 };
        // SAFETY: the kernel uses one word.
        let ran =
            unsafe { rig.run_alone("outlive", (1, 1), &[rig.device.address(&word)?, limit_ns]) };
        let heard = cause(rig.device.quiet()) == Some(CoreError::PeerFailed { pe: 1 });
        *verdict.lock().expect("nothing panics") = ran.and(ensure(heard, "the host hears of it"));
        Outcome::Ok(())
    });
    ensure(outcome.is_err(), "the job fails")?;
    verdict.into_inner().expect("nothing panics")
}
