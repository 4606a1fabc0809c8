//! The teams that NVSHMEM predefines.

use farput_core::{Context, Error, Loss, Result};

use crate::Version;

/// The PEs that count as this PE's node: those whose heaps it has mapped.
fn node(pe: Context<'_>) -> Vec<usize> {
    let on_device = pe.world().heap().region.host.is_none();
    if on_device { pe.team_world() } else { pe.team_shared() }.pes().collect()
}

/// Checks that all PEs attach with the same version and mode, and returns each PE's rank on its
/// node. It is collective.
pub fn agree(pe: Context<'_>, version: Version, direct: bool) -> Result<Vec<u32>> {
    type PeInfo = [u32; 5];
    let node_rank = node(pe).iter().take_while(|&&other| other != pe.pe()).count() as u32;
    let [major, minor, patch] = version.numbers();
    let own: PeInfo = [major, minor, patch, direct.into(), node_rank];

    let mut infos = vec![own; pe.size()];
    let array = pe.alloc::<PeInfo>(1 + pe.size())?;
    let (mine, all) = (array.slice(..1)?, array.slice(1..)?);
    pe.put(mine, &[own], pe.pe())?;
    pe.barrier_all()?;
    pe.fcollect(&pe.team_world(), all, mine)?;
    pe.get(&mut infos, all, pe.pe())?;
    pe.free(array)?;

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

/// Builds the table for `Resources::teams`, in the order of NVSHMEM's team handles. `peers` is
/// non-zero for each PE whose heap kernels reach directly.
pub fn team_rows(pe: Context<'_>, node_ranks: &[u32], peers: &[u64]) -> Vec<i32> {
    let (size, node) = (pe.size(), node(pe));
    let teams: [&dyn Fn(usize) -> bool; 4] = [
        &|_| true,
        &|other| peers[other] != 0,
        &|other| node.binary_search(&other).is_ok(),
        &|other| node_ranks[other] == node_ranks[pe.pe()],
    ];
    let row = |holds: &dyn Fn(usize) -> bool| {
        let members: Vec<i32> = (0..size).filter(|&pe| holds(pe)).map(|pe| pe as i32).collect();
        let rank = |pe: usize| members.binary_search(&(pe as i32)).map_or(-1, |rank| rank as i32);
        let mut row = vec![members.len() as i32];
        row.extend(members.iter().copied().chain((0..size).map(rank)));
        row.resize(2 * size + 1, -1);
        row
    };
    teams.into_iter().flat_map(row).collect()
}
