//! Which functions of shared libraries a program calls.

use std::ffi::CStr;
use std::ptr::with_exposed_provenance as at;
use std::slice;

use super::{DT_STRTAB, Executable as Object};

const DT_NEEDED: u64 = 1;
const DT_SYMTAB: u64 = 6;
/// `DT_JMPREL` and `DT_RELA`, each with the tag of its size in bytes.
const RELOCATIONS: [(u64, u64); 2] = [(23, 2), (7, 8)];

/// An offset, a word whose upper half is a symbol's index, and an addend.
type Relocation = [u64; 3];

impl Object {
    /// Whether the executable or any loaded library links `libfarput.so` and uses a symbol whose
    /// name satisfies `is_wanted`.
    pub fn or_a_library_imports(is_wanted: impl Fn(&[u8]) -> bool) -> bool {
        Self::find(|object| imports(object, Some(b"libfarput"), &is_wanted)).is_some()
    }

    /// Whether anything that was loaded before this code uses a symbol whose name satisfies
    /// `is_wanted`.
    pub fn or_an_earlier_library_imports(is_wanted: impl Fn(&[u8]) -> bool) -> bool {
        let verdict = Self::find(|object| match object.holds(Self::get as *const ()) {
            true => Some(false),
            false => imports(object, None, &is_wanted).map(|()| true),
        });
        verdict == Some(true)
    }
}

/// `linking` is how the name of a library begins, which the object must link.
fn imports(
    object: Object,
    linking: Option<&[u8]>,
    is_wanted: impl Fn(&[u8]) -> bool,
) -> Option<()> {
    let (strings, symbols) = (object.table(DT_STRTAB)?, object.table(DT_SYMTAB)?);
    // SAFETY: the loader has used these very offsets.
    let name = |offset: usize| unsafe { CStr::from_ptr(at(strings + offset)) }.to_bytes();
    if let Some(prefix) = linking {
        object.dynamic(DT_NEEDED).find(|&library| name(library as usize).starts_with(prefix))?;
    }
    let tables = RELOCATIONS.into_iter().filter_map(|(table, size)| {
        let count = object.dynamic(size).next()? as usize / size_of::<Relocation>();
        // SAFETY: the table is mapped, and as long as the dynamic section says.
        Some(unsafe { slice::from_raw_parts(at::<Relocation>(object.table(table)?), count) })
    });
    // SAFETY: the loader has used these very indices.
    let symbol = |index: u64| unsafe { *at::<libc::Elf64_Sym>(symbols).add(index as usize) };
    let used = tables.flatten().map(|[_, word, _]| symbol(word >> 32));
    // A symbol that it defines itself has a section.
    let mut used = used.filter(|symbol| symbol.st_shndx == 0);
    used.any(|symbol| is_wanted(name(symbol.st_name as usize))).then_some(())
}
