//! Starting and ending jobs of processes on one machine.

use std::alloc::{GlobalAlloc, Layout, System};
use std::fs;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use farput::{Builder, ContextOptions, Job, Spin, UniqueId};
use farput_test_support::pes::*;

/// Counts in [`HELD`] the bytes that are allocated.
struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;
static HELD: AtomicUsize = AtomicUsize::new(0);

// SAFETY: the system's allocator does the work, under the caller's own promises.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        HELD.fetch_add(layout.size(), Relaxed);
        // SAFETY: as above.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        HELD.fetch_sub(layout.size(), Relaxed);
        // SAFETY: as above.
        unsafe { System.dealloc(block, layout) }
    }
}

fn entries(folder: &str) -> Vec<std::path::PathBuf> {
    fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect()
}

/// What each descriptor is, as `/proc` names it.
fn descriptors() -> Vec<String> {
    let targets = entries("/proc/self/fd").into_iter().filter_map(|fd| fs::read_link(fd).ok());
    targets.map(|target| target.display().to_string()).collect()
}

/// The `/proc` folders of the threads whose names start with `prefix`.
fn threads(prefix: &str) -> Vec<std::path::PathBuf> {
    let name = |task: &std::path::Path| fs::read_to_string(task.join("comm")).unwrap_or_default();
    entries("/proc/self/task").into_iter().filter(|task| name(task).starts_with(prefix)).collect()
}

fn status_field(task: &std::path::Path, name: &str) -> u64 {
    let status = fs::read_to_string(task.join("status")).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(name)).unwrap();
    line.split_whitespace().next().unwrap().parse().unwrap()
}

#[test]
fn a_program_runs_alone_or_as_many() {
    if is_pe() {
        let job = Job::start().unwrap();
        pass_round(job.context()).unwrap();
        return say(format_args!("{} of {}", job.context().pe(), job.context().size()));
    }
    assert_eq!(Pe::start(&mut under(&[])).hear_all(), ["0 of 1"]);
    // Two jobs, side by side.
    let jobs = [3, 5].map(|size| (size, start_all(by_hand(size))));
    for (size, pes) in jobs {
        for (rank, mut pe) in pes.into_iter().enumerate() {
            assert_eq!(pe.hear(), format!("{rank} of {size}"));
            pe.finish();
        }
    }
}

#[test]
fn threads_and_processes_share_a_job_through_a_unique_id() {
    let two_pes = |id: UniqueId, first: usize| {
        let pe = |rank| pass_round(Builder::new().start_with_id(id, rank, 4).unwrap().context());
        std::thread::scope(|scope| {
            scope.spawn(|| pe(first).unwrap());
            pe(first + 1).unwrap();
        });
    };
    if is_pe() {
        return two_pes(listen().parse().unwrap(), 0);
    }
    let (id, mut other) = (UniqueId::local().unwrap(), Pe::start(&mut under(&[])));
    other.tell(id);
    two_pes(id, 2);
    other.finish();
}

#[test]
fn jobs_are_independent_and_restart_without_leaks() {
    if !is_pe() {
        return finish_all(start_all(by_hand(2)));
    }
    let lasting = Job::start().unwrap();
    let round = || {
        let job = Builder::new().heap_size(1 << 20).start().unwrap();
        pass_round(job.new_ring_context(ContextOptions::default()).unwrap().context()).unwrap();
        pass_round(lasting.context()).unwrap();
    };
    let usage = || {
        // The kernel lists a thread for a moment after it has been joined. The lasting job keeps its
        // monitor, and the thread that answers `farput status`.
        while threads("farput").len() > 2 {
            std::thread::yield_now();
        }
        let maps = fs::read_to_string("/proc/self/maps").unwrap();
        let handles = (descriptors().len(), maps.matches("memfd:").count());
        drop(maps);
        (handles, HELD.load(Relaxed))
    };
    (0..5).for_each(|_| round());
    let (handles, bytes) = usage();
    (0..100).for_each(|_| round());
    assert_eq!(usage().0, handles);
    // Less than a byte a round.
    assert!(usage().1 < bytes + 100, "{} bytes were lost", usage().1 - bytes);
    // A PE that left now would close a socket of the other's, which may still be counting.
    lasting.context().barrier_all().unwrap();
}

#[test]
fn jobs_with_their_own_names_start_at_once() {
    if !is_pe() {
        return finish_all(start_all(by_hand(3)));
    }
    // Were they to mix, their heaps would disagree.
    let library = |name: &str| {
        let job = Builder::new().job_name(name).heap_size(name.len() << 20).start().unwrap();
        pass_round(job.context()).unwrap();
    };
    std::thread::scope(|scope| {
        scope.spawn(|| library("solver"));
        library("io");
    });
}

