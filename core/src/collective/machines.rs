//! Which members of a team share a machine.
//!
//! A machine is a set of PEs that map each other's memory. Each member keeps a table of the team's
//! machines in its part of the control segment. Machines are numbered in the order of their lowest
//! ranks, and a member's *place* counts the lower ranks on its machine. Place 0 is the *leader*.

use core::ptr::NonNull;

use crate::memory::{load, store};
use crate::world::control::{Control, MachineTables};
use crate::{Team, World};

/// A team of more than this many members meets through a tree even on one machine, if that has at
/// least `TAKING_TURNS` PEs for each core.
const MOST_IN_ROUNDS: usize = 64;
const TAKING_TURNS: u32 = 16;

/// A team that has several machines, and several members on at least one of them; or one crowded machine.
#[derive(Clone, Copy, Debug)]
pub(super) struct Machines {
    pub(super) count: usize,
    /// This member's machine, and its place there.
    pub(super) mine: usize,
    pub(super) place: usize,
    /// How many members the smallest machine has, and the largest.
    pub(super) fewest: usize,
    pub(super) most: usize,
    /// Whether each machine has consecutive ranks.
    pub(super) are_in_rank_order: bool,
    tables: MachineTables,
}

impl Machines {
    /// Reads the machines of the team in `slot`. [`Team::list_machines`] must have returned true
    /// for it.
    pub(super) fn of(world: &World<'_>, slot: usize) -> Self {
        let tables = world.control.machine_tables(slot);
        let [count, mine, place, fewest, most, in_order] =
            core::array::from_fn(|nth| entry(world, tables.summary, nth));
        Self { count, mine, place, fewest, most, are_in_rank_order: in_order != 0, tables }
    }

    /// The members of a machine.
    pub(super) fn members<'t>(&self, team: &'t Team<'t>, machine: usize) -> Group<'t> {
        let [start, end] = [0, 1].map(|next| entry(team.world, self.tables.starts, machine + next));
        let choice = Choice::Machine { ranks: self.tables.ranks, start };
        Group { team, size: end - start, choice }
    }

    /// The members of this member's machine.
    pub(super) fn neighbours<'t>(&self, team: &'t Team<'t>) -> Group<'t> {
        self.members(team, self.mine)
    }

    /// The member in `place` on each machine. It must be below `fewest`.
    pub(super) fn in_place<'t>(&self, team: &'t Team<'t>, place: usize) -> Group<'t> {
        Group { team, size: self.count, choice: Choice::Place { tables: self.tables, place } }
    }

    /// The last member of each machine.
    pub(super) fn last_members<'t>(&self, team: &'t Team<'t>) -> Group<'t> {
        Group { team, size: self.count, choice: Choice::Last { tables: self.tables } }
    }

    /// How many machines below this member's `machine` is, counting round.
    pub(super) fn distance_to(&self, machine: usize) -> usize {
        (self.mine + self.count - machine) % self.count
    }

    /// Which block is that of the member `rank`, after a gather with `most` blocks for each machine.
    pub(super) fn gathered_at(&self, team: &Team<'_>, rank: usize) -> usize {
        let machine = self.machine_of(team, rank);
        let members = self.members(team, machine);
        let place = match self.are_in_rank_order {
            true => rank - members.rank(0),
            false => (0..members.size).take_while(|&place| members.rank(place) < rank).count(),
        };
        self.distance_to(machine) * self.most + place
    }

    /// The machine of the member `rank`.
    pub(super) fn machine_of(&self, team: &Team<'_>, rank: usize) -> usize {
        entry(team.world, self.tables.numbers, team.world.first_neighbour(team.pe_of(rank)))
    }
}

/// Some of a team's members, in an order on which all agree.
#[derive(Clone, Copy, Debug)]
pub(super) struct Group<'t> {
    team: &'t Team<'t>,
    pub(super) size: usize,
    choice: Choice,
}

#[derive(Clone, Copy, Debug)]
enum Choice {
    All,
    Machine { ranks: u64, start: usize },
    Place { tables: MachineTables, place: usize },
    Last { tables: MachineTables },
}

impl<'t> Group<'t> {
    #[inline]
    pub(super) fn whole(team: &'t Team<'t>) -> Self {
        Self { team, size: team.size(), choice: Choice::All }
    }

    pub(super) fn is_whole(&self) -> bool {
        matches!(self.choice, Choice::All)
    }

