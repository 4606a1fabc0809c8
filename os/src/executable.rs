//! The program's executable, as the loader has mapped it.

mod imports;

use std::ffi::{c_int, c_void};
use std::hash::{DefaultHasher, Hasher};
use std::io::{self, Read, Seek, SeekFrom};
use std::ptr;

use libc::{Elf64_Phdr as Header, PF_R, PF_W, PT_DYNAMIC, PT_LOAD, PT_NOTE};

use crate::descriptor;

const NT_GNU_BUILD_ID: u32 = 3;
const DT_STRTAB: u64 = 5;
const DT_STRSZ: u64 = 10;

/// The executable's program headers.
#[derive(Clone, Copy, Debug)]
pub struct Executable {
    /// What the loader has added to each address in them.
    base: u64,
    headers: &'static [Header],
}

impl Executable {
    /// This process's executable.
    pub fn get() -> Self {
        Self::find(Some).expect("a process has an executable")
    }

    /// Calls `visit` for the executable and then for each shared library, until it returns `Some`.
    /// A library may be unloaded once this has returned.
    fn find<T>(mut visit: impl FnMut(Self) -> Option<T>) -> Option<T> {
        type Visit<'a> = &'a mut dyn FnMut(Executable) -> bool;
        unsafe extern "C" fn each(
            info: *mut libc::dl_phdr_info,
            _: usize,
            visit: *mut c_void,
        ) -> c_int {
            // SAFETY: the loader passes a valid record, and `visit` is the closure below.
            unsafe {
                let headers =
                    std::slice::from_raw_parts((*info).dlpi_phdr, (*info).dlpi_phnum.into());
                (*visit.cast::<Visit<'_>>())(Executable { base: (*info).dlpi_addr, headers }).into()
            }
        }
        let mut found = None;
        let mut visit: Visit<'_> = &mut |object| {
            found = visit(object);
            found.is_some()
        };
        // SAFETY: `each` gets the argument that it expects.
        unsafe { libc::dl_iterate_phdr(Some(each), (&raw mut visit).cast()) };
        found
    }

    /// What the loader has added to each address in its file.
    pub fn base(self) -> u64 {
        self.base
    }

    /// The addresses and flags of its segments of this kind, such as `PT_LOAD`.
    pub fn segments(self, kind: u32) -> impl Iterator<Item = (std::ops::Range<usize>, u32)> {
        self.headers(kind).map(move |header| {
            let start = (self.base + header.p_vaddr) as usize;
            (start..start + header.p_memsz as usize, header.p_flags)
        })
    }

    fn headers(self, kind: u32) -> impl Iterator<Item = &'static Header> {
        self.headers.iter().filter(move |header| header.p_type == kind)
    }

    /// Whether `address` is part of it, and not of a shared library.
    pub fn holds(self, address: *const ()) -> bool {
        self.segments(PT_LOAD).any(|(range, _)| range.contains(&address.addr()))
    }

    /// The bytes of a segment that the program never writes to.
    fn bytes(self, header: &Header) -> &'static [u8] {
        let start = ptr::with_exposed_provenance((self.base + header.p_vaddr) as usize);
        // SAFETY: the loader has mapped the segment for good, and is done with it.
        unsafe { std::slice::from_raw_parts(start, header.p_filesz as usize) }
    }

    /// The values of the dynamic section's entries with this tag.
    fn dynamic(self, tag: u64) -> impl Iterator<Item = u64> {
        let section = self.headers(PT_DYNAMIC).next().map_or(&[][..], |header| self.bytes(header));
        let entries = section.as_chunks::<8>().0.as_chunks::<2>().0.iter();
        let entries = entries.map(|entry| entry.map(u64::from_ne_bytes));
        entries
            .take_while(|entry| entry[0] != 0)
            .filter(move |entry| entry[0] == tag)
            .map(|entry| entry[1])
    }

    /// The address of the table that the dynamic section names by this tag.
    fn table(self, tag: u64) -> Option<usize> {
        // Some loaders relocate such an entry, and some leave it as it is in the file.
        let table = self.dynamic(tag).next()?;
        Some(if table < self.base { self.base + table } else { table } as usize)
    }

    /// The names that it imports and exports, each followed by a zero.
    pub fn dynamic_names(self) -> &'static [u8] {
        let Some((start, len)) = self.table(DT_STRTAB).zip(self.dynamic(DT_STRSZ).next()) else {
            return &[];
        };
        // SAFETY: the table is in a read-only segment, which stays mapped.
        unsafe { std::slice::from_raw_parts(ptr::with_exposed_provenance(start), len as usize) }
    }

    /// A number that differs between builds: a hash of the build id, or of the content if the
    /// linker left none. Copying or stripping the file does not change it.
    pub fn identity(self) -> u64 {
        let mut hasher = DefaultHasher::new();
        match self.build_id() {
            Some(id) => hasher.write(id),
            None => self.hash_content(&mut hasher),
        }
        hasher.finish()
    }

    fn build_id(self) -> Option<&'static [u8]> {
        self.headers(PT_NOTE).find_map(|header| {
            let (mut notes, align) = (self.bytes(header), header.p_align.max(4) as usize);
            // A note has three numbers, its owner's name, and its data.
            loop {
                let ([name_len, data_len, kind, ..], _) = notes.as_chunks::<4>() else {
                    return None;
                };
                let [name_len, data_len] =
                    [name_len, data_len].map(|n| u32::from_ne_bytes(*n) as usize);
                let data = (12 + name_len).next_multiple_of(align);
                if *kind == NT_GNU_BUILD_ID.to_ne_bytes()
                    && notes.get(12..12 + name_len)? == b"GNU\0"
                {
                    return notes.get(data..data + data_len);
                }
                notes = notes.get((data + data_len).next_multiple_of(align)..)?;
            }
        })
    }

    fn hash_content(self, hasher: &mut DefaultHasher) {
        for header in self.headers(PT_LOAD) {
            hasher.write_u64(header.p_vaddr);
            hasher.write_u64(header.p_memsz);
            if header.p_flags & (PF_R | PF_W) != PF_R {
                // Writable data has changed since the program began, so it is read from the file.
                // If the file is executable but not readable, only its code is hashed.
                let _ = hash_from_file(header, hasher);
                continue;
            }
            // Skips the ELF header, since it describes the sections, which stripping changes.
            let skipped = if header.p_offset == 0 { size_of::<libc::Elf64_Ehdr>() } else { 0 };
            // SAFETY: any bytes are a `u64`.
            let (head, words, tail) = unsafe { self.bytes(header)[skipped..].align_to::<u64>() };
            // Volatile reads keep this from becoming a `memcpy`, in which a sanitiser would report
            // the gaps between constants.
            // SAFETY: each pointer comes from a reference.
            unsafe {
                words.iter().for_each(|word| hasher.write_u64(ptr::read_volatile(word)));
                head.iter().chain(tail).for_each(|byte| hasher.write_u8(ptr::read_volatile(byte)));
            }
        }
    }
}

fn hash_from_file(header: &Header, hasher: &mut DefaultHasher) -> io::Result<()> {
    let mut file = descriptor::open_file("/proc/self/exe")?;
    file.seek(SeekFrom::Start(header.p_offset))?;
    let mut piece = vec![0; 64 << 10];
    for done in (0..header.p_filesz as usize).step_by(piece.len()) {
        piece.truncate(header.p_filesz as usize - done);
        file.read_exact(&mut piece)?;
        hasher.write(&piece);
    }
    Ok(())
}
