//! The memory that a heap has promised to its objects, and its return to the system.
//!
//! A page gets memory only when it is touched. Room for it is checked once, when an object first
//! reserves its granule. A freed granule stays reserved, so using it again needs no system call.
//! A thread returns large ranges that have stayed free for a while.
//!
//! Returning a page that a device has pinned would leave the device with the old page and the CPU
//! with a new one. Any PE of the machine may pin this heap, so the heap ends with a *guard* word,
//! by which it first forbids all returns: see [`keep_pages`].

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::thread::JoinHandle;
use std::time::Duration;

use farput_core::{Error, Result};
use farput_os::clock::Moment;
use rangemap::RangeSet;

use crate::backing::Backing;

/// Reserving this much at a time spreads the cost of checking for room over many small objects.
const GRANULE: usize = 1 << 20;

/// A free range of this size is returned once it has stayed free from one look to the next.
const LARGE: usize = 4 << 20;
const BETWEEN_LOOKS: Duration = Duration::from_secs(2);

/// How many bytes a heap needs at its end for the guard, which is the first word of them.
pub const GUARD_BYTES: usize = 64;
const PINNED: u32 = 1;
const RETURNING: u32 = 2;

/// The most that is returned while the guard says so, and how long that can take.
const RETURN_STEP: usize = 32 << 20;
const SLOWEST_RETURN: Duration = Duration::from_secs(30);

/// # Safety
///
/// `len` bytes at `heap` are mapped for `'a`, and end with [`GUARD_BYTES`] that nothing else uses.
unsafe fn guard<'a>(heap: NonNull<u8>, len: usize) -> &'a AtomicU32 {
    // SAFETY: the caller's promise. A heap begins on a page, so the word is aligned.
    unsafe {
        AtomicU32::from_ptr(heap.add((len - GUARD_BYTES).next_multiple_of(4)).cast().as_ptr())
    }
}

