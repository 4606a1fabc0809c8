//! What the verbs transport costs the CPU, and asks of a NIC, measured on a NIC that does nothing.
//! These figures carry over to hardware.

use std::hint::black_box;
use std::ptr::NonNull;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use farput_backend_ibverbs::{Counters, Verbs};
use farput_backend_ipc::SharedMemory;
use farput_core::queue::{Native, Queues, Shape};
use farput_core::{
    Action, Atomic, AtomicOp, Bootstrap, Buffers, Completion, Endpoint, Operation, Parts, Peer,
    Peers, Pending, Proxy, RingProxy, Start, Step, Ticket, Transfer, Transport, Wait, Width, World,
};

use crate::Bench;
use crate::report::{Row, Target};

const PES: usize = 9;
const HEAP: usize = 1 << 20;
/// The operations between two quiets.
const STREAM: u64 = 1000;

/// Pretended peers, whose part in each all-gather is a copy of PE 0's. Nothing is sent to them.
struct PretendedPeers;

impl Bootstrap for PretendedPeers {
    fn rank(&self) -> usize {
        0
    }

    fn size(&self) -> usize {
        PES
    }

    fn all_gather(&mut self, mine: &[u8], all: &mut [u8]) -> farput_core::Result<()> {
        all.iter_mut().zip(mine.iter().cycle()).for_each(|(theirs, &mine)| *theirs = mine);
        Ok(())
    }
}

struct NoWait;

impl Wait for NoWait {
    fn pause(&self, _: u32) {}

    fn now(&self) -> Duration {
        Duration::ZERO
    }
}

/// A stream: its operation, the bytes from one target to the next, and how many peers take turns.
#[derive(Clone, Copy)]
struct Stream {
    transfer: Transfer,
    stride: u64,
    peers: usize,
}

pub fn run(bench: &mut Bench) -> Result<()> {
    let (verbs, memory) = (Verbs::with_null_nic(&mut PretendedPeers)?, SharedMemory::new());
    let (mut own, mut peers) = (verbs.open()?, Vec::from_iter((0..PES).map(|_| Peer::default())));
    let parts = Parts::new(&verbs, &mut own, &memory, &NoWait, &mut peers, &mut [], HEAP);
    // SAFETY: the world is dropped at the end of this function.
    let world = unsafe { World::new(parts, &mut PretendedPeers) }?;

    let (data, store) = ([7_u8; 256], Transfer::Store { value: 7, len: 8 });
    let put = Transfer::Put { source: NonNull::from(&data).cast(), len: data.len() };
    let add =
        Transfer::Atomic { atomic: Atomic::new(AtomicOp::Add, Width::Bits64, 1), result: None };
    let streams = [
        ("8-byte puts, scattered", store, 512, 1, STREAM),
        ("8-byte puts, to 8 peers in turn", store, 512, 8, STREAM),
        ("8-byte puts, adjacent", store, 8, 1, STREAM / 8),
        ("256-byte puts", put, 512, 1, STREAM),
        ("atomic adds", add, 512, 1, STREAM),
    ];
    let (mut endpoint, mut ticket) = (verbs.open()?, 0);
    for (name, transfer, stride, peers, requests) in streams {
        let (stream, heap) = (Stream { transfer, stride, peers }, world.heap().start);
        let mut send = || send(black_box(&mut endpoint), &mut ticket, heap, black_box(stream));
        let [nanoseconds] = bench.best([&mut |count| (0..count).try_for_each(|_| send())])?;
        let row = Row::new(format!("{name}: CPU time"), nanoseconds / STREAM as f64, "ns each");
        bench.add(row.target(Target::Under(20.0)));
        count(bench, &verbs, name, requests, send)?;
    }
    through_proxy(bench, &verbs, &world)
}

fn send(endpoint: &mut dyn Endpoint, ticket: &mut Ticket, heap: u64, stream: Stream) -> Result<()> {
    let mut pe = 0;
    for nth in 0..STREAM {
        (*ticket, pe) = (*ticket + 1, if pe == stream.peers { 1 } else { pe + 1 });
        let mut operation =
            Operation::new(pe, heap + nth * stream.stride, stream.transfer, *ticket);
        operation.more = true;
        // SAFETY: the target is on the heap, and a source outlives the endpoint.
        while unsafe { endpoint.start(&operation) }? == Start::Busy {}
    }
    while !endpoint.test(Peers::All, *ticket, Completion::Remote)? {}
    Ok(())
}

/// Adds what one stream asks of the NIC, and checks that it became `requests` work requests.
fn count(
    bench: &mut Bench,
    verbs: &Verbs,
    name: &str,
    requests: u64,
    stream: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let before = verbs.counters();
    stream()?;
    let added = |field: fn(Counters) -> u64| field(verbs.counters()) - field(before);
    let posted = added(|counters| counters.requests);
    ensure!(posted == requests, "{name} became {posted} work requests, not {requests}");
    for (what, count) in
        [("doorbells", added(|c| c.doorbells)), ("completions", added(|c| c.completions))]
    {
        bench.add(
            Row::new(format!("{name}: {what}"), count as f64, "per 1,000")
                .target(Target::Under(65.0)),
        );
    }
    Ok(())
}

/// All that a proxy does for a kernel's put: decoding, checking, ordering and posting.
fn through_proxy(bench: &mut Bench, verbs: &Verbs, world: &World<'_>) -> Result<()> {
    const NAME: &str = "8-byte puts, from a ring through a proxy";
    let memory = SharedMemory::new();
    let queues = Queues::<_, Native>::new(&memory, Shape::new(1, 1024))?;
    let (mut producer, consumer) = (queues.producer(0)?, queues.consumer(0, Native)?);
    let (mut endpoint, mut backlog) =
        (verbs.open()?, Vec::from_iter((0..64).map(|_| Pending::default())));
    // SAFETY: the endpoint is new, no command names a buffer, and the proxy is dropped here.
    let mut proxy = unsafe {
        RingProxy::new(world, consumer, &mut endpoint, Buffers::Within(&[]), &mut backlog)
    }?;
    let mut best = Duration::MAX;
    let mut drain = || {
        for nth in 0..STREAM {
            let store =
                Action::Store { pe: 1, offset: world.heap().start + 512 * nth, value: nth, len: 8 };
            ensure!(
                producer.push(&store.into())? == Start::Started,
                "the proxy left commands behind"
            );
        }
        let start = Instant::now();
        while proxy.step()? == Step::Worked {}
        best = best.min(start.elapsed());
        Ok(())
    };
    (0..if bench.quick { 1 } else { 2000 }).try_for_each(|_| drain())?;
    count(bench, verbs, NAME, STREAM, drain)?;
    let row =
        Row::new(format!("{NAME}: CPU time"), best.as_nanos() as f64 / STREAM as f64, "ns each");
    bench.add(row.target(Target::Under(20.0)));
    Ok(())
}
