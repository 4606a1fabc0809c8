//! The transport: puts, gets and atomics on passive-target windows.
//!
//! Making or freeing a window is a blocking collective of the whole job, so it happens only at the
//! job's start and end. The two segments that a job starts with get a window each, which is what
//! libraries serve fastest. Those that teams add later share a dynamic one, to which each PE
//! attaches memory by itself.

mod communicator;
mod endpoint;
mod engine;
mod exit;
mod ledger;
mod library;
mod open;
mod open_mpi;
mod window;

use std::cell::RefMut;
use std::ffi::c_void;
use std::sync::Arc;
use std::time::{Duration, Instant};

use farput_core::{
    AtomicSet, Bootstrap, Capabilities, Endpoint, Error, Region, Result, Segment, Transport,
};
use mpi::ffi::MPI_Aint;
use parking_lot::Mutex;

pub use communicator::Communicator;
use communicator::GiveUp;
use engine::{DYNAMIC, Engine, Route};
pub use exit::finalise;
use library::Guarded;
pub use library::{Guard, is_applications, library_version, needs_pauses};
pub use open::pause;
pub use open_mpi::prepare;
use window::Window;

/// MPI counts bytes in a C `int`.
const MAX_TRANSFER: usize = 1 << 30;

/// The [`Transport`] over MPI windows. A PE's number is its rank in the [`Communicator`].
///
/// It needs `MPI_THREAD_SERIALIZED`. Unlike other transports it can block: a flush waits until the
/// target is within MPI, and detaching the heap [closes](Self::close) it, which waits for every PE.
#[derive(Debug)]
pub struct Mpi(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    ranks: Communicator,
    engine: Guarded<Engine>,
    /// If not, the core has the target's CPU execute them.
    atomics: bool,
    reaches_gpus: bool,
    /// How closing went, once it has been tried.
    closed: Mutex<Option<Result<()>>>,
}

impl Shared {
    #[inline]
    fn engine<'a>(&'a self, turn: &'a Guard) -> Result<RefMut<'a, Engine>> {
        turn.running().map(|()| self.engine.get(turn))
    }

    fn close(&self, give_up: GiveUp<'_>) -> Result<()> {
        let began = Instant::now();
        // Another thread that is closing may need the turn, which this one may have.
        let mut closed = loop {
            match self.closed.try_lock_for(Duration::from_millis(10)) {
                Some(closed) => break closed,
                None if give_up(began.elapsed()) => return Err(Error::Stopped),
                None => {}
            }
        };
        *closed.get_or_insert_with(|| {
            self.engine(&Guard::wait())?.progress()?;
            self.ranks.together(give_up, |turn| {
                let windows = std::mem::take(&mut self.engine(turn)?.windows);
                windows.into_iter().flatten().try_for_each(|window| window.free(&self.ranks))
            })
        })
    }
}

impl Mpi {
    /// Opens the transport. Every rank of `ranks` calls it, and it fails on all if on one.
    pub fn new(ranks: Communicator) -> Result<Self> {
        let opened = ranks.together(&ranks.too_long(), |turn| {
            let reaches_gpus = library::reaches_gpus(turn);
            // A lone PE reaches its memory by itself, and Open MPI would refuse it a window.
            if ranks.size() == 1 {
                return Ok((None, true, reaches_gpus));
            }
            let on_one_machine = ranks.is_one_machine(turn)?;
            // SAFETY: a dynamic window starts without memory.
            let window = unsafe { Window::create(turn, &ranks, None) }?;
            let (name, version) = (window.name(), library_version());
            let atomics = open_mpi::has_sound_atomics(&name, on_one_machine);
            log::info!("{version}, window {name:?}, its own atomics: {atomics}");
            Ok((Some(window), atomics, reaches_gpus))
        });
        let (dynamic, atomics, reaches_gpus) = ranks.agree(opened)?;
        let engine = Guarded::new(Engine::new(ranks.clone(), dynamic));
        let shared =
            Arc::new(Shared { ranks, engine, atomics, reaches_gpus, closed: Mutex::new(None) });
        open::remember(&shared);
        Ok(Self(shared))
    }

    /// Serves peers until every PE has made this call, then frees all windows. Later calls give the
    /// first one's result. `give_up` is asked again and again, with the time waited so far.
    ///
    /// After an error, or giving up, peers can still write to attached segments. Their
    /// memory must then be leaked, and the process should exit, which makes the launcher end the job.
    pub fn close(&self, give_up: impl Fn(Duration) -> bool) -> Result<()> {
        self.0.close(&give_up)
    }

