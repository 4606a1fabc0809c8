//! The collectives. Short arrays go whole to each member that needs them. A long array is cut into
//! one share for each member, which spreads the work and the traffic over all.

use std::ops::Range;
use std::sync::{MutexGuard, TryLockError};

use bytemuck::{cast_slice, cast_slice_mut};
use farput_core::checks::require;
use farput_core::{LocalReducer, Number, Reduction};

use super::HostCommunicator;
use super::exchange::Destination::{Blocks, Total};
use super::exchange::Exchanger;
use super::pipes::LINE;
use crate::{Error, Result};

/// Up to this many bytes to or from one member, a second step would cost more than it saves.
const SHORT: usize = 128 << 10;

#[derive(Clone, Copy)]
enum Call {
    Barrier,
    Broadcast,
    AllReduce,
    Reduce,
    ReduceScatter,
    AllToAll,
}

impl Call {
    /// What members compare, beside each message's length.
    fn label(self, reducer: Option<LocalReducer>, root: usize, len: usize) -> u64 {
        let code = reducer.map_or(0, |reducer| reducer.code());
        (self as u64) << 60 ^ code << 48 ^ (root as u64) << 32 ^ len as u64
    }
}

impl HostCommunicator {
    fn exchanger(&self) -> Result<MutexGuard<'_, Exchanger>> {
        self.exchanger.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => {
                Error::Invalid { rule: "a communicator runs one collective at a time" }
            }
            TryLockError::Poisoned(_) => Error::TeamLost,
        })
    }

    /// A list of blocks that is empty for every member.
    fn nothing<'a>(&self) -> Vec<&'a mut [u8]> {
        (0..self.size).map(|_| Default::default()).collect()
    }

    /// The part of `len` bytes that `rank` looks after.
    fn share(&self, rank: usize, len: usize) -> Range<usize> {
        let each = len.div_ceil(self.size).next_multiple_of(LINE);
        len.min(rank * each)..len.min((rank + 1) * each)
    }

    /// Cuts `data` into this member's share, and a list of all the others in which that is empty.
    fn cut<'a>(&self, mut data: &'a mut [u8]) -> (&'a mut [u8], Vec<&'a mut [u8]>) {
        let len = data.len();
        let next = |rank| data.split_off_mut(..self.share(rank, len).len()).unwrap_or_default();
        let mut shares: Vec<_> = (0..self.size).map(next).collect();
        (std::mem::take(&mut shares[self.rank]), shares)
    }

    /// Gives `block` for every rank but this member's.
    fn to_others<'a>(&self, block: &'a [u8]) -> impl Fn(usize) -> &'a [u8] {
        move |rank| if rank == self.rank { &[] } else { block }
    }

    /// Waits until every member has called it.
    pub fn barrier(&self) -> Result<()> {
        let label = Call::Barrier.label(None, 0, 0);
        self.exchanger()?.exchange(label, Blocks(&mut self.nothing()), &|_| &[])
    }

    /// Copies `data` from the member `root` to all others, whose slices are as long.
    pub fn broadcast(&self, data: &mut [u8], root: usize) -> Result<()> {
        self.check_rank(root)?;
        let (mut exchanger, mut to) = (self.exchanger()?, self.nothing());
        let label = Call::Broadcast.label(None, root, data.len());
        let is_short = self.size <= 3 || data.len() * (self.size - 1) <= SHORT;
        if is_short && self.rank == root {
            return exchanger.exchange(label, Blocks(&mut to), &self.to_others(data));
        } else if is_short {
            to[root] = data;
            return exchanger.exchange(label, Blocks(&mut to), &|_| &[]);
        }
        // The root deals the shares out, and each member passes its own on.
        let (own, mut shares) = self.cut(data);
        if self.rank == root {
            exchanger.exchange(label, Blocks(&mut to), &|rank| shares[rank])?;
            return exchanger.exchange(label, Blocks(&mut to), &self.to_others(own));
        }
        to[root] = own;
        exchanger.exchange(label, Blocks(&mut to), &|_| &[])?;
        let from = self.to_others(to[root]);
        exchanger.exchange(label, Blocks(&mut shares), &|rank| {
            if rank == root { &[] } else { from(rank) }
        })
    }

    /// Sets element `i` of every member's `data` to the reduction of element `i` of all, taken in
    /// rank order. All get the same bits, and 16-bit floats are rounded only once.
    pub fn all_reduce<T: Number>(&self, data: &mut [T], reduction: Reduction) -> Result<()> {
        self.all_reduce_bytes(cast_slice_mut(data), LocalReducer::of::<T>(reduction)?)
    }

    fn all_reduce_bytes(&self, data: &mut [u8], reducer: LocalReducer) -> Result<()> {
        let (mut exchanger, label) =
            (self.exchanger()?, Call::AllReduce.label(Some(reducer), 0, data.len()));
        if self.size == 1 {
            return Ok(());
        }
        if data.len() * (self.size - 1) <= SHORT {
            let copy = data.to_vec();
            return exchanger.exchange(label, Total(data, reducer), &self.to_others(&copy));
        }
        let (own, mut shares) = self.cut(data);
        exchanger.exchange(label, Total(own, reducer), &|rank| shares[rank])?;
        exchanger.exchange(label, Blocks(&mut shares), &self.to_others(own))
    }

    /// Like `all_reduce`, but only the member `root` gets the result. The others' `data` stays as it is.
    pub fn reduce<T: Number>(
        &self,
        data: &mut [T],
        reduction: Reduction,
        root: usize,
    ) -> Result<()> {
        self.reduce_bytes(cast_slice_mut(data), LocalReducer::of::<T>(reduction)?, root)
    }

    fn reduce_bytes(&self, data: &mut [u8], reducer: LocalReducer, root: usize) -> Result<()> {
        self.check_rank(root)?;
        let (mut exchanger, len) = (self.exchanger()?, data.len());
        let label = Call::Reduce.label(Some(reducer), root, len);
        if self.size == 1 {
            return Ok(());
        }
        let send_to_root = |exchanger: &mut Exchanger, block: &[u8]| {
            exchanger.exchange(label, Blocks(&mut self.nothing()), &|rank| {
                if rank == root { block } else { &[] }
            })
        };
        let is_short = self.size <= 3 || len * (self.size - 1) <= SHORT;
        match (is_short, self.rank == root) {
            (true, true) => exchanger.exchange(label, Total(data, reducer), &|_| &[]),
            (true, false) => send_to_root(&mut exchanger, data),
            (false, true) => {
                let (own, mut shares) = self.cut(data);
                exchanger.exchange(label, Total(own, reducer), &|rank| shares[rank])?;
                exchanger.exchange(label, Blocks(&mut shares), &|_| &[])
            }
            (false, false) => {
                let own = self.share(self.rank, len).len();
                let mut words = vec![0_u64; own.div_ceil(8)];
                let total = &mut cast_slice_mut(&mut words)[..own];
                exchanger
                    .exchange(label, Total(total, reducer), &|rank| &data[self.share(rank, len)])?;
                send_to_root(&mut exchanger, total)
            }
        }
    }

    /// Sets `to` on rank `i` to the reduction of all members' `from[i]`. The blocks may differ in
    /// length. If a member's block for itself is empty, `to` holds that block.
    pub fn reduce_scatter<T: Number>(
        &self,
        to: &mut [T],
        from: &[&[T]],
        reduction: Reduction,
    ) -> Result<()> {
        let reducer = LocalReducer::of::<T>(reduction)?;
        require(from.len() == self.size, ONE_BLOCK_EACH)?;
        let (to, from) = (cast_slice_mut(to), |rank: usize| cast_slice(from[rank]));
        require([0, to.len()].contains(&from(self.rank).len()), OWN_BLOCK)?;
        let label = Call::ReduceScatter.label(Some(reducer), 0, 0);
        if self.size == 1 {
            return self.exchanger()?.exchange(label, Blocks(&mut [to]), &from);
        }
        self.exchanger()?.exchange(label, Total(to, reducer), &from)
    }

    /// Copies `from[j]` on rank `i` to `to[i]` on rank `j`. The blocks may differ in length. If a
    /// member's block for itself is empty, its place in `to` is left alone.
    ///
    /// With the same block for all it is an all-gather, and with empty blocks a gather or a scatter.
    pub fn all_to_all(&self, to: &mut [&mut [u8]], from: &[&[u8]]) -> Result<()> {
        require([to.len(), from.len()] == [self.size; 2], ONE_BLOCK_EACH)?;
        require([0, to[self.rank].len()].contains(&from[self.rank].len()), OWN_BLOCK)?;
        self.exchanger()?.exchange(Call::AllToAll.label(None, 0, 0), Blocks(to), &|rank| from[rank])
    }
}

const ONE_BLOCK_EACH: &str = "a list of blocks needs exactly one for each member";
const OWN_BLOCK: &str = "a member must receive as much as it sends itself";
