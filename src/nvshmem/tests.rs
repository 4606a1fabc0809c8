//! The host's side, with a thread that follows the protocol of NVSHMEM's kernels.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use farput_core::{Awaited, Error as CoreError, Signal, SignalOp};
use farput_gpu::{Buffer, Cpu, Platform};

use super::format::attach::{self, Resources};
use super::format::wire::{Amo, Code, Pair, Position, RING_BYTES, Remote, Request, Transfer};
use super::served::Served;
use super::{Options, Version};
use crate::{Builder, Compare, Error, Job, Result, Symmetric, ThreadSeat};

/// It knows only what a kernel is given.
struct Kernel<'a> {
    job: &'a Job,
    served: Served,
    given: Resources,
    version: Version,
    data: Symmetric<'a, u64>,
    issue: AtomicU64,
    tickets: AtomicU64,
}

fn word(address: u64) -> &'static AtomicU64 {
    // SAFETY: on this platform a device address is a host address, and the shared state outlives its use.
    unsafe { &*std::ptr::with_exposed_provenance(address as usize) }
}

fn wait(address: u64, least: u64) {
    let start = Instant::now();
    while word(address).load(SeqCst) < least {
        assert!(start.elapsed() < Duration::from_secs(60), "the kernel hangs");
        std::thread::yield_now();
    }
}

impl<'a> Kernel<'a> {
    fn new(job: &'a Job, version: Version, options: Options) -> Result<Self> {
        let (pe, cpu) = (job.context(), Arc::new(Cpu) as Arc<dyn Platform>);
        let (sync, data) = (pe.alloc_zeroed(8)?, pe.alloc_zeroed(1024)?);
        let served = Served::new(&job.instance, &cpu, version, options, (&sync).into())?;
        let (tables, teams) = (Buffer::zeroed(&cpu, 1)?, Buffer::zeroed(&cpu, 1)?);
        let given = served.state.resources(pe.world(), &tables, &teams);
        Ok(Self { job, served, given, version, data, issue: 0.into(), tickets: 0.into() })
    }

    fn address(&self, index: u64) -> u64 {
        self.served.address((&self.data).into()).unwrap() + 8 * index
    }

    fn at(&self, pe: usize, index: u64) -> Remote {
        Remote::new(pe, self.address(index) - self.given.heap)
    }

    /// Returns where the request ends.
    fn send(&self, request: Request<'_>) -> u64 {
        let len = 8 * request.words(self.version).unwrap();
        let mut counter = self.issue.fetch_add(len, SeqCst);
        wait(self.given.complete, (counter + len).saturating_sub(RING_BYTES));
        let start = Position::new(counter);
        let store = |bits| {
            word(self.given.ring + counter % RING_BYTES).store(bits, SeqCst);
            counter += 8;
        };
        request.emit(self.version, start, store).unwrap();
        counter
    }

    fn quiet(&self) {
        let ticket = self.issue.load(SeqCst);
        word(self.given.quiet_issue).fetch_max(ticket, SeqCst);
        wait(self.given.quiet_ack, ticket);
    }

    fn fetch(&self, target: Remote, code: Code, len: usize, float: bool, values: [u64; 2]) -> u64 {
        let (ticket, slots) = (self.tickets.fetch_add(1, SeqCst), self.given.slot_bytes / 16);
        let (slot, free) = (self.given.slots + ticket % slots * 16, ticket / slots * 2);
        let [operand, comparand] = values;
        wait(slot + 8, free);
        self.send(Request::Amo(Amo { target, code, float, len, operand, comparand, ticket }));
        wait(slot + 8, free + 1);
        let old = word(slot).load(SeqCst);
        word(slot + 8).fetch_add(1, SeqCst);
        old
    }

    fn held(&self, pe: usize, index: usize) -> u64 {
        self.job.context().g(self.data.at(index), pe).unwrap()
    }

    fn error(&self) -> Error {
        self.served.quiet().unwrap_err()
    }
}

fn builder() -> Builder {
    Builder::new().heap_size(1 << 20).timeout(Duration::from_secs(60))
}

