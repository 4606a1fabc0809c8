//! Letting the GPU reach a NIC's queues and registers.

use std::ptr::NonNull;
use std::sync::Arc;

use farput_core::{Error, Result};

use crate::Platform;

/// Pages that the GPU can reach until this is dropped.
#[derive(Debug)]
pub(super) struct Pages {
    platform: Arc<dyn Platform>,
    firsts: Vec<NonNull<u8>>,
}

// SAFETY: the addresses are only handed back to the platform.
unsafe impl Send for Pages {}
// SAFETY: as for `Send`.
unsafe impl Sync for Pages {}

impl Pages {
    pub(super) fn new(platform: &Arc<dyn Platform>) -> Self {
        Self { platform: platform.clone(), firsts: Vec::new() }
    }

    /// Returns the GPU's address for `len` bytes of memory, or of a device's `registers`.
    ///
    /// # Safety
    ///
    /// Their pages stay mapped until `self` is dropped.
    pub(super) unsafe fn map<T>(
        &mut self,
        start: NonNull<T>,
        len: usize,
        registers: bool,
    ) -> Result<u64> {
        let (within, len) = whole_pages(start.addr().get(), len, rustix::param::page_size());
        // SAFETY: the caller vouches for the whole pages.
        let address = unsafe {
            let first = start.cast::<u8>().sub(within);
            let address = if registers {
                self.platform.register_io(first, len).map_err(explain)?
            } else {
                self.platform.register(first, len)?
            };
            self.firsts.push(first);
            address
        };
        Ok(address + within as u64)
    }
}

/// Returns a range's offset in its first page, and the length of all its pages. The GPU's driver
/// registers whole system pages, which on ARM may be 64 KiB. Several queue pairs' records or
/// registers can share a page, and registrations nest only if their ranges are identical.
fn whole_pages(start: usize, len: usize, page: usize) -> (usize, usize) {
    (start % page, (start % page + len).next_multiple_of(page))
}

fn explain(error: Error) -> Error {
    let Error::System { source_name, code, .. } = error else { return error };
    let what = "mapping the NIC's doorbell into the GPU (NVIDIA's driver needs \
                NVreg_RegistryDwords=\"PeerMappingOverride=1;\"; or set FARPUT_MLX5=off)";
    Error::System { what, source_name, code }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: whoever launched a kernel on the pages has promised that it has ended.
        self.firsts.iter().for_each(|&first| unsafe { self.platform.unregister(first) });
    }
}

#[test]
fn records_in_one_large_page_are_registered_as_that_page() {
    const PAGE: usize = 64 << 10;
    let registered = [0x40, 0x1040, 0xffc0].map(|within| whole_pages(7 * PAGE + within, 4, PAGE));
    assert_eq!(registered, [(0x40, PAGE), (0x1040, PAGE), (0xffc0, PAGE)]);
    assert_eq!(whole_pages(PAGE - 8, 16, PAGE), (PAGE - 8, 2 * PAGE));
}
