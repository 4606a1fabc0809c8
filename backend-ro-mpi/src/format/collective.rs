//! The six commands that are collectives. The proxy keeps draining the ring while they run.

use alloc::boxed::Box;
use alloc::vec::Vec;
use core::pin::Pin;
use core::task::{Poll, Waker};

use farput_core::queue::Format;
use farput_core::resumable::{Arrays, Reducer, Span, Task};
use farput_core::{Context, Error, Proxy, Reduction, Result, RingProxy, Step, Team, World};

use super::reply::Notice;
use super::requests::{Request, Requests};
use super::{Datatype, Element, Kind, Operator, ReverseOffload};

/// Maps an element's `communicator` field to a team. 0 is always the world.
pub trait Teams: Sync {
    /// The team that `communicator` names, if any.
    fn find(&self, communicator: u64) -> Option<&Team<'_>>;
}

/// A team's communicator is its index plus 1.
impl<const N: usize> Teams for [Team<'_>; N] {
    fn find(&self, communicator: u64) -> Option<&Team<'_>> {
        self.get(communicator.checked_sub(1)? as usize)
    }
}

struct Running<'a> {
    future: Pin<Box<dyn Future<Output = Result<()>> + 'a>>,
    status: Option<u32>,
}

// SAFETY: a future is not `Send` only for the cells of its own task, which move with it. All that it
// shares is the context and the teams, which are `Sync`.
unsafe impl Send for Running<'_> {}

/// Drains a reverse-offload ring, and runs its collectives a step at a time.
///
/// The collectives' arrays must be on a host heap. A collective that fails stops the ring, unless
/// the cause is a peer that failed or finished.
pub struct CollectiveProxy<'a> {
    running: Vec<Running<'a>>,
    ring: RingProxy<'a, ReverseOffload<'a>>,
    context: Context<'a>,
    teams: &'a dyn Teams,
}

impl core::fmt::Debug for CollectiveProxy<'_> {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        f.debug_struct("CollectiveProxy").field("ring", &self.ring).finish_non_exhaustive()
    }
}

impl<'a> CollectiveProxy<'a> {
    /// Runs collectives on `context`, which must belong to the ring's world and have no other user.
    pub fn new(
        mut ring: RingProxy<'a, ReverseOffload<'a>>,
        context: Context<'a>,
        teams: &'a dyn Teams,
    ) -> Self {
        ring.format().0.requests = Some(Requests::default());
        Self { running: Vec::new(), ring, context, teams }
    }

    fn requests(&mut self) -> &mut Requests {
        self.ring.format().0.requests.get_or_insert_default()
    }

    fn finish(&mut self, status: Option<u32>, outcome: Result<()>) {
        self.requests().unfinished -= 1;
        match (outcome, status) {
            (Ok(()) | Err(Error::PeerFailed { .. } | Error::PeerFinished { .. }), Some(status)) => {
                let (format, ring) = self.ring.format();
                let token = Notice::Producer { status, result: None }.token();
                format.reply(ring, token, outcome.map(|()| 0));
                ring.flush();
            }
            _ => self.requests().failure = self.requests().failure.or(outcome.err()),
        }
    }

    #[cold]
    fn step_collectives(&mut self) -> Step {
        let (context, teams) = (self.context, self.teams);
        let ready = self.ring.format().0.requests.iter_mut().flat_map(|all| all.ready.drain(..));
        self.running.extend(ready.map(|Request { element, status }| Running {
            future: Box::pin(run(context, teams, element)),
            status,
        }));
        let (mut step, mut index) = (Step::Waiting, 0);
        while let Some(Running { future, .. }) = self.running.get_mut(index) {
            match future.as_mut().poll(&mut core::task::Context::from_waker(Waker::noop())) {
                Poll::Pending => index += 1,
                Poll::Ready(outcome) => {
                    let status = self.running.remove(index).status;
                    self.finish(status, outcome);
                    step = Step::Worked;
                }
            }
        }
        if let Err(error) = context.progress() {
            self.requests().failure.get_or_insert(error);
        }
        step
    }
}

