//! Peers that stop answering, for a while or for good. MPI itself would wait for them.

use std::process::{self, Command};
use std::time::Duration;
use std::{env, fs, thread};

use farput::{Compare, Context, ContextOptions, CoreError, Loss};

use crate::launch::{Launch, builder, has_two_hosts};
use crate::operations::pass_around;

/// Several of the pieces in which a transfer is copied, and a part of one.
const LARGE: usize = (3 << 20) + 1001;

fn pattern() -> Vec<u8> {
    (0..LARGE).map(|at| (at % 251) as u8).collect()
}

/// The process id of PE 1, on every PE. The hosts of these tests share their processes.
fn process_of_pe_1(pe: Context<'_>) -> i32 {
    let id = pe.alloc::<i32>(1).unwrap();
    pe.write(&id, &[process::id() as i32]).unwrap();
    pe.broadcast(&pe.team_world(), &id, &id, 1).unwrap();
    pe.barrier_all().unwrap();
    pe.g(id.at(0), pe.pe()).unwrap()
}

fn signal(process: i32, number: i32) {
    // SAFETY: it only sends a signal, to a rank of this test.
    assert_eq!(unsafe { libc::kill(process, number) }, 0);
}

fn await_stop(process: i32) {
    let has_stopped = |task: fs::DirEntry| {
        fs::read_to_string(task.path().join("status")).is_ok_and(|it| it.contains("T (stopped)"))
    };
    while !fs::read_dir(format!("/proc/{process}/task")).unwrap().flatten().all(has_stopped) {
        thread::sleep(Duration::from_millis(1));
    }
}

#[test]
fn a_deadline_ends_each_call_to_a_paused_peer_and_loses_nothing() {
    Launch::of(2).like_a_network().run(|| {
        let job = builder().start().unwrap();
        let pe = job.context();
        let (data, words) = (pe.alloc::<u8>(LARGE).unwrap(), pe.alloc_zeroed::<u64>(2).unwrap());
        let inbox = pe.alloc_zeroed::<u8>(LARGE).unwrap();
        pe.write(&data, &pattern()).unwrap();
        let peer = process_of_pe_1(pe);
        if pe.pe() == 1 {
            pe.wait_until(words.at(1), Compare::Eq, 1).unwrap();
        } else {
            let hasty = pe.within(Duration::from_millis(50));
            let mut late = vec![0; LARGE];
            let calls: [&mut dyn FnMut() -> Result<(), CoreError>; 5] = [
                &mut || hasty.get(&mut late, &data, 1),
                &mut || hasty.put(&inbox, &pattern(), 1),
                &mut || hasty.fetch_add(words.at(0), 1, 1).map(drop),
                &mut || hasty.compare_swap(words.at(0), 9, 0, 1).map(drop),
                &mut || hasty.p(words.at(0), 0, 1).and_then(|()| hasty.quiet()),
            ];
            for call in calls {
                signal(peer, libc::SIGSTOP);
                await_stop(peer);
                let outcome = call();
                signal(peer, libc::SIGCONT);
                let error = outcome.unwrap_err();
                assert!(matches!(error, CoreError::Timeout { .. }), "{error}");
                assert_eq!(error.loss(), Loss::Call);
                pe.quiet().unwrap();
                assert_eq!(pe.g(data.at(250), 1), Ok(250));
            }
            assert!(late.iter().all(|&byte| byte == 0), "a get wrote to its buffer after it ended");
            pe.get(&mut late, &inbox, 1).unwrap();
            assert!(late == pattern(), "a put that timed out sent other bytes than its own");
            pe.p(words.at(1), 1, 1).unwrap();
        }
        pass_around(&job);
        job.finish().unwrap();
    });
}

#[test]
fn what_is_left_of_a_put_that_timed_out_goes_with_its_segment() {
    Launch::of(2).like_a_network().run(|| {
        let job = builder().start().unwrap();
        let (pe, team) = (job.context(), job.context().team_world());
        let own = job.new_context(ContextOptions::default()).unwrap();
        let (old, peer) = (job.add_segment(&team, LARGE).unwrap(), process_of_pe_1(pe));
        if pe.pe() == 0 {
            signal(peer, libc::SIGSTOP);
            await_stop(peer);
            let hasty = own.context().within(Duration::from_millis(50));
            let outcome = hasty.put(old.as_slice(), &pattern(), 1);
            signal(peer, libc::SIGCONT);
            assert!(matches!(outcome, Err(CoreError::Timeout { .. })), "{outcome:?}");
            // The quiet after this also delivers the pieces that have left.
            pe.p(old.as_slice::<u8>().at(0), 0, 1).unwrap();
        }
        old.remove().unwrap();
        // It takes the same offsets.
        let new = job.add_segment(&team, LARGE).unwrap();
        own.context().quiet().unwrap();
        pe.barrier_all().unwrap();
        let mut found = vec![1_u8; LARGE];
        pe.read(&mut found, new.as_slice()).unwrap();
        assert!(found.iter().all(|&byte| byte == 0), "the put went on into another segment");
        pe.barrier_all().unwrap();
    });
}

