//! A simulated network, on which one seed gives one run.

mod fibers;
mod network;
mod port;
#[cfg(test)]
mod wrong;

use std::cell::RefCell;
use std::fmt::{self, Display};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use farput_core::queue::Native;
use farput_core::{AtomicOp, AtomicSet, Capabilities, Context, ContextOptions, Transport};

use crate::launch::{Pages, Pe, Roster, Scheduler, Sizes, worst_report};
use crate::suite::panic_text;
use crate::{Fixture, Report, Suite};
use network::{Conditions, Network, TICK};
use port::Nic;

/// The deadline of a simulated program's calls, so that a hang says what was awaited.
const DEADLINE: Duration = Duration::from_secs(60);

/// A network that delays, reorders and splits operations as far as the rules allow, and says "busy".
///
/// Its PEs take turns on the calling thread, in an order that the seed decides, and time is
/// simulated: a message takes from 1 to 41 ms. So a PE must wait only through its [`Node`] or a
/// context, and hold no mutex meanwhile.
///
/// ```
/// use farput_conformance::{Node, Simulator};
/// use farput_core::{Compare, Error};
///
/// fn program(node: &Node<'_>, fenced: bool) -> Result<(), Box<dyn std::error::Error>> {
///     let (pe, words) = (node.context(), node.context().alloc_zeroed::<u64>(2)?);
///     pe.p(words.at(0), 42, 1 - pe.pe())?;
///     if fenced {
///         pe.fence()?;
///     }
///     pe.p(words.at(1), 1, 1 - pe.pe())?;
///     pe.wait_until(words.at(1), Compare::Eq, 1)?;
///     if pe.g(words.at(0), pe.pe())? == 42 { Ok(()) } else { Err("the flag came first".into()) }
/// }
///
/// let failure = Simulator::new(2).explore(0..50, |node| program(node, false)).unwrap_err();
/// assert_eq!(Simulator::new(2).seed(failure.seed).run(|node| program(node, false)), Err(failure));
/// assert_eq!(Simulator::new(2).explore(0..50, |node| program(node, true)), Ok(()));
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Simulator {
    conditions: Conditions,
    through_ring: bool,
    sizes: Sizes,
}

impl Simulator {
    /// Like Amazon's EFA: unordered, small messages, no atomics, and the target must make progress.
    pub const EFA: Capabilities = {
        let mut capabilities = Capabilities::MINIMAL;
        (capabilities.max_transfer, capabilities.target_progress) = (8192, true);
        capabilities
    };

    /// Unordered, with only a 64-bit compare-and-swap, which is not atomic beside the CPU's.
    pub const COMPARE_SWAP_ONLY: Capabilities = {
        let mut capabilities = Capabilities::MINIMAL;
        capabilities.atomics64 = AtomicSet::NONE.with(AtomicOp::CompareSwap);
        capabilities
    };

    /// `pes` PEs on a network that has fences and every atomic, with seed 0.
    pub fn new(pes: usize) -> Self {
        let capabilities = Capabilities::SHARED_MEMORY;
        let conditions =
            Conditions { pes, seed: 0, capabilities, pes_per_machine: 1, steady: false };
        Self { conditions, through_ring: false, sizes: Sizes::default() }
    }

    /// The seed of every choice.
    pub fn seed(mut self, seed: u64) -> Self {
        self.conditions.seed = seed;
        self
    }

    /// What the network declares. It gives no more than that.
    pub fn capabilities(mut self, capabilities: Capabilities) -> Self {
        self.conditions.capabilities = capabilities;
        self
    }

    /// Lets each group of `pes` consecutive PEs map each other's heaps, as on one machine.
    pub fn pes_per_machine(mut self, pes: usize) -> Self {
        self.conditions.pes_per_machine = pes.max(1);
        self
    }

    /// Whether contexts go through a ring and a proxy, which keeps up to 64 commands for slow peers.
    pub fn through_ring(self, through_ring: bool) -> Self {
        Self { through_ring, ..self }
    }

    /// The size in bytes of each PE's heap. It is 16 MiB at first: lower it for hundreds of PEs.
    pub fn heap_size(mut self, bytes: usize) -> Self {
        self.sizes.heap = bytes;
        self
    }

    /// Removes all randomness. Each message takes exactly 1 ms, so elapsed time counts message hops.
    /// A PE must then wait, or [sleep](Node::sleep), in any loop that polls.
    pub fn steady(mut self) -> Self {
        self.conditions.steady = true;
        self
    }