impl Proxy for CollectiveProxy<'_> {
    #[inline]
    fn step(&mut self) -> Result<Step> {
        let step = self.ring.step()?;
        match self.requests().unfinished {
            0 => Ok(step),
            _ => Ok(step.max(self.step_collectives())),
        }
    }

    fn quiet(&mut self) -> Result<bool> {
        let requests = self.requests();
        let settled = requests.unfinished == 0 && requests.failure.is_none();
        Ok(self.ring.quiet()? && settled)
    }
}

async fn run(context: Context<'_>, teams: &dyn Teams, element: Element) -> Result<()> {
    let (task, all) = (Task::new(context), context.team_world());
    let team = match element.communicator {
        0 => &all,
        other => teams.find(other).ok_or(Error::Invalid {
            rule: "a collective's communicator must be 0 or one that the host gave for a team",
        })?,
    };
    // A member whose arguments are bad still takes part, so that the others hear of it.
    let arrays = |to: usize, from: usize| arrays(context.world(), &element, to, from);
    match Kind::from_code(element.kind) {
        Some(Kind::TeamReduce) => {
            let call = arrays(1, 1).and_then(|arrays| Ok((arrays, reducer(&element)?)));
            task.reduce(team, call).await
        }
        Some(Kind::TeamBroadcast) => {
            task.broadcast(team, arrays(1, 1), element.root as u32 as usize).await
        }
        Some(Kind::Alltoall) => {
            let arrays = arrays(team.size(), team.size());
            task.alltoall(team, arrays, [1, 1], element.size as usize).await
        }
        Some(Kind::Fcollect) => task.fcollect(team, arrays(team.size(), 1)).await,
        // A barrier's quiet has already been done, when the ring admitted the element.
        _ => task.barrier(team, false).await,
    }
}

const BAD_TYPE: Error = Error::Unsupported {
    what: "this collective's operator or datatype",
    remedy: "use a listed datatype, and neither REPLACE nor long double in a reduction",
};

/// The destination and source arrays. Their lengths are `to` and `from` times the element's count.
fn arrays(world: &World<'_>, element: &Element, to: usize, from: usize) -> Result<Arrays> {
    let (heap, unit) =
        (world.heap(), Datatype::from_code(element.datatype).ok_or(BAD_TYPE)?.bytes());
    // On a device heap the proxy would have to call the driver, which could block behind the kernel
    // that is waiting for this collective.
    heap.region.host.ok_or(Error::Unsupported {
        what: "a ring's collective on a device heap",
        remedy: "set FARPUT_HEAP=host",
    })?;
    let span = |offset: u64, blocks: usize| {
        let len = element.size.saturating_mul((unit * blocks) as u64);
        let end = offset.checked_sub(heap.start).and_then(|within| within.checked_add(len));
        match end {
            _ if len == 0 => Ok(Span { offset: heap.start, len: 0 }),
            Some(end) if end <= heap.region.len as u64 => Ok(Span { offset, len: len as usize }),
            _ => Err(Error::NotSymmetric { pe: world.pe(), offset, len }),
        }
    };
    Ok(Arrays { to: span(element.dst, to)?, from: span(element.src, from)?, unit })
}

fn reducer(element: &Element) -> Result<Reducer> {
    let reduction = match Operator::from_code(element.op).ok_or(BAD_TYPE)? {
        Operator::Sum => Reduction::Sum,
        Operator::Max => Reduction::Max,
        Operator::Min => Reduction::Min,
        Operator::Prod => Reduction::Product,
        Operator::And => Reduction::And,
        Operator::Or => Reduction::Or,
        Operator::Xor => Reduction::Xor,
        Operator::Replace => return Err(BAD_TYPE),
    };
    match Datatype::from_code(element.datatype).ok_or(BAD_TYPE)? {
        Datatype::Float => Reducer::of::<f32>(reduction),
        Datatype::Double => Reducer::of::<f64>(reduction),
        Datatype::Char => Reducer::of::<core::ffi::c_char>(reduction),
        Datatype::SignedChar => Reducer::of::<i8>(reduction),
        Datatype::UnsignedChar => Reducer::of::<u8>(reduction),
        Datatype::Short => Reducer::of::<i16>(reduction),
        Datatype::Int => Reducer::of::<i32>(reduction),
        Datatype::Long | Datatype::LongLong => Reducer::of::<i64>(reduction),
        Datatype::UnsignedLong => Reducer::of::<u64>(reduction),
        Datatype::LongDouble => Err(BAD_TYPE),
    }
}
