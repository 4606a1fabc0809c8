//! Those of NVSHMEM's environment variables that have a meaning here. farput's own win over them.

use std::io::Write;

use farput::command::{self, Parsed};
use farput::{Backend, Builder, HeapKind, Job};

use crate::shmem::call::Call;

const VARIABLES: [(&str, &str); 12] = [
    ("SYMMETRIC_SIZE", "The room on a heap that cannot grow, 1G by default"),
    ("MAX_TEAMS", "How many teams may exist at once, the predefined ones included, 32 by default"),
    ("HEAP_KIND", "SYSMEM puts the heap in host memory"),
    ("DISABLE_P2P", "Kernels reach every other PE through the proxy"),
    ("BOOTSTRAP_TWO_STAGE", "nvshmem_init ignores the current GPU, which is then chosen later"),
    ("HCA_LIST", "Stands in for FARPUT_NIC"),
    ("IB_GID_INDEX", "Stands in for FARPUT_GID_INDEX"),
    ("IB_SL", "Stands in for FARPUT_SERVICE_LEVEL"),
    ("IB_TRAFFIC_CLASS", "Stands in for FARPUT_TRAFFIC_CLASS"),
    ("VERSION", "Print the library's version at start-up"),
    ("INFO", "Print this text at start-up"),
    ("DEBUG", "INFO or TRACE makes each PE print its backend and heap; FARPUT_LOG says more"),
];

/// NVSHMEM's names for settings of the verbs backend, and farput's.
const FOR_VERBS: [(&str, &str); 4] = [
    ("HCA_LIST", "FARPUT_NIC"),
    ("IB_GID_INDEX", "FARPUT_GID_INDEX"),
    ("IB_SL", "FARPUT_SERVICE_LEVEL"),
    ("IB_TRAFFIC_CLASS", "FARPUT_TRAFFIC_CLASS"),
];

/// The heap that each team takes, rounded up.
const TEAM_BYTES: usize = 6 << 20;
/// Of the teams that `NVSHMEM_MAX_TEAMS` counts, these are kernels' predefined ones.
const KERNELS_OWN_TEAMS: usize = 4;

fn variable(name: &str) -> Option<String> {
    let text = std::env::var_os(name)?.to_string_lossy().into_owned();
    Some(text.trim().trim_matches(['"', '\'']).to_owned()).filter(|text| !text.is_empty())
}

fn read(name: &str) -> Option<String> {
    variable(&format!("NVSHMEM_{name}"))
}

fn parsed<T>(call: Call, name: &str, parse: impl FnOnce(&str) -> Parsed<T>) -> Option<T> {
    let text = read(name)?;
    Some(
        parse(&text)
            .unwrap_or_else(|problem| call.fail(format_args!("NVSHMEM_{name}={text:?} {problem}"))),
    )
}

pub(super) fn is_on(call: Call, name: &str) -> bool {
    parsed(call, name, command::switch).unwrap_or(false)
}

/// How many teams may be split off. Kernels can have no more than 62, whatever is asked.
pub(super) fn teams(call: Call) -> usize {
    let all = parsed(call, "MAX_TEAMS", |text| command::count(text, 7..=usize::MAX));
    (all.unwrap_or(32) - KERNELS_OWN_TEAMS).min(62)
}

/// Whether the CPU stands in for the GPU, so that host calls can be tested on any machine.
pub(super) fn is_on_cpu(call: Call) -> bool {
    let parse = |text: &str| match text.to_lowercase().as_str() {
        "cpu" => Ok(true),
        "gpu" => Ok(false),
        _ => Err("is no platform: use gpu or cpu".into()),
    };
    parsed(call, "FARPUT_PLATFORM", parse).unwrap_or(false)
}

/// The kind of heap that the user has asked for, if any.
pub(super) fn heap_kind(call: Call) -> Option<HeapKind> {
    if let Some(text) = variable("FARPUT_HEAP") {
        return Some(text.parse().unwrap_or_else(|error| call.fail(error)));
    }
    // VIDMEM is NVSHMEM's default, so it does not insist on a heap that the network cannot serve.
    let parse = |text: &str| match text.to_lowercase().as_str() {
        "sysmem" => Ok(true),
        "vidmem" | "device" => Ok(false),
        _ => Err("is no kind of heap: use SYSMEM or VIDMEM".into()),
    };
    let is_host = parsed(call, "HEAP_KIND", parse).unwrap_or(false) || is_on(call, "DISABLE_P2P");
    is_host.then_some(HeapKind::Host)
}

/// The builder of a job with a heap of this kind.
pub(super) fn builder(call: Call, heap: HeapKind) -> Builder {
    let room = parsed(call, "SYMMETRIC_SIZE", |text| command::size(text, 0..=1 << 39));
    let size = room.unwrap_or(1 << 30) + (KERNELS_OWN_TEAMS + teams(call)) * TEAM_BYTES;
    let mut builder = command::builder_for_c().heap(heap).growing_heap(size);
    if is_on(call, "DISABLE_P2P") && variable("FARPUT_DIRECT").is_none() {
        builder = builder.direct(false);
    }
    if is_on_cpu(call) {
        builder = builder.platform(std::sync::Arc::new(farput::gpu::Cpu));
    }
    // Naming a NIC demands that backend, and clusters set these variables for every job.
    for (theirs, ours) in FOR_VERBS.into_iter().filter(|_| Backend::Ibverbs.is_compiled_in()) {
        // -1 is NVSHMEM's way to say "auto", and a leading `=` asks for exact names.
        if let Some(text) = read(theirs).filter(|text| text != "-1" && variable(ours).is_none()) {
            if text.starts_with('^') {
                call.fail(format_args!(
                    "NVSHMEM_{theirs} leaves ports out: list those to use in {ours}"
                ));
            }
            builder = call.check(builder.setting(ours, text.trim_start_matches('=')));
        }
    }
    builder
}

/// Prints what the variables ask for.
pub(super) fn report(call: Call, job: &Job) {
    let debug = read("DEBUG").unwrap_or_default().to_lowercase();
    let mut text = String::new();
    if is_on(call, "VERSION") || is_on(call, "INFO") || debug == "version" {
        text += &format!("farput {}, as NVSHMEM's host library\n", env!("CARGO_PKG_VERSION"));
    }
    if is_on(call, "INFO") {
        for (name, meaning) in VARIABLES {
            let value = read(name).map_or("unset".into(), |value| format!("{value:?}"));
            text += &format!("  NVSHMEM_{name:<20} {meaning} (now {value})\n");
        }
        text += "NVSHMEM's other variables have no effect. `farput info` lists farput's own.\n";
    }
    if job.context().pe() == 0 {
        let mut output = std::io::stdout();
        let _ = output.write_all(text.as_bytes()).and_then(|()| output.flush());
    }
    if matches!(debug.as_str(), "info" | "trace") {
        let (pes, heap) = (job.context().size(), job.heap_kind());
        let backend = job.backend().expect("the builder was given no transport");
        call.say(format_args!("{pes} PEs over {backend}, on a {heap} heap"));
    }
}
