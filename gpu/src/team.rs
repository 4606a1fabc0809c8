//! Teams as kernels know them, and the memory in which they synchronise.

use farput_core::{Error, Result, Team, World};

use crate::layout::{Members, TEAM_BYTES, TEAMS};

/// One PE's place in a team, which a kernel takes by value as `farput::TeamId`.
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub struct TeamId(Members);

impl TeamId {
    pub(crate) fn new(world: &World<'_>, team: &Team<'_>) -> Result<Self> {
        let (slot, serial) = team.identity(world)?;
        let start = team.pe(0)? as u64;
        let stride = team.pe(1).map_or(1, |second| (second as u64).wrapping_sub(start));
        let even =
            |(rank, pe): (u64, usize)| start.wrapping_add(rank.wrapping_mul(stride)) == pe as u64;
        if !(0..).zip(team.pes()).all(even) {
            return Err(Error::Unsupported {
                what: "a team of unevenly spaced PEs in a kernel",
                remedy: "split a team off the world, or give each machine consecutive PEs",
            });
        }
        let (size, rank) = (team.size() as u64, team.rank() as u64);
        Ok(Self(Members { start, stride, size, rank, slot: slot as u64, serial: serial.into() }))
    }

    /// The id's bytes, for libraries that take kernel arguments as bytes.
    pub fn as_bytes(&self) -> &[u8] {
        bytemuck::bytes_of(&self.0)
    }

    /// The id as 64-bit words, which GPU libraries accept as an argument type.
    pub fn to_words(self) -> [u64; 6] {
        bytemuck::must_cast(self.0)
    }
}

/// How many bytes kernels need after a heap of this size, for `Parts::heap_reserve`.
pub fn heap_reserve(heap_size: usize) -> usize {
    heap_size.wrapping_neg() % TEAM_BYTES as usize + (TEAMS * TEAM_BYTES) as usize
}

/// Where the teams' words begin, from the heap's start, if the world has room for them.
pub(crate) fn place(world: &World<'_>) -> Option<u64> {
    let (size, whole) = (world.heap().region.len, world.heap_and_reserve().region.len);
    (whole - size >= heap_reserve(size)).then(|| (size as u64).next_multiple_of(TEAM_BYTES))
}
