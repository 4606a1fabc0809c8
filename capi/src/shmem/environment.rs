//! The standard's environment variables. Each may also begin with the deprecated `SMA_`.

use std::io::Write;

use farput::command::show_size;

use super::call::Call;
use super::library::Library;

const VARIABLES: [(&str, &str); 4] = [
    ("VERSION", "If set, print the library's version at start-up"),
    ("INFO", "If set, print this text at start-up"),
    ("SYMMETRIC_SIZE", "The size of each PE's heap, such as 512M; FARPUT_HEAP_SIZE wins over it"),
    ("DEBUG", "If set, each PE prints its backend and symmetric memory; FARPUT_LOG says more"),
];

fn read(name: &str) -> Option<String> {
    let value = |prefix| std::env::var_os(format!("{prefix}_{name}"));
    value("SHMEM").or_else(|| value("SMA")).map(|value| value.to_string_lossy().into_owned())
}

/// Prints what the variables ask for.
pub(super) fn report(call: Call, library: &Library) {
    let (context, heap) = (library.context(), &library.heap.addresses);
    let mut text = String::new();
    if read("VERSION").or_else(|| read("INFO")).is_some() {
        text += &format!("farput {}, OpenSHMEM 1.5\n", env!("CARGO_PKG_VERSION"));
    }
    if read("INFO").is_some() {
        for (name, meaning) in VARIABLES {
            let value = read(name).map_or("unset".into(), |value| format!("{value:?}"));
            text += &format!("  SHMEM_{name:<15} {meaning} (now {value})\n");
        }
        let size = show_size(heap.len());
        text += &format!("The heap has {size}. `farput info` lists farput's own settings.\n");
    }
    if context.pe() == 0 {
        let mut output = std::io::stdout();
        let _ = output.write_all(text.as_bytes()).and_then(|()| output.flush());
    }
    if read("DEBUG").is_some() {
        let backend = library.job.backend().expect("the builder was given no transport");
        let statics: Vec<_> = library.statics.iter().map(|area| &area.addresses).collect();
        let pes = context.size();
        call.say(format_args!(
            "{pes} PEs over {backend}, heap at {heap:x?}, static data at {statics:x?}"
        ));
    }
}
