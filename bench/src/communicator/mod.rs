//! A communicator's collectives, beside NCCL's. All PEs are threads that share one GPU, so the
//! times count copies and barriers, and do not predict those of real links. Every result is
//! checked.

mod case;
mod nccl;
mod rig;

use std::time::Duration;

use anyhow::Result;
use farput::{Builder, HeapKind, Topology};

use super::report::Row;
use super::report::Target::{self, AtMost, Under};
use super::{Bench, gpu};
use case::{Arrays, Call, Case, Type};
use nccl::Nccl;
use rig::Rig;

const PES: [usize; 3] = [2, 4, 8];
const SIZES: [usize; 4] = [8 << 10, 256 << 10, 4 << 20, 64 << 20];

/// What the driver and NCCL must find in the environment when they start. With the driver's default,
/// one PE's waiting kernel can hold up another's stream.
pub fn environment() -> impl Iterator<Item = (&'static str, &'static str)> {
    nccl::ENVIRONMENT.into_iter().chain([("CUDA_DEVICE_MAX_CONNECTIONS", "32")])
}

/// The microseconds that an all-reduce of symmetric arrays should stay under, by size and by PEs.
/// They are 1.1 times SGLang's best on an H100, and for the largest 1.05 times.
const SYMMETRIC_GOALS: [[f64; 3]; 4] =
    [[1.87, 2.2, 2.75], [2.09, 2.86, 5.39], [5.17, 11.0, 19.8], [102.9, 206.9, 407.4]];

/// The same through host memory, by KiB and on 2 and 4 PEs: 1.15 times a kernel written by hand, and
/// from 4 MiB the time of the reads at 80% of a bus of 50 GB/s.
const HOST_GOALS: [(usize, [f64; 2]); 5] = [
    (8, [4.83, 13.7]),
    (48, [10.9, 26.0]),
    (256, [29.9, 102.0]),
    (4 << 10, [210.0, 629.0]),
    (32 << 10, [1678.0, 5033.0]),
];

fn target(case: &Case, pes: usize, topology: Topology) -> Option<Target> {
    if topology == Topology::HOST {
        let (_, goals) = HOST_GOALS.iter().find(|(kib, _)| kib << 10 == case.bytes)?;
        return goals.get(pes / 4).copied().map(Under);
    }
    let size = SIZES.iter().position(|&bytes| bytes == case.bytes)?;
    let column = PES.iter().position(|&count| count == pes)?;
    Some(match (case.call, case.arrays) {
        _ if case.is_eager || case.element != Type::Bfloat16 => return None,
        (Call::AllReduce, Arrays::Ordinary) if size < 3 => AtMost(0.5),
        (Call::AllReduce | Call::AllGather | Call::ReduceScatter, Arrays::Ordinary) => AtMost(0.65),
        (Call::AllReduce, _) => Under(SYMMETRIC_GOALS[size][column]),
        _ => AtMost(1.0),
    })
}

/// Measures `cases` on each number of PEs. NCCL takes part if the links are the real ones.
fn measure(bench: &mut Bench, topology: Topology, pes: &[usize], cases: &[Case]) -> Result<()> {
    let Some(cuda) = gpu::open(bench) else { return Ok(()) };
    let is_real = topology == Topology::REAL;
    let nccl = is_real
        .then(Nccl::load)
        .and_then(|loaded| loaded.inspect_err(|error| bench.skip(format!("NCCL: {error}"))).ok());
    // NCCL's threads outlive its communicators, so it is never unloaded.
    let nccl: Option<&Nccl> = nccl.map(|nccl| &*Box::leak(Box::new(nccl)));
    let cases: Vec<Case> =
        cases.iter().copied().filter(|case| !bench.quick || case.bytes <= 4 << 20).collect();
    let longest = cases.iter().map(|case| case.bytes).max().unwrap_or(0);
    let builder = Builder::new().heap(HeapKind::Device).heap_size(2 * longest + (4 << 20));
    let builder = builder.gpu(cuda.ordinal()).topology(topology).timeout(Duration::from_secs(30));
    let rounds = if bench.quick { 1 } else { 4 };
    for &pes in pes {
        let id = nccl.map(Nccl::unique_id).transpose()?;
        let mut times = builder.spawn(pes, |job| {
            let world = job.context().team_world();
            let rig = Rig::new(job, &world, longest, rounds)?;
            let peer =
                nccl.zip(id).map(|(nccl, id)| nccl.join(id, world.rank(), pes)).transpose()?;
            let both = |case: &Case| {
                let peer = peer.as_ref().filter(|_| case.arrays == Arrays::Ordinary);
                Ok((
                    rig.time_farput(case)?,
                    peer.map(|peer| rig.time_nccl(case, peer)).transpose()?,
                ))
            };
            let times = cases.iter().map(both).collect::<Result<Vec<_>>>()?;
            peer.map_or(Ok(()), nccl::Rank::leave)?;
            job.context().barrier_all()?;
            anyhow::Ok(times)
        })?;
        for (case, (own, peer)) in cases.iter().zip(times.swap_remove(0)) {
            let row = Row::new(format!("{case}, {pes} PEs"), own, "µs");
            let row = row.beside(nccl.map(Nccl::name).unwrap_or_default(), peer);
            bench.add(row.target(target(case, pes, topology)));
        }
    }
    Ok(())
}

fn of_each_size(calls: &[Call]) -> Vec<Case> {
    calls.iter().flat_map(|&call| SIZES.map(|bytes| Case::new(call, bytes))).collect()
}

pub fn collectives(bench: &mut Bench) -> Result<()> {
    use Call::{AllGather, AllReduce, Broadcast, Reduce, ReduceScatter};
    let mut cases = of_each_size(&[AllReduce, AllGather, ReduceScatter, Reduce, Broadcast]);
    for arrays in [Arrays::Symmetric, Arrays::SymmetricInPlace] {
        cases.extend(SIZES.map(|bytes| Case { arrays, ..Case::new(AllReduce, bytes) }));
    }
    measure(bench, Topology::REAL, &PES, &cases)
}

pub fn pairs(bench: &mut Bench) -> Result<()> {
    measure(bench, Topology::REAL, &PES, &of_each_size(&[Call::AllToAll, Call::SendReceive]))
}

/// Looks for cliffs: between the sizes, at odd lengths, with other types, and without a graph.
pub fn sweep(bench: &mut Bench) -> Result<()> {
    let sum = |bytes| Case::new(Call::AllReduce, bytes);
    let mut cases: Vec<Case> = (10..26).map(|shift| sum(1 << shift)).collect();
    for bytes in [8 << 10, 256 << 10, 4 << 20] {
        let calls = [Call::AllReduce, Call::AllGather, Call::ReduceScatter];
        cases.extend(calls.map(|call| Case::new(call, bytes - 46)));
        cases.extend([Type::F32, Type::U8].map(|element| Case { element, ..sum(bytes) }));
        cases.push(Case { is_eager: true, ..sum(bytes) });
    }
    measure(bench, Topology::REAL, &[2, 3, 6, 8], &cases)
}

/// As between GPUs that cannot map each other, but with both on one bus.
pub fn through_host(bench: &mut Bench) -> Result<()> {
    let cases = HOST_GOALS.map(|(kib, _)| Case::new(Call::AllReduce, kib << 10));
    measure(bench, Topology::HOST, &[2, 4], &cases)
}
