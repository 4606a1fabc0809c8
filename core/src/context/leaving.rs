//! How a PE leaves its job, and what it knows of peers that have.

use super::Context;
use crate::error::require;
use crate::{Awaited, CallKind, Farewell, PeerState, Result};

impl<'a> Context<'a> {
    /// Completes this context's operations, and this PE's answers to the atomics that it executes
    /// for its peers. A PE calls it last, before it tells others that it has finished.
    pub fn drain(&self) -> Result<()> {
        let _counted = self.counted(CallKind::Finish);
        let outcome = self.quiet();
        let world = self.world;
        self.block(async |task| {
            task.until(|| Ok(world.lock(&world.agent).is_quiet(world)?.then_some(()))).await
        })?;
        outcome
    }

    /// Serves peers until all of them are [finishing](Farewell::Finishing) too, and calls `on_poll`
    /// between polls. An embedder calls it at the end of a job, after announcing its own farewell.
    ///
    /// A peer that has failed or left early is an error at once. If the program has acknowledged
    /// that peer, the error comes only after the others have finished.
    pub fn wait_for_all_to_finish(&self, on_poll: impl Fn()) -> Result<()> {
        let (world, mut next) = (self.world, 0);
        let is_finishing = |pe: usize| world.wait.farewell(pe) == Some(Farewell::Finishing);
        self.block(async |task| {
            task.begin(CallKind::Finish);
            task.until(|| {
                on_poll();
                world.check_failures(|pe| !world.is_acknowledged(pe) && !is_finishing(pe))?;
                while next < world.size() {
                    if next != world.pe() && !world.is_acknowledged(next) {
                        // `absence` also counts a peer that is finishing. It is read first, so that a
                        // peer that starts to finish between the two reads is not an error.
                        match (world.absence(next), is_finishing(next)) {
                            (_, true) => {}
                            (Some(error), false) => return Err(error),
                            (None, false) => {
                                task.awaited.set(Awaited::Finish { pe: next });
                                return Ok(None);
                            }
                        }
                    }
                    next += 1;
                }
                world.check_failures(|pe| !is_finishing(pe))?;
                let missing = (0..world.size()).find(|&pe| pe != world.pe() && !is_finishing(pe));
                missing.map_or(Ok(Some(())), |pe| Err(world.gone_error(pe)))
            })
            .await
        })
    }

    /// Whether `pe` is running, has finished or has failed. A PE that dropped its job after a
    /// timeout counts as failed.
    pub fn peer_state(&self, pe: usize) -> Result<PeerState> {
        self.world.notice_failures();
        if pe >= self.size() {
            self.world.check_pe(pe)?;
        }
        Ok(self.world.state_of(pe))
    }

    /// The PEs that have failed, in rising order.
    pub fn failed_pes(&self) -> impl Iterator<Item = usize> + use<'a> {
        let world = self.world;
        world.notice_failures();
        let is_nobody_gone = world.gone_count() == 0 && world.early_count() == 0;
        let candidates = if is_nobody_gone { 0 } else { world.size() };
        (0..candidates).filter(move |&pe| world.state_of(pe) == PeerState::Failed)
    }

    /// Says that this PE no longer expects anything from `pe`, which has failed or left.
    ///
    /// Any PE could change a variable, so one that fails, or drops its job without finishing it,
    /// ends every wait on a variable until this is called. Operations on a failed PE, and its
    /// teams' collectives, still fail.
    pub fn acknowledge_failure(&self, pe: usize) -> Result<()> {
        self.peer_state(pe)?;
        let is_gone =
            pe != self.pe() && (self.world.absence(pe).is_some() || self.world.blames(pe));
        require(is_gone, "only another PE that has failed or left can be acknowledged")?;
        self.world.acknowledge(pe);
        Ok(())
    }
}
