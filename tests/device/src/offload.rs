//! Cases for what only the reverse-offload format has.

use farput::CoreError;

use crate::faults::cause;
use crate::form::Rig;
use crate::{Case, Outcome, ensure};

pub const CASES: &[(&str, Case)] =
    &[("collectives", collectives), ("beside a barrier", beside_a_barrier)];

/// Runs small collectives on the world, and large ones on the first PEs in reverse order.
fn collectives(rig: &Rig<'_>) -> Outcome {
    let (pe, device) = (rig.job.context(), &rig.device);
    let size = pe.size().min(2);
    let reversed = match pe.split_strided(&pe.team_world(), size - 1, -1, size)? {
        Some(team) => Some([team.rank() as u64, size as u64, device.communicator(team)?]),
        None => None,
    };
    for (team, count) in [(Some([pe.pe() as u64, pe.size() as u64, 0]), 3), (reversed, 20_000)] {
        let arrays = pe.alloc::<u64>(2 * pe.size() * count)?;
        let Some([rank, size, communicator]) = team else {
            // These match the two barriers in the members' call of `Rig::run`.
            (0..2).try_for_each(|_| pe.barrier_all())?;
            continue;
        };
        let words = [device.address(&arrays)?, communicator, rank, size, count as u64];
        // SAFETY: the arrays are as long as is said.
        unsafe { rig.run("collectives", rig.form.grid(1, 128), &words) }?;
    }
    Ok(())
}

fn beside_a_barrier(rig: &Rig<'_>) -> Outcome {
    let words = rig.job.context().alloc_zeroed::<u64>(3)?;
    // SAFETY: the kernel uses three words.
    unsafe { rig.run("beside_a_barrier", (2, 1), &[rig.device.address(&words)?]) }
}

pub fn bad_collectives(rig: &Rig<'_>) -> Outcome {
    let words = rig.job.context().alloc_zeroed::<u64>(2)?;
    for communicator in [0, 9] {
        let fresh = Rig::new(rig.job, rig.form)?;
        let arguments = [fresh.device.address(&words)?, communicator];
        // SAFETY: the proxy refuses each mistake, which is what is tested.
        unsafe { fresh.run_alone("bad_collective", (1, 1), &arguments) }?;
        let named = match cause(fresh.device.quiet()) {
            Some(CoreError::NotSymmetric { len: 8, .. }) => communicator == 0,
            Some(CoreError::Invalid { rule }) => communicator != 0 && rule.contains("communicator"),
            _ => false,
        };
        ensure(named, "the host names the mistake")?;
    }
    Ok(())
}
