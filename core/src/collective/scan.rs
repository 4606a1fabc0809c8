//! Prefix sums over ranks. As in a reduction, small data is gathered everywhere, and for large data
//! each member takes one share through all the ranks.

use super::movement::share;
use super::{Arrays, Call, Combiner, Reducer, Run, Span};
use crate::context::task::Task;
use crate::{Completion, Context, Element, Result, Slice, Team};

/// Whether a scan's result on a member covers that member's own value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scan {
    /// It covers the lower ranks and this one.
    Inclusive,
    /// It covers the lower ranks. Rank 0 gets zeros, whatever the operator.
    Exclusive,
}

impl Context<'_> {
    /// Sets element `i` of each member's `to` to the reduction of element `i` of `from` over the
    /// ranks up to its own. The two may be the same array.
    pub fn scan<'s, T: Element>(
        &self,
        team: &Team<'_>,
        to: impl Into<Slice<'s, T>>,
        from: impl Into<Slice<'s, T>>,
        by: impl Combiner<T>,
        scan: Scan,
    ) -> Result<()> {
        // SAFETY: `by` outlives the call.
        let call = unsafe { self.reduction(to.into(), from.into(), &by) };
        self.block_on_team(async |task| task.scan(team, call, scan == Scan::Inclusive).await)
    }
}

impl Task<'_> {
    /// Sets `to` on each rank to the reduction of `from` over the ranks below it, and over itself
    /// if `inclusive`. Where that is no rank at all, `to` is zeroed. The two may be the same array.
    pub async fn scan(
        &self,
        team: &Team<'_>,
        call: Result<(Arrays, Reducer)>,
        inclusive: bool,
    ) -> Result<()> {
        let (call, signature) = Reducer::check(call);
        let name = if inclusive { Call::InclusiveScan } else { Call::ExclusiveScan };
        Run::perform(self, team, name, signature, async |run| {
            let ranks = team.rank() + usize::from(inclusive);
            if let Ok((arrays, reducer)) = call
                && let Some(scratch) = run.gathering_buffer(arrays.from.len).await?
            {
                return run.reduce_small(arrays, &reducer, scratch, ranks).await;
            }
            let (Arrays { to, from, .. }, reducer) = run.sync(call).await?;
            let (start, len) = share(from.len, reducer.unit, team.size(), team.rank());
            let mine = Span { offset: from.offset + start, len };
            run.conclude(run.scan_share(mine, to.offset + start, &reducer, inclusive)).await?;
            if ranks == 0 { run.zero(to.offset, to.len).await } else { Ok(()) }
        })
        .await
    }
}

impl Run<'_> {
    /// Scans all members' bytes at `from` into their `to`, except rank 0's in an exclusive scan. A
    /// member's tile is read before it is written, so the two may be the same.
    async fn scan_share(
        &self,
        from: Span,
        to: u64,
        reducer: &Reducer,
        inclusive: bool,
    ) -> Result<()> {
        let tile = self.tile(reducer);
        let (total, next) = (self.area.work, self.area.work + tile as u64);
        for done in (0..from.len).step_by(tile) {
            let (source, len) = (from.offset + done as u64, tile.min(from.len - done));
            let deliver = async |rank| {
                self.push(total, rank, to + done as u64, len).await?;
                self.settle(Completion::Local).await
            };
            for rank in 0..self.team.size() {
                self.pull(rank, source, if rank == 0 { total } else { next }, len).await?;
                self.settle(Completion::Remote).await?;
                if rank > 0 {
                    if !inclusive {
                        deliver(rank).await?;
                    }
                    self.combine(reducer, next, len);
                }
                if inclusive {
                    deliver(rank).await?;
                }
            }
        }
        Ok(())
    }
}
