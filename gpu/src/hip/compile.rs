//! Compiling kernels at run time, with hipRTC.

use std::sync::LazyLock;

use farput_core::Error;

use crate::CompileError;
use crate::driver::compile::Compiler;
use crate::driver::starting;

/// The HIP runtime's version, or 0 if it does not say.
pub(super) fn runtime_version() -> i32 {
    let mut version = 0;
    // SAFETY: the pointer is valid. After an error the number is unchanged.
    let _ = starting(|| unsafe { hip_sys::hiprt::hipRuntimeGetVersion(&mut version) });
    version
}

/// Newer ROCm versions ship hipRTC as its own library, and older ones inside the runtime. Without
/// the development package there are only the versioned names.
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
    let target = format!("{} {target}", runtime_version());
    compiler.compile(source, options, &target, "Code")
}
