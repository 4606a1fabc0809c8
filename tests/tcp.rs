//! Jobs over TCP whose PEs are processes: ports, forks, deaths, stops and cut links.
//!
//! The PEs share a machine, so they watch each other over local sockets. Only the TCP backend can
//! notice what happens to their loopback device.

use std::process::Command;
use std::time::Duration;

use farput::{Backend, Builder, Context, Error, Job};
use farput_test_support::pes::*;
use rustix::process::Signal;

/// More than a connection's buffers hold, in the library and in both kernels.
const LARGE: usize = 64 << 20;

fn start(link_timeout: &str) -> Job {
    let builder = Builder::new().backend(Backend::Tcp).shared_memory(false).heap_size(2 * LARGE);
    builder.setting("FARPUT_LINK_TIMEOUT", link_timeout).unwrap().start().unwrap()
}

/// The local address and the state of each of this process's TCP sockets, as the kernel writes them.
fn tcp_sockets() -> Vec<(String, String)> {
    let descriptors = std::fs::read_dir("/proc/self/fd").unwrap();
    let own: Vec<_> = descriptors.filter_map(|fd| fd.ok()?.path().read_link().ok()).collect();
    let read =
        |table| std::fs::read_to_string(format!("/proc/self/net/{table}")).unwrap_or_default();
    let socket = |line: &str| {
        let fields: Vec<_> = line.split_whitespace().collect();
        let is_own = own.contains(&format!("socket:[{}]", fields[9]).into());
        is_own.then(|| (fields[1].split(':').next().unwrap().into(), fields[3].into()))
    };
    (read("tcp") + &read("tcp6")).lines().filter_map(socket).collect()
}

#[test]
fn one_machine_opens_a_port_only_if_told_to_and_only_on_loopback() {
    if !is_pe() {
        return finish_all(start_all(by_hand(2)));
    }
    let job = Job::start().unwrap();
    pass_round(job.context()).unwrap();
    assert_eq!(tcp_sockets(), []);
    job.finish().unwrap();

    let job = start("35s");
    pass_round(job.context()).unwrap();
    let (loopback, listening) =
        (format!("{:08X}", u32::from_ne_bytes([127, 0, 0, 1])), "0A".into());
    assert!(tcp_sockets().contains(&(loopback, listening)));
    job.finish().unwrap();
    assert_eq!(tcp_sockets(), []);
}

#[test]
fn a_forked_child_keeps_no_socket_and_disturbs_none() {
    if !is_pe() {
        return finish_all(start_all(by_hand(2)));
    }
    let job = start("35s");
    let word = job.context().alloc_zeroed::<u64>(1).unwrap();
    job.context().add(word.at(0), 1, 1 - rank()).unwrap();
    // SAFETY: the child takes no lock of another thread's, and leaves by `_exit`.
    unsafe {
        let (child, mut status) = (libc::fork(), -1);
        if child == 0 {
            let is_right = tcp_sockets().is_empty() && job.context().quiet().is_err();
            drop(job);
            libc::_exit(i32::from(!is_right));
        }
        assert_eq!((libc::waitpid(child, &mut status, 0), status), (child, 0));
    }
    job.context().barrier_all().unwrap();
    assert_eq!(job.context().g(word.at(0), 1 - rank()), Ok(1));
    job.finish().unwrap();
}

/// In a PE: checks that an atomic on `other` works.
fn reaches(pe: Context<'_>, word: farput::Var<'_, u64>, other: usize) {
    let before = pe.fetch_add(word, 1, other).unwrap();
    assert_eq!(pe.g(word, other), Ok(before + 1));
}

#[test]
fn a_peer_that_is_killed_during_transfers_is_named_and_survivors_go_on() {
    if !is_pe() {
        let mut pes = start_until_ready(by_hand(3));
        pes.pop().unwrap().signal(Signal::KILL);
        return finish_all(pes);
    }
    let job = start("35s");
    let (pe, mut data) = (job.context(), vec![1_u64; 1 << 19]);
    let array = pe.alloc_zeroed::<u64>(data.len()).unwrap();
    say("ready");
    let error = loop {
        let outcome = match rank() {
            0 => pe.put(&array, &data, 2),
            1 => pe.get(&mut data, &array, 2),
            _ => return drop(listen()),
        };
        if let Err(error) = outcome {
            break error;
        }
    };
    assert_eq!(error, Error::PeerFailed { pe: 2 });
    pe.acknowledge_failure(2).unwrap();
    reaches(pe, array.at(0), 1 - rank());
    assert_eq!(job.finish(), Err(Error::PeerFailed { pe: 2 }));
}

