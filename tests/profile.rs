//! What `FARPUT_PROFILE` counts.

use std::time::Duration;

use farput::status::{Profile, ProxyKind};
use farput::{Backend, Builder, Compare, Context, ContextOptions, Job, Result, SignalOp};

fn profiled() -> Builder {
    Builder::new().heap_size(1 << 20).profile(true)
}

/// The calls and bytes of `call`.
fn counts(profile: &Profile, call: &str) -> (u64, u64) {
    profile.call(call).map_or((0, 0), |row| (row.calls, row.bytes))
}

/// The bytes put and got by `path`.
fn traffic(profile: &Profile, path: &str) -> (u64, u64) {
    let rows = profile.traffic.iter().filter(|row| row.path == path);
    rows.fold((0, 0), |(put, got), row| (put + row.bytes_put, got + row.bytes_got))
}

/// Makes each kind of transfer to the other of two PEs, and checks the counts and the data.
fn check_transfers(job: &Job, pe: Context<'_>, path: &str) -> Result<()> {
    let (words, peer) = (job.context().alloc_zeroed::<u64>(64)?, 1 - pe.pe());
    let before = job.profile().expect("it is on");
    for nth in 0..5 {
        pe.p(words.at(nth), 7, peer)?;
    }
    pe.put(words.slice(5..)?, &[8; 10], peer)?;
    pe.batch(|batch| batch.put(words.slice(15..)?, &[9; 3], peer))?;
    pe.put_strided(words.slice(20..)?, 2, &[1, 2, 3], 1, 3, peer)?;
    pe.scatter(&words, &[4, 5], &[(peer, 30), (peer, 40)])?;
    pe.fence()?;
    pe.put_signal(words.slice(50..)?, &[6; 2], words.at(63), SignalOp::Set, 1, peer)?;
    pe.add(words.at(0), 1, peer)?;
    pe.quiet()?;
    assert_eq!((pe.fetch_add(words.at(0), 1, peer)?, pe.g(words.at(17), peer)?), (8, 9));
    let mut found = [0; 3];
    pe.gather(&mut found, &words, &[(peer, 24), (peer, 40), (peer, 51)])?;
    assert_eq!(found, [3, 5, 6]);
    pe.wait_until(words.at(63), Compare::Eq, 1)?;
    pe.wait_until(words.at(63), Compare::Eq, 1)?;
    assert!(pe.test(words.at(63), Compare::Eq, 1)?);

    let profile = job.profile().expect("it is on");
    for (call, expected) in [
        ("put", (7, 144)),
        ("put_strided", (1, 24)),
        ("scatter", (1, 16)),
        ("put_signal", (1, 16)),
        ("atomic", (2, 16)),
        ("get", (1, 8)),
        ("gather", (1, 24)),
        ("fence", (1, 0)),
        ("quiet", (2, 0)),
        ("wait_until", (2, 0)),
        ("test", (1, 0)),
    ] {
        let (now, then) = (counts(&profile, call), counts(&before, call));
        assert_eq!((now.0 - then.0, now.1 - then.1), expected, "{call} in {profile}");
    }
    // A ring carries the signal as a store of its own.
    let signal = if path.starts_with("proxy") { 8 } else { 0 };
    assert_eq!(traffic(&profile, path), (216 + signal, 32), "{profile}");
    assert!(profile.traffic.iter().all(|row| row.pair == Some((pe.pe(), peer))), "{profile}");
    job.context().barrier_all()
}

#[test]
fn transfers_are_counted_on_shared_memory() -> Result<()> {
    profiled().spawn(2, |job| check_transfers(job, job.context(), "shared memory")).map(drop)
}

#[test]
fn transfers_are_counted_over_a_network() -> Result<()> {
    let builder = profiled().backend(Backend::Tcp).shared_memory(false);
    builder.spawn(2, |job| check_transfers(job, job.context(), "tcp")).map(drop)
}

#[test]
fn a_proxy_counts_its_traffic_and_its_busy_time() -> Result<()> {
    let pe = |job: &Job| {
        let ring = job.new_ring_context(ContextOptions::default())?;
        check_transfers(job, ring.context(), "proxy, shared memory")?;
        drop(ring);
        let proxies = job.profile().expect("it is on").proxies;
        let [row] = &proxies[..] else { panic!("{proxies:?}") };
        assert_eq!((row.kind, row.threads), (ProxyKind::Ring, 1));
        assert!(0 < row.busy_ns && row.busy_ns < row.lasted_ns, "{row:?}");
        Ok(())
    };
    profiled().spawn::<_, farput::Error>(2, pe).map(drop)
}

#[test]
fn a_call_is_counted_once_with_all_its_waiting_and_none_of_its_steps() -> Result<()> {
    let pe = |job: &Job| {
        let pe = job.context();
        let word = pe.alloc_zeroed::<u64>(1)?;
        let held = (pe.pe() == 0).then(|| pe.lock(word.at(0))).transpose()?;
        pe.barrier_all()?;
        match held {
            Some(held) => {
                while job.status().waits_of(1).iter().all(|wait| wait.call != "lock") {
                    std::thread::sleep(Duration::from_millis(10));
                }
                held.unlock()?;
            }
            None => pe.lock(word.at(0))?.unlock()?,
        }
        let profile = job.profile().expect("it is on");
        let calls: Vec<_> = profile.calls.iter().map(|row| (&*row.call, row.calls)).collect();
        assert_eq!(calls, [("lock", 1), ("unlock", 1), ("barrier", 1), ("alloc", 1)]);
        assert!(pe.pe() == 0 || profile.calls[0].waited_ns >= 100_000_000, "{profile}");
        pe.barrier_all()
    };
    profiled().spawn(2, pe).map(drop)
}

#[test]
fn nothing_is_counted_unasked() -> Result<()> {
    assert_eq!(Builder::new().heap_size(1 << 20).profile(false).start()?.profile(), None);
    Ok(())
}
