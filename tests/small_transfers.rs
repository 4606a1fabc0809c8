//! Collectives whose data fits in a message or just does not, and strided calls that pack their
//! elements. Each runs over shared memory, and over a transport that counts its operations.

use std::num::NonZeroU64;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use farput::{Backend, Builder, Context, Element, Job, Reduction, Result, Team};
use farput_conformance::Copying;

/// Runs `test` on both paths. Its second argument counts that PE's operations on the network.
fn on_both_paths(pes: usize, test: impl Fn(Context<'_>, &AtomicUsize) -> Result<()> + Sync) {
    let counts: Arc<Vec<AtomicUsize>> = Arc::new((0..pes).map(|_| 0.into()).collect());
    let shared = counts.clone();
    let networked = Builder::new().shared_memory(false).transport(move |members| {
        let (mut transport, counts, pe) = (Copying::default(), shared.clone(), members.rank());
        transport.inspect = Box::new(move |_| {
            counts[pe].fetch_add(1, Relaxed);
            Ok(())
        });
        Ok(transport)
    });
    for builder in [Builder::new().backend(Backend::Ipc), networked] {
        builder.spawn(pes, |job: &Job| test(job.context(), &counts[job.context().pe()])).unwrap();
    }
}

fn collectives_of(pe: Context<'_>, team: &Team<'_>, is_set: bool) -> Result<()> {
    let (me, size) = (team.rank(), team.size());
    let (to, from) = (pe.alloc::<u8>(2048)?, pe.alloc::<u8>(2048)?);
    for len in [0, 1, 8, 36, 37, 56, 57, 61, 62, 92, 93, 104, 105, 184, 185] {
        let bytes = |rank: usize, first: usize, len: usize| -> Vec<u8> {
            (first..first + len).map(|nth| ((nth * 3 + rank * 7) % 40) as u8).collect()
        };
        let check = |name: &str, call: &dyn Fn() -> Result<()>, mut expected: Vec<u8>| {
            pe.write(&to, &[255; 2048])?;
            pe.barrier(team)?;
            call()?;
            expected.push(255);
            let mut found = vec![0; expected.len()];
            pe.read(&mut found, &to).map(|()| assert_eq!(found, expected, "{name} of {len}"))
        };
        let joined = |block: &dyn Fn(usize) -> Vec<u8>| (0..size).flat_map(block).collect();
        let sums = |first| {
            (first..first + len).map(|nth| (0..size).map(|rank| bytes(rank, nth, 1)[0]).sum())
        };
        pe.write(&from, &bytes(me, 0, 2048))?;
        let (one, each) = (from.slice(..len)?, from.slice(..len * size)?);

        let root = len % size;
        let sent = if is_set && me == root { Vec::new() } else { bytes(root, 0, len) };
        check("broadcast", &|| pe.broadcast(team, &to, one, root), sent)?;
        check("fcollect", &|| pe.fcollect(team, &to, one), joined(&|rank| bytes(rank, 0, len)))?;
        let own = from.slice(..len.saturating_sub(me))?;
        let uneven = joined(&|rank| bytes(rank, 0, len.saturating_sub(rank)));
        check("collect", &|| pe.collect(team, &to, own).map(drop), uneven)?;
        let blocks = joined(&|rank| bytes(rank, me * len, len));
        check("alltoall", &|| pe.alltoall(team, &to, each), blocks)?;
        check("sum", &|| pe.reduce(team, &to, one, Reduction::Sum), sums(0).collect())?;
        let scatter = || pe.reduce_scatter(team, &to, each, Reduction::Sum);
        check("reduce-scatter", &scatter, sums(me * len).collect())?;
    }
    // One member's destination is too short. All fail, and stay in step.
    let short = to.slice(..8 * size - usize::from(me == 1))?;
    assert!(pe.collect(team, short, from.slice(..8)?).is_err());
    pe.barrier(team)
}

/// A ring context always takes the futures' path, and the others here the blocking one.
#[test]
fn members_may_mix_the_blocking_path_with_the_futures() {
    let test = |job: &Job| {
        let ring = job.new_ring_context(Default::default())?;
        let pe = if job.context().pe() == 1 { ring.context() } else { job.context() };
        collectives_of(pe, &pe.team_world(), false)
    };
    Builder::new().backend(Backend::Ipc).spawn(3, test).unwrap();
}

#[test]
fn collectives_are_right_on_both_sides_of_what_a_message_carries() {
    for pes in [2, 3, 5] {
        on_both_paths(pes, |pe, _| {
            let world = pe.team_world();
            collectives_of(pe, &world, false)?;
            collectives_of(pe, &world.active_set(0, 0, pes)?, true)?;
            collectives_of(pe, &world.keyed_active_set(0, 0, pes, NonZeroU64::MIN)?, true)
        });
    }
}

fn strided_of<T: Element + PartialEq + std::fmt::Debug>(
    pe: Context<'_>,
    operations: &AtomicUsize,
    element: impl Fn(usize) -> T,
) -> Result<()> {
    const COUNT: usize = 2999;
    let (array, peer) = (pe.alloc::<T>(COUNT * 70)?, 1 - pe.pe());
    let spread = |stride: usize| -> Vec<T> {
        let nth = |at: usize| if at.is_multiple_of(stride) { at / stride + 1 } else { 0 };
        (0..COUNT * stride).map(|at| element(nth(at))).collect()
    };
    for (remote, local) in [(1, 3), (2, 1), (5, 2), (70, 1)] {
        pe.write(&array, &vec![element(0); COUNT * remote])?;
        pe.barrier_all()?;
        let before = operations.load(Relaxed);
        pe.put_strided(&array, remote, &spread(local), local, COUNT, peer)?;
        let for_put = operations.load(Relaxed) - before;
        pe.barrier_all()?;
        let mut found = vec![element(0); COUNT * remote];
        pe.read(&mut found, &array)?;
        assert!(found == spread(remote), "a put with strides {remote} and {local}");

        let (mut found, before) = (vec![element(0); COUNT * local], operations.load(Relaxed));
        pe.get_strided(&mut found, local, &array, remote, COUNT, peer)?;
        let for_get = operations.load(Relaxed) - before;
        assert!(found == spread(local), "a get with strides {remote} and {local}");
        assert!(for_put.max(for_get) < COUNT / 20, "{for_put} and {for_get} operations");
        pe.barrier_all()?;
    }
    pe.free(array)
}

#[test]
fn strided_calls_move_just_their_elements_and_pack_them_over_a_network() {
    on_both_paths(2, |pe, operations| {
        strided_of(pe, operations, |nth| nth as u8)?;
        strided_of(pe, operations, |nth| nth as u16)?;
        strided_of(pe, operations, |nth| [nth as u8; 4])?;
        strided_of(pe, operations, |nth| nth as u64)?;
        strided_of(pe, operations, |nth| [nth as u64; 2])?;
        strided_of(pe, operations, |nth| [nth as u32; 3])
    });
}
