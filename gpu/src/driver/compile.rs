//! NVRTC and hipRTC, whose functions differ only in their names.

use std::ffi::{CString, c_char, c_int, c_void};
use std::ptr;

use farput_core::{Error, Result};
use libloading::Library;

use super::c_string;
use super::kernel_cache::KernelCache;
use crate::header::header_names;
use crate::{CompileError, HEADERS};

type Program = *mut c_void;
type Texts = *const *const c_char;
type Create =
    unsafe extern "C" fn(*mut Program, *const c_char, *const c_char, c_int, Texts, Texts) -> c_int;
type Compile = unsafe extern "C" fn(Program, c_int, Texts) -> c_int;
type Measure = unsafe extern "C" fn(Program, *mut usize) -> c_int;
type Read = unsafe extern "C" fn(Program, *mut u8) -> c_int;
type Destroy = unsafe extern "C" fn(*mut Program) -> c_int;
type Version = unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int;

/// A run-time compiler that has been loaded.
#[derive(Debug)]
pub(crate) struct Compiler {
    library: Library,
    /// What its functions' names begin with: "nvrtc" or "hiprtc".
    prefix: &'static str,
    /// Major and minor.
    pub version: (i32, i32),
}

impl Compiler {
    /// Loads the library `file`, if it is there and is such a compiler.
    pub fn open(file: &str, prefix: &'static str) -> Option<Self> {
        let _standard = farput_os::descriptor::hold_standard();
        // SAFETY: loading a vendor's compiler runs only its own initialisers, and this is the
        // function's type.
        unsafe {
            let library = Library::new(file).ok()?;
            let (mut compiler, mut major, mut minor) =
                (Self { library, prefix, version: (0, 0) }, 0, 0);
            compiler.function::<Version>("Version").ok()?(&mut major, &mut minor);
            compiler.version = (major, minor);
            Some(compiler)
        }
    }

    /// The function whose name ends with `name`.
    ///
    /// # Safety
    ///
    /// `T` is its type, and it is not called after `self` is dropped.
    pub unsafe fn function<T: Copy>(&self, name: &str) -> Result<T> {
        // SAFETY: the caller's promise is passed on.
        let symbol = unsafe { self.library.get::<T>(format!("{}{name}", self.prefix).as_bytes()) };
        let too_old =
            Error::Unsupported { what: "this run-time compiler", remedy: "install a newer one" };
        symbol.map(|symbol| *symbol).or(Err(too_old))
    }

    /// Compiles C++17 source, unless the cache has the result. `target` names the GPU, if the
    /// options do not. `output` is what to fetch, as in `nvrtcGetCUBIN`.
    pub fn compile(
        &self,
        source: &str,
        options: &[&str],
        target: &str,
        output: &str,
    ) -> Result<Vec<u8>, CompileError> {
        let compiler = format!("{} {:?} {target} {output}", self.prefix, self.version);
        let compile = || self.compile_now(source, options, output);
        match KernelCache::of_user() {
            Some(cache) => cache.get_or_compile(&compiler, source, options, compile),
            None => compile(),
        }
    }

    fn compile_now(
        &self,
        source: &str,
        options: &[&str],
        output: &str,
    ) -> Result<Vec<u8>, CompileError> {
        let is_nvrtc = self.prefix == "nvrtc";
        let (source, (names, texts)) = (c_string(source)?, offered_headers(is_nvrtc)?);
        let options = ["-std=c++17"].iter().chain(options).map(|option| c_string(option));
        let options = options.collect::<Result<Vec<_>>>()?;
        let [names, texts, options] = [&names, &texts, &options]
            .map(|list| list.iter().map(|text| text.as_ptr()).collect::<Vec<_>>());
        let (mut program, count) = (ptr::null_mut(), names.len() as c_int);
        let file = if is_nvrtc { c"kernel.cu" } else { c"kernel.hip" };
        // SAFETY: these are the functions' types, and the strings outlive the program.
        unsafe {
            let create = self.function::<Create>("CreateProgram")?;
            let compile = self.function::<Compile>("CompileProgram")?;
            let destroy = self.function::<Destroy>("DestroyProgram")?;
            let (source, file) = (source.as_ptr(), file.as_ptr());
            self.check(create(&mut program, source, file, count, texts.as_ptr(), names.as_ptr()))?;
            let image = match compile(program, options.len() as c_int, options.as_ptr()) {
                0 => self.output(program, output),
                _ => self.output(program, "ProgramLog").and_then(|log| {
                    let log = String::from_utf8_lossy(&log);
                    Err(CompileError::Rejected(log.trim_end_matches('\0').into()))
                }),
            };
            destroy(&mut program);
            image
        }
    }

    /// The program's code or log.
    ///
    /// # Safety
    ///
    /// The program is live.
    unsafe fn output(&self, program: Program, kind: &str) -> Result<Vec<u8>, CompileError> {
        let mut len = 0;
        // SAFETY: the buffer has the size that the compiler gave, and room for a NUL.
        unsafe {
            self.check(self.function::<Measure>(&format!("Get{kind}Size"))?(program, &mut len))?;
            let mut bytes = vec![0; len + 1];
            self.check(self.function::<Read>(&format!("Get{kind}"))?(program, bytes.as_mut_ptr()))?;
            bytes.truncate(len);
            Ok(bytes)
        }
    }

    fn check(&self, code: c_int) -> Result<(), CompileError> {
        let failed = || CompileError::Rejected(format!("{} failed with error {code}", self.prefix));
        if code == 0 { Ok(()) } else { Err(failed()) }
    }
}

/// The headers' names and texts. hipRTC writes them to files, and finds them as any compiler does.
/// NVRTC matches an include by the exact text between its quotes, so it needs `aliases`.
fn offered_headers(aliases: bool) -> Result<(Vec<CString>, Vec<CString>)> {
    let (mut names, mut texts) = (Vec::new(), Vec::new());
    for (path, text) in HEADERS {
        // Adds a named include guard, since `#pragma once` would treat the aliases as different
        // files.
        let guard = path.replace(['/', '.'], "_");
        let text = format!("#ifndef {guard}\n#define {guard}\n#line 1\n{text}\n#endif\n");
        for name in header_names(path).iter().filter(|name| aliases || name == path) {
            names.push(c_string(name)?);
            texts.push(c_string(&text)?);
        }
    }
    Ok((names, texts))
}
