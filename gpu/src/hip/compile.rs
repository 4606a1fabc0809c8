//! Compiling kernels at run time, with hipRTC.

use std::sync::LazyLock;

use farput_core::Error;

use crate::CompileError;
use crate::driver::compile::Compiler;

/// Newer ROCm versions keep hipRTC apart, and older ones within the runtime. Without the
/// development package there are only the versioned names.
const FILES: [&str; 6] = [
    "libhiprtc.so",
    "libhiprtc.so.7",
    "libhiprtc.so.6",
    "libhiprtc.so.5",
    "libamdhip64.so",
    "libamdhip64.so.5",
];

/// Compiles for the current GPU, which `target` describes, unless an option names another.
pub(super) fn compile(
    target: &str,
    source: &str,
    options: &[&str],
) -> Result<Vec<u8>, CompileError> {
    static COMPILER: LazyLock<Option<Compiler>> =
        LazyLock::new(|| FILES.into_iter().find_map(|file| Compiler::open(file, "hiprtc")));
    let compiler = COMPILER.as_ref().ok_or(Error::Unsupported {
        what: "compiling a kernel without hipRTC",
        remedy: "add the folder of libhiprtc.so to LD_LIBRARY_PATH",
    })?;
    // hipRTC's own version number does not change with ROCm's.
    let target = format!("{} {target}", super::driver::runtime_version());
    compiler.compile(source, options, &target, "Code")
}

#[test]
#[ignore = "it needs ROCm's device libraries: scripts/checks/55-amd runs it"]
fn the_librarys_kernels_compile() {
    let streams = include_str!("../stream/kernels.cuh");
    for (architecture, source) in [("gfx90a", include_str!("atomic.hip")), ("gfx1030", streams)] {
        let image = super::Hip::compile_for(architecture, source, &["-O1"])
            .unwrap_or_else(|e| panic!("{e}"));
        assert!(image.windows(7).any(|name| name == b"farput_"));
    }
    let refusal = super::Hip::compile_for("gfx90a", "nonsense", &[]).unwrap_err();
    assert!(refusal.to_string().contains("nonsense"), "{refusal}");
}
