//! Counts the bytes that pass between each pair of members. Timing on one GPU would not reveal an
//! algorithm that overloads real links.

use std::cell::RefCell;
use std::ops::Range;

use farput::gpu::Buffer;
use farput::{GpuArray, Reduction};

use super::{Member, SMALL_WORKSPACE, on_cpu};
use crate::form::Rig;
use crate::{Outcome, ensure};

pub const PES: usize = 4;

thread_local! {
    /// Where this PE's blocks have read or written 16 bytes, and whether they wrote.
    static ACCESSES: RefCell<Vec<(u64, bool)>> = const { RefCell::new(Vec::new()) };
}

extern "C" fn count(address: u64, writes: bool) {
    ACCESSES.with_borrow_mut(|accesses| accesses.push((address, writes)));
}

/// A large all-reduce sends each other member two slices, so 2(n-1)/n of the array in all. So
/// does the root of a broadcast, and the others pass one slice on. It needs the kernels as plain C++.
pub fn between_pairs(rig: &Rig<'_>) -> Outcome {
    const LEN: usize = 1 << 17;
    /// The part of a call's header that is counted with the data.
    const HEADER: u64 = 16;
    const SLICE: u64 = (4 * LEN / PES) as u64;
    let (pe, world) = (rig.job.context(), rig.job.context().team_world());
    let member = Member::new(rig, &world)?;
    let (symmetric, ordinary) =
        (pe.alloc_zeroed::<f32>(LEN)?, Buffer::<f32>::zeroed(&rig.platform, LEN)?);
    let sent = pe.alloc_zeroed::<u64>(PES)?;
    let mut memories: Vec<(usize, Range<u64>)> = Vec::new();
    for (owner, &workspace) in member.communicator.workspaces().iter().enumerate() {
        let array = rig.job.device_address(&symmetric, owner)?.ok_or("it is not mapped")?;
        memories.push((owner, workspace..workspace + SMALL_WORKSPACE as u64));
        memories.push((owner, array..array + 4 * LEN as u64));
    }
    // SAFETY: this is the function's type.
    let counter = unsafe {
        on_cpu()?.0.get::<extern "C" fn(Option<extern "C" fn(u64, bool)>)>(b"count_traffic")
    }?;
    let mut calls = Vec::new();
    for array in [GpuArray::from(&symmetric), GpuArray::from(&ordinary)] {
        calls.extend([(array, true), (array, false)]);
    }
    member.queue.run_blocks_in_turn();
    counter(Some(count));
    for (array, reduces) in calls {
        member.run(|on| {
            if reduces {
                on.all_reduce(array, array, Reduction::Sum)
            } else {
                on.broadcast(array, array, 0)
            }
        })?;
        // By the member that they were written to, and by the one that they were read from.
        let mut bytes = [[0; PES]; 2];
        for (address, writes) in ACCESSES.take() {
            let owner = memories.iter().find(|(_, memory)| memory.contains(&address));
            owner.inspect(|&&(owner, _)| bytes[usize::from(!writes)][owner] += 16);
        }
        pe.write(&sent, &bytes[0])?;
        member.meet()?;
        (0..PES).try_for_each(|owner| pe.add(sent.at(pe.pe()), bytes[1][owner], owner))?;
        member.meet()?;
        let mut out = [0; PES];
        pe.read(&mut out, &sent)?;
        for other in (0..PES).filter(|&other| other != pe.pe()) {
            let slices = match (reduces, pe.pe(), other) {
                (true, ..) | (false, 0, _) => 2,
                (false, _, 0) => 0,
                _ => 1,
            };
            ensure(
                out[other] == slices * SLICE + HEADER,
                &format!("{out:?} has {slices} slices for PE {other}"),
            )?;
        }
    }
    member.meet()?;
    counter(None);
    Ok(())
}
