//! Jobs that restart, end early or end badly.

use std::time::Duration;
use std::{fs, process, thread};

use farput::{Compare, CoreError, PeerState};
use farput_backend_ipc::{Ipc, SharedMemory};
use farput_backend_ro_mpi::{Communicator, Mpi};
use farput_core::{
    Block, Bootstrap, Capabilities, Endpoint, Parts, Peer, Segment, Transport, Wait, World,
};

use crate::launch::{Launch, builder};
use crate::operations::pass_around;

#[test]
fn jobs_restart_without_leaking() {
    Launch::of(2).run(|| {
        let held = || {
            (0..5).for_each(|_| pass_around(&builder().start().unwrap()));
            // A thread that has been joined stays listed for a moment.
            thread::sleep(Duration::from_millis(200));
            ["/proc/self/fd", "/proc/self/task"].map(|list| fs::read_dir(list).unwrap().count())
        };
        let (first, then) = (held(), held());
        assert!(then[0] <= first[0] + 2 && then[1] <= first[1], "{first:?} grew to {then:?}");
    });
}

#[test]
fn a_pe_that_ends_early_serves_the_others_to_their_end() {
    Launch::of(2).run(|| {
        let job = builder().start().unwrap();
        let pe = job.context();
        let word = pe.alloc_zeroed::<u64>(1).unwrap();
        if pe.pe() == 0 {
            while pe.peer_state(1).unwrap() == PeerState::Running {
                thread::yield_now();
            }
            // Longer than PE 1 would wait if it took this PE for failed.
            thread::sleep(Duration::from_secs(3));
            for value in 1..20 {
                pe.p(word.at(0), value, 1).unwrap();
                pe.quiet().unwrap();
                assert_eq!(pe.g(word.at(0), 1), Ok(value));
            }
            assert_eq!(pe.barrier_all(), Err(CoreError::PeerFinished { pe: 1 }));
        }
    });
}

#[test]
fn a_panic_reaches_the_peers_as_an_error() {
    Launch::of(3).run(|| {
        let first = std::panic::catch_unwind(|| {
            let job = builder().start().unwrap();
            let pe = job.context();
            let word = pe.alloc_zeroed::<u64>(1);
            assert_ne!(pe.pe(), 1, "PE 1 panics on purpose");
            word.and_then(|word| pe.wait_until(word.at(0), Compare::Eq, 1))
        });
        assert!(matches!(first, Err(_) | Ok(Err(CoreError::PeerFailed { pe: 1 }))), "{first:?}");
    });
}

/// Runs a job in which PE 1 calls `end` while PE 0 never looks at farput again.
fn ends_the_job(end: fn()) {
    let outcome = Launch::of(2).outcome(|| {
        let job = builder().start().unwrap();
        if job.context().pe() == 1 {
            println!("PE 1 ends");
            return end();
        }
        thread::sleep(Duration::from_secs(1000));
    });
    if let Some((status, text)) = outcome {
        assert!(status != 0 && text.contains("PE 1 ends"), "status {status}: {text}");
    }
}

#[test]
fn a_panic_ends_the_job_even_if_no_peer_notices() {
    ends_the_job(|| panic!("on purpose"));
}

#[test]
fn an_exit_in_mid_job_ends_it() {
    ends_the_job(|| process::exit(7));
}

#[test]
fn a_crash_ends_the_job() {
    ends_the_job(|| process::abort());
}

#[test]
fn ranks_may_all_exit_without_ending_their_job() {
    Launch::of(2).run(|| {
        let job = builder().start().unwrap();
        pass_around(&job);
        std::mem::forget(job);
    });
}

#[test]
fn a_forked_child_leaves_mpi_alone() {
    Launch::of(2).run(|| {
        let job = builder().start().unwrap();
        let mut status = -1;
        // SAFETY: the child only drops the job and exits, which farput allows.
        unsafe {
            match libc::fork() {
                0 => {
                    drop(job);
                    process::exit(0)
                }
                child => libc::waitpid(child, &mut status, 0),
            }
        };
        assert_eq!(status, 0);
        pass_around(&job);
    });
}

#[test]
fn a_disagreement_fails_every_rank_and_leaves_mpi_usable() {
    Launch::of(2).run(|| {
        let rank = builder().start().unwrap().context().pe();
        let error = builder().heap_size((1 + rank) << 20).start().unwrap_err().to_string();
        assert!(error.contains("FARPUT_HEAP_SIZE"), "{error}");
        pass_around(&builder().start().unwrap());
    });
}

/// Stands in for shared memory, and cannot attach on PE 1.
struct Broken;

// SAFETY: it maps nothing, and its endpoint is that of a transport with no segment.
unsafe impl Transport for Broken {
    fn capabilities(&self) -> Capabilities {
        Capabilities::MINIMAL
    }

    fn open(&self) -> farput_core::Result<impl Endpoint + '_> {
        Box::leak(Box::new(Ipc::new())).open()
    }

    unsafe fn attach(&self, _: &Segment, members: &mut dyn Bootstrap) -> farput_core::Result<()> {
        if members.rank() == 1 { Err(CoreError::Stopped) } else { Ok(()) }
    }

    fn detach(&self, _: &Segment) {}
}

/// Detaching from MPI waits for the other PEs, so they must hear of the failure first.
#[test]
fn a_failure_of_shared_memory_on_one_pe_fails_all_without_a_hang() {
    struct Yield;
    impl Wait for Yield {
        fn pause(&self, _: u32) {
            thread::yield_now();
        }
        fn now(&self) -> Duration {
            Duration::ZERO
        }
    }
    Launch::of(2).run(|| {
        let mut others = Communicator::world(Duration::from_secs(60)).unwrap();
        let mpi = Mpi::new(Communicator::world(Duration::from_secs(60)).unwrap()).unwrap();
        let (mut endpoint, memory) = (mpi.open().unwrap(), SharedMemory::new());
        let (mut peers, mut blocks) = ([Peer::default(), Peer::default()], [Block::default()]);
        let mut parts =
            Parts::new(&mpi, &mut endpoint, &memory, &Yield, &mut peers, &mut blocks, 4096);
        parts.nearby = Some(&Broken);
        // SAFETY: no world is leaked.
        let error = unsafe { World::new(parts, &mut others) }.unwrap_err();
        assert_eq!(
            error,
            [CoreError::FailedElsewhere { pe: 1 }, CoreError::Stopped][others.rank()]
        );
    });
}
