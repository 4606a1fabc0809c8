//! Peers that stop answering, for a while or for good. MPI itself would wait for them.

use std::process::{self, Command};
use std::time::Duration;
use std::{env, thread};

use farput::Compare;

use crate::launch::{Launch, builder, has_two_hosts};

/// Several of the pieces in which a transfer is copied, and a part of one.
const LARGE: usize = (3 << 20) + 1001;

fn pattern() -> Vec<u8> {
    (0..LARGE).map(|at| (at % 251) as u8).collect()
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
        assert!(text.contains("the call ended with PeerFailed { pe: 1 }"), "{text}");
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
