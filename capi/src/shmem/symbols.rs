//! The names of the program's global and static variables, for reports of what it waits for.

use std::collections::BTreeMap;
use std::sync::Mutex;

use elf::ElfStream;
use elf::abi::STT_OBJECT;
use elf::endian::NativeEndian;
use farput::Job;
use farput::status::Symbol;
use farput_os::{Executable, descriptor};

use super::area::Area;
use crate::locked;

/// Has the reports of `job` name the variables in `statics`.
pub(super) fn name_in_reports(job: &Job, statics: &[Area]) {
    // The loader's lock is taken now, since a stuck program may hold it later.
    let (statics, base) = (statics.to_vec(), Executable::get().base());
    let known = Mutex::new(BTreeMap::new());
    job.name_variables(move |offset| {
        let address = statics.iter().find_map(|area| {
            let skipped = offset.checked_sub(area.offset)?;
            (skipped < area.addresses.len() as u64).then(|| area.addresses.start as u64 + skipped)
        })?;
        locked(&known).entry(offset).or_insert_with(|| look_up(address - base)).clone()
    });
}

/// The symbol that holds `address`, which is counted as in the executable's file.
fn look_up(address: u64) -> Option<Symbol> {
    let file = descriptor::open_file("/proc/thread-self/exe").ok()?;
    let mut file = ElfStream::<NativeEndian, _>::open_stream(file).ok()?;
    // A stripped program still has the symbols that it exports.
    let is_stripped = file.symbol_table().ok()?.is_none();
    let tables = if is_stripped { file.dynamic_symbol_table() } else { file.symbol_table() };
    let (symbols, names) = tables.ok()??;
    let symbol = symbols.iter().find(|symbol| {
        symbol.st_symtype() == STT_OBJECT && address.wrapping_sub(symbol.st_value) < symbol.st_size
    })?;
    let name = source_name(names.get(symbol.st_name as usize).ok()?);
    Some(Symbol { name, size: symbol.st_size, skipped: address - symbol.st_value })
}

fn source_name(symbol: &str) -> String {
    // A plain name such as `x` would be taken for the code of a type.
    let of_cxx = || cpp_demangle::Symbol::new(symbol).ok()?.demangle().ok();
    match symbol.starts_with("_Z").then(of_cxx).flatten() {
        Some(name) => name,
        // GCC adds a number to a function's static variable.
        None => match symbol.rsplit_once('.') {
            Some((name, number)) if number.parse::<u32>().is_ok() => name.into(),
            _ => symbol.into(),
        },
    }
}

#[test]
fn a_symbol_is_named_as_in_the_source() {
    let names = ["x", "flag.0", "main.flag", "_ZL4flag", "_ZN4halo5readyE"].map(source_name);
    assert_eq!(names, ["x", "flag", "main.flag", "flag", "halo::ready"]);
}
