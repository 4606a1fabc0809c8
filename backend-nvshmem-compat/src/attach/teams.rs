//! The teams that NVSHMEM predefines, and the table from which kernels learn of teams.

use farput_core::{Bootstrap, Context, Error, Loss, Result};

use crate::Version;

/// The PEs that count as this PE's node: those whose heaps it has mapped.
fn node(pe: Context<'_>) -> Vec<usize> {
    let on_device = pe.world().heap().region.host.is_none();
    if on_device { pe.team_world() } else { pe.team_shared() }.pes().collect()
}

/// Checks that all PEs attach with the same version and mode, and returns each PE's rank on its
/// node. It is collective. `version` is `None` if the PE has no module yet.
pub fn agree(pe: Context<'_>, version: Option<Version>, direct: bool) -> Result<Vec<u32>> {
    type PeInfo = [u32; 5];
    let node_rank = node(pe).iter().take_while(|&&other| other != pe.pe()).count() as u32;
    let [major, minor, patch] = version.map_or([0; 3], Version::numbers);
    let own: PeInfo = [major, minor, patch, direct.into(), node_rank];

    let mut infos = vec![own; pe.size()];
    let (mine, all) = (bytemuck::bytes_of(&own), bytemuck::cast_slice_mut(&mut infos));
    pe.bootstrap(&pe.team_world()).all_gather(mine, all)?;

    let show = |pe: usize| {
        let [major, minor, patch, direct, _] = infos[pe];
        format!("PE {pe} has {major}.{minor}.{patch}{}", if direct == 0 { "" } else { ", direct" })
    };
    match infos.iter().position(|info| info[..4] != infos[0][..4]) {
        None => Ok(infos.iter().map(|info| info[4]).collect()),
        Some(other) => {
            let (one, other) = (show(0), show(other));
            let message = format!(
                "NVSHMEM's version, and whether peers are reached directly, must be the same on \
                 every PE, but {one} and {other}"
            );
            Err(Error::Disagreement(farput_os::details(message, Loss::Instance)))
        }
    }
}

/// The members of the world, the shared team, the node, and the PEs that have this one's rank on
/// their nodes. That is the order of NVSHMEM's handles. `peers` is non-zero for each PE whose heap
/// kernels reach directly.
pub fn predefined_teams(pe: Context<'_>, node_ranks: &[u32], peers: &[u64]) -> [Vec<usize>; 4] {
    let (size, node) = (pe.size(), node(pe));
    let teams: [&dyn Fn(usize) -> bool; 4] = [
        &|_| true,
        &|other| peers[other] != 0,
        &|other| node.binary_search(&other).is_ok(),
        &|other| node_ranks[other] == node_ranks[pe.pe()],
    ];
    teams.map(|holds| (0..size).filter(|&pe| holds(pe)).collect())
}

/// A team's row in `Resources::teams`, in a job of `size` PEs.
pub fn team_row(members: &[usize], size: usize) -> Vec<i32> {
    let mut row = vec![-1; 2 * size + 1];
    row[0] = members.len() as i32;
    for (rank, &pe) in members.iter().enumerate() {
        (row[1 + rank], row[1 + members.len() + pe]) = (pe as i32, rank as i32);
    }
    row
}
