//! Assembling one PE from the bare core.

use std::iter::repeat_with;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use farput_core::queue::{Encode, Queues, RingEndpoint, Shape};
use farput_core::{
    Allocator, Block, Bootstrap, Buffers, Context, ContextOptions, ContextState, Parts, Peer,
    Pending, Proxy, Result, RingProxy, Step, Transport, Wait, World,
};

use super::pages::Pages;
use super::roster::{Member, Roster};
use crate::Fixture;

/// How many teams a PE can have. It is small, so that cases can run out of them.
const TEAMS: usize = 8;

/// How many commands a proxy keeps for slow peers.
const BACKLOG: usize = 64;

/// The sizes of a PE's storage.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Sizes {
    pub(crate) heap: usize,
    pub(crate) ring: Shape,
}

impl Default for Sizes {
    /// The ring is small, so that cases fill it and make it wrap around.
    fn default() -> Self {
        Self { heap: 16 << 20, ring: Shape::new(1, 256) }
    }
}

/// What one PE is built from. With a `format`, its contexts go through a ring and a proxy.
pub(crate) struct Pe<'a, T, F> {
    pub(crate) transport: &'a T,
    pub(crate) allocator: &'a dyn Allocator,
    pub(crate) format: Option<&'a (dyn Fn() -> F + Sync)>,
    pub(crate) sizes: Sizes,
}

impl<T: Transport, F: Encode> Pe<'_, T, F> {
    /// Joins the job and runs `body`. However that ends, this PE's memory stays until every PE is done.
    pub(crate) fn run<R>(
        &self,
        mut member: Member<'_>,
        body: impl FnOnce(Context<'_>, &dyn Fixture) -> R,
    ) -> Result<R> {
        let roster = member.roster;
        let mut endpoint = self.transport.open()?;
        let mut peers: Vec<Peer> = repeat_with(Peer::default).take(roster.size()).collect();
        let mut blocks = vec![Block::default(); 256];
        let (transport, heap) = (self.transport, self.sizes.heap);
        let mut parts = Parts::new(
            transport,
            &mut endpoint,
            self.allocator,
            roster,
            &mut peers,
            &mut blocks,
            heap,
        );
        (parts.teams, parts.scratch) = (TEAMS, Parts::scratch_for(parts.peers.len()));
        // SAFETY: the world is dropped when this function ends.
        let world = unsafe { World::new(parts, &mut member) }?;
        let running = Running { pe: self, world: &world, roster };
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            running.open(ContextOptions::default(), |context| body(context, &running))
        }));
        if !matches!(outcome, Ok(Ok(_))) {
            roster.fail(member.rank());
        }
        // This PE has finished, so an error matters only to a waiting peer, which reports it itself.
        member.leave(|| _ = world.progress());
        outcome.unwrap_or_else(|panic| resume_unwind(panic))
    }
}

struct Running<'a, T, F> {
    pe: &'a Pe<'a, T, F>,
    world: &'a World<'a>,
    roster: &'a Roster<'a>,
}

impl<T: Transport, F: Encode> Running<'_, T, F> {
    fn open<R>(&self, options: ContextOptions, body: impl FnOnce(Context<'_>) -> R) -> Result<R> {
        let mut endpoint = self.pe.transport.open()?;
        let Some(format) = self.pe.format else {
            // SAFETY: the endpoint is new, of the world's transport, and dropped before the world.
            return Ok(complete(
                unsafe { ContextState::new(self.world, &mut endpoint, options) },
                body,
            ));
        };
        let pages = Pages::default();
        let queues = Queues::<_, F>::new(&pages, self.pe.sizes.ring)?;
        let mut backlog: Vec<Pending> = repeat_with(Pending::default).take(BACKLOG).collect();
        let consumer = queues.consumer(0, format())?;
        // SAFETY: the endpoint is new, the only producer is a ring endpoint, and the proxy is dropped.
        let proxy = unsafe {
            RingProxy::new(self.world, consumer, &mut endpoint, Buffers::Trusted, &mut backlog)
        }?;
        let (proxy, stop) = (Mutex::new(proxy), AtomicBool::new(false));
        let serve = || self.serve(&mut *proxy.lock().expect("it has one user"), &stop);
        let mut outcome = None;
        let mut body = Some(body);
        self.roster.scheduler.beside(&serve, &mut || {
            let _stop = SetOnDrop(&stop);
            outcome = body.take().map(|body| {
                let mut ring = RingEndpoint::new(queues.producer(0)?, self.roster)?;
                // SAFETY: the endpoint is new, and this world's proxy drains its ring.
                Ok(complete(
                    unsafe { ContextState::through_ring(self.world, &mut ring, options) },
                    body,
                ))
            });
        });
        outcome.expect("the scheduler calls it")
    }

    /// Runs a proxy until `stop` is set. Its error is dropped, since the ring's context gets it too.
    fn serve(&self, proxy: &mut dyn Proxy, stop: &AtomicBool) {
        let mut rounds = 0_u32;
        while !stop.load(SeqCst) {
            let Ok(step) = proxy.step() else { return };
            rounds = if step == Step::Worked { 0 } else { rounds.saturating_add(1) };
            self.roster.pause(rounds);
        }
    }
}

/// Runs `body`, and completes what it leaves in flight, such as its last barrier's messages.
fn complete<R>(state: ContextState<'_>, body: impl FnOnce(Context<'_>) -> R) -> R {
    let outcome = body(state.context());
    // A peer that misses a message reports that itself.
    let _ = state.context().within(std::time::Duration::from_secs(10)).quiet();
    outcome
}

struct SetOnDrop<'a>(&'a AtomicBool);

impl Drop for SetOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, SeqCst);
    }
}

impl<T: Transport, F: Encode> Fixture for Running<'_, T, F> {
    fn with_context(
        &self,
        options: ContextOptions,
        body: &mut dyn FnMut(Context<'_>),
    ) -> Result<()> {
        self.open(options, body)
    }

    fn allocator(&self) -> &dyn Allocator {
        self.pe.allocator
    }

    fn concurrently(&self, count: usize, body: &(dyn Fn(usize) + Sync)) {
        self.roster.scheduler.concurrently(count, body);
    }
}
