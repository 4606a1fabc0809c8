//! `Job::shrink`: a new job of the survivors, or the same error on all of them.

use std::sync::Arc;
use std::sync::Barrier;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use farput::{Builder, Error, Job, Loss, Reduction, Result, Shrunk};
use farput_backend_ipc::Ipc;
use farput_test_support::pes::*;
use rustix::process::Signal;

fn builder() -> Builder {
    Builder::new().heap_size(1 << 20)
}

/// Checks by a collective of the new job that its PEs are the old job's `survivors`, and finishes it.
fn finish_among(old_pe: usize, shrunk: Shrunk, survivors: &[usize]) -> Result<()> {
    let (pe, world) = (shrunk.job.context(), shrunk.job.context().team_world());
    for (old, new) in shrunk.new_ranks.iter().enumerate() {
        assert_eq!(*new, survivors.iter().position(|&survivor| survivor == old));
    }
    assert_eq!(pe.heap_usage().size, 1 << 20, "the settings carry over");
    let all = pe.alloc_zeroed::<usize>(pe.size())?;
    pe.p(all.at(pe.pe()), old_pe, pe.pe())?;
    pe.reduce(&world, &all, &all, Reduction::Sum)?;
    let mut seen = vec![0; pe.size()];
    pe.read(&mut seen, &all)?;
    assert_eq!(seen, survivors);
    drop((all, world));
    shrunk.job.finish()
}

fn await_failures(job: &Job, count: usize) {
    while job.context().failed_pes().count() < count {
        std::thread::sleep(Duration::from_millis(1));
    }
}

#[test]
fn the_survivors_of_pe_0_shrink_and_then_shrink_again() {
    if is_pe() {
        let first = builder().start().unwrap();
        let kept = first.context().alloc::<usize>(1).unwrap();
        first.context().write(&kept, &[100 + rank()]).unwrap();
        say("ready");
        await_failures(&first, 2);
        let second = first.shrink(None).unwrap();
        assert_eq!(second.new_ranks, [None, Some(0), Some(1), None, Some(2)]);
        assert_eq!(first.context().g(kept.at(0), rank()), Ok(100 + rank()));
        assert!(first.shrink(None).unwrap_err().to_string().contains("shrunk already"));
        drop(first);
        pass_round(second.job.context()).unwrap();
        say("shrunk");
        await_failures(&second.job, 1);
        let third = second.job.shrink(None).unwrap();
        return finish_among(second.job.context().pe(), third, &[1, 2]).unwrap();
    }
    let mut pes = start_until_ready(by_hand(5));
    drop([pes.remove(3), pes.remove(0)]);
    pes.iter_mut().for_each(|pe| assert_eq!(pe.hear(), "shrunk"));
    drop(pes.remove(0));
    finish_all(pes);
}

#[test]
fn a_pe_that_is_stopped_can_be_left_out() {
    if is_pe() {
        let job = builder().start().unwrap();
        say("ready");
        listen();
        return finish_among(rank(), job.shrink(Some(&[0])).unwrap(), &[1, 2, 3]).unwrap();
    }
    let mut pes = start_until_ready(by_hand(4));
    let stopped = pes.remove(0);
    stopped.signal(Signal::STOP);
    pes.iter_mut().for_each(|pe| pe.tell("shrink"));
    finish_all(pes);
}

#[test]
fn different_sets_are_an_error_on_all_who_then_call_again() -> Result<()> {
    let done = Barrier::new(4);
    let program = |job: &Job| {
        let me = job.context().pe();
        // PE 3 is alive and never calls, so a PE that does not leave it out must not wait for it.
        for odd_one in (0..3).filter(|_| me != 3) {
            let error = job.shrink(Some(if me == odd_one { &[] } else { &[3] })).unwrap_err();
            assert!(
                matches!(error, Error::Disagreement(_)) && error.loss() == Loss::Call,
                "{error}"
            );
            assert!(error.to_string().contains("leave out different PEs"), "{error}");
        }
        if me != 3 {
            finish_among(me, job.shrink(Some(&[3, 3]))?, &[0, 1, 2])?;
        }
        done.wait();
        Ok(())
    };
    builder().spawn(4, program).map(drop)
}

