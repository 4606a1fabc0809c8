//! Collectives on ordinary slices and on single values.

use core::iter::{self, Empty};
use core::ops::Range;
use core::slice;

use bytemuck::{cast_slice, cast_slice_mut};

use super::staging::{Outgoing, Staging};
use super::{Call, Combiner, Scan};
use crate::context::task::Task;
use crate::error::{fits, require};
use crate::{Context, Element, Nonblocking, Result, Team};

/// Makes the blocking and the awaited form of each call from the task's method of that name.
macro_rules! both_forms {
    ($($(#[$doc:meta])* fn $name:ident($($argument:ident: $type:ty),*) -> $output:ty;)*) => {
        impl Context<'_> {$(
            $(#[$doc])*
            pub fn $name<T: Element>(&self, team: &Team<'_>, $($argument: $type),*) -> Result<$output> {
                self.block_on_team(async |task| task.$name(team, $($argument),*).await)
            }
        )*}

        impl Nonblocking<'_> {$(
            #[doc = concat!("[`Context::", stringify!($name), "`] as a future.")]
            pub fn $name<T: Element>(
                self,
                team: &Team<'_>,
                $($argument: $type),*
            ) -> impl Future<Output = Result<$output>> + Send {
                self.on_team(async move |task| task.$name(team, $($argument),*).await)
            }
        )*}
    };
}

both_forms! {
    /// The reduction of all members' values.
    ///
    /// ```
    /// # fn program(pe: farput_core::Context<'_>) -> farput_core::Result<()> {
    /// let sum = pe.reduce_value(&pe.team_world(), pe.pe(), farput_core::Reduction::Sum)?;
    /// assert_eq!(sum, (0..pe.size()).sum());
    /// # Ok(())
    /// # }
    /// ```
    fn reduce_value(value: T, by: impl Combiner<T>) -> T;

    /// The reduction of the members' values up to this one's.
    fn scan_value(value: T, by: impl Combiner<T>, scan: Scan) -> T;

    /// The value of the member with rank `root`.
    fn broadcast_value(value: T, root: usize) -> T;

    /// A [`reduce`](Self::reduce) in place, of an ordinary slice.
    fn reduce_slice(data: &mut [T], by: impl Combiner<T>) -> ();

    /// A [`scan`](Self::scan) in place, of an ordinary slice.
    fn scan_slice(data: &mut [T], by: impl Combiner<T>, scan: Scan) -> ();

    /// A [`reduce_scatter`](Self::reduce_scatter) of ordinary slices. It moves as much data as a
    /// whole reduction.
    fn reduce_scatter_slice(to: &mut [T], from: &[T], by: impl Combiner<T>) -> ();

    /// Copies `data` from the member with rank `root` to all others, whose slices are as long.
    fn broadcast_slice(data: &mut [T], root: usize) -> ();

    /// An [`fcollect`](Self::fcollect) of ordinary slices.
    fn fcollect_slice(to: &mut [T], from: &[T]) -> ();

    /// A [`collect`](Self::collect) of ordinary slices. It sets `counts[i]` to the length of rank
    /// `i`'s, and returns the sum.
    fn collect_slice(to: &mut [T], counts: &mut [usize], from: &[T]) -> usize;

    /// An [`alltoall`](Self::alltoall) of ordinary slices.
    fn alltoall_slice(to: &mut [T], from: &[T]) -> ();

    /// An all-to-all with uneven counts. `from` is a block of `from_counts[i]` elements for each
    /// rank `i`, one after the other. The blocks that arrive are joined in `to` likewise, and the
    /// call sets `to_counts` and returns their sum.
    ///
    /// If `to` is too short on any member, the call fails on all, with `to_counts` already set.
    fn alltoallv(to: &mut [T], to_counts: &mut [usize], from: &[T], from_counts: &[usize]) -> usize;
}

/// The same bytes for every member.
fn same(bytes: &[u8]) -> Outgoing<'_, Empty<&[u8]>> {
    Outgoing::Same(bytes)
}

/// Cuts `bytes` into consecutive blocks of these `lengths`. A block that does not fit is empty.
fn blocks(
    bytes: &[u8],
    lengths: impl Iterator<Item = usize> + Clone,
) -> Outgoing<'_, impl Iterator<Item = &[u8]> + Clone> {
    Outgoing::Each(lengths.scan(bytes, |rest, len| Some(rest.split_off(..len).unwrap_or_default())))
}

