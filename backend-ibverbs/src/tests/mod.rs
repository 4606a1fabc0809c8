//! The whole transport on a [`fabric`] that needs no device.

mod choice;
mod fabric;
mod failure;
mod first_use;
mod layouts;
mod memory;
mod mlx5;
mod order;
mod posting;

use std::ptr::NonNull;
use std::sync::{Arc, Barrier, Mutex, MutexGuard};

use farput_core::{
    Atomic, AtomicOp, Bootstrap, Completion, Endpoint, Operation, Peers, Region, Result, Segment,
    Start, Ticket, Transfer, Transport, Width,
};

use crate::transport::null_port;
use crate::{ConnectError, Options, Verbs, lock};
use fabric::{Fabric, FakeNic};

const SEGMENT: usize = 256 << 10;

struct Seat<'a> {
    rank: usize,
    table: &'a [Mutex<Vec<u8>>],
    gate: &'a Barrier,
}

impl Bootstrap for Seat<'_> {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.table.len()
    }

    fn all_gather(&mut self, mine: &[u8], all: &mut [u8]) -> Result<()> {
        *lock(&self.table[self.rank]) = mine.into();
        self.gate.wait();
        for (part, entry) in all.chunks_mut(mine.len()).zip(self.table) {
            part.copy_from_slice(&lock(entry));
        }
        self.gate.wait();
        Ok(())
    }
}

/// Runs a collective step on a thread for each PE.
fn together<T: Send>(pes: usize, step: impl Fn(&mut Seat<'_>) -> T + Sync) -> Vec<T> {
    let table: Vec<_> = (0..pes).map(|_| Mutex::default()).collect();
    let (table, gate, step) = (&table[..], &Barrier::new(pes), &step);
    std::thread::scope(|scope| {
        let start = |rank| scope.spawn(move || step(&mut Seat { rank, table, gate }));
        let threads: Vec<_> = (0..pes).map(start).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

fn connect(
    fabric: &Arc<Mutex<Fabric>>,
    pes: usize,
    options: impl Fn(usize) -> Options + Sync,
) -> Vec<Result<Verbs, ConnectError>> {
    together(pes, |seat| {
        let nic = FakeNic { fabric: fabric.clone(), pe: seat.rank };
        let open = |_: &_| Ok(Box::new(nic.clone()) as _);
        Verbs::connect_among(Ok(vec![null_port()]), &open, options(seat.rank), seat)
    })
}

/// Connected PEs, each with a segment at offset 0. The test's thread plays PE 0.
struct Rig {
    pes: Vec<Verbs>,
    memory: Vec<(Vec<u64>, Segment)>,
    fabric: Arc<Mutex<Fabric>>,
}

impl Rig {
    fn new(pes: usize) -> Self {
        Self::with(pes, 64, Options::default())
    }

    fn with(pes: usize, max_inline: usize, options: Options) -> Self {
        Self::with_each(pes, max_inline, |_| options.clone())
    }

    fn with_each(pes: usize, max_inline: usize, options: impl Fn(usize) -> Options + Sync) -> Self {
        let fabric = Arc::<Mutex<Fabric>>::default();
        lock(&fabric).max_inline = max_inline;
        lock(&fabric).ordered_writes = options(0).ordered_writes;
        let segment = |_| {
            let mut words = vec![0; SEGMENT / 8];
            let start = NonNull::new(words.as_mut_ptr()).unwrap().cast();
            (words, Segment::new(0, Region::on_host(start, SEGMENT)))
        };
        let rig = Self {
            pes: connect(&fabric, pes, options).into_iter().map(Result::unwrap).collect(),
            memory: (0..pes).map(segment).collect(),
            fabric,
        };
        rig.attach(|pe| rig.memory[pe].1).into_iter().for_each(Result::unwrap);
        // The world's own endpoint, so that those of the test are like any context's.
        drop(rig.pes[0].open());
        rig.fabric().log.clear();
        rig
    }

    fn attach(&self, segment: impl Fn(usize) -> Segment + Sync) -> Vec<Result<()>> {
        // SAFETY: the tests' memory outlives the transports, or is never touched.
        together(self.pes.len(), |seat| unsafe {
            self.pes[seat.rank].attach(&segment(seat.rank), seat)
        })
    }

    fn fabric(&self) -> MutexGuard<'_, Fabric> {
        lock(&self.fabric)
    }

    fn open(&self) -> Sender<impl Endpoint + '_> {
        Sender { endpoint: self.pes[0].open().unwrap(), last: 0 }
    }

    fn address(&self, pe: usize, offset: usize) -> NonNull<u8> {
        // SAFETY: tests stay within the segment.
        unsafe { self.memory[pe].1.region.host.unwrap().add(offset) }
    }

    fn bytes(&self, pe: usize, offset: usize, len: usize) -> Vec<u8> {
        // SAFETY: nothing else runs.
        unsafe { NonNull::slice_from_raw_parts(self.address(pe, offset), len).as_ref() }.to_vec()
    }

    fn word(&self, pe: usize, offset: usize) -> u64 {
        bytemuck::pod_read_unaligned(&self.bytes(pe, offset, 8))
    }
}

/// An endpoint and its tickets. Every operation promises more.
struct Sender<E> {
    endpoint: E,
    last: Ticket,
}

impl<E: Endpoint> Sender<E> {
    fn try_start(&mut self, pe: usize, offset: usize, transfer: Transfer) -> Result<Start> {
        let mut operation = Operation::new(pe, offset as u64, transfer, self.last + 1);
        operation.more = true;
        // SAFETY: the tests' buffers outlive their operations.
        let started = unsafe { self.endpoint.start(&operation) }?;
        self.last += u64::from(started == Start::Started);
        Ok(started)
    }

    fn start(&mut self, pe: usize, offset: usize, transfer: Transfer) {
        assert!((0..3).any(|_| self.try_start(pe, offset, transfer) == Ok(Start::Started)));
    }

    fn fence(&mut self) {
        self.endpoint.fence(Peers::All).unwrap();
    }

    fn test(&mut self, peers: Peers, level: Completion) -> Result<bool> {
        self.endpoint.test(peers, self.last, level)
    }

    fn quiet(&mut self) {
        assert_eq!(self.test(Peers::All, Completion::Remote), Ok(true));
    }
}

fn store(value: u64) -> Transfer {
    Transfer::Store { value, len: 8 }
}

fn put(data: &[u8]) -> Transfer {
    Transfer::Put { source: NonNull::from(data).cast(), len: data.len() }
}

fn get(into: &mut [u8]) -> Transfer {
    Transfer::Get { len: into.len(), destination: NonNull::from(into).cast() }
}

fn add(operand: u64, result: Option<&mut u64>) -> Transfer {
    let atomic = Atomic::new(AtomicOp::Add, Width::Bits64, operand);
    Transfer::Atomic { atomic, result: result.map(|result| NonNull::from(result).cast()) }
}
