//! Small collective steps, for setting up memory among a group of PEs.

use bytemuck::Pod;
use farput_core::{Bootstrap, Error, Result};

/// Gathers `mine` from every member, in rank order.
pub(crate) fn gather<T: Pod>(members: &mut dyn Bootstrap, mine: T) -> Result<Vec<T>> {
    let mut all = vec![T::zeroed(); members.size()];
    members.all_gather(bytemuck::bytes_of(&mine), bytemuck::cast_slice_mut(&mut all))?;
    Ok(all)
}

/// Whether every member says yes.
pub(crate) fn all_agree(members: &mut dyn Bootstrap, yes: bool) -> Result<bool> {
    Ok(!gather(members, u8::from(yes))?.contains(&0))
}

/// Returns `outcome`, or an error if any other member's outcome was one. All members call it
/// together.
pub fn fail_together<T>(members: &mut dyn Bootstrap, outcome: Result<T>) -> Result<T> {
    let all = gather(members, u8::from(outcome.is_ok()));
    let value = outcome?;
    match all?.iter().position(|&is_ok| is_ok == 0) {
        Some(rank) => Err(Error::FailedElsewhere { pe: members.pe(rank) }),
        None => Ok(value),
    }
}
