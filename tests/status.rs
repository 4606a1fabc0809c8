//! What a job says of its waits, and the line that a timeout's message has.

use std::future::Future;
use std::pin::pin;
use std::task::Waker;
use std::time::{Duration, Instant};

use farput::status::{self, FindingKind, State, Status, Waiter};
use farput::{Builder, Compare, Condition, Error, Job, Result};
use farput_test_support::pes::{self, is_pe};
use rustix::process::Signal;

const POLL: Duration = Duration::from_millis(10);

fn small() -> Builder {
    Builder::new().heap_size(1 << 20)
}

/// Asks until the report `is_right`. A wait shows only once it has lasted a while.
fn eventually(mut ask: impl FnMut() -> Status, is_right: impl Fn(&Status) -> bool) -> Status {
    let since = Instant::now();
    loop {
        let status = ask();
        if is_right(&status) {
            return status;
        }
        assert!(since.elapsed() < Duration::from_secs(120), "it stays like this:\n{status}");
        std::thread::sleep(POLL);
    }
}

/// Asks until the rows are `expected`, which have no times.
fn await_rows(ask: impl FnMut() -> Status, expected: &[&str]) -> Status {
    let rows = |status: &Status| {
        let waits = status.groups.iter().flat_map(|it| it.waits.iter().map(|wait| (&it.pes, wait)));
        waits.map(|(pes, wait)| format!("{pes}: {wait}")).collect::<Vec<_>>()
    };
    eventually(ask, |status| rows(status) == expected)
}

fn findings(status: &Status) -> Vec<(FindingKind, Vec<usize>)> {
    status.findings.iter().map(|finding| (finding.kind, finding.pes.iter().collect())).collect()
}

#[test]
fn a_variable_is_shown_with_its_latest_value_until_the_wait_ends() -> Result<()> {
    let pe = |job: &Job| {
        let pe = job.context();
        let levels = pe.alloc_zeroed::<i32>(4)?;
        match pe.pe() {
            0 => {
                let set = "2: wait_until_all heap+0x0 < -5, but it is 0 (one of 4 variables)";
                let rows = ["1: wait_until heap+0x8 < -5, but it is 0", set];
                let status = await_rows(|| job.status(), &rows);
                assert_eq!(findings(&status), [(FindingKind::Awaited, vec![0])]);
                assert!(status.waits_of(1)[0].waited_ms >= 100);

                pe.p(levels.at(2), -1, 1)?;
                pe.put(&levels, &[-9, -9, -9, 3], 2)?;
                let set = "2: wait_until_all heap+0xc < -5, but it is 3 (one of 4 variables)";
                await_rows(|| job.status(), &["1: wait_until heap+0x8 < -5, but it is -1", set]);

                (1..3).try_for_each(|other| pe.put(&levels, &[-9; 4], other))?;
                await_rows(
                    || job.status(),
                    &["1-2: barrier of the world team: PE 0 has not arrived"],
                );
            }
            1 => drop(pe.wait_until(levels.at(2), Compare::Lt, -5)?),
            _ => pe.wait_until_all(Condition::new(&levels, Compare::Lt, -5))?,
        }
        pe.barrier_all()
    };
    small().spawn(3, pe).map(drop)
}

#[test]
fn a_lock_and_a_team_make_a_cycle() -> Result<()> {
    let pe = |job: &Job| {
        let pe = job.context();
        let (word, sum) = (pe.alloc_zeroed::<u64>(1)?, pe.alloc_zeroed::<u64>(1)?);
        let pair = pe.split_strided(&pe.team_world(), 1, 1, 2)?;
        let held = (pe.pe() == 1).then(|| pe.lock(word.at(0))).transpose()?;
        pe.barrier_all()?;
        let Some(pair) = pair else {
            let rows = [
                "1: reduce of the split team of PEs 1-2: PE 2 has not arrived",
                "2: lock heap+0x0, which PE 1 holds",
            ];
            let status = await_rows(|| job.status(), &rows);
            assert_eq!(findings(&status), [(FindingKind::Cycle, vec![1, 2])]);
            // That ends the wait for the lock, and then PE 2's departure ends the other.
            job.fail();
            return Ok(());
        };
        match held {
            Some(_) => assert!(pe.reduce(&pair, &sum, &sum, farput::Reduction::Sum).is_err()),
            None => assert!(pe.lock(word.at(0)).is_err()),
        }
        Ok::<_, Error>(())
    };
    small().spawn(3, pe).map(drop)
}

