//! One PE's record of its long waits.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::{Duration, Instant};

use farput_core::{Awaited, Compare, NumberKind, Proxy};
use farput_os::thread::with_signals_blocked;
use farput_rendezvous::{Liveness, Requests, lock};
use rustix::thread::{Pid, gettid};

use crate::profile::{Counters, Metered, Profile, ProxyKind};
use crate::wait::{Account, State, Variable, Wait, Waiter};

/// How long a wait that has timed out is still shown. A program that waits in short slices, as one
/// must that handles Ctrl-C, is back in the same wait by then.
const LINGER: Duration = Duration::from_millis(500);

/// The most different waits that a PE tells of, so that its answer fits in one message.
const MOST_WAITS: usize = 16;
const LONGEST_NAME: usize = 256;

/// What a report has in place of the name of a call that has not said it.
pub(crate) const UNKNOWN_CALL: &str = "a call";

/// The symbol that a symmetric offset lies within.
#[derive(Clone, Debug)]
pub struct Symbol {
    /// Its name in the source.
    pub name: String,
    /// How many bytes it has.
    pub size: u64,
    /// How many of them come before the offset.
    pub skipped: u64,
}

/// A long wait of a kernel.
#[derive(Clone, Copy, Debug)]
pub struct KernelWait {
    /// The call, if `awaited` does not show it.
    pub call: Option<&'static str>,
    /// The block and the thread within it, if they are known.
    pub block_and_thread: Option<(u32, u32)>,
    /// What it is for.
    pub awaited: Awaited,
    /// For a variable: the comparison, the bits that are wanted, and those that were seen.
    pub until: Option<(Compare, u64, u64)>,
    /// How long it has lasted.
    pub waited: Duration,
}

type KernelSource = Box<dyn Fn() -> Vec<KernelWait> + Send>;
type Symbols = Box<dyn Fn(u64) -> Option<Symbol> + Send + Sync>;

struct Entry {
    wait: Wait,
    since: Instant,
    thread: Pid,
    timed_out: Option<Instant>,
}

/// What one PE knows of its own waits and, if it is profiled, of its calls.
///
/// Threads of the program take its locks only with signals blocked, so a handler that exits never
/// finds one held.
pub struct Recorder {
    pub(crate) pe: usize,
    pub(crate) size: usize,
    /// The same on all PEs of the job. It is no secret.
    pub(crate) job: u64,
    pub(crate) backend: String,
    pub(crate) liveness: Weak<Liveness>,
    pub(crate) requests: Option<Requests>,
    pub(crate) counters: Option<Counters>,
    /// Whether another PE has taken this one's profile, to print it.
    pub(crate) is_collected: AtomicBool,
    entries: Mutex<BTreeMap<usize, Entry>>,
    kernels: Mutex<BTreeMap<usize, KernelSource>>,
    heap: OnceLock<Range<u64>>,
    symbols: OnceLock<Symbols>,
}

impl Recorder {
    pub(crate) fn new(
        (pe, size): (usize, usize),
        job: u64,
        backend: String,
        liveness: &Arc<Liveness>,
        requests: Option<Requests>,
        is_profiled: bool,
    ) -> Self {
        Self {
            pe,
            size,
            job,
            backend,
            liveness: Arc::downgrade(liveness),
            requests,
            counters: is_profiled.then(|| Counters::new(size)),
            is_collected: AtomicBool::new(false),
            entries: Mutex::default(),
            kernels: Mutex::default(),
            heap: OnceLock::new(),
            symbols: OnceLock::new(),
        }
    }

    /// Says which offsets the main heap has, so that its variables are named from its start.
    pub fn set_heap(&self, offsets: Range<u64>) {
        self.heap.get_or_init(|| offsets);
    }

    /// From now on, variables are named by what `symbols` says of their offsets, and keys of active
    /// sets are taken for the offsets of OpenSHMEM's `pSync`s.
    pub fn set_symbols(&self, symbols: impl Fn(u64) -> Option<Symbol> + Send + Sync + 'static) {
        self.symbols.get_or_init(|| Box::new(symbols));
    }