#[test]
fn a_stopped_peer_with_full_buffers_outlasts_the_link_timeout_and_holds_up_nobody() {
    if !is_pe() {
        let mut pes = start_until_ready(by_hand(3));
        pes[2].signal(Signal::STOP);
        pes[0].tell("put");
        assert_eq!(pes[0].hear(), "waited");
        pes[2].signal(Signal::CONT);
        return finish_all(pes);
    }
    let job = start("3s");
    let pe = job.context();
    let array = pe.alloc_zeroed::<u64>(LARGE / 8).unwrap();
    pe.quiet().unwrap();
    say("ready");
    if rank() == 0 {
        listen();
        std::thread::scope(|scope| {
            scope.spawn(|| pe.put(&array, &vec![7; LARGE / 8], 2).unwrap());
            for _ in 0..50 {
                std::thread::sleep(Duration::from_millis(100));
                reaches(pe, array.at(0), 1);
            }
            say("waited");
        });
        pe.quiet().unwrap();
        assert_eq!(pe.g(array.at(LARGE / 8 - 1), 2), Ok(7));
    }
    job.finish().unwrap();
}

/// Brings this thread's loopback device "up" or "down".
fn set_loopback(state: &str) {
    assert!(Command::new("ip").args(["link", "set", "lo", state]).status().unwrap().success());
}

/// Starts PEs in a new network namespace, which this thread enters too.
fn start_in_own_network(size: usize) -> Vec<Pe> {
    // SAFETY: it changes only this thread's network.
    assert_eq!(unsafe { libc::unshare(libc::CLONE_NEWNET) }, 0);
    set_loopback("up");
    start_until_ready(by_hand(size))
}

#[test]
#[ignore = "needs root, for a network namespace"]
fn a_cut_link_is_named_with_or_without_an_operation_in_flight() {
    if !is_pe() {
        let mut pes = start_in_own_network(2);
        set_loopback("down");
        pes[0].tell("add");
        // Neither leaves before both have noticed, since the other would hear of that.
        pes.iter_mut().for_each(|pe| assert_eq!(pe.hear(), "named"));
        pes.iter_mut().for_each(|pe| pe.tell("leave"));
        return finish_all(pes);
    }
    let job = start("3s");
    let pe = job.context().within(Duration::from_secs(100));
    let word = pe.alloc_zeroed::<u64>(1).unwrap();
    pe.quiet().unwrap();
    say("ready");
    let outcome = if rank() == 0 {
        listen();
        pe.fetch_add(word.at(0), 1, 1)
    } else {
        pe.wait_until(word.at(0), farput::Compare::Ne, 0)
    };
    assert_eq!(outcome, Err(Error::PeerFailed { pe: 1 - rank() }));
    say("named");
    listen();
}

#[test]
#[ignore = "needs root, for a network namespace"]
fn a_short_outage_loses_nothing() {
    if !is_pe() {
        let mut pes = start_in_own_network(4);
        set_loopback("down");
        pes.iter_mut().for_each(|pe| pe.tell("add"));
        std::thread::sleep(Duration::from_millis(2500));
        set_loopback("up");
        return finish_all(pes);
    }
    let job = start("10min");
    let pe = job.context();
    let sum = pe.alloc_zeroed::<u64>(1).unwrap();
    say("ready");
    listen();
    // The collectives so far have connected each PE to some of the others, but not to all.
    for value in 1..=1000 {
        (0..4).for_each(|other| pe.add(sum.at(0), value, other).unwrap());
    }
    pe.barrier_all().unwrap();
    assert_eq!(pe.g(sum.at(0), rank()), Ok(4 * 500_500));
    job.finish().unwrap();
}
