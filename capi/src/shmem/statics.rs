//! The executable's global and static variables as symmetric memory.
//!
//! Their pages are replaced, once and for good, by a shared file with the same contents. A write
//! by another thread would be lost meanwhile, so this is done only while there is none: as the
//! library is loaded into a program that uses OpenSHMEM, or else at its initialisation.

mod core_dump;
pub(super) mod fork;
mod replace;

use std::ops::Range;
use std::ptr;
use std::sync::Mutex;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr};

use farput::{Bootstrap, Context, CoreError};
use farput_os::address_space::{self, MAPS, for_each_area};
use farput_os::thread::with_signals_blocked;
use farput_os::{Executable, descriptor};
use rustix::io::Errno;
use rustix::param::page_size;

use super::area::Area;
use super::piece::{Pages, Piece, failed};
use crate::locked;

/// An executable has one writable segment, or two in the large code models.
const MOST_PIECES: usize = 4;

/// Null while the pages are private.
static STATICS: AtomicPtr<Statics> = AtomicPtr::new(ptr::null_mut());
/// Owns what [`STATICS`] has pointed to, which is never freed.
static KEPT: Mutex<Vec<&Statics>> = Mutex::new(Vec::new());
/// Why the pages could not be replaced at the last attempt.
static FAILURE: Mutex<Option<CoreError>> = Mutex::new(None);
/// Whether a job has been given the pages.
static IS_IN_USE: AtomicBool = AtomicBool::new(false);
/// Whether another's fork handler may run before ours, and so would write to the parent's pages.
static HAS_EARLIER_FORK_HANDLERS: AtomicBool = AtomicBool::new(false);

/// Keeps the pages private for good.
pub(super) fn note_earlier_fork_handlers() {
    HAS_EARLIER_FORK_HANDLERS.store(true, Relaxed);
}

pub(super) struct Statics {
    pieces: Vec<Piece>,
    /// Whether this copy of the library replaced them. Another that did also handles forks.
    is_ours: bool,
    /// Whether the C library's own variables are among them. It changes those in a forked child
    /// before any handler runs.
    has_libc: bool,
}

fn segments(kind: u32) -> impl Iterator<Item = (Range<usize>, u32)> {
    Executable::get().segments(kind)
}

/// The executable's addresses that nothing writes to once it is loaded.
pub(super) fn constants() -> Vec<Range<usize>> {
    let fixed = segments(libc::PT_LOAD).filter(|(_, flags)| flags & libc::PF_W == 0);
    fixed.chain(segments(libc::PT_GNU_RELRO)).map(|(range, _)| range).collect()
}

/// The executable's pages that stay writable after relocation.
fn writable_pages() -> impl Iterator<Item = Range<usize>> {
    let writable = segments(libc::PT_LOAD).filter(|(_, flags)| *flags == libc::PF_R | libc::PF_W);
    writable.filter_map(|(Range { start, end }, _)| {
        let seal =
            segments(libc::PT_GNU_RELRO).find(|(seal, _)| seal.start < end && start < seal.end);
        let start = seal.map_or(start, |(seal, _)| seal.end);
        (start < end).then(|| start - start % page_size()..end.next_multiple_of(page_size()))
    })
}

pub(super) fn has_one_thread() -> bool {
    let _held = descriptor::hold_standard();
    // An emulator has threads of its own, which only `/proc` counts. glibc has this since 2.32.
    // SAFETY: the variable is a byte, which only a thread that starts another writes.
    let has_started_none = unsafe {
        let flag = libc::dlsym(libc::RTLD_DEFAULT, c"__libc_single_threaded".as_ptr());
        flag.cast::<u8>().as_ref().is_some_and(|flag| *flag != 0)
    };
    has_started_none || std::fs::read_dir("/proc/self/task").is_ok_and(|tasks| tasks.count() == 1)
}

fn shared() -> Option<&'static Statics> {
    // SAFETY: it is null or leaked.
    unsafe { STATICS.load(Acquire).as_ref() }
}

/// The pieces that are shared now.
pub(super) fn pieces() -> &'static [Piece] {
    shared().map_or(&[], |statics| &statics.pieces)
}

/// Makes the pages shareable, unless they are already or must be left alone. A failure is kept for
/// [`for_job`].
pub(super) fn share() {
    if shared().is_none()
        && let Some(outcome) = try_to_share().transpose()
    {
        *locked(&FAILURE) = outcome.err();
    }
}

