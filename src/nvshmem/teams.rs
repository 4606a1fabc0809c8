//! The teams that NVSHMEM predefines.

use farput_core::Context;

use super::{Options, Version};
use crate::Result;

/// The PEs that count as this one's node: those whose heaps it maps.
fn node(pe: Context<'_>) -> Vec<usize> {
    let on_device = pe.world().heap().region.host.is_none();
    if on_device { pe.team_world() } else { pe.team_shared() }.pes().collect()
}

/// Checks that all PEs attach alike, and returns each one's place on its node. All PEs call it.
pub(super) fn agree(pe: Context<'_>, version: Version, options: Options) -> Result<Vec<u32>> {
    type Card = [u32; 5];
    let place = node(pe).iter().take_while(|&&other| other != pe.pe()).count() as u32;
    let [major, minor, patch] = version.numbers();
    let own: Card = [major, minor, patch, options.direct.into(), place];

    let mut cards = vec![own; pe.size()];
    let array = pe.alloc::<Card>(1 + pe.size())?;
    let (mine, all) = (array.slice(..1)?, array.slice(1..)?);
    pe.put(mine, &[own], pe.pe())?;
    pe.barrier_all()?;
    pe.fcollect(&pe.team_world(), all, mine)?;
    pe.get(&mut cards, all, pe.pe())?;
    pe.free(array)?;

    let show = |pe: usize| {
        let [major, minor, patch, direct, _] = cards[pe];
        (pe, format!("{major}.{minor}.{patch}{}", if direct == 0 { "" } else { ", direct" }))
    };
    match cards.iter().position(|card| card[..4] != cards[0][..4]) {
        None => Ok(cards.iter().map(|card| card[4]).collect()),
        Some(other) => {
            let what = "NVSHMEM's version, and whether peers are reached directly,".into();
            Err(farput_rendezvous::Error::Disagreement { what, one: show(0), other: show(other) }
                .into())
        }
    }
}

/// `Resources::teams`, in the order of NVSHMEM's handles. `peers` says whose heaps kernels reach.
pub(super) fn rows(pe: Context<'_>, places: &[u32], peers: &[u64]) -> Vec<i32> {
    let (size, node) = (pe.size(), node(pe));
    let teams: [&dyn Fn(usize) -> bool; 4] = [
        &|_| true,
        &|other| peers[other] != 0,
        &|other| node.binary_search(&other).is_ok(),
        &|other| places[other] == places[pe.pe()],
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
