//! Prefix sums over ranks. As in a reduction, small data is gathered everywhere, and for large data
//! each member takes one share through all the ranks.

use super::machines::{Group, Machines};
use super::movement::share;
use super::tiles::Tiles;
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
            if let Ok((Arrays { to, from, .. }, reducer)) = call
                && let Some(block_of) = run.gather_if_small(from).await?
            {
                return run.reduce_gathered(block_of, ranks, &reducer, to.offset, from.len).await;
            }
            let (arrays @ Arrays { to, from, .. }, reducer) = run.sync(call).await?;
            let scan = if inclusive { Scan::Inclusive } else { Scan::Exclusive };
            match run.machines() {
                Some(machines) if machines.are_in_rank_order && machines.count > 1 => {
                    run.scan_by_machine(&machines, arrays, &reducer, scan).await?;
                }
                _ => {
                    let (start, len) = share(from.len, reducer.unit, team.size(), team.rank());
                    let mine = Span { offset: from.offset + start, len };
                    let (all, to) = (Group::whole(team), to.offset + start);
                    run.conclude(run.scan_share(all, mine, to, &reducer, scan)).await?;
                }
            }
            if ranks == 0 { run.zero(to.offset, to.len).await } else { Ok(()) }
        })
        .await
    }
}

/// Cuts the work area into two buffers for totals and one for elements, and sizes the tiles to fit.
fn buffers(Tiles { work, .. }: Tiles, reducer: &Reducer) -> (Tiles, [u64; 3]) {
    let len = work.len / (2 * reducer.growth() + 1) / reducer.unit * reducer.unit;
    (Tiles { work, len }, [0, 1, 2].map(|nth| work.offset + (nth * reducer.growth() * len) as u64))
}

impl Run<'_> {
    /// Scans the bytes at `from` on all of `group` into their `to`. An exclusive scan has no result
    /// for the first member, which in a part of the team gets the total of all instead. A member's tile is read before it
    /// is written, so `to` and `from` may be the same.
    async fn scan_share(
        &self,
        group: Group<'_>,
        from: Span,
        to: u64,
        reducer: &Reducer,
        scan: Scan,
    ) -> Result<()> {
        self.in_tiles(group, from, reducer, async |tiles| {
            let (tiles, [total, narrowed, next]) = buffers(tiles, reducer);
            for (done, len) in tiles.of(from.len) {
                let deliver = async |nth| {
                    // A total that is wider than its elements is kept, so each result is rounded once.
                    let result = if reducer.growth() == 1 { total } else { narrowed };
                    if result != total {
                        self.copy_control(total, result, reducer.growth() * len);
                        self.convert(reducer, result, len, |widening| widening.narrow);
                    }
                    self.push(result, group.rank(nth), to + done, len).await?;
                    self.settle(Completion::Local).await
                };
                for nth in 0..group.size {
                    let place = if nth == 0 { total } else { next };
                    self.pull(group.rank(nth), from.offset + done, place, len).await?;
                    self.settle(Completion::Remote).await?;
                    if nth == 0 {
                        self.convert(reducer, total, len, |widening| widening.widen);
                    } else {
                        if scan == Scan::Exclusive {
                            deliver(nth).await?;
                        }
                        self.combine(reducer, total, next, len);
                    }
                    if scan == Scan::Inclusive {
                        deliver(nth).await?;
                    }
                }
                if scan == Scan::Exclusive && !group.is_whole() {
                    deliver(0).await?;
                }
            }
            Ok(())
        })
        .await
    }

    /// Scans within each machine, which leaves the machine's total with one member, its *holder*.
    /// Then the holders' totals are scanned, and the other members get the lower machines' total
    /// folded in. So only one array of each machine crosses the network.
    async fn scan_by_machine(
        &self,
        machines: &Machines,
        Arrays { to, from, .. }: Arrays,
        reducer: &Reducer,
        scan: Scan,
    ) -> Result<()> {
        let (neighbours, mine) = (machines.neighbours(self.team), machines.mine);
        let holders = match scan {
            Scan::Inclusive => machines.last_members(self.team),
            Scan::Exclusive => machines.in_place(self.team, 0),
        };
        let (start, len) = Self::slice(machines, from.len, reducer.unit);
        let (source, slice) = (from.offset + start, Span { offset: to.offset + start, len });
        let source = Span { offset: source, len };
        self.conclude(self.scan_share(neighbours, source, slice.offset, reducer, scan)).await?;
        let (start, len) = share(slice.len, reducer.unit, machines.count, mine);
        let part = Span { offset: slice.offset + start, len };
        self.conclude(self.scan_share(holders, part, part.offset, reducer, scan)).await?;
        self.conclude(self.in_tiles(holders, slice, reducer, async |tiles| {
            if mine == 0 || neighbours.size == 1 {
                return Ok(());
            }
            let lower = holders.rank(mine - usize::from(scan == Scan::Inclusive));
            let (tiles, [total, kept, own]) = buffers(tiles, reducer);
            for (done, len) in tiles.of(slice.len) {
                let at = slice.offset + done;
                self.pull(lower, at, kept, len).await?;
                let ranks = (0..neighbours.size).map(|place| neighbours.rank(place));
                for rank in ranks.filter(|&rank| rank != holders.rank(mine)) {
                    self.pull(rank, at, own, len).await?;
                    self.settle(Completion::Remote).await?;
                    self.copy_control(kept, total, len);
                    self.convert(reducer, total, len, |widening| widening.widen);
                    self.combine(reducer, total, own, len);
                    self.convert(reducer, total, len, |widening| widening.narrow);
                    self.push(total, rank, at, len).await?;
                    self.settle(Completion::Local).await?;
                }
            }
            Ok(())
        }))
        .await
    }
}