    /// The rank in the team of its `nth` member.
    #[inline]
    pub(super) fn rank(&self, nth: usize) -> usize {
        let world = self.team.world;
        match self.choice {
            Choice::All => nth,
            Choice::Machine { ranks, start } => entry(world, ranks, start + nth),
            Choice::Place { tables, place } => {
                entry(world, tables.ranks, entry(world, tables.starts, nth) + place)
            }
            Choice::Last { tables } => {
                entry(world, tables.ranks, entry(world, tables.starts, nth + 1) - 1)
            }
        }
    }

    #[inline]
    pub(super) fn pe(&self, nth: usize) -> usize {
        self.team.pe_of(self.rank(nth))
    }

    /// The ranks of its members other than this PE. Each PE starts at a different one, to spread
    /// the load.
    pub(super) fn others(self) -> impl Iterator<Item = usize> {
        let first = (self.team.rank() + 1) % self.size;
        let all = (first..self.size).chain(0..first).map(move |nth| self.rank(nth));
        all.filter(move |&rank| rank != self.team.rank())
    }
}

fn address(world: &World<'_>, table: u64, index: usize) -> NonNull<u8> {
    world.control_address(table + 4 * index as u64)
}

/// An entry of a table of 32-bit numbers in the control segment.
fn entry(world: &World<'_>, table: u64, index: usize) -> usize {
    // SAFETY: an aligned word of the control segment.
    unsafe { load(address(world, table, index), 4) as usize }
}

fn set_entry(world: &World<'_>, table: u64, index: usize, value: usize) {
    // SAFETY: an aligned word of the control segment.
    unsafe { store(address(world, table, index), value as u64, 4) }
}

impl World<'_> {
    /// The lowest PE on the machine of `pe`.
    fn first_neighbour(&self, pe: usize) -> usize {
        entry(self, Control::first_neighbours(self.size()), pe)
    }
}

impl Team<'_> {
    /// Fills in the tables of this team's slot, and says whether it has [`Machines`].
    pub(crate) fn list_machines(&self) -> bool {
        let (world, size) = (self.world, self.size());
        let MachineTables { summary, numbers, starts, ranks } =
            world.control.machine_tables(self.slot);
        let get = |table, index| entry(world, table, index);
        let set = |table, index, value| set_entry(world, table, index, value);
        let key = |rank| world.first_neighbour(self.pe_of(rank));
        // Where PEs take turns on few cores, waking one costs far more than its message. The tree
        // wakes each member about twice, and rounds among all wake it in each.
        let takes_turns = size > MOST_IN_ROUNDS && world.wait.pes_per_core() >= TAKING_TURNS;
        if !takes_turns && (1..size).all(|rank| key(rank) == key(0)) {
            return false;
        }

        // A counting sort by machine. At first, `starts` has each machine's number of members.
        (0..size).for_each(|rank| set(numbers, key(rank), size));
        let (mut count, mut place, mut are_in_rank_order) = (0, 0, true);
        for rank in 0..size {
            if get(numbers, key(rank)) == size {
                set(numbers, key(rank), count);
                set(starts, count, 0);
                count += 1;
            }
            let machine = get(numbers, key(rank));
            are_in_rank_order &= machine == count - 1;
            if rank == self.rank() {
                place = get(starts, machine);
            }
            set(starts, machine, get(starts, machine) + 1);
        }
        let (mut end, mut fewest, mut most) = (0, size, 0);
        for machine in 0..count {
            let members = get(starts, machine);
            (end, fewest, most) = (end + members, fewest.min(members), most.max(members));
            set(starts, machine, end);
        }
        set(starts, count, size);
        // Fills each machine's range from its end, which leaves `starts` pointing at its start.
        for rank in (0..size).rev() {
            let machine = get(numbers, key(rank));
            set(starts, machine, get(starts, machine) - 1);
            set(ranks, get(starts, machine), rank);
        }

        let mine = get(numbers, key(self.rank()));
        let facts = [count, mine, place, fewest, most, are_in_rank_order.into()];
        facts.into_iter().enumerate().for_each(|(nth, fact)| set(summary, nth, fact));
        most > 1
    }

    /// Whether a message to every member would cost more than relaying data from member to member.
    /// An active set has no table of machines, so this samples three of its members.
    #[inline]
    pub(super) fn is_wide(&self) -> bool {
        const FEW: usize = 8;
        let machine = |rank| self.world.first_neighbour(self.pe_of(rank));
        self.size() > FEW
            && (self.machines.is_some()
                || [1, self.size() - 1].into_iter().any(|rank| machine(rank) != machine(0)))
    }
}
