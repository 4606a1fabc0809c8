//! Collectives of a team that spans [`Machines`]. Data is combined within each machine first, so
//! that it crosses the network once for each machine and not once for each member.
//!
//! An exchange goes up a binomial tree to each machine's leader, across the leaders, and down the
//! trees again. Small data travels with the leaders' messages. Large data is cut into one slice for
//! each place that exists on all machines, and the members in that place handle that slice.

use super::exchange::{Round, rounds_for};
use super::machines::{Group, Machines};
use super::movement::share;
use super::payload::Payload;
use super::{Arrays, Fold, Reducer, Run, Span};
use crate::{Completion, Result};

impl Run<'_> {
    #[inline]
    pub(super) fn machines(&self) -> Option<Machines> {
        self.team.machines.map(|slot| Machines::of(self.world, slot.into()))
    }

    /// The number of rounds up the tree, and the number across the leaders.
    fn stages(&self, machines: &Machines) -> (u32, u32) {
        (rounds_for(machines.neighbours(self.team).size), rounds_for(machines.count))
    }

    /// What this member does in round `number` of an exchange, or `None` after the last round.
    pub(super) fn round_by_machine(&self, number: u32) -> Option<Round> {
        let machines = self.machines()?;
        let ((up, across), place) = (self.stages(&machines), machines.place);
        if (up..up + across).contains(&number) {
            let leaders = machines.in_place(self.team, 0);
            let round = Round::among(leaders, machines.mine, 1 << (number - up));
            return Some(if place == 0 { round } else { Round { to: None, from: None, ..round } });
        }
        let level = if number < up { number } else { (2 * up + across).checked_sub(number + 1)? };
        let (neighbours, distance) = (machines.neighbours(self.team), 1 << level);
        let parent = (place % (2 * distance) == distance).then(|| neighbours.pe(place - distance));
        let has_child = place % (2 * distance) == 0 && place + distance < neighbours.size;
        let child = has_child.then(|| neighbours.pe(place + distance));
        let (to, from) = if number < up { (parent, child) } else { (child, parent) };
        Some(Round { to, from, position: place, size: neighbours.size, distance })
    }

    /// Runs one exchange, after which every member has the first `len` bytes of its leader's
    /// scratch. A leader waits for its machine's members, runs `load`, and then exchanges `payload`
    /// with the other leaders.
    async fn through_leaders(
        &self,
        machines: &Machines,
        (scratch, len): (u64, usize),
        payload: Payload,
        load: impl Future<Output = Result<()>>,
    ) -> Result<()> {
        let (up, across) = self.stages(machines);
        let mut exchange = self.open(None, Fold::Max, 0, Payload::None).into_scratch(scratch);
        self.advance(&mut exchange, up).await?;
        let mut loaded = Ok(());
        if machines.place == 0 && exchange.is_all_good() {
            loaded = load.await.and(self.settle(Completion::Remote).await);
        }
        if let Err(error) = &loaded {
            self.report_own(&mut exchange, error);
        }
        exchange.payload = payload;
        self.advance(&mut exchange, up + across).await?;
        exchange.payload = Payload::Piece { from: scratch, len, place: 0 };
        self.finish(&mut exchange).await?;
        loaded.and(self.verdict(&exchange)).and(self.release_buffers().await)
    }

    /// Gathers a `block` of bytes from each machine, which `load` puts at the start of `scratch`.
    /// The blocks end up in the order of [`Machines::distance_to`].
    async fn gather_from_machines(
        &self,
        machines: &Machines,
        scratch: u64,
        block: usize,
        load: impl Future<Output = Result<()>>,
    ) -> Result<()> {
        let buffer = (scratch, machines.count * block);
        self.through_leaders(machines, buffer, Payload::Gather { block }, load).await
    }

    /// The start and length of this member's slice of `len` bytes. It is empty if some machine
    /// lacks this member's place.
    pub(super) fn slice(machines: &Machines, len: usize, unit: usize) -> (u64, usize) {
        if machines.place < machines.fewest {
            share(len, unit, machines.fewest, machines.place)
        } else {
            (0, 0)
        }
    }

    /// The members that handle the same slice as this one, one on each machine.
    fn counterparts(&self, machines: &Machines) -> Group<'_> {
        machines.in_place(self.team, machines.place.min(machines.fewest - 1))
    }

    pub(super) async fn broadcast_by_machine(
        &self,
        machines: &Machines,
        Arrays { to, from, .. }: Arrays,
        root: usize,
    ) -> Result<()> {
        let is_root = self.team.rank() == root;
        let root_machine = machines.machine_of(self.team, root);
        let keeps_destination = is_root && (self.team.is_active_set() || to == from);
        let own_len = if keeps_destination { 0 } else { from.len };
        if let Some(scratch) = self.scratch_for(from.len).await? {
            let load = async {
                let len = if machines.mine == root_machine { from.len } else { 0 };
                self.pull(root, from.offset, scratch, len).await
            };
            let payload = Payload::Spread { root: root_machine, len: from.len };
            self.through_leaders(machines, (scratch, from.len), payload, load).await?;
            return self.copy_locally(scratch, to.offset, own_len).await;
        }

        self.sync(Ok(())).await?;
        let (slice, slice_len) = Self::slice(machines, from.len, 1);
        let (source, target) = (from.offset + slice, to.offset + slice);
        self.conclude(async {
            if is_root {
                return self.copy_locally(from.offset, to.offset, own_len).await;
            }
            if machines.mine == root_machine {
                return self.pull(root, source, target, slice_len).await;
            }
            // On the other machines, each member reads one part of its slice from the root and
            // shares it with its counterparts, so the root sends each byte once.
            let nth = machines.mine - usize::from(machines.mine > root_machine);
            let (start, len) = share(slice_len, 1, machines.count - 1, nth);
            self.pull(root, source + start, target + start, len).await?;
            self.settle(Completion::Remote).await?;
            let counterparts = self.counterparts(machines);
            for rank in
                counterparts.others().filter(|&rank| rank != counterparts.rank(root_machine))
            {
                self.push(target + start, rank, target + start, len).await?;
            }
            Ok(())
        })
        .await?;
        self.conclude(async {
            for rank in machines.neighbours(self.team).others().filter(|&rank| rank != root) {
                self.push(if is_root { source } else { target }, rank, target, slice_len).await?;
            }
            Ok(())
        })
        .await
    }

    /// Gathers every member's `from` in the scratch, if all fit there, and returns that buffer.
    /// [`Machines::gathered_at`] says where each block is.
    pub(super) async fn gather_by_machine(
        &self,
        machines: &Machines,
        from: Span,
    ) -> Result<Option<u64>> {
        let (neighbours, block) = (machines.neighbours(self.team), machines.most * from.len);
        let Some(scratch) = self.scratch_for(block.saturating_mul(machines.count)).await? else {
            return Ok(None);
        };
        let load = async {
            for place in 0..neighbours.size {
                let at = scratch + (place * from.len) as u64;
                self.pull(neighbours.rank(place), from.offset, at, from.len).await?;
            }
            Ok(())
        };
        self.gather_from_machines(machines, scratch, block, load).await.map(|()| Some(scratch))
    }

    /// Ends a collect whose result is `to`, in which this member's block starts at `start`. On each
    /// machine the members receive a slice of the result each, and pass it on to their neighbours.
    pub(super) async fn collect_by_machine(
        &self,
        machines: &Machines,
        Arrays { to, from, .. }: Arrays,
        start: u64,
    ) -> Result<()> {
        self.conclude(async {
            for step in 1..=machines.count {
                let members = machines.members(self.team, (machines.mine + step) % machines.count);
                for place in 0..members.size {
                    let (slice, len) = share(to.len, 1, members.size, place);
                    let first = slice.max(start);
                    let end = (slice + len as u64).min(start + from.len as u64);
                    let (source, len) = (from.offset + first - start, end.saturating_sub(first));
                    self.push(source, members.rank(place), to.offset + first, len as usize).await?;
                }
            }
            Ok(())
        })
        .await?;
        let neighbours = machines.neighbours(self.team);
        let (slice, len) = share(to.len, 1, neighbours.size, machines.place);
        self.conclude(async {
            for rank in neighbours.others() {
                self.push(to.offset + slice, rank, to.offset + slice, len).await?;
            }
            Ok(())
        })
        .await
    }

    /// Reduces each machine's members in rank order, and then the machines' results in machine
    /// order.
    pub(super) async fn reduce_by_machine(
        &self,
        machines: &Machines,
        Arrays { to, from, .. }: Arrays,
        reducer: &Reducer,
    ) -> Result<()> {
        let neighbours = machines.neighbours(self.team);
        if let Some(scratch) = self.scratch_for(from.len.saturating_mul(machines.count)).await? {
            let load = async {
                // Avoids the end of the work area: it is an active set's scratch, which other
                // leaders may be writing to.
                let room = self.world.control.work() - self.world.control.scratch;
                let work = Span { len: room, ..self.work() };
                let total = self.reduce_pulled(neighbours, from, reducer, work).await?;
                self.copy_locally(total, scratch, from.len).await
            };
            self.gather_from_machines(machines, scratch, from.len, load).await?;
            let block_of = |machine| scratch + (machines.distance_to(machine) * from.len) as u64;
            return self
                .reduce_gathered(block_of, machines.count, reducer, to.offset, from.len)
                .await;
        }

        self.sync(Ok(())).await?;
        let (slice, len) = Self::slice(machines, from.len, reducer.unit);
        let (mine, total) = (Span { offset: from.offset + slice, len }, to.offset + slice);
        self.conclude(self.reduce_share(neighbours, mine, total, reducer, false)).await?;
        let (start, part_len) = share(len, reducer.unit, machines.count, machines.mine);
        let (part, across) =
            (Span { offset: total + start, len: part_len }, self.counterparts(machines));
        self.conclude(self.reduce_share(across, part, part.offset, reducer, true)).await?;
        self.conclude(async {
            for rank in neighbours.others() {
                self.push(total, rank, total, len).await?;
            }
            Ok(())
        })
        .await
    }

    /// Each machine reduces a tile of every member's block into scratch, and that member then
    /// reduces the machines' tiles. Returns false, having done nothing, if the scratch cannot be
    /// used for this.
    pub(super) async fn reduce_scatter_by_machine(
        &self,
        machines: &Machines,
        Arrays { to, from, .. }: Arrays,
        reducer: &Reducer,
    ) -> Result<bool> {
        const SMALLEST_TILE: usize = 256;
        let Machines { count, mine, place, fewest, most, .. } = *machines;
        let (scratch, block) = (self.world.control.scratch, from.len / self.team.size());
        // Up to this many members of one machine are served by the same place on the others.
        let sharing = most.div_ceil(fewest);
        let tile = scratch / (count * sharing) / reducer.unit * reducer.unit;
        if tile < SMALLEST_TILE || self.team.is_active_set() || !self.team.has_same_slot() {
            return Ok(false);
        }
        // These exchanges carry no data, so both scratch buffers are free. The steps alternate
        // between them.
        self.sync(Ok(())).await?;
        let mut combined = Ok(());
        for (step, done) in (0..block).step_by(tile).enumerate() {
            let len = tile.min(block - done);
            let tile_of = |machine: usize, place: usize| {
                let offset = step % 2 * scratch + (machine * sharing + place / fewest) * tile;
                Span { offset: self.area.scratch + offset as u64, len }
            };
            self.conclude(async {
                combined?;
                let neighbours = machines.neighbours(self.team);
                for machine in (0..count).filter(|_| place < fewest) {
                    let members = machines.members(self.team, machine);
                    for served in (place..members.size).step_by(fewest) {
                        let offset = from.offset + (members.rank(served) * block + done) as u64;
                        let total = tile_of(machine, served).offset;
                        self.reduce_share(neighbours, Span { offset, len }, total, reducer, false)
                            .await?;
                    }
                }
                Ok(())
            })
            .await?;
            let (servers, total) =
                (machines.in_place(self.team, place % fewest), to.offset + done as u64);
            combined =
                self.reduce_share(servers, tile_of(mine, place), total, reducer, false).await;
        }
        self.conclude(async { combined }).await.map(|()| true)
    }
}
