//! A job of one PE with a proxy, in borrowed memory. The `loom` tests use it too.
#![no_std]

use core::time::Duration;

use farput_core::queue::{Consumer, Native};
use farput_core::{
    Block, Bootstrap, Buffers, Capabilities, Completion, Context, ContextOptions, ContextState,
    Endpoint, Error, Operation, Parts, Peer, Peers, Pending, Proxy, Region, Result, RingProxy,
    Segment, Solo, Start, StaticAllocator, Ticket, Transport, Wait, World,
};

/// A lone PE maps its own memory, so it sends nothing and waits for nobody.
struct Alone;

// SAFETY: it maps nothing.
unsafe impl Transport for Alone {
    fn capabilities(&self) -> Capabilities {
        Capabilities::SHARED_MEMORY
    }

    fn open(&self) -> Result<impl Endpoint + '_> {
        Ok(Self)
    }

    unsafe fn attach(&self, _: &Segment, _: &mut dyn Bootstrap) -> Result<()> {
        Ok(())
    }

    fn detach(&self, _: &Segment) {}
}

// SAFETY: it touches no memory.
unsafe impl Endpoint for Alone {
    unsafe fn start(&mut self, _: &Operation) -> Result<Start> {
        Err(Error::Unsupported { what: "a network", remedy: "stay on this PE" })
    }

    fn test(&mut self, _: Peers, _: Ticket, _: Completion) -> Result<bool> {
        Ok(true)
    }

    fn abandon(&mut self, _: Peers) -> bool {
        true
    }
}

impl Wait for Alone {
    fn pause(&self, _: u32) {
        panic!("a lone PE has nobody to wait for");
    }

    fn now(&self) -> Duration {
        Duration::ZERO
    }
}

/// Runs `program` with a heap of 4 KiB in `memory`, and a proxy that drains `consumer`.
///
/// # Safety
///
/// `buffers` are valid, and behind no plain reference while the proxy steps.
pub unsafe fn with_proxy<T>(
    memory: &mut [u8],
    consumer: Consumer<'_, Native>,
    buffers: &[Region],
    program: impl FnOnce(Context<'_>, &mut dyn Proxy) -> Result<T>,
) -> Result<T> {
    let allocator = StaticAllocator::new(memory);
    let (mut peers, mut blocks) = ([Peer::default()], [Block::default(); 4]);
    let [mut for_world, mut for_context, mut for_proxy] = [Alone, Alone, Alone];
    let mut parts =
        Parts::new(&Alone, &mut for_world, &allocator, &Alone, &mut peers, &mut blocks, 4096);
    (parts.teams, parts.scratch, parts.heap_align) = (2, 128, 64);
    let (mut backlog, buffers) = ([Pending::default()], Buffers::Within(buffers));
    // SAFETY: the endpoints are unused, all three are dropped here, and the caller vouches for
    // the buffers.
    unsafe {
        let world = World::new(parts, &mut Solo)?;
        let state = ContextState::new(&world, &mut for_context, ContextOptions::default());
        let mut proxy = RingProxy::new(&world, consumer, &mut for_proxy, buffers, &mut backlog)?;
        program(state.context(), &mut proxy)
    }
}