/// The pages for a job that is about to start, if they can be shared.
pub(super) fn for_job() -> Result<Option<&'static Statics>, CoreError> {
    share();
    locked(&FAILURE).map_or(Ok(()), Err)?;
    if let Some(statics) = shared()
        && !IS_IN_USE.swap(true, Relaxed)
    {
        core_dump::leave_out_unused(&statics.pieces);
    }
    Ok(shared())
}

/// Gives `None` if the pages must be left alone.
fn try_to_share() -> Result<Option<()>, CoreError> {
    let all: Vec<_> = writable_pages().take(MOST_PIECES).collect();
    let areas = all.iter().map(areas_of).collect::<Result<Vec<_>, _>>().map_err(failed)?;
    if areas.iter().flatten().any(|area| area.is_shared) {
        let pieces =
            all.into_iter().zip(&areas).map(|(pages, areas)| Piece::of_other_copy(pages, areas));
        return Ok(pieces.collect::<Option<_>>().map(|pieces| _ = publish(pieces, false)));
    }
    if HAS_EARLIER_FORK_HANDLERS.load(Relaxed) || !has_one_thread() {
        return Ok(None);
    }
    // The fork handlers must outlive a `dlclose` from now on.
    farput_os::stay_loaded();
    let statics = publish(all.into_iter().map(Piece::new).collect::<Result<_, _>>()?, true);
    let mut reader = replace::Reader::new();
    with_signals_blocked(|| {
        for (piece, areas) in statics.pieces.iter().zip(&areas) {
            for area in areas {
                // SAFETY: there is one thread, and its signals are blocked.
                unsafe { reader.replace(piece, area) }.map_err(failed)?;
            }
        }
        Ok(Some(()))
    })
}

fn publish(pieces: Vec<Piece>, is_ours: bool) -> &'static Statics {
    let has_libc = segments(libc::PT_INTERP).count() == 0;
    let statics: &Statics = Box::leak(Box::new(Statics { pieces, is_ours, has_libc }));
    locked(&KEPT).push(statics);
    STATICS.store(ptr::from_ref(statics).cast_mut(), Release);
    statics
}

fn areas_of(pages: &Range<usize>) -> Result<Vec<Pages>, Errno> {
    let maps = descriptor::open_file(MAPS)
        .map_err(|error| Errno::from_io_error(&error).unwrap_or(Errno::IO))?;
    let mut areas = Vec::new();
    for_each_area(maps, pages.clone(), |area| {
        let address_space::Area { pages, protection, is_shared, offset, inode, .. } = area;
        areas.push(Pages { pages, protection, is_shared, offset, inode, name: &[] });
    })?;
    Ok(areas)
}

/// What to tell a program whose job has no static data.
pub(super) fn why_not_symmetric() -> &'static str {
    if shared().is_some() {
        "use memory from shmem_malloc; global and static variables are symmetric only where all PEs \
         run the same build of one executable, and none had a second thread before it loaded farput"
    } else if HAS_EARLIER_FORK_HANDLERS.load(Relaxed) {
        "use memory from shmem_malloc; the executable's global and static variables are not \
         symmetric, since code that registers fork handlers was loaded before farput: link the \
         executable itself with -lfarput"
    } else {
        "use memory from shmem_malloc; the executable's global and static variables are not \
         symmetric, since a second thread ran before farput was loaded: link -lfarput after any \
         library that starts threads"
    }
}

/// Adds the pieces to the job, if all its PEs run the same executable and have them. All call it together.
pub(super) fn attach(
    context: &Context<'_>,
    mine: Option<&Statics>,
) -> Result<Vec<Area>, CoreError> {
    let (pieces, world) = (mine.map_or(&[][..], |statics| &statics.pieces), context.team_world());
    let own = [Executable::get().identity(), pieces.len() as u64];
    let mut all = vec![own; context.size()];
    context
        .bootstrap(&world)
        .all_gather(bytemuck::bytes_of(&own), bytemuck::cast_slice_mut(&mut all))?;
    let are_alike = all.iter().all(|theirs| *theirs == own);
    let attach = |piece: &Piece| {
        // SAFETY: the region is never released, and Rust code has no reference into this view.
        let attachment = unsafe { context.add_segment(&world, Ok(piece.region)) }?;
        Ok(Area { addresses: piece.pages.clone(), offset: attachment.segment().start })
    };
    pieces.iter().filter(|_| are_alike).map(attach).collect()
}
