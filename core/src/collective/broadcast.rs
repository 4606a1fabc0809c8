//! Broadcast: down a binomial tree for small data; scatter and all-gather for large.

use super::movement::share;
use super::payload::Payload;
use super::{Arrays, Call, Run};
use crate::context::task::Task;
use crate::{Completion, Context, Element, Result, Slice, Team};

impl Context<'_> {
    /// Copies `from` on the member with rank `root` to the start of `to` on every member.
    ///
    /// On a team the root's `to` is written too; on an active set it is left alone.
    pub fn broadcast<'s, T: Element>(
        &self,
        team: &Team<'_>,
        to: impl Into<Slice<'s, T>>,
        from: impl Into<Slice<'s, T>>,
        root: usize,
    ) -> Result<()> {
        match Arrays::of(self.world, to.into(), from.into()) {
            Ok(arrays) => self.broadcast_arrays(team, arrays, root),
            refused => self.in_full(async |task| task.broadcast(team, refused, root).await),
        }
    }
}

impl Task<'_> {
    /// [`Context::broadcast`] as a future.
    pub async fn broadcast(
        &self,
        team: &Team<'_>,
        arrays: Result<Arrays>,
        root: usize,
    ) -> Result<()> {
        let arrays =
            team.pe(root).and(arrays).and_then(|arrays| arrays.needing(arrays.from.len, true));
        Run::perform(
            self,
            team,
            Call::Broadcast,
            Arrays::signature(&arrays, root as u64),
            async |run| {
                if let (Ok(arrays), Some(machines)) = (arrays, run.machines()) {
                    return run.broadcast_by_machine(&machines, arrays, root).await;
                }
                if let Ok(arrays) = arrays
                    && let Some(buffer) =
                        run.buffer_for(Payload::Spread { root, len: arrays.from.len }).await?
                {
                    return run.broadcast_small(arrays, root, buffer).await;
                }
                let arrays = run.sync(arrays).await?;
                run.conclude(run.broadcast_large(arrays, root)).await
            },
        )
        .await
    }
}

impl Run<'_> {
    async fn broadcast_small(
        &self,
        Arrays { to, from, .. }: Arrays,
        root: usize,
        buffer: u64,
    ) -> Result<()> {
        let loaded = if self.team.rank() == root {
            self.copy_locally(from.offset, buffer, from.len).await
        } else {
            Ok(())
        };
        self.carry(loaded, Payload::Spread { root, len: from.len }).await?;
        if self.team.rank() == root && self.team.is_active_set() {
            return Ok(());
        }
        self.copy_locally(buffer, to.offset, from.len).await
    }

    /// Each of the other members reads one share from the root and passes it to the rest, so the
    /// root sends each byte once.
    async fn broadcast_large(&self, Arrays { to, from, .. }: Arrays, root: usize) -> Result<()> {
        let rank = self.team.rank();
        if rank == root {
            let keeps = self.team.is_active_set() || to == from;
            return if keeps {
                Ok(())
            } else {
                self.copy_locally(from.offset, to.offset, from.len).await
            };
        }
        let (start, len) =
            share(from.len, 1, self.team.size() - 1, rank - usize::from(rank > root));
        self.pull(root, from.offset + start, to.offset + start, len).await?;
        self.settle(Completion::Remote).await?;
        for other in self.ranks().filter(|&other| other != root && other != rank) {
            self.push(to.offset + start, other, to.offset + start, len).await?;
        }
        Ok(())
    }
}
