//! Collectives that a kernel calls from its whole grid, through `grid.cu`.

use std::sync::{Arc, OnceLock};

use farput::CoreError;
use farput::gpu::{Buffer, Grid, Kernels};

use super::{GRID_SOURCE, Member, on_cpu};
use crate::faults::cause;
use crate::form::Rig;
use crate::{Outcome, ensure};

fn kernel(rig: &Rig<'_>) -> Outcome<Arc<dyn Kernels>> {
    static ON_GPU: OnceLock<Outcome<Arc<dyn Kernels>>> = OnceLock::new();
    if !rig.form.is_gpu() {
        return Ok(on_cpu()?.clone());
    }
    let compile = || {
        let kernels = rig.platform.clone().kernels(GRID_SOURCE, &[])?;
        kernels.load_now(c"whole_grid")?;
        Ok(kernels.into())
    };
    Ok(ON_GPU.get_or_init(compile).as_ref().map_err(ToString::to_string)?.clone())
}

/// Runs the kernel on `count` words for each member, and returns its two arrays.
fn launch(member: &Member<'_>, count: usize, root: usize, version: u64) -> Outcome<[Vec<u32>; 2]> {
    let Member { rig, communicator, queue } = member;
    let first = (0..count * communicator.size()).map(|at| (at + 1000 * communicator.rank()) as u32);
    let data = Buffer::from_slice(&rig.platform, &Vec::from_iter(first))?;
    let (other, kernel) = (Buffer::<u32>::zeroed(&rig.platform, data.len())?, kernel(rig)?);
    let mut arguments: Vec<u64> = bytemuck::cast_slice(communicator.handle()).into();
    arguments[0] += version;
    arguments.extend([data.address(), other.address(), count as u64, root as u64]);
    // There are more blocks than the communicator takes, and their last warps are short.
    let grid = if rig.form.is_gpu() { Grid::in_3d([3, 4, 1], [10, 7, 1]) } else { Grid::new(4, 1) };
    member.meet()?;
    // SAFETY: these are the kernel's arguments, and it ends within this function.
    unsafe { kernel.enqueue(queue.raw(), c"whole_grid", grid, &arguments) }?;
    queue.synchronize()?;
    let arrays = [data.to_vec()?, other.to_vec()?];
    member.meet()?;
    Ok(arrays)
}

pub fn chain(rig: &Rig<'_>) -> Outcome {
    let world = rig.job.context().team_world();
    let member = Member::with(rig, &world, |options| options.blocks = Some(3))?;
    let (size, root) = (world.size(), 1);
    for count in [3, 20_001] {
        let [data, other] = launch(&member, count, root, 0)?;
        member.communicator.check()?;
        let sum = |at: usize| size * (at + 1) + 500 * size * (size - 1);
        // After the all-to-all, block j of rank i is block i of the sums plus j. The last rank's
        // are the largest.
        let gathered = |at: usize| (sum((size - 1) * count + at % count) + at / count) as u32;
        ensure(
            data.into_iter().eq((0..count * size).map(gathered)),
            "the chain's result is right",
        )?;
        let terms = if world.rank() == root { size } else { 1 };
        let spread = |at: usize| (terms * (at + 1000 * root + 1)) as u32;
        ensure(other.into_iter().eq((0..count * size).map(spread)), "the root's sum is right")?;
    }
    Ok(())
}

/// PE 0's kernel names a root that is no member, and then both have another version's handle.
pub fn misuse(rig: &Rig<'_>) -> Outcome {
    let world = rig.job.context().team_world();
    let member = Member::new(rig, &world)?;
    launch(&member, 3, if world.rank() == 0 { 2 } else { 0 }, 0)?;
    let error = cause(member.communicator.check());
    let is_named = match world.rank() {
        0 => matches!(error, Some(CoreError::Invalid { rule }) if rule.contains("root")),
        _ => error == Some(CoreError::FailedElsewhere { pe: 0 }),
    };
    ensure(is_named, &format!("{error:?} names the mistake"))?;
    let member = Member::new(rig, &world)?;
    launch(&member, 3, 0, 1)?;
    let error = member.communicator.check().err().map(|error| error.to_string());
    ensure(error.is_some_and(|text| text.contains("rebuild")), "another version is refused")
}