/// Stops a heap's pages from ever going back to the system. Call it before pinning any of them.
///
/// # Safety
///
/// `heap` is where this process maps any PE's heap of `len` bytes, which ends with [`GUARD_BYTES`].
pub unsafe fn keep_pages(heap: NonNull<u8>, len: usize) -> Result<()> {
    // SAFETY: the caller's promise is passed on.
    let (guard, since) = (unsafe { guard(heap, len) }, Moment::now());
    while guard.fetch_or(PINNED, SeqCst) & RETURNING != 0 {
        if since.elapsed() > SLOWEST_RETURN {
            return Err(Error::os("waiting to pin the heap of a stopped PE", libc::ETIMEDOUT));
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    Ok(())
}

/// A heap whose freed pages may be returned, unless its guard forbids that.
#[derive(Clone, Copy, Debug)]
struct Returnable {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: any thread may use a mapping, and `Reservations` ends its thread before it is unmapped.
unsafe impl Send for Returnable {}

impl Returnable {
    /// Frees the memory of `pages`, which no object uses, and says whether it has.
    fn give_back(self, pages: Range<usize>) -> bool {
        // SAFETY: whoever allowed returns has promised the guard.
        let guard = unsafe { guard(self.start, self.len) };
        if guard.compare_exchange(0, RETURNING, SeqCst, SeqCst).is_err() {
            return false;
        }
        // The program's own MPI caches registrations, and hooks the C library's function to drop them.
        // SAFETY: the pages are part of the mapping, and nothing depends on what they hold.
        let outcome = unsafe {
            libc::madvise(
                self.start.add(pages.start).as_ptr().cast(),
                pages.len(),
                libc::MADV_REMOVE,
            )
        };
        guard.fetch_and(!RETURNING, SeqCst);
        outcome == 0
    }
}

/// Ranges of one heap, in bytes from its start.
#[derive(Debug, Default)]
struct Ranges {
    /// The granules for which room has been counted, and those of them that hold objects.
    reserved: RangeSet<usize>,
    used: RangeSet<usize>,
    /// The reserved granules that have been free since the last look.
    idle: RangeSet<usize>,
    /// Bytes that are known to have memory.
    touched: RangeSet<usize>,
    returnable: Option<Returnable>,
}

impl Ranges {
    fn spare(&self) -> Vec<Range<usize>> {
        self.reserved.iter().flat_map(|range| self.used.gaps(range)).collect()
    }

    /// Returns a spare range to the system, and says whether it has.
    fn give_back(&mut self, range: Range<usize>) -> bool {
        let Some(heap) = self.returnable else { return false };
        range.clone().step_by(RETURN_STEP).all(|start| {
            let step = start..range.end.min(start + RETURN_STEP);
            heap.give_back(step.clone()) && {
                self.touched.remove(step.clone());
                self.reserved.remove(step);
                true
            }
        })
    }

    /// Returns the large ranges that have been free since the last call.
    fn look(&mut self) {
        for range in std::mem::take(&mut self.idle).into_iter().filter(|range| range.len() >= LARGE)
        {
            self.give_back(range);
        }
        self.idle = self.spare().into_iter().collect();
    }
}

fn covers(whole: &Range<usize>, part: &Range<usize>) -> bool {
    whole.start <= part.start && part.end <= whole.end
}

/// What one heap has reserved. It is dropped before the heap is unmapped.
#[derive(Debug, Default)]
pub(crate) struct Reservations {
    ranges: Arc<Mutex<Ranges>>,
    /// Granules that are known to hold objects, and others that are known to hold none. Most small
    /// allocations and frees change neither, and so need no lock.
    last_used: Range<usize>,
    last_free: Range<usize>,
    /// The thread that returns memory, what ends it when dropped, and the process that has it.
    returner: Option<(JoinHandle<()>, mpsc::Sender<()>, u32)>,
}

impl Reservations {
    fn ranges(&self) -> MutexGuard<'_, Ranges> {
        self.ranges.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// # Safety
    ///
    /// This is the heap's mapping, and ends with [`GUARD_BYTES`] that nothing else uses.
    pub(crate) unsafe fn allow_returns(&self, start: NonNull<u8>, len: usize) {
        self.ranges().returnable = Some(Returnable { start, len });
    }

    /// Notes an object at `bytes` of a heap of `len`, and says whether it needs more memory.
    pub(crate) fn reserve(&mut self, bytes: Range<usize>, len: usize) -> bool {
        let granules =
            bytes.start / GRANULE * GRANULE..bytes.end.next_multiple_of(GRANULE).min(len);
        if covers(&self.last_used, &granules) {
            return false;
        }
        (self.last_used, self.last_free) = (granules.clone(), 0..0);
        let mut ranges = self.ranges();
        ranges.used.insert(granules.clone());
        ranges.idle.remove(granules.clone());
        if ranges.reserved.gaps(&granules).next().is_none() {
            return false;
        }
        ranges.reserved.insert(granules);
        let could_return =
            ranges.returnable.is_some() && ranges.reserved.iter().any(|range| range.len() >= LARGE);
        drop(ranges);
        // It starts now, since a free makes no system call. If it cannot, the next growth tries again.
        if could_return && self.returner.is_none() {
            let (ranges, (stop, stopped)) = (self.ranges.clone(), mpsc::channel());
            let thread = farput_os::thread::spawn("farput-heap", move || {
                while stopped.recv_timeout(BETWEEN_LOOKS) == Err(mpsc::RecvTimeoutError::Timeout) {
                    // A thread that exits from a signal handler may hold the lock for good.
                    ranges.try_lock().iter_mut().for_each(|ranges| ranges.look());
                }
            });
            self.returner = thread.ok().map(|thread| (thread, stop, std::process::id()));
        }
        true
    }

    /// Notes that `bytes` hold no object.
    pub(crate) fn unreserve(&mut self, bytes: Range<usize>) {
        let granules = bytes.start.next_multiple_of(GRANULE)..bytes.end / GRANULE * GRANULE;
        if !granules.is_empty() && !covers(&self.last_free, &granules) {
            self.ranges().used.remove(granules.clone());
            if self.last_used.start < granules.end && granules.start < self.last_used.end {
                self.last_used = 0..0;
            }
            self.last_free = granules;
        }
    }

    /// How many reserved bytes have no memory yet.
    pub(crate) fn untouched(&self, backing: &Backing) -> usize {
        let ranges = self.ranges();
        match ranges.reserved.iter().map(Range::len).sum() {
            0 => 0,
            reserved => usize::saturating_sub(reserved, backing.held()),
        }
    }

    /// Gives up at once all that is reserved but free. Where its pages must stay, that is only the
    /// granules which have never been touched.
    pub(crate) fn give_up_spare(&self, backing: &Backing) {
        let mut ranges = self.ranges();
        ranges.idle.clear();
        for mut spare in ranges.spare() {
            if ranges.give_back(spare.clone()) {
                continue;
            }
            while !spare.is_empty() {
                let touched = backing.first_touched(spare.clone()).unwrap_or(spare.end..spare.end);
                let untouched = spare.start..touched.start / GRANULE * GRANULE;
                if !untouched.is_empty() {
                    ranges.reserved.remove(untouched);
                }
                spare.start = touched.end.next_multiple_of(GRANULE);
            }
        }
    }

    /// The parts of `bytes` that may hold anything but zeros.
    pub(crate) fn touched(&self, bytes: Range<usize>, backing: &Backing) -> Vec<Range<usize>> {
        let touched = &mut self.ranges().touched;
        for mut unknown in touched.gaps(&bytes).collect::<Vec<_>>() {
            while let Some(found) = Some(unknown.clone())
                .filter(|rest| !rest.is_empty())
                .and_then(|rest| backing.first_touched(rest))
            {
                unknown.start = found.end;
                touched.insert(found);
            }
        }
        let within = |part: &Range<usize>| part.start.max(bytes.start)..part.end.min(bytes.end);
        touched.overlapping(&bytes).map(within).collect()
    }
}

impl Drop for Reservations {
    fn drop(&mut self) {
        match self.returner.take() {
            Some((thread, stop, process)) if process == std::process::id() => {
                drop(stop);
                let _ = thread.join();
            }
            // A forked child does not have the thread.
            returner => std::mem::forget(returner),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::mapping::Mapping;

    const LEN: usize = 32 * GRANULE + GUARD_BYTES;

    /// A heap whose looks only the test makes.
    struct Heap {
        ranges: Reservations,
        backing: Backing,
        mapping: Mapping,
    }

    impl Heap {
        /// It has an object in each of `touched` and `untouched`.
        fn new(touched: Range<usize>, untouched: Range<usize>) -> Self {
            let page = rustix::param::page_size();
            let backing = Backing::new(LEN.next_multiple_of(page)).unwrap();
            let (mapping, mut ranges) =
                (Mapping::reserve(LEN, page).unwrap(), Reservations::default());
            mapping.share(0, &backing.file, LEN).unwrap();
            assert!(ranges.reserve(touched.clone(), LEN) && ranges.reserve(untouched, LEN));
            // SAFETY: both the object and the guard are within the mapping.
            unsafe {
                mapping.start.add(touched.start).write_bytes(7, touched.len());
                ranges.allow_returns(mapping.start, LEN);
            }
            Self { ranges, backing, mapping }
        }

        /// How many granules have memory, and how many more are reserved.
        fn granules(&self) -> [usize; 2] {
            [self.backing.held(), self.ranges.untouched(&self.backing)]
                .map(|bytes| (bytes + GRANULE / 2) / GRANULE)
        }
    }

    #[test]
    fn a_large_range_is_returned_once_it_has_stayed_free_between_two_looks() {
        let mut heap = Heap::new(0..16 * GRANULE, 16 * GRANULE..20 * GRANULE);
        assert_eq!(heap.granules(), [16, 4]);
        heap.ranges.unreserve(GRANULE..3 * GRANULE);
        heap.ranges.unreserve(8 * GRANULE - 1..16 * GRANULE);
        heap.ranges.ranges().look();
        assert!(!heap.ranges.reserve(8 * GRANULE..9 * GRANULE + 1, LEN));
        assert_eq!(heap.granules(), [16, 4]);
        heap.ranges.ranges().look();
        assert_eq!(heap.granules(), [10, 4]);
        let kept = heap.ranges.touched(1..20 * GRANULE, &heap.backing);
        assert_eq!(kept, std::slice::from_ref(&(1..10 * GRANULE)));
        heap.ranges.give_up_spare(&heap.backing);
        assert_eq!(heap.granules(), [8, 4]);
        let kept = heap.ranges.touched(0..20 * GRANULE, &heap.backing);
        assert_eq!(kept, [0..GRANULE, 3 * GRANULE..10 * GRANULE]);
        assert!(heap.ranges.reserve(15 * GRANULE..16 * GRANULE, LEN));
    }

    #[test]
    fn a_range_that_is_used_again_after_each_free_is_never_returned() {
        let (object, other) = (0..8 * GRANULE, 8 * GRANULE..9 * GRANULE);
        let mut heap = Heap::new(object.clone(), other);
        for _ in 0..2 {
            heap.ranges.unreserve(object.clone());
            assert!(!heap.ranges.reserve(object.clone(), LEN));
        }
        heap.ranges.give_up_spare(&heap.backing);
        assert_eq!(heap.granules(), [8, 1]);
        heap.ranges.unreserve(object);
        heap.ranges.give_up_spare(&heap.backing);
        assert_eq!(heap.granules(), [0, 1]);
    }

    #[test]
    fn pinned_pages_stay_and_untouched_ones_stop_counting() {
        let mut heap = Heap::new(4 * GRANULE..12 * GRANULE, 0..20 * GRANULE);
        // SAFETY: that is the mapping, with its guard.
        unsafe { keep_pages(heap.mapping.start, LEN) }.unwrap();
        heap.ranges.unreserve(0..18 * GRANULE);
        (0..2).for_each(|_| heap.ranges.ranges().look());
        assert_eq!(heap.granules(), [8, 12]);
        heap.ranges.give_up_spare(&heap.backing);
        assert_eq!(heap.granules(), [8, 2]);
    }
}
