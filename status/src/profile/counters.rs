//! One PE's counts, while it runs.

use std::cell::Cell;
use std::cmp::Reverse;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use farput_core::{CallKind, Cost, Profiler, Proxy, Result, Step, Traffic};
use farput_rendezvous::lock;

use super::report::{CallRow, PathRow, Profile, ProxyKind, ProxyRow, fold_paths};

/// The most rows of traffic that a PE keeps apart, so that its profile fits in one message.
const MOST_PATHS: usize = 256;

thread_local! {
    /// How many calls this thread is in, and how long those within the outermost have waited.
    static NESTING: Cell<(u32, Duration)> = const { Cell::new((0, Duration::ZERO)) };
}

#[derive(Default)]
struct Call {
    count: AtomicU64,
    bytes: AtomicU64,
    waited_ns: AtomicU64,
}

#[derive(Default)]
struct Path {
    operations: AtomicU64,
    /// The bytes put, and the bytes got.
    bytes: [AtomicU64; 2],
}

#[derive(Default)]
struct Peer {
    /// Indexed by whether a proxy sent the traffic, and then by whether the peer was mapped.
    paths: [[Path; 2]; 2],
    is_direct: AtomicBool,
}

pub(crate) struct Counters {
    since: Instant,
    calls: Vec<Call>,
    peers: Vec<Peer>,
    meters: Mutex<Vec<Arc<Meter>>>,
}

impl Counters {
    pub fn new(size: usize) -> Self {
        Self {
            since: Instant::now(),
            calls: CallKind::ALL.iter().map(|_| Call::default()).collect(),
            peers: (0..size).map(|_| Peer::default()).collect(),
            meters: Mutex::default(),
        }
    }

    pub fn note_direct_paths(&self, pes: impl Iterator<Item = usize>) {
        pes.for_each(|pe| self.peers[pe].is_direct.store(true, Relaxed));
    }

    pub fn meter<P>(&self, kind: ProxyKind, proxy: P) -> Metered<P> {
        let (since, lasted, busy_ns) = (Instant::now(), OnceLock::new(), AtomicU64::new(0));
        let meter = Arc::new(Meter { kind, since, lasted, busy_ns });
        lock(&self.meters).push(meter.clone());
        Metered { proxy, meter }
    }

    /// The counts so far of this PE, which is `pe`.
    pub fn read(&self, pe: usize, backend: &str) -> Profile {
        let call = |(kind, call): (&CallKind, &Call)| {
            let (calls, waited_ns) = (call.count.load(Relaxed), call.waited_ns.load(Relaxed));
            (calls > 0).then(|| CallRow {
                call: kind.name().into(),
                calls,
                bytes: call.bytes.load(Relaxed),
                waited_ns,
                longest_pe: pe,
                longest_ns: waited_ns,
            })
        };
        Profile {
            pes: [pe].into_iter().collect(),
            size: self.peers.len(),
            lasted_ns: self.since.elapsed().as_nanos() as u64,
            calls: CallKind::ALL.iter().zip(&self.calls).filter_map(call).collect(),
            traffic: self.read_traffic(pe, backend),
            proxies: self.read_proxies(pe),
        }
    }

    fn read_traffic(&self, from: usize, backend: &str) -> Vec<PathRow> {
        let mut rows = Vec::new();
        for (to, peer) in self.peers.iter().enumerate().filter(|(to, _)| *to != from) {
            let row = |path: String, operations, [bytes_put, bytes_got]: [u64; 2]| PathRow {
                pair: Some((from, to)),
                path,
                operations,
                bytes_put,
                bytes_got,
            };
            for (paths, sender) in peer.paths.iter().zip(["", "proxy, "]) {
                for (path, carrier) in paths.iter().zip([backend, "shared memory"]) {
                    let operations = Some(path.operations.load(Relaxed)).filter(|&count| count > 0);
                    let bytes = path.bytes.each_ref().map(|bytes| bytes.load(Relaxed));
                    rows.extend(
                        operations.map(|_| row(format!("{sender}{carrier}"), operations, bytes)),
                    );
                }
            }
            if peer.is_direct.load(Relaxed) {
                rows.push(row("kernels' loads and stores".into(), None, [0; 2]));
            }
        }
        fold_paths(rows, MOST_PATHS)
    }

    fn read_proxies(&self, pe: usize) -> Vec<ProxyRow> {
        let meters = lock(&self.meters);
        let row = |kind| {
            let mut row = ProxyRow { pe, kind, threads: 0, busy_ns: 0, lasted_ns: 0 };
            for meter in meters.iter().filter(|meter| meter.kind == kind) {
                let lasted = meter.lasted.get().copied().unwrap_or_else(|| meter.since.elapsed());
                row.threads += 1;
                row.busy_ns += meter.busy_ns.load(Relaxed);
                row.lasted_ns += lasted.as_nanos() as u64;
            }
            Some(row).filter(|row| row.threads > 0)
        };
        let mut rows: Vec<_> =
            [ProxyKind::Ring, ProxyKind::Progress].into_iter().filter_map(row).collect();
        rows.sort_by_key(|row| Reverse(row.busy_ns));
        rows
    }
}

impl Profiler for Counters {
    fn enter(&self) {
        let (depth, waited) = NESTING.get();
        NESTING.set((depth + 1, waited));
    }

    fn leave(&self, kind: Option<CallKind>, is_new: bool, cost: Cost) {
        let (depth, inner) = NESTING.get();
        if depth > 1 {
            return NESTING.set((depth - 1, inner + cost.waited));
        }
        NESTING.set((0, Duration::ZERO));
        // The profile is taken while PEs are still in `finish`, so that would count only on some.
        let Some(kind) = kind.filter(|&kind| kind != CallKind::Finish) else { return };
        let call = &self.calls[kind as usize];
        add(&call.count, is_new.into());
        add(&call.bytes, cost.bytes);
        // The inner calls' waits mostly lie within the outer one's.
        add(&call.waited_ns, cost.waited.max(inner).as_nanos() as u64);
    }

    fn traffic(&self, traffic: Traffic) {
        let Traffic { pe, operations, bytes, is_get, is_mapped, by_proxy } = traffic;
        let path = &self.peers[pe].paths[usize::from(by_proxy)][usize::from(is_mapped)];
        add(&path.operations, operations);
        add(&path.bytes[usize::from(is_get)], bytes);
    }
}

fn add(counter: &AtomicU64, more: u64) {
    if more > 0 {
        counter.fetch_add(more, Relaxed);
    }
}

/// The times of one proxy thread.
#[derive(Debug)]
struct Meter {
    kind: ProxyKind,
    since: Instant,
    lasted: OnceLock<Duration>,
    busy_ns: AtomicU64,
}

/// A proxy whose steps are timed. A step that found work counts as busy time.
#[derive(Debug)]
pub struct Metered<P> {
    proxy: P,
    meter: Arc<Meter>,
}

impl<P: Proxy> Proxy for Metered<P> {
    fn step(&mut self) -> Result<Step> {
        let before = Instant::now();
        let step = self.proxy.step();
        if step == Ok(Step::Worked) {
            add(&self.meter.busy_ns, before.elapsed().as_nanos() as u64);
        }
        step
    }

    fn quiet(&mut self) -> Result<bool> {
        self.proxy.quiet()
    }
}

impl<P> Drop for Metered<P> {
    fn drop(&mut self) {
        self.meter.lasted.get_or_init(|| self.meter.since.elapsed());
    }
}
