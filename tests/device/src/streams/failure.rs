//! Operations on a stream after a PE has failed.

use farput::{Builder, Compare, CoreError, Loss};

use super::queue::Queue;
use crate::faults::{cause, in_seats};
use crate::form::{Form, Rig};
use crate::{Outcome, ensure};

/// Once the host has acknowledged the failure, only the operation itself can say that it did nothing.
pub fn dead_peer(builder: &Builder, form: &Form) -> Outcome {
    // PE 1 frees its memory only once PE 0 is done. The driver would block the free until PE 0's
    // kernel ends, and PE 0's copies until the free does.
    let running = std::sync::Mutex::new(());
    in_seats(2, |seat| {
        let job = builder.start_in_seat(seat)?;
        let pe = job.context();
        let words = pe.alloc_zeroed::<u64>(2)?;
        if pe.pe() == 1 {
            pe.barrier_all()?;
            pe.wait_until(words.at(0), Compare::Eq, 1)?;
            job.fail();
            drop(running.lock());
            return Ok(());
        }
        let _running = running.lock();
        let rig = Rig::new(&job, form)?;
        let queue = Queue::new(&rig)?;
        // The peer may fail before this put is known to be complete.
        let _ = pe.p(words.at(0), 1, 1);
        ensure(pe.wait_until(words.at(0), Compare::Eq, 1).is_err(), "the host's wait fails")?;
        let is_reported = |queued: farput::Result<()>, what: &str| -> Outcome {
            queued?;
            queue.synchronize()?;
            ensure(cause(rig.device.check()) == Some(CoreError::PeerFailed { pe: 1 }), what)?;
            Ok(rig.device.check()?)
        };
        let on = queue.on();
        is_reported(on.wait_until(words.at(0), Compare::Eq, 1), "a wait that gave up is reported")?;
        // The host's acknowledgement reaches the stream, so this wait goes on although it checks
        // for failures many times.
        pe.acknowledge_failure(1)?;
        on.wait_until(words.at(0), Compare::Eq, 1)?;
        std::thread::scope(|scope| -> Outcome {
            let late = scope.spawn(|| {
                std::thread::sleep(std::time::Duration::from_millis(50));
                pe.p(words.at(0), 1, 0).and_then(|()| pe.quiet_pe(0))
            });
            queue.synchronize()?;
            Ok(late.join().expect("it does not panic")?)
        })?;
        rig.device.check()?;
        // Loads and the GPU's atomics on a mapped heap cannot fail.
        if pe.address(&words, 0)?.is_some() {
            is_reported(on.get(words.slice(1..)?, &words, 1), "a failed get is reported")?;
            is_reported(on.add(words.at(0), 1, 1), "a failed atomic is reported")?;
        }
        is_reported(on.sync(&pe.team_world()), "a failed collective is reported")
    })
}

/// A kernel's bad call stops the device, whose stream calls then fail at once.
pub fn stopped(rig: &Rig<'_>) -> Outcome {
    let words = rig.job.context().alloc_zeroed::<u64>(2)?;
    let fresh = Rig::new(rig.job, rig.form)?;
    let queue = Queue::new(&fresh)?;
    let arguments = [fresh.device.address(&words)?, 0, farput::farput_core::queue::status::BAD_PE];
    // SAFETY: the header refuses the mistake.
    unsafe { fresh.run_alone("misuse", (1, 1), &arguments) }?;
    let loss = queue.on().quiet().err().map(|error| error.loss());
    ensure(loss == Some(Loss::Context), "the call says that the device is lost")
}

/// A wait on a variable ends when a PE drops its job.
pub fn dropped_peer(builder: &Builder, form: &Form) -> Outcome {
    in_seats(2, |seat| {
        let job = builder.start_in_seat(seat)?;
        let word = job.context().alloc_zeroed::<u64>(1)?;
        if job.context().pe() == 1 {
            return Ok(job.context().barrier_all()?);
        }
        let rig = Rig::new(&job, form)?;
        let queue = Queue::new(&rig)?;
        queue.on().wait_until(word.at(0), Compare::Eq, 1)?;
        queue.synchronize()?;
        let said = cause(rig.device.check());
        ensure(said == Some(CoreError::PeerFinished { pe: 1 }), &format!("{said:?} names PE 1"))
    })
}