#[test]
#[ignore = "only over a network is MPI sure to wait"]
fn a_segment_keeps_its_memory_while_mpi_waits_for_a_peer() {
    Launch::of(2).like_a_network().run(|| {
        let job = builder().timeout(Duration::from_secs(3)).start().unwrap();
        let (pe, team) = (job.context().within(None), job.context().team_world());
        let (segment, word) = (job.add_segment(&team, 4096).unwrap(), pe.alloc_zeroed(1).unwrap());
        let peer = process_of_pe_1(pe);
        if pe.pe() == 1 {
            return assert_eq!(pe.wait_until(word.at(0), Compare::Eq, 1_u64), Ok(1));
        }
        signal(peer, libc::SIGSTOP);
        await_stop(peer);
        pe.p(segment.as_slice::<u64>().at(0), 1, 1).unwrap();
        let removed = segment.remove();
        signal(peer, libc::SIGCONT);
        assert!(removed.unwrap_err().to_string().contains("stays in use"));
        pe.p(word.at(0), 1, 1).unwrap();
    });
}

#[test]
fn large_transfers_arrive_whole_with_and_without_deadlines() {
    Launch::of(2).like_a_network().run(|| {
        for timeout in [None, Some(Duration::from_secs(200))] {
            let job = builder().start().unwrap();
            let (pe, other) = (job.context().within(timeout), 1 - job.context().pe());
            let data = pe.alloc_zeroed::<u8>(LARGE + 2).unwrap();
            // The first round connects, after which a transfer may take another way.
            for shift in [1, 2] {
                let (place, mut back) = (data.slice(shift..).unwrap(), vec![0; LARGE]);
                pe.put(place, &pattern(), other).unwrap();
                pe.barrier_all().unwrap();
                pe.get(&mut back, place, other).unwrap();
                assert!(back == pattern());
                pe.read(&mut back, place).unwrap();
                assert!(back == pattern());
                pe.barrier_all().unwrap();
            }
        }
    });
}

#[test]
fn a_pe_that_has_timed_out_does_not_wait_for_good_to_drop_its_job() {
    let outcome = Launch::of(2).outcome(|| {
        let job = builder().timeout(Duration::from_secs(1)).start().unwrap();
        if job.context().pe() == 1 {
            thread::sleep(Duration::from_secs(1000));
        }
        assert!(matches!(job.context().barrier_all(), Err(CoreError::Timeout { .. })));
        drop(job);
        println!("PE 0 has dropped its job");
        process::exit(9);
    });
    if let Some((status, text)) = outcome {
        assert!(status != 0 && text.contains("PE 0 has dropped its job"), "{status}: {text}");
    }
}

/// PE 0 repeats a call on PE 1, with no deadline, until `lose` has made PE 1 fall silent.
fn ends_with_the_lost_pe_named(is_large_get: bool, lose: fn(farput::Job), restore: fn()) {
    let outcome = Launch::of(2).like_a_network().outcome(|| {
        let job = builder().start().unwrap();
        let pe = job.context();
        let (data, word) = (pe.alloc::<u8>(LARGE).unwrap(), pe.alloc_zeroed::<u64>(1).unwrap());
        if pe.pe() == 1 {
            pe.wait_until(word.at(0), Compare::Ge, 3).unwrap();
            return lose(job);
        }
        let mut buffer = vec![0; LARGE];
        let error = loop {
            let added = pe.fetch_add(word.at(0), 1, 1);
            match added.and_then(|_| pe.get(&mut buffer[..LARGE * is_large_get as usize], &data, 1))
            {
                Ok(()) => {}
                Err(error) => break error,
            }
        };
        drop(buffer);
        drop(job);
        println!("the call ended with {error:?}");
        restore();
        process::exit(9);
    });
    if let Some((_, text)) = outcome {
        assert!(text.contains("the call ended with PE 1 has failed"), "{text}");
    }
}

/// Stops serving at once, and only then lets the news of its failure out.
fn fail_in_silence(job: farput::Job) {
    let _paused = farput::mpi::pause();
    thread::sleep(Duration::from_millis(200));
    job.fail();
    thread::sleep(Duration::from_secs(1000));
}

#[test]
fn a_failed_peer_ends_an_atomic() {
    ends_with_the_lost_pe_named(false, fail_in_silence, || {});
}

#[test]
fn a_failed_peer_ends_a_large_get() {
    ends_with_the_lost_pe_named(true, fail_in_silence, || {});
}

#[test]
#[ignore = "it cuts the link of scripts/two-hosts"]
fn a_cut_link_ends_an_atomic() {
    fn set_link(host: &str, state: &str) {
        let link = env::var("TWO_HOSTS_LINK").unwrap();
        let ip = Command::new("ip").args(["-n", host, "link", "set", &link, state]).status();
        assert!(ip.unwrap().success());
    }
    assert!(has_two_hosts(), "run it within scripts/two-hosts");
    let cut = |_job| {
        set_link("second", "down");
        thread::sleep(Duration::from_secs(1000));
    };
    // The launcher needs the link to end the job.
    ends_with_the_lost_pe_named(false, cut, || set_link("second", "up"));
}