#[test]
fn nothing_happens_before_a_job_starts() {
    if !is_pe() {
        return finish_all(start_all(by_hand(2)));
    }
    let signs = || {
        let maps = fs::read_to_string("/proc/self/maps").unwrap();
        let is_ours =
            |target: &String| ["socket:", "/memfd:"].iter().any(|k| target.starts_with(k));
        let open = descriptors().into_iter().filter(is_ours).count();
        (open, threads("").len(), maps.contains("libcuda"))
    };
    let before = signs();
    let builder = Builder::new().heap_size(1 << 20);
    UniqueId::local().unwrap();
    assert_eq!((signs(), threads("farput").len(), before.2), (before, 0, false));
    let _job = builder.start().unwrap();
    assert!(signs().0 > before.0 && signs().1 > before.1, "the signs show nothing");
}

#[test]
fn a_program_that_never_shuts_down_exits_with_its_own_status() {
    if is_pe() {
        let job = Box::leak(Box::new(Job::start().unwrap()));
        std::mem::forget(job.new_ring_context(ContextOptions::default()).unwrap());
        let _ = job.context().barrier_all();
        return match rank() {
            0 => (),
            1 => std::process::exit(7),
            _ => drop(listen()),
        };
    }
    let mut pes = start_all(by_hand(3));
    assert_eq!([pes[0].status().code(), pes[1].status().code()], [Some(0), Some(7)]);
}

/// Starts the PEs of `commands`, each of which says why its start failed.
fn refusals(commands: Vec<std::process::Command>) -> Vec<String> {
    start_all(commands).iter_mut().map(Pe::hear).collect()
}

#[test]
fn those_who_wait_name_the_ranks_that_never_arrive() {
    if is_pe() {
        return say(Builder::new().start_timeout(Duration::from_secs(3)).start().unwrap_err());
    }
    for message in refusals(by_hand(4).drain(1..3).collect()) {
        assert!(message.starts_with("PEs 0, 3 did not arrive within 3s"), "{message}");
    }
}

#[test]
fn every_pe_names_both_values_of_a_setting_that_differs() {
    if is_pe() {
        return say(Job::start().unwrap_err());
    }
    for (name, usual, odd, shown) in [
        ("FARPUT_HEAP_SIZE", "64m", "0.5g", "PE 0 has 64 MiB and PE 2 has 512 MiB"),
        ("FARPUT_BACKEND", "ipc", "ibverbs", "PE 0 has ipc and PE 2 has ibverbs"),
        ("FARPUT_BACKEND", "auto", "ibverbs", "PE 0 has ipc and PE 2 has ibverbs"),
        ("FARPUT_HEAP", "host", "device", "PE 0 has host and PE 2 has device"),
        ("FARPUT_RING_SIZE", "1M", "64k", "PE 0 has 1 MiB and PE 2 has 64 KiB"),
    ] {
        let mut commands = by_hand(3);
        for (command, value) in commands.iter_mut().zip([usual, usual, odd]) {
            command.env(name, value);
        }
        for message in refusals(commands) {
            assert!(message.contains(name) && message.ends_with(shown), "{message}");
        }
    }
}

#[test]
fn a_backend_that_does_not_fit_says_why_as_info_does() {
    let info = farput::command::Info::gather();
    for farput::command::BackendInfo { backend, obstacle, .. } in info.backends {
        let feature = backend.to_string();
        if !info.features.contains(&&*feature) {
            let expected = format!("not compiled in: build with the feature {feature:?}");
            assert_eq!(obstacle, Some(expected));
        }
        if let Some(why) = obstacle {
            let refusal = Builder::new().backend(backend).start().unwrap_err().to_string();
            assert!(refusal.contains(&format!("{feature}: {why}")), "{refusal}");
        }
    }
}

#[test]
fn an_idle_proxy_sleeps_unless_told_to_spin() {
    if !is_pe() {
        return finish_all(start_all(by_hand(1)));
    }
    let naps_per_second = |spin| {
        let job = Builder::new().spin(spin).start().unwrap();
        let _ring = job.new_ring_context(ContextOptions::default()).unwrap();
        std::thread::sleep(Duration::from_millis(200));
        let naps = || status_field(&threads("farput-proxy")[0], "voluntary_ctxt_switches:");
        let (since, before) = (std::time::Instant::now(), naps());
        std::thread::sleep(Duration::from_millis(500));
        (naps() - before) as f64 / since.elapsed().as_secs_f64()
    };
    let sleepy = naps_per_second(Spin::default());
    // An idle proxy sleeps for 900 µs at a time, so that it is never late by a whole millisecond.
    assert!(sleepy > 0.0 && sleepy <= 1.0 / 900e-6, "{sleepy}");
    assert_eq!(naps_per_second(Spin::Forever), 0.0);
    assert_eq!(naps_per_second(Spin::For(Duration::from_secs(3600))), 0.0);
}

#[test]
fn many_pes_on_one_core_pass_their_barriers() {
    let mut one = rustix::thread::CpuSet::new();
    one.set(rustix::thread::sched_getcpu());
    rustix::thread::sched_setaffinity(None, &one).unwrap();
    let barriers = |job: &Job| (0..20).try_for_each(|_| pass_round(job.context()));
    Builder::new().heap_size(1 << 20).spawn(16, barriers).unwrap();
}
