//! A communicator's calls on a stream.

use std::ffi::c_void;

use bytemuck::Zeroable;
use farput_core::checks::require;
use farput_core::{Element, Error, Number, Reduction, Result};

use super::Communicator;
use crate::layout::collective::{
    Collective, CollectiveArguments, CollectiveCall, NO_RANK, UnevenEnds,
};
use crate::layout::stream::ElementType;
use crate::stream::array::{GpuArray, Located};

/// Queues a communicator's collectives on one stream, each as one kernel. A graph can capture and
/// replay them.
///
/// A call checks its arguments and returns at once. When the stream continues, this member has its
/// result and may change its input, though other members may still be working. Errors in a kernel
/// are reported by [`Communicator::check`].
///
/// Arrays are any device memory, of any length and alignment. A destination may be longer than the
/// call needs. It must not overlap the source, other than as each call says.
#[derive(Clone, Copy, Debug)]
pub struct CommunicatorOnStream<'a> {
    communicator: &'a Communicator<'a>,
    stream: *mut c_void,
}

impl Communicator<'_> {
    /// Its collectives on `stream`: a `CUstream`, `cudaStream_t` or `hipStream_t`, or null for the
    /// default.
    ///
    /// # Safety
    ///
    /// The stream, and each array that a call names, is on this PE's GPU, and the stream outlives the
    /// result. The communicator and those arrays stay alive until the call has run for the last time,
    /// in a graph too. No two of the communicator's calls run at once.
    pub unsafe fn on_stream(&self, stream: *mut c_void) -> CommunicatorOnStream<'_> {
        CommunicatorOnStream { communicator: self, stream }
    }
}

/// A call that moves `bytes` between these arrays.
fn between(to: Located, from: Located, bytes: usize) -> CollectiveCall {
    CollectiveCall { to: to.address, from: from.address, bytes: bytes as u64, ..Zeroable::zeroed() }
}

/// Makes `call` a reduction of `T`s.
fn reducing<T: Number>(call: CollectiveCall, reduction: Reduction) -> Result<CollectiveCall> {
    let element = ElementType::of::<T>();
    Ok(CollectiveCall { element: element as u64, reduction: element.operator(reduction)?, ..call })
}

/// Refuses arrays that overlap, unless the call is `in_place`.
fn apart(to: Located, from: Located, in_place: bool) -> Result<()> {
    if in_place { Ok(()) } else { to.apart_from(from) }
}

