//! Compiling kernels at run time, with hipRTC.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr;
use std::sync::{Arc, OnceLock};

use farput_core::Error;
use libloading::Library;

use super::{Hip, Module};
use crate::vendor::c_string;
use crate::{CompileError, HEADERS};

type Program = *mut c_void;
type Texts = *const *const c_char;
type Create =
    unsafe extern "C" fn(*mut Program, *const c_char, *const c_char, c_int, Texts, Texts) -> c_int;
type Compile = unsafe extern "C" fn(Program, c_int, Texts) -> c_int;
type Measure = unsafe extern "C" fn(Program, *mut usize) -> c_int;
type Read = unsafe extern "C" fn(Program, *mut u8) -> c_int;
type Destroy = unsafe extern "C" fn(*mut Program) -> c_int;

const NO_COMPILER: Error = Error::Unsupported {
    what: "compiling a kernel without hipRTC",
    remedy: "add the folder of libhiprtc.so to LD_LIBRARY_PATH",
};

/// A function of hipRTC, which newer ROCm versions keep apart and older ones within the runtime.
///
/// # Safety
///
/// `T` is its type.
unsafe fn function<T: Copy>(name: &CStr) -> Result<T, Error> {
    static LIBRARY: OnceLock<Option<Library>> = OnceLock::new();
    // SAFETY: loading hipRTC runs only its own initialisers, and it is never unloaded.
    unsafe {
        let open = || Library::new("libhiprtc.so").or_else(|_| Library::new("libamdhip64.so")).ok();
        let library = LIBRARY.get_or_init(open).as_ref().ok_or(NO_COMPILER)?;
        library.get::<T>(name.to_bytes_with_nul()).map(|symbol| *symbol).or(Err(NO_COMPILER))
    }
}

fn check(what: &'static str, code: c_int) -> Result<(), Error> {
    if code == 0 { Ok(()) } else { Err(Error::System { what, source_name: "hipRTC", code }) }
}

/// The program's code or log, by the functions that measure and read it.
///
/// # Safety
///
/// The program is live, and the names are such a pair.
unsafe fn output(program: Program, measure: &CStr, read: &CStr) -> Result<Vec<u8>, Error> {
    let mut len = 0;
    // SAFETY: the buffer has the size that hipRTC gave, and room for a NUL.
    unsafe {
        check("measuring hipRTC's output", function::<Measure>(measure)?(program, &mut len))?;
        let mut bytes = vec![0; len + 1];
        check("reading hipRTC's output", function::<Read>(read)?(program, bytes.as_mut_ptr()))?;
        bytes.truncate(len);
        Ok(bytes)
    }
}

fn c_strings<'a>(texts: impl Iterator<Item = &'a str>) -> Result<Vec<CString>, Error> {
    texts.map(c_string).collect()
}

fn pointers(texts: &[CString]) -> Vec<*const c_char> {
    texts.iter().map(|text| text.as_ptr()).collect()
}

/// Compiles for the current GPU, unless an option names another.
fn compile(source: &str, options: &[&str]) -> Result<Vec<u8>, CompileError> {
    let source = c_string(source)?;
    let names = c_strings(HEADERS.iter().map(|&(name, _)| name))?;
    let texts = c_strings(HEADERS.iter().map(|&(_, text)| text))?;
    let options = c_strings(["-std=c++17"].into_iter().chain(options.iter().copied()))?;
    let [names, texts, options] = [&names, &texts, &options].map(|list| pointers(list));
    let (mut program, file) = (ptr::null_mut(), c"kernel.hip".as_ptr());
    // SAFETY: these are the functions' types, and the strings outlive the program.
    unsafe {
        let create = function::<Create>(c"hiprtcCreateProgram")?;
        let build = function::<Compile>(c"hiprtcCompileProgram")?;
        let destroy = function::<Destroy>(c"hiprtcDestroyProgram")?;
        let count = names.len() as c_int;
        let created =
            create(&mut program, source.as_ptr(), file, count, texts.as_ptr(), names.as_ptr());
        check("hiprtcCreateProgram", created)?;
        let image = if build(program, options.len() as c_int, options.as_ptr()) == 0 {
            output(program, c"hiprtcGetCodeSize", c"hiprtcGetCode").map_err(CompileError::from)
        } else {
            let log = output(program, c"hiprtcGetProgramLogSize", c"hiprtcGetProgramLog");
            Err(log.map_or_else(CompileError::from, |log| CompileError::from_log(&log)))
        };
        destroy(&mut program);
        image
    }
}

impl Hip {
    /// Compiles C++17 source, which may include `farput/device.hpp`, to a code object for an
    /// architecture such as "gfx90a". It needs hipRTC, but no GPU.
    pub fn compile_for(
        architecture: &str,
        source: &str,
        options: &[&str],
    ) -> Result<Vec<u8>, CompileError> {
        compile(
            source,
            &[&[format!("--gpu-architecture={architecture}").as_str()], options].concat(),
        )
    }

    /// Compiles source for this GPU, as [`compile_for`](Self::compile_for) does, and loads it.
    pub fn compile(
        self: &Arc<Self>,
        source: &str,
        options: &[&str],
    ) -> Result<Module, CompileError> {
        let image = self.enter().map(|_current| compile(source, options))??;
        // SAFETY: hipRTC made the image.
        Ok(unsafe { self.load(&image) }?)
    }
}

#[test]
#[ignore = "it needs ROCm's device libraries: scripts/checks/55-amd runs it"]
fn the_librarys_kernels_compile() {
    // Read and not included, since it is outside this package. Cargo runs tests in the package.
    let streams = std::fs::read_to_string("../src/stream/kernels.cuh").unwrap();
    for (architecture, source) in [("gfx90a", include_str!("atomic.hip")), ("gfx1030", &streams)] {
        let image =
            Hip::compile_for(architecture, source, &["-O1"]).unwrap_or_else(|e| panic!("{e}"));
        assert!(image.windows(7).any(|name| name == b"farput_"));
    }
    let refusal = Hip::compile_for("gfx90a", "nonsense", &[]).unwrap_err();
    assert!(refusal.to_string().contains("nonsense"), "{refusal}");
}
