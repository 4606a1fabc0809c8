//! The operators of reductions, on this PE's own memory.

use core::mem::MaybeUninit;
use core::ptr::NonNull;

use crate::collective::Operator;
use crate::{Error, Number, Reduction, Result};

/// How many bytes of totals are kept at a time. They stay in the first-level cache.
const TILE: usize = 8192;

/// Combines ordinary arrays as a collective would, so that it gives the same bits.
#[derive(Clone, Copy, Debug)]
pub struct LocalReducer {
    operator: Operator,
    unit: usize,
    code: u64,
}

impl LocalReducer {
    /// The reducer of a built-in operator on `T`s.
    pub fn of<T: Number>(reduction: Reduction) -> Result<Self> {
        let operator = T::operator(reduction)
            .ok_or(Error::Invalid { rule: "and, or and xor reduce integers only" })?;
        let unit = size_of::<T>();
        Ok(Self {
            operator,
            unit,
            code: (reduction as u64) << 8 | (T::kind() as u64) << 4 | unit as u64,
        })
    }

    /// A number below 2¹⁶ that tells it from other types and operators.
    pub fn code(&self) -> u64 {
        self.code
    }

    /// Sets `to` to the reduction of `count` arrays, in their order. `source` gives the bytes of
    /// each, or `None` for the one that is `to` itself.
    ///
    /// # Panics
    ///
    /// If there are fewer than two arrays, or one is shorter than `to`, or not aligned.
    pub fn reduce<'s>(
        &self,
        to: &mut [u8],
        count: usize,
        source: impl Fn(usize) -> Option<&'s [u8]>,
    ) {
        assert!(count >= 2 && to.len().is_multiple_of(self.unit));
        let mut tile = MaybeUninit::<[u64; TILE / 8]>::uninit();
        let totals = NonNull::from(&mut tile).cast::<u8>();
        // Widened totals are twice the size of their elements.
        for (start, part) in (0..).step_by(TILE / 2).zip(to.chunks_mut(TILE / 2)) {
            let (len, elements) = (part.len(), part.len() / self.unit);
            let target = NonNull::from(part).cast::<u8>();
            let array = |nth| {
                let array = source(nth)
                    .map_or(target, |bytes| NonNull::from(&bytes[start..][..len]).cast());
                assert!(array.addr().get() & (self.unit - 1) == 0);
                array
            };
            match self.operator {
                Operator::BuiltIn(merge) => {
                    let mut total = array(0);
                    for nth in 1..count {
                        let sources = [total, array(nth)];
                        total = if nth + 1 == count { target } else { totals };
                        // SAFETY: each has `len` bytes. The target is borrowed exclusively, so a
                        // source is either that very array or apart from it.
                        unsafe { merge(total, sources, elements) };
                    }
                }
                // SAFETY: the tile has room for the totals, and is apart from the arrays. Those are
                // aligned, and have `len` bytes.
                Operator::Widened(widening) => unsafe {
                    totals.copy_from_nonoverlapping(array(0), len);
                    (widening.widen)(totals, elements);
                    (1..count).for_each(|nth| (widening.combine)(totals, array(nth), elements));
                    (widening.narrow)(totals, elements);
                    target.copy_from_nonoverlapping(totals, len);
                },
                _ => unreachable!("a number has only built-in operators"),
            }
        }
    }
}