impl CommunicatorOnStream<'_> {
    fn enqueue(
        &self,
        collective: Collective,
        mut call: CollectiveCall,
        ends: Option<&UnevenEnds>,
    ) -> Result<()> {
        let communicator = self.communicator;
        communicator.check()?;
        call.collective = collective as u64;
        let launch = communicator.layout.plan(collective, &mut call);
        let arguments = [CollectiveArguments { handle: communicator.handle, call }];
        let words: &[u64] = bytemuck::cast_slice(&arguments);
        let longer = ends.map(|ends| [words, &ends.sent, &ends.received].concat());
        let words = longer.as_deref().unwrap_or(words);
        // SAFETY: these are the kernel's arguments, whose arrays have been checked. Whoever made
        // `self` vouched for the stream, and keeps them alive.
        unsafe { communicator.kernels.enqueue(self.stream, launch.kernel, launch.grid, words) }
    }

    fn locate<'s, T: Element>(&self, array: impl Into<GpuArray<'s, T>>) -> Result<Located> {
        array.into().locate(|array| self.communicator.job.own_device_address(array.as_bytes()))
    }

    fn member(&self, rank: usize) -> Result<u64> {
        let size = self.communicator.size();
        if rank < size { Ok(rank as u64) } else { Err(Error::BadPe { pe: rank, size }) }
    }

    /// This member's block of an array that has one block per member.
    fn own_block(&self, array: Located) -> Result<Located> {
        array.block(self.communicator.rank(), self.communicator.size())
    }

    /// Sets element `i` of every member's `to` to the reduction of element `i` of all members'
    /// `from`, taken in rank order. The two may be the same array.
    pub fn all_reduce<'s, T: Number>(
        &self,
        to: impl Into<GpuArray<'s, T>>,
        from: impl Into<GpuArray<'s, T>>,
        reduction: Reduction,
    ) -> Result<()> {
        let from = self.locate(from)?;
        let to = self.locate(to)?.first(from.len)?;
        apart(to, from, to == from)?;
        let call = reducing::<T>(between(to, from, from.bytes()), reduction)?;
        self.enqueue(Collective::AllReduce, call, None)
    }

    /// Like `all_reduce`, but only the member `root` gets the result. The others' `to` is ignored.
    pub fn reduce<'s, T: Number>(
        &self,
        to: impl Into<GpuArray<'s, T>>,
        from: impl Into<GpuArray<'s, T>>,
        reduction: Reduction,
        root: usize,
    ) -> Result<()> {
        let (from, is_root) = (self.locate(from)?, root == self.communicator.rank());
        let to = if is_root { self.locate(to)?.first(from.len)? } else { from };
        apart(to, from, to == from)?;
        let call = CollectiveCall { root: self.member(root)?, ..between(to, from, from.bytes()) };
        self.enqueue(Collective::Reduce, reducing::<T>(call, reduction)?, None)
    }

    /// Cuts `from` into one block for each member, and leaves the reduction of block `i` in `to` on
    /// rank `i`. `to` may be that very block of `from`.
    pub fn reduce_scatter<'s, T: Number>(
        &self,
        to: impl Into<GpuArray<'s, T>>,
        from: impl Into<GpuArray<'s, T>>,
        reduction: Reduction,
    ) -> Result<()> {
        let from = self.locate(from)?;
        let own = self.own_block(from)?;
        let to = self.locate(to)?.first(own.len)?;
        apart(to, from, to == own)?;
        let call = reducing::<T>(between(to, from, own.bytes()), reduction)?;
        self.enqueue(Collective::ReduceScatter, call, None)
    }

    /// Joins every member's `from`, in rank order, in every member's `to`. `from` may be this member's
    /// block of `to`.
    pub fn all_gather<'s, T: Element>(
        &self,
        to: impl Into<GpuArray<'s, T>>,
        from: impl Into<GpuArray<'s, T>>,
    ) -> Result<()> {
        let from = self.locate(from)?;
        let to = self.locate(to)?.first(from.len.saturating_mul(self.communicator.size()))?;
        apart(to, from, self.own_block(to)? == from)?;
        self.enqueue(Collective::AllGather, between(to, from, from.bytes()), None)
    }

    /// Copies `from` on the member `root` to every member's `to`. The two may be the same array. On
    /// other members, `from` only gives the length.
    pub fn broadcast<'s, T: Element>(
        &self,
        to: impl Into<GpuArray<'s, T>>,
        from: impl Into<GpuArray<'s, T>>,
        root: usize,
    ) -> Result<()> {
        let from = self.locate(from)?;
        let to = self.locate(to)?.first(from.len)?;
        apart(to, from, to == from || root != self.communicator.rank())?;
        let call = CollectiveCall { root: self.member(root)?, ..between(to, from, from.bytes()) };
        self.enqueue(Collective::Broadcast, call, None)
    }

    /// Cuts `from` into one block for each member, and sends block `j` of rank `i` to block `i` of
    /// `to` on rank `j`. The two may be the same array.
    pub fn all_to_all<'s, T: Element>(
        &self,
        to: impl Into<GpuArray<'s, T>>,
        from: impl Into<GpuArray<'s, T>>,
    ) -> Result<()> {
        let from = self.locate(from)?;
        let to = self.locate(to)?.first(from.len)?;
        apart(to, from, to == from)?;
        self.enqueue(Collective::AllToAll, between(to, from, self.own_block(from)?.bytes()), None)
    }

    /// Like `all_to_all`, with blocks of any lengths, which lie one after another in rank order.
    /// Rank `j` is sent `from_counts[j]` elements, and `to_counts[j]` come from it. The arrays may
    /// be the same if the two lists are equal.
    pub fn all_to_all_uneven<'s, T: Element>(
        &self,
        to: impl Into<GpuArray<'s, T>>,
        to_counts: &[usize],
        from: impl Into<GpuArray<'s, T>>,
        from_counts: &[usize],
    ) -> Result<()> {
        let (rank, size) = (self.communicator.rank(), self.communicator.size());
        let rule = "an uneven all-to-all needs a count for each member, in both lists";
        require(to_counts.len() == size && from_counts.len() == size, rule)?;
        require(
            to_counts[rank] == from_counts[rank],
            "a member must receive as much as it sends itself",
        )?;
        let total = |counts: &[usize]| counts.iter().copied().fold(0, usize::saturating_add);
        let from = self.locate(from)?.first(total(from_counts))?;
        let to = self.locate(to)?.first(total(to_counts))?;
        apart(to, from, to == from && to_counts == from_counts)?;
        let (mut ends, mut call) = (UnevenEnds::zeroed(), between(to, from, 0));
        for (ends, counts) in [(&mut ends.sent, from_counts), (&mut ends.received, to_counts)] {
            let mut reached = 0;
            for (end, count) in ends.iter_mut().zip(counts) {
                let bytes = (count * size_of::<T>()) as u64;
                reached += bytes;
                (*end, call.longest) = (reached, call.longest.max(bytes));
            }
        }
        self.enqueue(Collective::Uneven, call, Some(&ends))
    }

    /// Blocks the stream until every member's stream has reached its barrier. What their earlier
    /// kernels have stored is then visible.
    pub fn barrier(&self) -> Result<()> {
        self.enqueue(Collective::AllGather, Zeroable::zeroed(), None)
    }

    /// Sends `from` to the member `rank`, which calls [`receive`](Self::receive) with the same length.
    /// Other members take no part. It waits until that member has reached its call.
    pub fn send<'s, T: Element>(
        &self,
        from: impl Into<GpuArray<'s, T>>,
        rank: usize,
    ) -> Result<()> {
        self.exchange(Some((self.locate(from)?, rank)), None)
    }

    /// Fills `to` with what the member `rank` sends.
    pub fn receive<'s, T: Element>(
        &self,
        to: impl Into<GpuArray<'s, T>>,
        rank: usize,
    ) -> Result<()> {
        self.exchange(None, Some((self.locate(to)?, rank)))
    }

    /// A send and a receive at once, as members in a ring or a pair need. If `destination` is also the
    /// `source`, that member makes this call too.
    pub fn send_receive<'s, T: Element>(
        &self,
        from: impl Into<GpuArray<'s, T>>,
        destination: usize,
        to: impl Into<GpuArray<'s, T>>,
        source: usize,
    ) -> Result<()> {
        let (from, to) = (self.locate(from)?, self.locate(to)?);
        apart(to, from, to == from)?;
        self.exchange(Some((from, destination)), Some((to, source)))
    }

    fn exchange(
        &self,
        sent: Option<(Located, usize)>,
        received: Option<(Located, usize)>,
    ) -> Result<()> {
        let side = |side: Option<(Located, usize)>| match side {
            Some((array, rank)) => Ok((array.address, array.bytes() as u64, self.member(rank)?)),
            None => Ok::<_, Error>((0, 0, NO_RANK)),
        };
        let ((from, bytes, destination), (to, receive_bytes, root)) =
            (side(sent)?, side(received)?);
        let own = self.communicator.handle.rank;
        let to_itself = [(destination, bytes), (root, receive_bytes)]
            .map(|(rank, bytes)| (rank == own).then_some(bytes));
        require(
            to_itself[0] == to_itself[1],
            "what a member sends itself it must receive in the same call",
        )?;
        let call = CollectiveCall {
            to,
            from,
            bytes,
            root,
            destination,
            receive_bytes,
            ..Zeroable::zeroed()
        };
        self.enqueue(
            Collective::SendReceive,
            CollectiveCall { longest: bytes.max(receive_bytes), ..call },
            None,
        )
    }
}