fn total(counts: &[usize]) -> usize {
    counts.iter().fold(0, |sum, &count| sum.saturating_add(count))
}

/// Whether a call is a reduction or a scan.
#[derive(Clone, Copy)]
enum Combination {
    Reduce,
    Scan(Scan),
}

impl Task<'_> {
    async fn reduce_value<T: Element>(
        &self,
        team: &Team<'_>,
        mut value: T,
        by: impl Combiner<T>,
    ) -> Result<T> {
        self.reduce_slice(team, slice::from_mut(&mut value), by).await.map(|()| value)
    }

    async fn scan_value<T: Element>(
        &self,
        team: &Team<'_>,
        mut value: T,
        by: impl Combiner<T>,
        scan: Scan,
    ) -> Result<T> {
        self.scan_slice(team, slice::from_mut(&mut value), by, scan).await.map(|()| value)
    }

    async fn broadcast_value<T: Element>(
        &self,
        team: &Team<'_>,
        mut value: T,
        root: usize,
    ) -> Result<T> {
        self.broadcast_slice(team, slice::from_mut(&mut value), root).await.map(|()| value)
    }

    async fn reduce_slice<T: Element>(
        &self,
        team: &Team<'_>,
        data: &mut [T],
        by: impl Combiner<T>,
    ) -> Result<()> {
        self.combine_in_place(team, data, by, Combination::Reduce).await
    }

    async fn scan_slice<T: Element>(
        &self,
        team: &Team<'_>,
        data: &mut [T],
        by: impl Combiner<T>,
        scan: Scan,
    ) -> Result<()> {
        self.combine_in_place(team, data, by, Combination::Scan(scan)).await
    }

    async fn combine_in_place<T: Element>(
        &self,
        team: &Team<'_>,
        data: &mut [T],
        by: impl Combiner<T>,
        combination: Combination,
    ) -> Result<()> {
        let staging = Staging::begin(self, team, Call::Reduce, [size_of::<T>(), data.len()])?;
        // SAFETY: `by` outlives the loop.
        let reducer = unsafe { by.reducer(self.context.world) };
        let (bytes, unit) = (cast_slice_mut::<T, u8>(data), size_of::<T>().max(1));
        for piece in staging.pieces(bytes.len(), unit) {
            let arrays = staging.stage(&bytes[piece.clone()], unit);
            let call = reducer.map(|reducer| (arrays, reducer));
            match combination {
                Combination::Reduce => self.reduce(team, call).await?,
                Combination::Scan(scan) => self.scan(team, call, scan == Scan::Inclusive).await?,
            }
            staging.unload(arrays.to.offset, &mut bytes[piece]);
        }
        Ok(())
    }

    async fn reduce_scatter_slice<T: Element>(
        &self,
        team: &Team<'_>,
        to: &mut [T],
        from: &[T],
        by: impl Combiner<T>,
    ) -> Result<()> {
        let staging =
            Staging::begin(self, team, Call::ReduceScatter, [size_of::<T>(), from.len()])?;
        let even = from.len().is_multiple_of(team.size());
        let checked = require(even, "a reduce-scatter needs an equal block for each member")
            .and(fits(from.len() / team.size(), to.len()));
        // SAFETY: `by` outlives the loop.
        let reducer = checked.and(unsafe { by.reducer(self.context.world) });
        let (to, from) = (cast_slice_mut::<T, u8>(to), cast_slice::<T, u8>(from));
        let (unit, block) = (size_of::<T>().max(1), from.len() / team.size());
        let own = team.rank() * block..(team.rank() + 1) * block;
        for piece in staging.pieces(from.len(), unit) {
            let arrays = staging.stage(&from[piece.clone()], unit);
            self.reduce(team, reducer.map(|reducer| (arrays, reducer))).await?;
            let Range { start, end } = piece.start.max(own.start)..piece.end.min(own.end);
            if start < end {
                let offset = arrays.to.offset + (start - piece.start) as u64;
                staging.unload(offset, &mut to[start - own.start..end - own.start]);
            }
        }
        Ok(())
    }

    async fn broadcast_slice<T: Element>(
        &self,
        team: &Team<'_>,
        data: &mut [T],
        root: usize,
    ) -> Result<()> {
        let staging = Staging::begin(self, team, Call::Broadcast, [size_of::<T>(), data.len()])?;
        let bytes = cast_slice_mut::<T, u8>(data);
        for piece in staging.pieces(bytes.len(), 1) {
            let arrays = staging.stage(&bytes[piece.clone()], 1);
            self.broadcast(team, Ok(arrays), root).await?;
            staging.unload(arrays.to.offset, &mut bytes[piece]);
        }
        Ok(())
    }

    async fn fcollect_slice<T: Element>(
        &self,
        team: &Team<'_>,
        to: &mut [T],
        from: &[T],
    ) -> Result<()> {
        let staging = Staging::begin(self, team, Call::FixedCollect, [size_of::<T>(), from.len()])?;
        let checked = fits(from.len().saturating_mul(team.size()), to.len());
        let (block, to) = (size_of_val(from), cast_slice_mut(to));
        staging
            .exchange(
                checked,
                same(cast_slice(from)),
                (to, iter::repeat_n(block, team.size())),
                block,
            )
            .await
    }

    async fn alltoall_slice<T: Element>(
        &self,
        team: &Team<'_>,
        to: &mut [T],
        from: &[T],
    ) -> Result<()> {
        let staging = Staging::begin(self, team, Call::AllToAll, [size_of::<T>(), from.len()])?;
        let even = from.len().is_multiple_of(team.size());
        let checked = require(even, "an all-to-all needs an equal block for each member")
            .and(fits(from.len(), to.len()));
        let block = size_of_val(from) / team.size();
        let lengths = iter::repeat_n(block, team.size());
        staging
            .exchange(
                checked,
                blocks(cast_slice(from), lengths.clone()),
                (cast_slice_mut(to), lengths),
                block,
            )
            .await
    }

    async fn collect_slice<T: Element>(
        &self,
        team: &Team<'_>,
        to: &mut [T],
        counts: &mut [usize],
        from: &[T],
    ) -> Result<usize> {
        let staging = Staging::begin(self, team, Call::Collect, [size_of::<T>(), 0])?;
        let (checked, count) = (require(counts.len() == team.size(), ONE_COUNT_EACH), [from.len()]);
        let lengths = iter::repeat_n(COUNT, team.size());
        staging
            .exchange(checked, same(cast_slice(&count)), (cast_slice_mut(counts), lengths), COUNT)
            .await?;
        staging.exchange_counted(same(cast_slice(from)), to, counts).await
    }

    async fn alltoallv<T: Element>(
        &self,
        team: &Team<'_>,
        to: &mut [T],
        to_counts: &mut [usize],
        from: &[T],
        from_counts: &[usize],
    ) -> Result<usize> {
        let staging = Staging::begin(self, team, Call::UnevenAllToAll, [size_of::<T>(), 0])?;
        let checked =
            require([to_counts.len(), from_counts.len()] == [team.size(); 2], ONE_COUNT_EACH)
                .and(fits(total(from_counts), from.len()));
        let lengths = iter::repeat_n(COUNT, team.size());
        let outgoing = blocks(cast_slice(from_counts), lengths.clone());
        staging.exchange(checked, outgoing, (cast_slice_mut(to_counts), lengths), COUNT).await?;
        let lengths = from_counts.iter().map(|count| count * size_of::<T>());
        staging.exchange_counted(blocks(cast_slice(from), lengths), to, to_counts).await
    }
}

const ONE_COUNT_EACH: &str = "a list of counts needs exactly one for each member";
const COUNT: usize = size_of::<usize>();

impl Staging<'_> {
    /// An exchange in which each member knows the `counts` of the elements that it will receive.
    async fn exchange_counted<'b, T: Element>(
        &self,
        outgoing: Outgoing<'b, impl Iterator<Item = &'b [u8]> + Clone>,
        to: &mut [T],
        counts: &[usize],
    ) -> Result<usize> {
        let lengths = counts.iter().map(|count| count.saturating_mul(size_of::<T>()));
        let longest = lengths.clone().max().unwrap_or(0);
        let longest = self.greatest(fits(total(counts), to.len()), longest).await?;
        self.exchange(Ok(()), outgoing, (cast_slice_mut(to), lengths), longest).await?;
        Ok(total(counts))
    }
}
