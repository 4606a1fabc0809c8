//! Jobs of processes over libfabric in which a PE is killed or stopped. The provider is the one that
//! `FI_PROVIDER` names. `scripts/test libfabric` runs them on each.

use std::time::Duration;

use farput::{Backend, Builder, Context, ContextOptions, Error, Job, Loss, Result, Slice};
use farput_test_support::pes::{self, Pe};
use rustix::process::{Pid, Signal, WaitOptions, waitpid};

/// Long enough that the provider uses the caller's buffer in place, where it can.
const LEN: usize = 1 << 20;

fn builder() -> Builder {
    Builder::new().backend(Backend::Libfabric).shared_memory(false).heap_size(8 << 20)
}

/// Runs `first` on PE 0 once all three PEs are connected. The others serve it until they are told.
fn play(
    builder: &Builder,
    first: impl FnOnce(Context<'_>, Slice<'_, u8>) -> Result<()>,
) -> Result<()> {
    let job: Job = builder.start()?;
    let pe = job.context();
    let array = pe.alloc::<u8>(LEN)?;
    pe.write(&array, &vec![pe.pe() as u8 + 1; LEN])?;
    pe.barrier_all()?;
    (0..3).try_for_each(|peer| pe.get(&mut vec![0; LEN], &array, peer))?;
    pe.barrier_all()?;
    pe.quiet()?;
    pes::say("ready");
    pes::listen();
    // No operation is in flight now. Opening a context waits for any poll that is still serving one,
    // so this PE cannot be stopped while it holds a lock of the `shm` provider's.
    drop(job.new_context(ContextOptions::default())?);
    pes::say("idle");
    pes::listen();
    if pe.pe() == 0 {
        first(pe, (&array).into())?;
        let mut bytes = vec![0; LEN];
        pe.get(&mut bytes, &array, 2)?;
        assert!(bytes == vec![3; LEN], "PE 2 is still reached");
        pes::say("done");
        pes::listen();
    }
    Ok(())
}

fn start() -> [Pe; 3] {
    let mut all = pes::start_until_ready(pes::by_hand(3));
    for pe in &mut all {
        pe.tell("settle");
        assert_eq!(pe.hear(), "idle");
    }
    all.try_into().unwrap()
}

fn stop(pe: &Pe) {
    pe.signal(Signal::STOP);
    waitpid(Some(Pid::from_child(&pe.child)), WaitOptions::UNTRACED).unwrap();
}

fn end(mut first: Pe, others: impl IntoIterator<Item = Pe>) {
    assert_eq!(first.hear(), "done");
    for mut pe in others.into_iter().chain([first]) {
        pe.tell("end");
        pe.finish();
    }
}

#[test]
#[ignore = "it needs libfabric"]
fn a_killed_peer_is_named_and_the_others_go_on() -> Result<()> {
    if pes::is_pe() {
        return play(&builder(), |pe, array| {
            assert_eq!(pe.get(&mut vec![0; LEN], array, 1), Err(Error::PeerFailed { pe: 1 }));
            pe.acknowledge_failure(1)
        });
    }
    let [mut first, victim, last] = start();
    // It is stopped first, so that it dies with PE 0's get perhaps in flight, and never answered.
    stop(&victim);
    first.tell("go");
    let process = victim.child.id();
    drop(victim);
    end(first, [last]);
    // The `shm` provider leaves these behind when its process is killed.
    for file in std::fs::read_dir("/dev/shm").unwrap().flatten() {
        if file.file_name().to_string_lossy().starts_with(&format!("{process}:")) {
            std::fs::remove_file(file.path()).unwrap();
        }
    }
    Ok(())
}

#[test]
#[ignore = "it needs libfabric"]
fn a_get_that_times_out_on_a_stopped_peer_leaves_its_buffer_alone() -> Result<()> {
    if pes::is_pe() {
        return play(&builder(), |pe, array| {
            let mut bytes = vec![0; LEN];
            let error = pe.within(Duration::from_millis(50)).get(&mut bytes, array, 1).unwrap_err();
            assert!(matches!(error, Error::Timeout { .. }), "{error}");
            // A copied get costs only the call. One that works in place costs the peer.
            if error.loss() == Loss::Peer(1) {
                pe.acknowledge_failure(1)?;
            }
            pe.get(&mut vec![0; LEN], array, 2)?;
            pes::say("timed out");
            pes::listen();
            for _ in 0..200 {
                pe.progress()?;
                std::thread::sleep(Duration::from_millis(1));
            }
            assert!(bytes == vec![0; LEN], "the get wrote to its buffer after it had timed out");
            Ok(())
        });
    }
    let [mut first, victim, last] = start();
    stop(&victim);
    first.tell("go");
    assert_eq!(first.hear(), "timed out");
    victim.signal(Signal::CONT);
    first.tell("go");
    end(first, [victim, last]);
    Ok(())
}

#[test]
#[ignore = "it needs libfabric"]
fn a_job_leaves_the_signal_handlers_as_they_were() -> Result<()> {
    if !pes::is_pe() {
        pes::finish_all(pes::start_all(pes::by_hand(2)));
        return Ok(());
    }
    // The C library catches two signals of its own from the first thread on, which has been started.
    let caught = || {
        let status = std::fs::read_to_string("/proc/self/status").unwrap();
        let mask = status.lines().find_map(|line| line.strip_prefix("SigCgt:")).unwrap();
        u64::from_str_radix(mask.trim(), 16).unwrap() & 0x7fff_ffff
    };
    let before = caught();
    let job = builder().start()?;
    pes::pass_round(job.context())?;
    assert_eq!(caught(), before);
    job.finish()
}
