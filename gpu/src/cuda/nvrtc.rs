//! Finding an NVRTC that suits a GPU and its driver.

use std::ffi::c_int;
use std::sync::OnceLock;

use super::wheels::open_from_either;
use crate::CompileError;
use crate::driver::compile::Compiler;

/// The toolkit's unversioned symlink is tried first. Python's wheels have only the versioned names.
const FILES: [&str; 4] = ["libnvrtc.so", "libnvrtc.so.13", "libnvrtc.so.12", "libnvrtc.so.11.2"];

/// What one NVRTC can do.
#[derive(Debug)]
struct Abilities {
    version: (i32, i32),
    /// The compute capabilities that it knows.
    capabilities: Vec<u32>,
}

/// What to ask NVRTC for.
#[derive(Debug, PartialEq, Eq)]
enum Output {
    /// Machine code for the GPU itself.
    Cubin,
    /// PTX for this older capability, which the driver compiles as it loads it.
    Ptx(u32),
}

fn open(file: &str) -> Option<(Compiler, Abilities)> {
    type List = unsafe extern "C" fn(*mut u32) -> c_int;
    let (compiler, mut count) = (open_from_either(file, |file| Compiler::open(file, "nvrtc"))?, 0);
    // SAFETY: these are the functions' types, and the list has the length that NVRTC gave.
    let capabilities = unsafe {
        compiler.function::<List>("GetNumSupportedArchs").ok()?(&mut count);
        let mut list = vec![0; count as usize];
        compiler.function::<List>("GetSupportedArchs").ok()?(list.as_mut_ptr());
        list
    };
    let version = compiler.version;
    Some((compiler, Abilities { version, capabilities }))
}

/// The NVRTCs that are installed. Each is large, and is loaded only when the iterator reaches it.
fn installed() -> impl Iterator<Item = (&'static Compiler, &'static Abilities)> {
    static LOADED: [OnceLock<Option<(Compiler, Abilities)>>; FILES.len()] =
        [const { OnceLock::new() }; FILES.len()];
    let loaded = LOADED.iter().zip(FILES).map(|(place, file)| place.get_or_init(|| open(file)));
    loaded.flatten().map(|(compiler, abilities)| (compiler, abilities))
}

/// Picks the first compiler that knows the GPU, or else one whose PTX the driver can compile. A
/// driver cannot run code from a later major version of CUDA than its own.
fn choose<'a, C>(
    compilers: impl Iterator<Item = (C, &'a Abilities)>,
    capability: u32,
    driver_major: i32,
) -> Result<(C, Output), CompileError> {
    let (mut found, mut through_ptx) = (Vec::new(), None);
    for (compiler, Abilities { version: (major, minor), capabilities }) in compilers {
        let (first, last) = (capabilities.iter().min(), capabilities.iter().max());
        let [first, last] = [first, last].map(|end| end.copied().unwrap_or(0));
        found.push(format!("NVRTC {major}.{minor} (sm_{first} to sm_{last})"));
        if *major > driver_major {
            continue;
        }
        if capabilities.contains(&capability) {
            return Ok((compiler, Output::Cubin));
        }
        let older = capabilities.iter().filter(|&&known| known < capability).max();
        through_ptx = through_ptx.or(older.map(|&older| (compiler, Output::Ptx(older))));
    }
    if found.is_empty() {
        return Err(CompileError::NoCompiler);
    }
    through_ptx.ok_or_else(|| {
        let driver = match driver_major {
            i32::MAX => String::new(),
            major => format!(" under a driver for CUDA {major}"),
        };
        CompileError::Rejected(format!(
            "{} cannot make code for sm_{capability}{driver}: install an NVRTC that can, and add \
             its folder to LD_LIBRARY_PATH",
            found.join(" and ")
        ))
    })
}

/// Compiles for a GPU of this capability, whose driver has this major version.
pub(super) fn compile(
    capability: u32,
    driver_major: i32,
    source: &str,
    options: &[&str],
) -> Result<Vec<u8>, CompileError> {
    let (compiler, output) = choose(installed(), capability, driver_major)?;
    let (target, output) = match output {
        Output::Cubin => (format!("--gpu-architecture=sm_{capability}"), "CUBIN"),
        Output::Ptx(older) => (format!("--gpu-architecture=compute_{older}"), "PTX"),
    };
    compiler.compile(source, &[&[target.as_str()], options].concat(), "", output)
}

/// Compiles to machine code that is yet to be linked. Also gives the major version of the CUDA that
/// made it, whose linker it needs.
pub(super) fn compile_relocatable(
    capability: u32,
    driver_major: i32,
    source: &str,
    options: &[&str],
) -> Result<(Vec<u8>, i32), CompileError> {
    let (compiler, Output::Cubin) = choose(installed(), capability, driver_major)? else {
        return Err(CompileError::Rejected(format!(
            "linking needs an NVRTC that knows sm_{capability}: install a newer CUDA toolkit"
        )));
    };
    let target = format!("--gpu-architecture=sm_{capability}");
    let options = [&[target.as_str(), "--relocatable-device-code=true"], options].concat();
    Ok((compiler.compile(source, &options, "", "CUBIN")?, compiler.version.0))
}

pub(super) fn is_installed() -> bool {
    installed().next().is_some()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cuda::Cuda;

    #[test]
    fn the_compiler_suits_both_the_gpu_and_its_driver() {
        let new = Abilities { version: (13, 0), capabilities: vec![75, 90, 120] };
        let old = Abilities { version: (12, 4), capabilities: vec![50, 70, 90] };
        let both = |capability, driver| {
            choose([(13, &new), (12, &old)].into_iter(), capability, driver).unwrap()
        };
        assert_eq!(both(90, 13), (13, Output::Cubin));
        assert_eq!([both(70, 13), both(90, 12)], [(12, Output::Cubin), (12, Output::Cubin)]);
        assert_eq!(both(130, 14), (13, Output::Ptx(120)));
        for (capability, driver) in [(70, 13), (90, 12)] {
            let refusal = choose([(13, &new)].into_iter(), capability, driver).unwrap_err();
            let wanted = format!("for sm_{capability} under a driver for CUDA {driver}");
            let text = refusal.to_string();
            assert!(text.contains("NVRTC 13.0 (sm_75 to sm_120)") && text.contains(&wanted));
        }
    }

    #[test]
    #[ignore = "it needs the wheel of NVRTC 13 in PYTHONPATH: scripts/checks/40-device runs it"]
    fn a_gpu_that_is_newer_than_nvrtc_gets_ptx_and_an_older_one_a_clear_refusal() {
        crate::cuda::search_python_packages(std::env::var_os("PYTHONPATH").map(Into::into));
        let source = "extern \"C\" __global__ void idle() {}";
        assert!(Cuda::compile_for(90, source, &[]).unwrap().starts_with(b"\x7fELF"));
        let ptx = String::from_utf8(Cuda::compile_for(990, source, &[]).unwrap()).unwrap();
        assert!(ptx.contains(".entry idle") && ptx.ends_with('\0'), "{ptx}");
        let refusal = Cuda::compile_for(20, source, &[]).unwrap_err().to_string();
        assert!(refusal.contains("NVRTC 13.0") && refusal.contains("sm_20"), "{refusal}");
    }
}
