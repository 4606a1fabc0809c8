//! Tensors' memory by its address, which is the same for the host and for a GPU.

use crate::tensor::Tensor;

/// Some of a tensor's bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Block {
    pub address: usize,
    pub len: usize,
}

impl Block {
    pub fn of(tensor: &Tensor) -> Self {
        Self { address: tensor.address, len: tensor.bytes() }
    }

    pub fn overlaps(self, other: Self) -> bool {
        self.address.max(other.address) < (self.address + self.len).min(other.address + other.len)
    }

    /// # Safety
    ///
    /// They are host memory that outlives the result, and nothing changes them meanwhile.
    pub unsafe fn bytes<'a>(self) -> &'a [u8] {
        let start = std::ptr::with_exposed_provenance(self.address);
        // SAFETY: the caller's promise is passed on.
        if self.len == 0 { &[] } else { unsafe { std::slice::from_raw_parts(start, self.len) } }
    }

    /// # Safety
    ///
    /// They are host memory that outlives the result, and nothing else uses them meanwhile.
    pub unsafe fn bytes_mut<'a>(self) -> &'a mut [u8] {
        let start = std::ptr::with_exposed_provenance_mut(self.address);
        if self.len == 0 {
            &mut []
        } else {
            // SAFETY: the caller's promise is passed on.
            unsafe { std::slice::from_raw_parts_mut(start, self.len) }
        }
    }
}