    /// The address that MPI is to be given.
    fn address(&self, region: &Region) -> Result<*mut c_void> {
        match (region.host, region.device) {
            (Some(host), _) => Ok(host.as_ptr().cast()),
            (None, Some(device)) if self.0.reaches_gpus => Ok(device as *mut c_void),
            _ => Err(Error::Unsupported {
                what: "symmetric memory on a GPU, over an MPI library that reports no GPU support,",
                remedy: "use the host heap (FARPUT_HEAP=host), or an MPI library built for CUDA or ROCm",
            }),
        }
    }

    /// Gives a segment of the whole job a window of its own.
    ///
    /// # Safety
    ///
    /// The memory stays valid until the transport is closed.
    unsafe fn attach_at_start(&self, segment: &Segment, window: usize) -> Result<Route> {
        let ranks = &self.0.ranks;
        let memory = (ranks.agree(self.address(&segment.region))?, segment.region.len);
        // SAFETY: the caller's promise.
        let made = ranks.together(&ranks.too_long(), |turn| unsafe {
            Window::create(turn, ranks, Some(memory))
        });
        let made = ranks.agree(made)?;
        self.0.engine(&Guard::wait())?.windows[window] = Some(made);
        Ok(Route { segment: *segment, window, bases: Box::default() })
    }

    /// Adds a segment to the dynamic window. The turn is not kept while the members gather, since
    /// that may run over this very transport.
    ///
    /// # Safety
    ///
    /// The memory stays valid until it is detached.
    unsafe fn attach_later(&self, segment: &Segment, members: &mut dyn Bootstrap) -> Result<Route> {
        let mine = self.address(&segment.region).and_then(|base| {
            // SAFETY: the caller's promise.
            self.with_dynamic(|window| unsafe { window.attach(base, segment.region.len) })
        });
        let mut all: Vec<MPI_Aint> = vec![0; members.size()];
        let gathered = members
            .all_gather(bytemuck::bytes_of(&mine.unwrap_or(0)), bytemuck::cast_slice_mut(&mut all));
        mine?;
        gathered.inspect_err(|_| self.detach_later(segment))?;
        let mut bases = vec![0; self.0.ranks.size()];
        for (rank, base) in all.into_iter().enumerate() {
            bases[members.pe(rank)] = base;
        }
        Ok(Route { segment: *segment, window: DYNAMIC, bases: bases.into() })
    }

    fn detach_later(&self, segment: &Segment) {
        // It fails only if the window is gone already.
        let _ = self.with_dynamic(|window| window.detach(self.address(&segment.region)?));
    }

    fn with_dynamic<T>(&self, action: impl FnOnce(&Window) -> Result<T>) -> Result<T> {
        let turn = Guard::wait();
        action(self.0.engine(&turn)?.windows[DYNAMIC].as_ref().ok_or(Error::Stopped)?)
    }
}

impl Drop for Mpi {
    fn drop(&mut self) {
        // The exit handler must go on knowing that other ranks are still in this job.
        if self.close(self.0.ranks.too_long()).is_err() && Guard::wait().running().is_ok() {
            std::mem::forget(self.0.clone());
        }
    }
}

// SAFETY: only attached segments are in a window, and nothing is mapped.
unsafe impl Transport for Mpi {
    fn capabilities(&self) -> Capabilities {
        let mut capabilities = Capabilities::MINIMAL;
        capabilities.max_transfer = MAX_TRANSFER;
        capabilities.target_progress = true;
        if self.0.atomics {
            capabilities.atomics32 = AtomicSet::STANDARD;
            capabilities.atomics64 = AtomicSet::STANDARD;
        }
        capabilities
    }

    fn open(&self) -> Result<impl Endpoint + '_> {
        Ok(endpoint::Port::new(&self.0))
    }

    unsafe fn attach(&self, segment: &Segment, members: &mut dyn Bootstrap) -> Result<()> {
        let (ranks, first) = (&self.0.ranks, Segment::window_of(segment.start));
        let at_start = first < DYNAMIC;
        if at_start && (members.rank(), members.size()) != (ranks.rank(), ranks.size()) {
            return Err(Error::Invalid {
                rule: "over MPI, a job's PEs must be the communicator's ranks, in the same order",
            });
        }
        if members.size() == 1 && (segment.region.host.is_some() || ranks.size() == 1) {
            return self.address(&segment.region).map(drop);
        }
        // SAFETY: the caller keeps the memory until `detach`, which closes a window of its own.
        let route = unsafe {
            if at_start {
                self.attach_at_start(segment, first)
            } else {
                self.attach_later(segment, members)
            }
        }?;
        self.0.engine(&Guard::wait())?.routes[first] = Some(route);
        Ok(())
    }

    fn detach(&self, segment: &Segment) {
        let route =
            self.0.engine.get(&Guard::wait()).routes[Segment::window_of(segment.start)].take();
        match route.map(|route| route.window) {
            Some(DYNAMIC) => self.detach_later(segment),
            Some(_) => drop(self.close(|_| false)),
            None => {}
        }
    }
}
