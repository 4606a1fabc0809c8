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

/// What the kernel does, in the order of its `perform`.
#[derive(Clone, Copy, Debug, Default)]
enum Task {
    #[default]
    Chain,
    Pairs,
    SendToNobody,
    SendToItself,
    Overlap,
    NegativeLength,
}

#[derive(Clone, Copy, Debug, Default)]
struct Launch {
    task: Task,
    /// The words of each array for each member.
    count: usize,
    root: usize,
    /// Whether the grid has fewer blocks than the communicator takes, and not more.
    is_small: bool,
    /// What is added to the handle's version.
    version: u64,
}

/// The words that `data` holds at first.
fn first(rank: usize, len: usize) -> Vec<u32> {
    (0..len).map(|at| (at + 1000 * rank) as u32).collect()
}

/// Runs the kernel, and returns its two arrays.
fn launch(member: &Member<'_>, launch: Launch) -> Outcome<[Vec<u32>; 2]> {
    let Launch { task, count, root, is_small, version } = launch;
    let Member { rig, communicator, queue } = member;
    let (rank, size) = (communicator.rank(), communicator.size());
    let data = Buffer::from_slice(&rig.platform, &first(rank, count * size))?;
    let (other, kernel) = (Buffer::<u32>::zeroed(&rig.platform, data.len())?, kernel(rig)?);
    let lengths = Buffer::<u64>::zeroed(&rig.platform, 2 * size)?;
    let mut arguments: Vec<u64> = bytemuck::cast_slice(communicator.handle()).into();
    arguments[0] += version;
    arguments.extend([data.address(), other.address(), lengths.address()]);
    arguments.extend([count as u64, root as u64, task as u64]);
    // On a GPU, each block's last warp is short.
    let grid = match (rig.form.is_gpu(), is_small) {
        (true, false) => Grid::in_3d([3, 4, 1], [10, 7, 1]),
        (true, true) => Grid::new(2, 100),
        (false, _) => Grid::new(if is_small { 2 } else { 4 }, 1),
    };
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
        let [data, other] = launch(&member, Launch { count, root, ..Launch::default() })?;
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

/// An uneven all-to-all, a ring of sends, and one send from the first member to the last.
pub fn pairs(rig: &Rig<'_>) -> Outcome {
    let world = rig.job.context().team_world();
    let member = Member::with(rig, &world, |options| options.blocks = Some(3))?;
    let (rank, size) = (world.rank(), world.size());
    for (count, is_small) in [(3, false), (20_001, true), (20_001, false)] {
        let got =
            launch(&member, Launch { task: Task::Pairs, count, is_small, ..Launch::default() })?;
        member.communicator.check()?;
        let total = count * size;
        let sent = |sender: usize, receiver: usize| count * ((sender + 2 * receiver) % 3) / 2;
        let after_all_to_all = |rank: usize| {
            let block = |sender: usize| {
                let skipped = (0..rank).map(|other| sent(sender, other)).sum();
                first(sender, total).into_iter().skip(skipped).take(sent(sender, rank))
            };
            (0..size).flat_map(block).chain(std::iter::repeat(0)).take(total).collect::<Vec<_>>()
        };
        let after_ring = |rank: usize| {
            let (previous, mut data) = ((rank + size - 1) % size, first(rank, total));
            let len = total / (previous + 1);
            data[..len].copy_from_slice(&after_all_to_all(previous)[..len]);
            data
        };
        let mut other = after_all_to_all(rank);
        if rank == size - 1 {
            other[..count].copy_from_slice(&after_ring(0)[1..=count]);
        }
        ensure(got == [after_ring(rank), other], &format!("blocks of up to {count} arrive"))?;
    }
    Ok(())
}

/// PE 0's kernel makes each mistake. Then the grids differ, and then both have another version's
/// handle.
pub fn misuse(rig: &Rig<'_>) -> Outcome {
    let world = rig.job.context().team_world();
    let outcome = |launched: Launch| {
        let member = Member::with(rig, &world, |options| options.blocks = Some(3))?;
        launch(&member, Launch { count: 3, ..launched }).map(|_| member.communicator.check())
    };
    let (right, is_first) = (Launch::default(), world.rank() == 0);
    let tasks = [Task::SendToNobody, Task::SendToItself, Task::Overlap, Task::NegativeLength];
    let mistakes = tasks.map(|task| Launch { task, ..right });
    for mistake in mistakes.into_iter().chain([Launch { root: 2, ..right }]) {
        let error = cause(outcome(if is_first { mistake } else { right })?);
        let is_named = match error {
            Some(CoreError::Invalid { rule }) => is_first && rule.contains("root or partner"),
            _ => !is_first && error == Some(CoreError::FailedElsewhere { pe: 0 }),
        };
        ensure(is_named, &format!("{error:?} names {mistake:?}"))?;
    }
    let error = cause(outcome(Launch { task: Task::Pairs, is_small: is_first, ..right })?);
    ensure(matches!(error, Some(CoreError::CallMismatch { .. })), "unequal grids are refused")?;
    let error = outcome(Launch { version: 1, ..right })?.err().map(|error| error.to_string());
    ensure(error.is_some_and(|text| text.contains("rebuild")), "another version is refused")
}