    /// Includes what `waits` gives in this PE's reports, until the result is dropped.
    pub fn watch_kernels(
        self: &Arc<Self>,
        waits: impl Fn() -> Vec<KernelWait> + Send + 'static,
    ) -> KernelWatch {
        with_signals_blocked(|| {
            let mut kernels = lock(&self.kernels);
            let id = kernels.last_key_value().map_or(0, |(last, _)| last + 1);
            kernels.insert(id, Box::new(waits));
            KernelWatch { recorder: self.clone(), id }
        })
    }

    /// This PE's own counts so far, if it is profiled.
    pub fn profile(&self) -> Option<Profile> {
        self.counters.as_ref().map(|counters| counters.read(self.pe, &self.backend))
    }

    /// Notes that kernels reach these PEs with loads and stores, which nothing counts.
    pub fn note_direct_paths(&self, pes: impl Iterator<Item = usize>) {
        self.counters.as_ref().inspect(|counters| counters.note_direct_paths(pes));
    }

    /// Wraps `proxy` so that its busy time is measured, or gives it back if this PE is not profiled.
    pub fn meter<P: Proxy>(&self, kind: ProxyKind, proxy: P) -> Result<Metered<P>, P> {
        match &self.counters {
            Some(counters) => Ok(counters.meter(kind, proxy)),
            None => Err(proxy),
        }
    }

    /// Records the calling thread's wait under `id`. If the thread's last wait timed out and was
    /// the same, this one goes on with its time.
    pub(crate) fn record(&self, id: usize, wait: Wait, waited: Duration, has_timed_out: bool) {
        let (now, thread, mut entries) = (Instant::now(), gettid(), lock(&self.entries));
        let mut since = now.checked_sub(waited).unwrap_or(now);
        if let Some(known) = entries.get(&id).filter(|known| known.timed_out.is_none()) {
            since = since.min(known.since);
        }
        let gist = |wait: &Wait| {
            let offset = wait.variable.as_ref().map(|variable| variable.offset);
            (wait.call.clone(), offset, wait.team.clone(), wait.lock.clone())
        };
        // Futures can be many, and a search for each would take quadratic time.
        if wait.by == Waiter::Thread {
            entries.retain(|_, entry| {
                let Some(lingered) = entry.timed_out.map(|at| now - at) else { return true };
                if entry.thread == thread && lingered < LINGER && gist(&entry.wait) == gist(&wait) {
                    since = since.min(entry.since);
                }
                entry.thread != thread && lingered < LINGER
            });
        } else if has_timed_out {
            entries.remove(&id);
            return;
        }
        entries.insert(id, Entry { wait, since, thread, timed_out: has_timed_out.then_some(now) });
    }

    pub(crate) fn erase(&self, id: usize) {
        lock(&self.entries).remove(&id);
    }

    /// What this PE is waiting for.
    pub(crate) fn account(&self) -> Account {
        let is_current = |entry: &&Entry| entry.timed_out.is_none_or(|at| at.elapsed() < LINGER);
        let timed = |entry: &Entry| Wait {
            waited_ms: entry.since.elapsed().as_millis() as u64,
            ..entry.wait.clone()
        };
        let mut all: Vec<Wait> =
            lock(&self.entries).values().filter(is_current).map(timed).collect();
        all.extend(
            lock(&self.kernels).values().flat_map(|waits| waits()).map(KernelWait::into_wait),
        );

        let mut alike = BTreeMap::<Wait, Wait>::new();
        for wait in all {
            let key = Wait { block_and_thread: None, ..wait.timeless() };
            let first = alike.entry(key).or_insert(Wait { count: 0, ..wait.clone() });
            (first.count, first.waited_ms) = (first.count + 1, first.waited_ms.max(wait.waited_ms));
        }
        let waits: Vec<Wait> =
            alike.into_values().take(MOST_WAITS).map(|it| self.named(it)).collect();
        Account {
            state: if waits.is_empty() { State::Running } else { State::Waiting },
            host: Some(rustix::system::uname().nodename().to_string_lossy().into()),
            process: Some(std::process::id()),
            waits,
        }
    }

    /// Fills in the names of a wait's variable and key. That may read the program's symbols, so it
    /// is left until somebody asks.
    pub(crate) fn named(&self, mut wait: Wait) -> Wait {
        if let Some(variable) = &mut wait.variable {
            variable.name = self.name_of(variable.offset, variable.size);
        }
        if let Some(offset) = wait.lock.as_ref().and_then(|offset| offset.parse().ok()) {
            wait.lock = Some(self.name_of(offset, Some(8)));
        }
        if let Some(team) = wait.team.as_mut().filter(|team| team.key.is_some()) {
            team.key = Some(match self.symbols.get() {
                Some(_) => format!("pSync {}", self.name_of(team.id, None)),
                None => format!("key {}", team.id),
            });
        }
        wait
    }

