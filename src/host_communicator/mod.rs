//! Collectives and tagged messages on ordinary host memory.
//!
//! | File | Its job |
//! |---|---|
//! | `pipes` | A stream of bytes from each member to each other, through rings in symmetric memory |
//! | `exchange` | One step of a collective, in which each member sends to and receives from all |
//! | `collectives` | The collectives, as one or two such steps |
//! | `matching` | Pairing messages with receives by rank and tag |
//! | `messages` | Requests, and the thread that moves them on while nobody waits |

mod collectives;
mod exchange;
mod matching;
mod messages;
mod pipes;

use std::sync::{Arc, Mutex};

use crate::{OwnedTeam, Result};
use exchange::Exchanger;
use messages::Messages;
pub use messages::Request;
use pipes::Pipes;

/// A team's collectives and messages on ordinary host memory of any length.
///
/// Data streams through a ring for each pair of members, and is reduced straight from there. For
/// long arrays that is faster than [`Context`](crate::Context)'s collectives on slices, which meet
/// for each piece. Every member talks to every other, so for short arrays in a large team those
/// are faster.
///
/// Members make the same collective calls in the same order. Once one has failed on a member, every
/// later one does, as do those of the others that need it. Messages do not depend on collectives.
///
/// ```
/// use farput::{HostCommunicator, Reduction};
///
/// let seen = farput::spawn(2, |job| {
///     let all = HostCommunicator::new(job.own_team(job.context().team_world())?)?;
///     let mut sum = [1.5_f32, all.rank() as f32];
///     all.all_reduce(&mut sum, Reduction::Sum)?;
///
///     let (other, tag) = (1 - all.rank(), 7);
///     let sent = all.send([all.rank() as u8], other, tag)?;
///     let received = all.receive([0], Some(other), tag)?;
///     sent.wait(None).and(received.wait(None))?;
///     Ok::<_, farput::Error>((sum, *received.buffer()))
/// })?;
/// assert_eq!(seen, [([3.0, 1.0], [1]), ([3.0, 1.0], [0])]);
/// # Ok::<(), farput::Error>(())
/// ```
#[derive(Debug)]
pub struct HostCommunicator {
    rank: usize,
    size: usize,
    exchanger: Mutex<Exchanger>,
    messages: Messages,
}

impl HostCommunicator {
    /// Makes a communicator of a team's members, who all call this.
    ///
    /// Its rings take one of the job's segments until the job ends. That is at most 16 MiB on each
    /// member, or 128 KiB for each member of a team of more than 128.
    pub fn new(team: OwnedTeam) -> Result<Self> {
        let (rank, size) = (team.get().rank(), team.get().size());
        let [for_collectives, for_messages] = Pipes::open(Arc::new(team))?;
        let exchanger = Mutex::new(Exchanger::new(for_collectives));
        Ok(Self { rank, size, exchanger, messages: Messages::new(for_messages) })
    }

    /// This PE's number among the members.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// How many members it has.
    pub fn size(&self) -> usize {
        self.size
    }

    /// Starts to send `data` to the member `rank`. The request ends once all of it has left, which
    /// for a short message is before the receiver asks. Messages with the same ranks and tag are
    /// received in the order in which they were sent.
    pub fn send<B>(&self, data: B, rank: usize, tag: u64) -> Result<Request<B>>
    where
        B: AsRef<[u8]> + Send + 'static,
    {
        self.check_rank(rank)?;
        self.messages.send(data, rank, tag)
    }

    /// Starts to fill `buffer` with the next message that has this `tag`, from the member `rank` or
    /// from any. A message of another length is dropped, and the request fails.
    pub fn receive<B>(&self, buffer: B, rank: Option<usize>, tag: u64) -> Result<Request<B>>
    where
        B: AsMut<[u8]> + Send + 'static,
    {
        rank.map_or(Ok(()), |rank| self.check_rank(rank))?;
        self.messages.receive(buffer, rank, tag)
    }

    fn check_rank(&self, rank: usize) -> Result<()> {
        let size = self.size;
        if rank < size { Ok(()) } else { Err(crate::Error::BadPe { pe: rank, size }) }
    }
}
