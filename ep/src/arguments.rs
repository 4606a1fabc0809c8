//! Checks that several calls make of their arguments.

use farput::farput_core::checks::require;
use farput::{Error, Result};

use crate::Address;
use crate::abi::{MOST_CHOICES, MOST_EXPERTS};

/// Kernels count a row's bytes, and a step's, in 32 bits.
pub const MOST_ROW_BYTES: usize = 1 << 20;

/// Returns `need` as kernels take it, unless it is above `limit`, which fits that type.
pub fn at_most(need: usize, limit: usize, what: &'static str, remedy: &'static str) -> Result<u32> {
    match u32::try_from(need) {
        Ok(number) if need <= limit => Ok(number),
        _ => Err(Error::Limit { what, need: need as u64, limit: limit as u64, remedy }),
    }
}

pub fn experts(experts: usize, ranks: usize) -> Result<u32> {
    let rule = "the number of experts must be a multiple of the number of ranks, and not 0";
    require(experts > 0 && experts.is_multiple_of(ranks), rule)?;
    at_most(experts, MOST_EXPERTS, "experts", "use fewer")
}

pub fn top_k(top_k: usize, least: usize) -> Result<u32> {
    require(top_k >= least, "each token needs at least one choice, which may be -1")?;
    at_most(top_k, MOST_CHOICES, "choices for each token", "use a smaller top-k")
}

/// An array that a call uses: its address, its alignment, and whether it must be there.
pub type Array = (Address, u64, bool);

pub fn arrays(arrays: &[Array]) -> Result<()> {
    arrays.iter().try_for_each(|&(address, align, is_needed)| {
        require(address != 0 || !is_needed, "an array that this call needs has the address 0")?;
        let rule = "an array of rows must be aligned to 16 bytes, and any other to its elements";
        require(address.is_multiple_of(align), rule)
    })
}
