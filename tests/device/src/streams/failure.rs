//! Operations on a stream after a PE has failed.

use farput::{Builder, Compare, CoreError};

use super::queue::Queue;
use crate::faults::{cause, in_seats};
use crate::form::{Bench, Form};
use crate::{Outcome, ensure};

/// The host has acknowledged the failure, so only the operation itself can say that it did nothing.
pub fn dead_peer(builder: &Builder, form: &Form) -> Outcome {
    in_seats(2, |seat| {
        let job = builder.start_in_seat(seat)?;
        let pe = job.context();
        let words = pe.alloc_zeroed::<u64>(2)?;
        if pe.pe() == 1 {
            pe.barrier_all()?;
            pe.wait_until(words.at(0), Compare::Eq, 1)?;
            job.fail();
            return Ok(());
        }
        let bench = Bench::new(&job, form)?;
        let queue = Queue::new(&bench)?;
        // The peer may fail before this put is known to be complete.
        let _ = pe.p(words.at(0), 1, 1);
        ensure(pe.wait_until(words.at(0), Compare::Eq, 1).is_err(), "the host's wait fails")?;
        pe.acknowledge_failure(1)?;
        let is_reported = |queued: farput::Result<()>, what: &str| -> Outcome {
            queued?;
            queue.synchronize()?;
            ensure(cause(bench.device.check()) == Some(CoreError::PeerFailed { pe: 1 }), what)?;
            Ok(bench.device.check()?)
        };
        let on = queue.on();
        is_reported(on.wait_until(words.at(0), Compare::Eq, 1), "a wait that gave up is reported")?;
        // Loads and the GPU's atomics on a mapped heap cannot fail.
        if pe.address(&words, 0)?.is_some() {
            is_reported(on.get(words.slice(1..)?, &words, 1), "a failed get is reported")?;
            is_reported(on.add(words.at(0), 1, 1), "a failed atomic is reported")?;
        }
        is_reported(on.sync(&pe.team_world()), "a failed collective is reported")
    })
}
