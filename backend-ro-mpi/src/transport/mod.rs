//! The transport: puts, gets and atomics on passive-target windows.
//!
//! Making or freeing a window is a blocking collective of the whole job, so it happens only at the
//! job's start and end. The two segments that a job starts with get a window each, which is what
//! libraries serve fastest. Those that teams add later share a dynamic one, to which each PE
//! attaches memory by itself.

mod calls;
mod communicator;
mod endpoint;
mod engine;
mod escape;
mod exit;
mod failure;
mod ledger;
mod library;
mod open;
mod open_mpi;
mod shared;
mod start;
mod turn;
mod window;
mod worker;

use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use farput_core::{
    AtomicOp, AtomicSet, Bootstrap, Capabilities, Endpoint, Error, Region, Result, Segment,
    Transport,
};
use mpi::ffi::MPI_Aint;

use calls::{Calls, DYNAMIC};
pub use communicator::Communicator;
use engine::{Engine, Mode, Route};
pub use exit::finalise;
pub use library::library_version;
use open::Open;
pub use open::pause;
pub use open_mpi::prepare;
use shared::Shared;
pub use start::is_applications;
pub use turn::Guard;
use turn::Guarded;
use window::{Request, Window};

/// MPI counts bytes in a C `int`.
const MAX_TRANSFER: usize = 1 << 30;

/// The [`Transport`] over MPI windows. A PE's number is its rank in the [`Communicator`].
///
/// It needs `MPI_THREAD_SERIALIZED`. Unlike other transports it can block. Until it is told to
/// [expect deadlines](Transport::expect_deadlines), a flush may wait until the target enters MPI or
/// a failure has been [reported](Communicator::failure_reporter). Detaching the heap
/// [closes](Self::close) it, which waits for every PE. After detaching any other segment, check
/// whether MPI [still reaches](Self::still_reaches) it.
#[derive(Debug)]
pub struct Mpi(Arc<Shared>);

impl Mpi {
    /// Opens the transport. Every rank of `ranks` calls it, and if it fails on one it fails on all.
    pub fn new(ranks: Communicator) -> Result<Self> {
        let (handle, size) = (ranks.handle(), ranks.size());
        let opened = ranks.together(&ranks.too_long(), |turn| {
            let open = move || {
                // A single PE needs no window to reach its own memory, and Open MPI would refuse to
                // make one.
                if size == 1 {
                    return Ok((true, None));
                }
                // SAFETY: the worker may call MPI, and a dynamic window starts without memory.
                unsafe { Ok((handle.local_size()? == size, Some(Window::create(handle, None)?))) }
            };
            let (on_one_machine, dynamic) = ranks.on_worker(turn, open)?;
            let name = dynamic.as_ref().map(Window::name).unwrap_or_default();
            let atomics = open_mpi::has_sound_atomics(&name, on_one_machine);
            // On one machine, only `pt2pt` may be using a network.
            let is_pt2pt = name.starts_with("pt2pt");
            let mode = if (is_pt2pt || !on_one_machine)
                && open_mpi::waits_in_its_progress_engine(&name)
                && escape::is_possible(turn)
            {
                Mode::Escapable { queues_writes: is_pt2pt }
            } else if on_one_machine {
                Mode::Direct
            } else if open_mpi::waits_to_start_a_request(&name) {
                Mode::Copying
            } else {
                Mode::Worker
            };
            let version = library_version();
            log::info!("{version}, window {name:?}, its own atomics: {atomics}, calls: {mode:?}");
            Ok((dynamic, mode, atomics, library::reaches_gpus(turn)))
        });
        let (dynamic, mode, atomics, reaches_gpus) = ranks.agree(opened)?;
        let standing = {
            let _turn = Guard::idle(&ranks.too_long())?;
            // SAFETY: it is this thread's turn, and closing cancels the request.
            unsafe { Request::standing(handle, ranks.rank()) }?
        };
        let engine = Guarded::new(Engine::new(&ranks, Calls::new(size, dynamic), standing, mode));
        let (has_deadlines, kept, closed) = Default::default();
        let shared =
            Arc::new(Shared { ranks, engine, atomics, reaches_gpus, has_deadlines, kept, closed });
        open::remember(shared.clone());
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
        let base = ranks.agree(self.address(&segment.region))?.expose_provenance();
        let (handle, memory) = (ranks.handle(), Some((base, segment.region.len)));
        // SAFETY: it is called in a turn, and the caller vouches for the memory. If the worker is
        // left behind, no rank gets past the agreement below, so nothing is aimed at the window.
        let create = move || unsafe { Window::create(handle, memory) };
        let made = ranks.together(&ranks.too_long(), |turn| {
            // MPI finds GPU memory through the GPU context of the thread that calls it.
            if segment.region.host.is_some() { ranks.on_worker(turn, create) } else { create() }
        });
        let made = ranks.agree(made)?;
        self.0.with_calls(|calls| Ok(calls.windows[window].replace(made)))?;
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
        gathered.inspect_err(|_| self.detach_later(segment, &[]))?;
        let mut bases = vec![0; self.0.ranks.size()];
        for (rank, base) in all.into_iter().enumerate() {
            bases[members.pe(rank)] = base;
        }
        Ok(Route { segment: *segment, window: DYNAMIC, bases: bases.into() })
    }

    fn detach_later(&self, segment: &Segment, bases: &[MPI_Aint]) {
        let detached = Guard::idle(&|waited| waited > failure::GRACE).and_then(|turn| {
            let mut engine = self.0.engine.get(&turn);
            let calls = engine.idle_calls(&turn)?;
            calls.forget_puts(bases, segment.region.len);
            calls.window(DYNAMIC).detach(self.address(&segment.region)?)
        });
        // `Stopped` means that the transport is closed, so no window holds the memory.
        if detached.is_err_and(|error| error != Error::Stopped) {
            self.0.kept.lock().push(segment.region);
        }
    }

    /// Whether peers can still write to the memory of a segment that has been detached. That happens
    /// if MPI was waiting for a silent peer, and the memory must then last until it is closed.
    pub fn still_reaches(&self, region: &Region) -> bool {
        self.0.kept.lock().contains(region)
    }

    fn with_dynamic<T>(&self, action: impl FnOnce(&Window) -> Result<T>) -> Result<T> {
        self.0.with_calls(|calls| action(calls.windows[DYNAMIC].as_ref().ok_or(Error::Stopped)?))
    }
}

impl Drop for Mpi {
    fn drop(&mut self) {
        // Leaks the transport, so that the exit handler knows that other ranks are still in this
        // job.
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
            // MPI's float sum is not atomic with respect to integer operations on the same word, so
            // the core builds it from compare-and-swap.
            let integer = AtomicSet::STANDARD.without(AtomicOp::FloatAdd);
            (capabilities.atomics32, capabilities.atomics64) = (integer, integer);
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
        self.0.engine.get(&Guard::wait()).routes[first] = Some(route);
        Ok(())
    }

    fn detach(&self, segment: &Segment) {
        let route = self.0.engine.get(&Guard::wait()).remove_route(segment);
        match route {
            Some(Route { window: DYNAMIC, bases, .. }) => self.detach_later(segment, &bases),
            // The memory is about to be freed. If closing fails, stop using MPI so that peers
            // cannot reach it.
            Some(_) if self.close(|_| false).is_err() => Guard::wait().lose(),
            _ => {}
        }
    }

    fn expect_deadlines(&self) {
        self.0.has_deadlines.store(true, Relaxed);
    }
}