/// Runs `test` on PE 0 of two.
fn on_first(version: Version, test: impl Fn(&Kernel<'_>) + Sync) {
    let body = |job: &Job| {
        let kernel = Kernel::new(job, version, Options::default())?;
        if job.context().pe() == 0 {
            test(&kernel);
        }
        job.context().barrier_all()
    };
    builder().spawn(2, body).unwrap();
}

#[test]
fn threads_lap_the_ring_and_their_quiets_complete_all() {
    on_first(Version::V3_4_5, |kernel| {
        let stream = |index: u64| {
            for value in 1..=200_000 {
                kernel.send(Request::P { to: kernel.at(1, index), value, len: 8 });
                if value % 50_000 == 0 {
                    kernel.quiet();
                    assert_eq!(kernel.held(1, index as usize), value);
                }
            }
        };
        std::thread::scope(|scope| [0, 1].map(|index| scope.spawn(move || stream(index))).len());
        assert!(kernel.issue.load(SeqCst) > 2 * RING_BYTES);
        kernel.served.quiet().unwrap();
    });
}

#[test]
fn what_is_complete_is_acknowledged_before_a_kernel_asks() {
    on_first(Version::V3_4_5, |kernel| {
        let end = kernel.send(Request::P { to: kernel.at(1, 0), value: 7, len: 8 });
        wait(kernel.given.quiet_ack, end);
        assert_eq!(kernel.held(1, 0), 7);
    });
}

#[test]
fn runs_of_short_puts_keep_their_order_and_stop_at_a_bad_source() {
    on_first(Version::V3_9_1, |kernel| {
        let put = |to: u64, local: u64, len: u64| {
            let transfer = Transfer { remote: kernel.at(1, to), local, len, in_region: false };
            kernel.send(Request::Put(transfer));
        };
        kernel.job.context().write(&kernel.data, &Vec::from_iter(1..=1024)).unwrap();
        // Each overwrites the second word of the one before it. Together they lap the ring.
        for nth in 0..140_000 {
            put(nth % 500, kernel.address(2 * (nth % 500)), 16);
        }
        kernel.quiet();
        assert!((0..500).all(|nth| kernel.held(1, nth) == 2 * nth as u64 + 1));
        assert_eq!([500, 501].map(|nth| kernel.held(1, nth)), [1000, 0]);

        put(600, kernel.address(0), 8);
        put(601, kernel.given.heap + kernel.given.heap_size - 8, 16);
        put(603, kernel.address(0), 8);
        assert!(kernel.error().to_string().contains("not memory that the proxy was given"));
        assert_eq!([600, 601, 603].map(|nth| kernel.held(1, nth)), [1, 0, 0]);
    });
}

#[test]
fn gets_land_in_the_heap_in_a_slot_and_beside_the_slots() {
    on_first(Version::V3_8_0, |kernel| {
        let (given, remote) = (kernel.given, kernel.at(1, 3));
        let transfer = |local| Transfer { remote, local, len: 8, in_region: false };
        word(kernel.address(0)).store(77, SeqCst);
        let signal = Signal { offset: kernel.at(1, 4).offset, op: SignalOp::Add, value: 5 };
        kernel.send(Request::PutSignal(transfer(kernel.address(0)), signal));
        kernel.quiet();
        let last_warp = given.warp_slots + given.slot_bytes / 16 * 256 - 8;
        for local in [kernel.address(9), given.slots + 16, last_warp] {
            kernel.send(Request::G(transfer(local)));
            wait(
                given.complete,
                kernel.send(Request::QuietPairs(&[Pair { pe: 1, queue_pair: 1 }])),
            );
            assert_eq!(word(local).load(SeqCst), 77);
        }
        assert_eq!(kernel.held(1, 4), 5);
    });
}

#[test]
fn tickets_go_round_the_slots() {
    on_first(Version::V3_4_5, |kernel| {
        // As if one lap less four tickets had gone by.
        let slots = kernel.given.slot_bytes / 16;
        kernel.tickets.store(slots - 4, SeqCst);
        (0..4).for_each(|slot| word(kernel.given.slots + 16 * slot + 8).store(2, SeqCst));
        for before in 0..8 {
            assert_eq!(kernel.fetch(kernel.at(1, 0), Code::FetchInc, 8, false, [1, 0]), before);
        }
    });
}

#[test]
fn a_16_bit_atomic_leaves_its_neighbours_alone() {
    const ONE_AND_A_HALF: u64 = 0x3e00;
    const THREE: u64 = 0x4200;
    on_first(Version::V3_8_0, |kernel| {
        let part = |nth: u64| Remote::new(1, kernel.at(1, 0).offset + 2 * nth);
        kernel.send(Request::P { to: part(0), value: 0x1111_0000_2222_ffff, len: 8 });
        assert_eq!(kernel.fetch(part(0), Code::FetchAdd, 2, false, [3, 0]), 0xffff);
        assert_eq!(kernel.fetch(part(1), Code::CompareSwap, 2, false, [9, 8]), 0x2222);
        assert_eq!(kernel.fetch(part(3), Code::CompareSwap, 2, false, [7, 0x1111]), 0x1111);
        let (target, code, operand) = (part(2), Code::Add, ONE_AND_A_HALF);
        let add = Amo { target, code, float: true, len: 2, operand, comparand: 0, ticket: 0 };
        kernel.send(Request::Amo(add));
        assert_eq!(kernel.fetch(target, Code::FetchAdd, 2, true, [operand, 0]), ONE_AND_A_HALF);
        assert_eq!(kernel.held(1, 0), 0x0007_0000_2222_0002 | THREE << 32);
    });
}

#[test]
fn a_bad_request_is_reported_touches_nothing_and_hangs_no_wait() {
    type Case = (fn(&Kernel<'_>) -> Request<'static>, &'static str);
    let cases: [Case; 4] = [
        (|k| Request::P { to: k.at(2, 0), value: 1, len: 8 }, "there is no PE 2"),
        (|_| Request::P { to: Remote::new(1, (1 << 40) - 8), value: 1, len: 8 }, "not symmetric"),
        (
            |k| Request::P { to: Remote::new(1, k.at(1, 0).offset + 4), value: 1, len: 8 },
            "misaligned",
        ),
        (
            |k| Request::Put(Transfer { remote: k.at(1, 0), local: 64, len: 8, in_region: false }),
            "8 bytes at address 0x40",
        ),
    ];
    for (request, message) in cases {
        on_first(Version::V3_4_5, |kernel| {
            kernel.send(request(kernel));
            kernel.send(Request::P { to: kernel.at(1, 0), value: 1, len: 8 });
            kernel.quiet();
            kernel.fetch(kernel.at(1, 0), Code::Swap, 8, false, [1, 0]);
            wait(kernel.given.sync + 8, 1);
            assert!(kernel.error().to_string().contains(message), "{}", kernel.error());
            assert_eq!(kernel.held(1, 0), 0);
        });
    }
}

#[test]
fn a_peers_failure_ends_a_barrier_unless_the_kernel_reaches_peers_directly() {
    for direct in [false, true] {
        let seat = |seat| {
            let job = builder().start_in_seat(seat).unwrap();
            let kernel =
                Kernel::new(&job, Version::V3_4_5, Options { direct, ..Options::default() });
            let kernel = kernel.unwrap();
            if job.context().pe() == 1 {
                job.context().wait_until(kernel.data.at(0), Compare::Eq, 1).unwrap();
                drop(kernel);
                return job.fail();
            }
            kernel.send(Request::P { to: kernel.at(1, 0), value: 1, len: 8 });
            while kernel.served.quiet().is_ok() {}
            if !direct {
                wait(kernel.given.sync, 1);
            }
            assert!(matches!(kernel.error(), CoreError::PeerFailed { pe: 1 }));
            assert_eq!(word(kernel.given.sync).load(SeqCst) == 0, direct);
        };
        std::thread::scope(|scope| {
            ThreadSeat::group(2).into_iter().for_each(|own| drop(scope.spawn(move || seat(own))));
        });
    }
}

#[test]
fn a_global_exit_is_reported_once_its_status_is_there() {
    on_first(Version::V3_4_5, |kernel| {
        word(kernel.given.exit_state).store(1, SeqCst);
        kernel.served.quiet().unwrap();
        word(kernel.given.exit_status).store(u64::from(-3_i32 as u32), SeqCst);
        word(kernel.given.exit_state).store(2, SeqCst);
        assert!(matches!(kernel.error(), Error::GlobalExit { status: -3 }));
    });
}

#[test]
fn a_timeout_record_names_the_variable() {
    on_first(Version::V3_4_5, |kernel| {
        word(kernel.given.timeout + 24).store(kernel.address(2), SeqCst);
        word(kernel.given.timeout + 8).store(1, SeqCst);
        assert_eq!(kernel.error().loss(), crate::Loss::Context);
        let stop = kernel.error().details::<farput_gpu::DeviceStop>().unwrap();
        let CoreError::Timeout { awaited, .. } = stop.cause else { panic!() };
        assert_eq!(awaited, Awaited::Variable { offset: kernel.data.offset() + 16 });
    });
}

#[test]
fn teams_list_their_members_and_ranks() {
    let rows = |job: &Job| {
        let places = attach::agree(job.context(), Some(Version::V3_4_5), false)?;
        assert_eq!(places, [0, 1, 2]);
        let teams = attach::predefined_teams(job.context(), &[0, 1, 0], &[0, 0, 4096]);
        Ok::<_, Error>(teams.map(|members| attach::team_row(&members, 3)).concat())
    };
    let (all, alone) = ([3, 0, 1, 2, 0, 1, 2], [1, 2, -1, -1, 0, -1, -1]);
    let expected = [all, alone, all, [2, 0, 2, 0, -1, 1, -1]];
    assert_eq!(builder().spawn(3, rows).unwrap()[2], expected.concat());
}

#[test]
fn pes_with_different_versions_are_all_refused() {
    let agree = |job: &Job| {
        let version = Version::KNOWN[job.context().pe()];
        Ok::<_, Error>(attach::agree(job.context(), Some(version), false).unwrap_err())
    };
    for error in builder().spawn(2, agree).unwrap() {
        assert!(error.to_string().ends_with("PE 0 has 3.4.5 and PE 1 has 3.8.0"), "{error}");
    }
}

#[test]
fn a_ring_context_refuses_the_formats_that_its_producer_does_not_write() {
    use super::format::Nvshmem;
    let job = builder().start().unwrap();
    for format in [Nvshmem::for_kernels(Version::V3_8_0, 0, 4096), Nvshmem::new(Version::V3_4_5)] {
        let error = job.new_ring_context_in(format, Default::default()).unwrap_err();
        assert!(error.to_string().contains("made for kernels"), "{error}");
    }
}

fn on_device_heap() -> Builder {
    builder().platform(Arc::new(Cpu)).heap(crate::HeapKind::Device)
}

#[test]
fn a_device_heap_beside_a_network_is_refused() {
    let network = on_device_heap().transport(|_| Ok(farput_gpu::DeviceHeap::new(Arc::new(Cpu))));
    let attach =
        |job: &Job| Ok::<_, Error>(Kernel::new(job, Version::V3_4_5, Options::default()).err());
    for error in network.spawn(2, attach).unwrap() {
        assert!(error.unwrap().to_string().contains("beside a network"));
    }
}

#[test]
fn an_atomic_between_gpus_that_lack_them_is_refused_by_name() {
    let attach = |job: &Job| {
        let with_atomics = Kernel::new(job, Version::V3_4_5, Options::default())?;
        assert_eq!(with_atomics.given.refusal, 0);
        let options = Options { without_peer_atomics: true, ..Options::default() };
        let kernel = Kernel::new(job, Version::V3_4_5, options)?;
        kernel.served.check()?;
        word(kernel.given.refusal).store(1, SeqCst);
        Ok::<_, Error>(kernel.error().to_string())
    };
    for error in on_device_heap().spawn(2, attach).unwrap() {
        assert!(
            error.contains("lack peer atomics") && error.contains("FARPUT_HEAP=host"),
            "{error}"
        );
    }
}