    /// The name of the variable at `offset`. With its `size`, one within an array gets its index.
    fn name_of(&self, offset: u64, size: Option<u8>) -> String {
        if let Some(heap) = self.heap.get().filter(|heap| heap.contains(&offset)) {
            return format!("heap+{:#x}", offset - heap.start);
        }
        let Some(symbol) = self.symbols.get().and_then(|symbols| symbols(offset)) else {
            return format!("offset {offset:#x}");
        };
        let name: String = symbol.name.chars().take(LONGEST_NAME).collect();
        match (size.map(u64::from), symbol.skipped) {
            (Some(size), skipped) if symbol.size > size && skipped.is_multiple_of(size) => {
                format!("{name}[{}]", skipped / size)
            }
            (_, 0) => name,
            (_, skipped) => format!("{name}+{skipped:#x}"),
        }
    }
}

impl std::fmt::Debug for Recorder {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Recorder").field("pe", &self.pe).finish_non_exhaustive()
    }
}

/// Keeps some kernels' waits in a PE's reports. Once it is dropped, nothing reads them any more.
#[derive(Debug)]
#[must_use]
pub struct KernelWatch {
    recorder: Arc<Recorder>,
    id: usize,
}

impl Drop for KernelWatch {
    fn drop(&mut self) {
        // In a forked child the lock may be held for good, and no thread would read the waits.
        if self.recorder.liveness.upgrade().is_none_or(|liveness| !liveness.is_forked()) {
            drop(with_signals_blocked(|| lock(&self.recorder.kernels).remove(&self.id)));
        }
    }
}

impl KernelWait {
    pub(crate) fn into_wait(self) -> Wait {
        let mut wait = match (self.awaited, self.until) {
            (Awaited::Variable { offset }, Some((compare, wanted, seen))) => {
                // A kernel does not say of what type its variable is.
                let show = |bits: u64| match u32::try_from(bits) {
                    Ok(small) if small < 1 << 24 => small.to_string(),
                    _ => format!("{bits:#x}"),
                };
                let variable = variable(offset, compare, show(wanted), Some(show(seen)));
                Wait { variable: Some(variable), ..Wait::new(Waiter::Kernel, "wait_until") }
            }
            (awaited, _) => other_wait(Waiter::Kernel, self.call, awaited),
        };
        (wait.block_and_thread, wait.waited_ms) =
            (self.block_and_thread, self.waited.as_millis() as u64);
        wait
    }
}

/// A variable that has no name yet.
pub(crate) fn variable(
    offset: u64,
    compare: Compare,
    wanted: String,
    seen: Option<String>,
) -> Variable {
    let compare = match compare {
        Compare::Eq => "==",
        Compare::Ne => "!=",
        Compare::Gt => ">",
        Compare::Ge => ">=",
        Compare::Lt => "<",
        Compare::Le => "<=",
    };
    Variable {
        name: String::new(),
        offset,
        size: None,
        seen,
        compare: compare.into(),
        wanted,
        among: 1,
    }
}

/// Shows the `bits` of a number of `size` bytes.
pub(crate) fn show_number(bits: u64, size: u8, kind: NumberKind) -> String {
    let unused = 64 - 8 * u32::from(size);
    match (kind, size) {
        (NumberKind::Signed, _) => ((bits << unused) as i64 >> unused).to_string(),
        (NumberKind::Float, 4) => format!("{:?}", f32::from_bits(bits as u32)),
        (NumberKind::Float, _) => format!("{:?}", f64::from_bits(bits)),
        _ => bits.to_string(),
    }
}

/// A wait of which no more is known than a timeout would say.
pub(crate) fn other_wait(by: Waiter, call: Option<&str>, awaited: Awaited) -> Wait {
    let usual =
        if matches!(awaited, Awaited::Collective { .. }) { "collective" } else { UNKNOWN_CALL };
    let (other, awaits) = (Some(awaited.to_string()), awaited.peer().into_iter().collect());
    Wait { other, awaits, ..Wait::new(by, call.unwrap_or(usual)) }
}
