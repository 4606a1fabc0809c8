//! Cases that mean something only on a GPU, with a device heap.

use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::CudaContext;
use farput::CoreError;
use farput::gpu::Grid;
use farput::gpu::cuda::{Cuda, Program};

use super::cases::with_neighbours;
use crate::arrays::{expect, holding};
use crate::form::Rig;
use crate::{Outcome, ensure};

/// Each block adds a word from the far end of its shared memory to every PE's count, and waits until
/// that has reached `total`.
const GATHER: &str = r#"
#include <farput/device.hpp>
using farput::u64;
extern "C" __global__ void __launch_bounds__(1024, 2) gather(farput::Context pe, u64* count, u64 total, u64 last) {
    extern __shared__ u64 room[];
    if (farput::Block{}.rank() == 0) {
        room[last] = blockIdx.y + blockDim.z;
    }
    __syncthreads();
    if (farput::Block{}.rank() == 1) {
        for (int peer = 0; peer < pe.size(); ++peer) {
            pe.atomic_add(count, room[last], peer);
        }
        pe.wait_until(count, farput::Compare::Ge, total);
    }
    __syncthreads();
}"#;

fn gather(rig: &Rig<'_>) -> Outcome<(Arc<Cuda>, Program)> {
    let cuda = rig.job.cuda()?;
    let program = cuda.compile(GATHER, &[])?;
    program.prepare("gather")?;
    Ok((cuda, program))
}

/// The largest grids that two PEs may launch really are resident together, and one more is refused.
pub fn resident_launch(rig: &Rig<'_>) -> Outcome {
    const SHARED: u32 = 100 << 10;
    let (pe, (cuda, program)) = (rig.job.context(), gather(rig)?);
    let grid = |rows: u64| Grid::in_3d([1, rows as u32, 1], [16, 4, 2]).shared_memory(SHARED);
    let (count, stream) = (pe.alloc_zeroed::<u64>(1)?, cuda.stream()?);
    let rows = program.resident_blocks("gather", grid(1), 2)?;
    let total = 2 * (0..rows).map(|row| row + 2).sum::<u64>();
    let words =
        [rig.device.address(&count)?, total, u64::from(SHARED / 8 - 1)].map(u64::to_ne_bytes);
    let handle = rig.device.handle();
    let arguments = [handle.as_bytes(), &words[0], &words[1], &words[2]];
    // SAFETY: these are the kernel's arguments, and it ends within this function.
    let launch =
        |rows| unsafe { stream.launch_resident(&program, "gather", grid(rows), 2, &arguments) };
    let named = matches!(launch(rows + 1), Err(CoreError::Limit { limit, .. }) if limit == rows);
    ensure(named && rows > 0, "one block more is refused, and the largest grid named")?;
    pe.barrier_all()?;
    launch(rows).and(stream.synchronize())?;
    rig.device.quiet()?;
    pe.barrier_all()?;
    expect(pe, &count, [total])
}

/// An atomic that finds no room meets its deadline, and a store still releases the kernel.
pub fn full_gpu(rig: &Rig<'_>) -> Outcome {
    const RELEASE: u64 = 1 << 40;
    let (pe, (cuda, program)) = (rig.job.context(), gather(rig)?);
    let (words, stream) = (pe.alloc_zeroed::<u64>(2)?, cuda.stream()?);
    let other = rig.job.new_context(Default::default())?;
    let shaped = |blocks: u64| Grid::new(blocks as u32, 1024).shared_memory(8);
    let (blocks, handle) = (program.resident_blocks("gather", shaped(1), 1)?, rig.device.handle());
    let given = [rig.device.address(&words)?, RELEASE, 0].map(u64::to_ne_bytes);
    let arguments = [handle.as_bytes(), &given[0], &given[1], &given[2]];
    // SAFETY: these are the kernel's arguments, and dropping the stream waits for it.
    unsafe { stream.launch_resident(&program, "gather", shaped(blocks), 1, &arguments) }?;
    pe.wait_until(words.at(0), farput::Compare::Eq, blocks)?;
    let late = other.context().within(Duration::from_millis(50)).fetch_inc(words.at(1), 0);
    pe.p(words.at(0), RELEASE, 0)?;
    stream.synchronize()?;
    ensure(matches!(late, Err(CoreError::Timeout { .. })), &format!("{late:?} is a timeout"))?;
    ensure(pe.fetch(words.at(1), 0)? == 1, "it happens once there is room")?;
    Ok(rig.device.quiet()?)
}

/// cudarc's safe slices read and write this PE's heap and its peer's, in place.
pub fn heap_in_cudarc(rig: &Rig<'_>) -> Outcome {
    const LEN: usize = 1000;
    let (pe, [me, next, previous]) = with_neighbours(rig);
    let values = |owner: usize| (0..LEN).map(|at| (at + LEN * owner) as f32).collect::<Vec<f32>>();
    let (outbox, inbox) = (holding(pe, &values(me))?, pe.alloc_zeroed::<f32>(LEN)?);
    let stream = CudaContext::new(rig.job.cuda()?.ordinal())?.new_stream()?;
    let slice = |array, owner| {
        let address = rig.job.device_address(array, owner)?.ok_or("it is not mapped")?;
        // SAFETY: it is the address of that many floats, and is never freed through the slice.
        Outcome::Ok(ManuallyDrop::new(unsafe { stream.upgrade_device_ptr::<f32>(address, LEN) }))
    };
    let (mut own, mut peers) = (slice(&outbox, me)?, slice(&inbox, next)?);
    ensure(stream.clone_dtoh(&*own)? == values(me), "cudarc reads what farput wrote")?;
    stream.memcpy_dtod(&*own, &mut *peers)?;
    stream.memcpy_htod(&values(7), &mut *own)?;
    stream.synchronize()?;
    pe.barrier_all()?;
    expect(pe, &inbox, values(previous)).and(expect(pe, &outbox, values(7)))
}