#[test]
fn futures_and_waits_in_slices_are_shown() -> Result<()> {
    let pe = |job: &Job| {
        let pe = job.context();
        let flag = pe.alloc_zeroed::<f64>(1)?;
        match pe.pe() {
            0 => {
                let is_long = |status: &Status, pe, by| {
                    let waits = status.waits_of(pe);
                    matches!(waits, [wait] if wait.by == by && wait.waited_ms > 300)
                };
                let are_long =
                    |it: &Status| is_long(it, 1, Waiter::Future) && is_long(it, 2, Waiter::Thread);
                let status = eventually(|| job.status(), are_long);
                assert_eq!(
                    status.waits_of(1)[0].to_string(),
                    "future: wait_until heap+0x0 > 0.5, but it is 0.0"
                );
                (1..3).try_for_each(|other| pe.p(flag.at(0), 1.0, other))?;
                await_rows(
                    || job.status(),
                    &["1-2: barrier of the world team: PE 0 has not arrived"],
                );
            }
            1 => {
                let mut wait = pin!(pe.nonblocking().wait_until(flag.at(0), Compare::Gt, 0.5));
                while wait
                    .as_mut()
                    .poll(&mut std::task::Context::from_waker(Waker::noop()))
                    .is_pending()
                {
                    std::thread::sleep(POLL);
                }
            }
            _ => while pe.within(POLL).wait_until(flag.at(0), Compare::Gt, 0.5).is_err() {},
        }
        pe.barrier_all()
    };
    small().spawn(3, pe).map(drop)
}

#[test]
fn a_timeout_says_what_was_seen_and_who_is_late() -> Result<()> {
    let pe = |job: &Job| {
        let pe = job.context();
        let flag = pe.alloc_zeroed::<u8>(1)?;
        pe.p(flag.at(0), 10 + pe.pe() as u8, pe.pe())?;
        let error = pe.within(POLL).wait_until(flag.at(0), Compare::Eq, 1).unwrap_err();
        // All four have now had the same timeout, and each message is still that of its own PE.
        pe.barrier_all()?;
        let line =
            format!("(PE {} in wait_until heap+0x0 == 1, but it is {})", pe.pe(), 10 + pe.pe());
        assert!(error.to_string().contains(&line), "{error}");

        if pe.pe() == 0 {
            let rows = [
                "1: wait_until heap+0x0 == 1, but it is 11",
                "2-3: barrier of the world team: PEs 0-1 have not arrived",
            ];
            await_rows(|| job.status(), &rows);
            // Its own partner is PE 3, which is not the one that is late.
            let error = pe.within(Duration::from_secs(1)).barrier_all().unwrap_err().to_string();
            assert!(
                error.contains("(PE 0 in barrier of the world team: PE 1 has not arrived)"),
                "{error}"
            );
            pe.p(flag.at(0), 1, 1)?;
        } else if pe.pe() == 1 {
            pe.wait_until(flag.at(0), Compare::Eq, 1)?;
        }
        pe.barrier_all()
    };
    small().spawn(4, pe).map(drop)
}

/// The one job of a test's process.
fn status_of(pe: &pes::Pe) -> Status {
    let [status] = <[_; 1]>::try_from(status::of_process(pe.child.id()).unwrap()).unwrap();
    status
}

#[test]
fn any_process_answers_for_the_job_even_one_that_is_stopped() -> Result<()> {
    if is_pe() {
        let job = small().start()?;
        pes::say("ready");
        if pes::rank() == 1 {
            pes::listen();
        }
        return job.finish();
    }
    let mut pes = pes::start_until_ready(pes::by_hand(3));
    await_rows(|| status_of(&pes[2]), &["0, 2: finish: PE 1 has not arrived"]);
    let status = eventually(
        || status_of(&pes[2]),
        |status| status.pes.iter().zip(&pes).all(|(told, pe)| told.process == Some(pe.child.id())),
    );

    pes[1].signal(Signal::STOP);
    for asked in &pes {
        // The stopped one answers by itself until the signal has reached all its threads.
        let ask = || {
            status::of_process(asked.child.id()).map_or(status.clone(), |mut jobs| jobs.remove(0))
        };
        let status =
            eventually(ask, |it| it.pes[1].state == State::Stopped && it.groups.len() == 2);
        assert_eq!(findings(&status), [(FindingKind::Awaited, vec![1])]);
        assert_eq!(status.pes[1].process, Some(pes[1].child.id()));
    }
    pes[1].signal(Signal::CONT);
    pes[1].tell("go");
    pes::finish_all(pes);
    Ok(())
}

#[test]
fn a_job_of_threads_answers_too_and_leaves_nothing_behind() -> Result<()> {
    if is_pe() {
        small().spawn(2, |job| {
            if job.context().pe() == 0 {
                pes::say("ready");
                pes::listen();
            }
            job.context().barrier_all()
        })?;
        pes::say("ended");
        pes::listen();
        return Ok(());
    }
    let mut process = pes::start_until_ready(vec![pes::under(&[])]).remove(0);
    await_rows(|| status_of(&process), &["1: barrier of the world team: PE 0 has not arrived"]);
    process.tell("go");
    assert_eq!(process.hear(), "ended");
    let error = status::of_process(process.child.id()).unwrap_err().to_string();
    assert!(error.contains("is a PE of a running job"), "{error}");
    process.tell("go");
    process.finish();
    Ok(())
}
