//! Jobs on one machine that are too large for each PE to watch every other.

use std::time::Duration;

use farput::{Builder, Compare, Error, Job, Reduction};
use farput_test_support::pes::*;
use rustix::process::{Pid, Signal, WaitOptions, waitpid};

const PES: usize = 14;

fn start() -> Job {
    Builder::new().heap_size(1 << 20).start().unwrap()
}

fn stop(pe: &Pe) {
    pe.signal(Signal::STOP);
    waitpid(Some(Pid::from_child(&pe.child)), WaitOptions::UNTRACED).unwrap();
}

#[test]
fn all_name_a_killed_pe_a_killed_leader_and_many_killed_at_once() {
    if is_pe() {
        let job = start();
        pass_round(job.context()).unwrap();
        say("ready");
        let count = listen().parse().unwrap();
        while job.context().failed_pes().count() < count {
            std::thread::sleep(Duration::from_millis(2));
        }
        say(format_args!("{:?}", Vec::from_iter(job.context().failed_pes())));
        return drop(listen());
    }
    // In the last case, all the watchers of PE 5 die with it.
    for victims in [&[9][..], &[0], &[0, 1, 2, 3, 4, 5, 13]] {
        let mut pes = start_until_ready(by_hand(PES));
        victims.iter().for_each(|pe| stop(&pes[*pe]));
        victims.iter().rev().for_each(|pe| drop(pes.remove(*pe)));
        pes.iter_mut().for_each(|pe| pe.tell(victims.len()));
        pes.iter_mut().for_each(|pe| assert_eq!(pe.hear(), format!("{victims:?}")));
    }
}

#[test]
fn stopped_and_finished_pes_hold_up_neither_news_nor_the_first_use_of_their_memory() {
    const OBSERVER: usize = 2;
    const VICTIM: usize = 9;
    if is_pe() {
        let job = start();
        let (pe, word) = (job.context(), job.context().alloc_zeroed::<usize>(2).unwrap());
        pe.p(word.at(0), 100 + pe.pe(), pe.pe()).unwrap();
        pe.barrier_all().unwrap();
        say("ready");
        if listen() == "leave" {
            return;
        }
        for other in (0..PES).filter(|other| ![OBSERVER, VICTIM].contains(other)) {
            assert_eq!(pe.g(word.at(0), other), Ok(100 + other));
        }
        say("read");
        loop {
            match pe.wait_until(word.at(1), Compare::Ne, 0).unwrap_err() {
                Error::PeerFinished { pe: gone } => pe.acknowledge_failure(gone).unwrap(),
                error => return assert_eq!(error, Error::PeerFailed { pe: VICTIM }),
            }
        }
    }
    for is_stopped in [|_| true, |_| false, |pe: usize| pe.is_multiple_of(2)] {
        let mut pes = start_until_ready(by_hand(PES));
        for other in (0..PES).filter(|other| ![OBSERVER, VICTIM].contains(other)) {
            if is_stopped(other) {
                stop(&pes[other]);
            } else {
                pes[other].tell("leave");
                assert!(pes[other].status().success());
            }
        }
        pes[OBSERVER].tell("watch");
        assert_eq!(pes[OBSERVER].hear(), "read");
        pes[VICTIM].signal(Signal::KILL);
        pes.remove(OBSERVER).finish();
    }
}

#[test]
fn a_running_pe_has_as_many_descriptors_in_a_large_job_as_in_a_small_one() {
    if is_pe() {
        let job = start();
        job.context().barrier_all().unwrap();
        say(std::fs::read_dir("/proc/self/fd").unwrap().count());
        return job.finish().unwrap();
    }
    let counts = [6, 40].into_iter().flat_map(|size| start_all(by_hand(size)));
    let counts: Vec<usize> = counts.map(|mut pe| pe.hear_all()[0].parse().unwrap()).collect();
    // A monitor opens one more for a moment, to look for PEs that have ended.
    assert!(counts.iter().all(|count| count.abs_diff(counts[0]) <= 1), "{counts:?}");
}

#[test]
fn collectives_are_right_where_many_pes_take_turns_on_one_core() {
    const CROWD: usize = 67;
    let mut one = rustix::thread::CpuSet::new();
    one.set(rustix::thread::sched_getcpu());
    rustix::thread::sched_setaffinity(None, &one).unwrap();
    let collectives = |job: &Job| -> farput::Result<()> {
        let (pe, team) = (job.context(), job.context().team_world());
        for each in [1, 300] {
            let len = each * CROWD;
            let (from, to) = (pe.alloc::<u64>(len)?, pe.alloc::<u64>(len)?);
            let value = |rank: usize, at: usize| (rank << 20 | at) as u64;
            let sum = |at| (0..CROWD).map(|rank| value(rank, at)).sum();
            let holds = |len: usize, expected: &dyn Fn(usize) -> u64| {
                let mut got = vec![0; len];
                pe.read(&mut got, to.slice(..len)?)?;
                assert!(got.into_iter().eq((0..len).map(expected)));
                pe.barrier_all()
            };
            pe.write(&from, &Vec::from_iter((0..len).map(|at| value(pe.pe(), at))))?;
            pe.broadcast(&team, &to, &from, 5)?;
            holds(len, &|at| value(5, at))?;
            pe.reduce(&team, &to, &from, Reduction::Sum)?;
            holds(len, &sum)?;
            pe.reduce_scatter(&team, to.slice(..each)?, &from, Reduction::Sum)?;
            holds(each, &|at| sum(pe.pe() * each + at))?;
            pe.fcollect(&team, &to, from.slice(..each)?)?;
            holds(len, &|at| value(at / each, at % each))?;
            pe.alltoall(&team, &to, &from)?;
            holds(len, &|at| value(at / each, pe.pe() * each + at % each))?;
        }
        Ok(())
    };
    Builder::new().heap_size(1 << 20).spawn(CROWD, collectives).unwrap();
}