#[test]
fn a_member_that_dies_or_leaves_without_calling_is_named_by_all() -> Result<()> {
    let program = |job: &Job| {
        let me = job.context().pe();
        if me == 0 {
            job.fail();
        }
        if me < 2 {
            return Ok(());
        }
        assert_eq!(job.shrink(Some(&[1])).unwrap_err(), Error::PeerFailed { pe: 0 });
        assert_eq!(job.shrink(Some(&[0])).unwrap_err(), Error::PeerFinished { pe: 1 });
        finish_among(me, job.shrink(None)?, &[2, 3])
    };
    builder().spawn(4, program).map(drop)
}

#[test]
fn a_member_that_dies_while_the_new_job_starts_is_named_by_all() {
    if is_pe() {
        let make = |pes: &mut dyn farput::Bootstrap| {
            if pes.size() == 3 && rank() == 1 {
                rustix::process::kill_process(rustix::process::getpid(), Signal::KILL).unwrap();
            }
            Ok(Ipc::new())
        };
        let job = builder().transport(make).start().unwrap();
        say("ready");
        listen();
        assert_eq!(job.shrink(Some(&[0])).unwrap_err(), Error::PeerFailed { pe: 1 });
        return finish_among(rank(), job.shrink(Some(&[0, 1])).unwrap(), &[2, 3]).unwrap();
    }
    let mut pes = start_until_ready(by_hand(4));
    drop(pes.remove(0));
    pes.iter_mut().for_each(|pe| pe.tell("shrink"));
    finish_all(pes.split_off(1));
}

#[test]
fn one_members_own_error_fails_the_call_on_all() -> Result<()> {
    let (refusal, calls) = (Error::Invalid { rule: "not now" }, Arc::new(AtomicUsize::new(0)));
    // PE 2's transport is refused the second time, which is in the first shrink that gets that far.
    let make = move |pes: &mut dyn farput::Bootstrap| {
        let refuses = pes.rank() == 2 && calls.fetch_add(1, Relaxed) == 1;
        if refuses { Err(refusal) } else { Ok(Ipc::new()) }
    };
    let program = |job: &Job| {
        let me = job.context().pe();
        let left_out = |set: &'static [usize]| Some(if me == 2 { set } else { &[] });
        let expect = |own| if me == 2 { own } else { Error::FailedElsewhere { pe: 2 } };
        assert_eq!(
            job.shrink(left_out(&[7])).unwrap_err(),
            expect(Error::BadPe { pe: 7, size: 3 })
        );
        let error = job.shrink(left_out(&[2])).unwrap_err();
        assert_eq!(
            error,
            expect(Error::Invalid { rule: "a PE that is left out does not call shrink" })
        );
        assert_eq!(job.shrink(None).unwrap_err(), expect(refusal));
        finish_among(me, job.shrink(None)?, &[0, 1, 2])
    };
    builder().transport(make).spawn(3, program).map(drop)
}

#[test]
fn a_lone_survivor_goes_on_and_a_failed_pe_cannot() -> Result<()> {
    let program = |job: &Job| {
        if job.context().pe() == 0 {
            job.fail();
            assert_eq!(job.shrink(None).unwrap_err(), Error::Left);
            return Ok(());
        }
        finish_among(1, job.shrink(Some(&[0]))?, &[1])
    };
    builder().spawn(2, program).map(drop)
}

#[test]
fn a_member_that_never_calls_meets_the_deadline() {
    if is_pe() {
        let limit = (rank() == 0).then_some(Duration::from_millis(100));
        let job = builder().timeout(limit).start().unwrap();
        if rank() == 0 {
            let error = job.shrink(None).unwrap_err();
            assert!(
                matches!(error, Error::Timeout { .. }) && error.to_string().contains("PE 1"),
                "{error}"
            );
        }
        say("ready");
        return drop(listen());
    }
    let mut pes = start_until_ready(by_hand(2));
    pes.iter_mut().for_each(|pe| pe.tell("end"));
    finish_all(pes);
}
