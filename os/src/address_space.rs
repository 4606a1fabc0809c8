//! This process's address space: what is mapped in it, and its limit.

use std::ops::Range;
use std::os::fd::AsFd;

use farput_core::Error;
use rustix::io::{self, retry_on_intr};
use rustix::mm::MprotectFlags;
use rustix::process::{Resource, getrlimit};

use crate::descriptor;

/// The file that [`for_each_area`] reads.
pub const MAPS: &str = "/proc/thread-self/maps";

/// One mapping: a range of pages with the same protection and backing.
#[derive(Clone, Debug)]
pub struct Area<'a> {
    /// Their addresses.
    pub pages: Range<usize>,
    /// What may be done with them.
    pub protection: MprotectFlags,
    /// Whether other mappings see what is written to them.
    pub is_shared: bool,
    /// Where they begin in the mapped file.
    pub offset: u64,
    /// The mapped file's inode, or 0 if there is no file.
    pub inode: u64,
    /// The beginning of the file's name.
    pub name: &'a [u8],
}

impl<'a> Area<'a> {
    /// Parses a line of the maps file, leaving out what lies below the address `from`.
    fn parse(line: &'a [u8], from: usize) -> Option<Self> {
        let mut fields = line.splitn(6, |byte| *byte == b' ');
        let mut text = || str::from_utf8(fields.next()?).ok();
        let (pages, flags, offset, _device, inode) = (text()?, text()?, text()?, text()?, text()?);
        let (start, end) = pages.split_once('-')?;
        let (start, end) =
            (usize::from_str_radix(start, 16).ok()?, usize::from_str_radix(end, 16).ok()?);
        let allowed =
            |letter, flag| if flags.contains(letter) { flag } else { MprotectFlags::empty() };
        Some(Self {
            pages: start.max(from)..end,
            protection: allowed('r', MprotectFlags::READ)
                | allowed('w', MprotectFlags::WRITE)
                | allowed('x', MprotectFlags::EXEC),
            is_shared: flags.ends_with('s'),
            offset: u64::from_str_radix(offset, 16).ok()? + (start.max(from) - start) as u64,
            inode: inode.parse().ok()?,
            name: fields.next().unwrap_or_default().trim_ascii_start(),
        })
    }
}

/// Calls `visit` for the areas in the file [`MAPS`], cut to the addresses `within`, in rising
/// order. It does not allocate, so a fork handler may call it.
pub fn for_each_area(
    maps: impl AsFd,
    within: Range<usize>,
    mut visit: impl FnMut(Area<'_>),
) -> io::Result<()> {
    let (mut buffer, mut line, mut len) = ([0; 1024], [0; 160], 0);
    loop {
        let read = retry_on_intr(|| io::read(&maps, &mut buffer))?;
        if read == 0 {
            return Ok(());
        }
        for part in buffer[..read].split_inclusive(|byte| *byte == b'\n') {
            let kept = part.len().min(line.len() - len);
            line[len..len + kept].copy_from_slice(&part[..kept]);
            len += kept;
            if !part.ends_with(b"\n") {
                continue;
            }
            let area = Area::parse(line[..std::mem::take(&mut len)].trim_ascii_end(), within.start);
            let area = area.ok_or(io::Errno::INVAL)?;
            if area.pages.start >= within.end {
                return Ok(());
            }
            let pages = area.pages.start..area.pages.end.min(within.end);
            if !pages.is_empty() {
                visit(Area { pages, ..area });
            }
        }
    }
}

/// Fails if `ulimit -v` leaves no room for `more` bytes. The error names the limit that is needed.
pub fn check_room(more: usize) -> Result<(), Error> {
    let Some(limit) = getrlimit(Resource::As).current else { return Ok(()) };
    let sizes = descriptor::read_to_string("/proc/thread-self/statm").unwrap_or_default();
    let pages: u64 = sizes.split(' ').next().and_then(|pages| pages.parse().ok()).unwrap_or(0);
    match (pages * rustix::param::page_size() as u64).saturating_add(more as u64) {
        need if need <= limit => Ok(()),
        need => Err(Error::Limit {
            what: "KiB of address space",
            need: need.div_ceil(1024),
            limit: limit / 1024,
            remedy: "raise `ulimit -v`, or lower FARPUT_HEAP_SIZE: a PE maps the heaps of all PEs \
                     on its machine",
        }),
    }
}