    /// Runs `program` on every PE, and returns their results in PE order.
    ///
    /// A PE that returns an error or panics counts as failed, and the first such is reported. A call
    /// times out after a simulated minute, unless it is given another deadline.
    pub fn run<T, E: Display>(
        &self,
        program: impl Fn(&Node<'_>) -> Result<T, E>,
    ) -> Result<Vec<T>, Failure> {
        let (network, first) = (Network::new(self.conditions), RefCell::new(None));
        let fail = |pe: usize, cause: String| {
            first.borrow_mut().get_or_insert(Failure { seed: self.conditions.seed, pe, cause });
        };
        let nic = |pe| Nic { network: &network, pe };
        let results = self.launch(&network, nic, |context, fixture, roster| {
            let node =
                Node { context: context.within(DEADLINE), fixture, roster, network: &network };
            let ran = catch_unwind(AssertUnwindSafe(|| program(&node).map_err(|e| e.to_string())));
            let ran = ran.unwrap_or_else(|panic| Err(panic_text(&*panic)));
            ran.map_err(|cause| {
                fail(context.pe(), cause);
                roster.fail(context.pe());
            })
        });
        let value = |(pe, result): (usize, farput_core::Result<Result<T, ()>>)| {
            result.map_err(|error| fail(pe, error.to_string())).ok()?.ok()
        };
        let values = results.into_iter().enumerate().filter_map(value).collect();
        first.into_inner().map_or(Ok(values), Err)
    }

    /// Runs `program` with each of `seeds`, until one fails.
    pub fn explore<T, E: Display>(
        &self,
        seeds: impl IntoIterator<Item = u64>,
        program: impl Fn(&Node<'_>) -> Result<T, E>,
    ) -> Result<(), Failure> {
        seeds.into_iter().try_for_each(|seed| self.seed(seed).run(&program).map(drop))
    }

    /// Runs the conformance suite, which tests what the core makes of this network.
    pub fn check(&self, suite: &Suite) -> Report {
        let network = Network::new(self.conditions);
        self.check_on(&network, |pe| Nic { network: &network, pe }, suite)
    }

    fn check_on<T: Transport>(
        &self,
        network: &Network,
        transport: impl Fn(usize) -> T,
        suite: &Suite,
    ) -> Report {
        let run = |context: Context<'_>, fixture: &dyn Fixture, _: &Roster<'_>| {
            suite.run(context, fixture, |_| ())
        };
        worst_report(self.launch(network, transport, run).into_iter())
    }

    fn launch<T: Transport, R>(
        &self,
        network: &Network,
        transport: impl Fn(usize) -> T,
        body: impl Fn(Context<'_>, &dyn Fixture, &Roster<'_>) -> R,
    ) -> Vec<farput_core::Result<R>> {
        let (roster, allocator) = (&Roster::new(network, self.conditions.pes), &Pages::default());
        let format = self.through_ring.then_some(&(|| Native) as _);
        let run = &|pe: usize| {
            Pe { transport: &transport(pe), allocator, format, sizes: self.sizes }
                .run(roster.member(pe), |context, fixture| body(context, fixture, roster))
        };
        let mut results: Vec<_> = (0..roster.size()).map(|_| None).collect();
        let pes = results.iter_mut().enumerate();
        let pes = pes.map(|(pe, result)| Box::new(move || *result = Some(run(pe))) as _);
        fibers::run_all(network, pes, || network.tick());
        results.into_iter().flatten().collect()
    }
}

/// A simulated run that went wrong. The same seed gives the same run again.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("with seed {seed}, PE {pe} failed: {cause}")]
#[non_exhaustive]
pub struct Failure {
    /// The run's seed.
    pub seed: u64,
    /// The first PE that failed.
    pub pe: usize,
    /// Its error or panic.
    pub cause: String,
}

/// The operations that a PE has started on the network.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Traffic {
    /// How many.
    pub messages: u64,
    /// How many bytes they moved, in either direction.
    pub bytes: u64,
}

/// One PE of a simulated job, through which a test also controls the network.
#[derive(Clone, Copy)]
pub struct Node<'a> {
    context: Context<'a>,
    fixture: &'a dyn Fixture,
    roster: &'a Roster<'a>,
    network: &'a Network,
}

impl fmt::Debug for Node<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Node").field("pe", &self.context.pe()).finish_non_exhaustive()
    }
}

impl<'a> Node<'a> {
    /// The PE's first context.
    pub fn context(&self) -> Context<'a> {
        self.context
    }

    /// Runs `body` with another context.
    pub fn with_context<T>(
        &self,
        mut options: ContextOptions,
        body: impl FnOnce(Context<'_>) -> T,
    ) -> farput_core::Result<T> {
        options.timeout = options.timeout.or(Some(DEADLINE));
        let (mut body, mut value) = (Some(body), None);
        self.fixture
            .with_context(options, &mut |context| value = body.take().map(|body| body(context)))?;
        Ok(value.expect("a fixture calls the body once"))
    }

    /// Calls `body` with each number below `count`, on simulated threads, and waits for them all.
    pub fn concurrently(&self, count: usize, body: impl Fn(usize) + Sync) {
        self.fixture.concurrently(count, &body);
    }

    /// The simulated time since the start.
    pub fn now(&self) -> Duration {
        self.network.now()
    }

    /// Lets time pass, as if the PE were computing. It makes no progress meanwhile.
    pub fn sleep(&self, time: Duration) {
        let ticks = u64::try_from(time.as_nanos().div_ceil(TICK.as_nanos())).unwrap_or(u64::MAX);
        fibers::yield_for(ticks.saturating_sub(1));
    }

    /// What this PE has sent since the last call of this.
    pub fn take_traffic(&self) -> Traffic {
        std::mem::take(&mut self.network.state().hosts[self.context.pe()].sent)
    }

    /// Holds back, or lets through again, all that is on its way to `pe`, which must exist.
    pub fn stall(&self, pe: usize, stalled: bool) {
        self.network.state().hosts[pe].stalled = stalled;
    }

    /// Makes `pe`, which must exist, fail for good. Its own calls end with errors too.
    pub fn fail(&self, pe: usize) {
        self.network.state().hosts[pe].cut_off = true;
        self.roster.fail(pe);
    }
}
