//! Linking PTX from another language to the device header's C functions, with nvJitLink.

use std::ffi::{c_char, c_int, c_void};
use std::ptr;
use std::sync::{Arc, OnceLock};

use libloading::Library;

use super::wheels::open_from_either;
use super::{Cuda, Program, nvrtc, sys};
use crate::CompileError;
use crate::driver::c_string;

/// nvJitLink's numbers for its kinds of input.
const INPUT_CUBIN: c_int = 1;
const INPUT_PTX: c_int = 2;

type Linker = *mut c_void;
type Create = unsafe extern "C" fn(*mut Linker, u32, *const *const c_char) -> c_int;
type Add = unsafe extern "C" fn(Linker, c_int, *const u8, usize, *const c_char) -> c_int;
type Complete = unsafe extern "C" fn(Linker) -> c_int;
type Measure = unsafe extern "C" fn(Linker, *mut usize) -> c_int;
type Read = unsafe extern "C" fn(Linker, *mut u8) -> c_int;
type Destroy = unsafe extern "C" fn(*mut Linker) -> c_int;

impl Cuda {
    /// Links PTX that calls the functions of `farput/c_linkage.hpp`, as a kernel written with the
    /// crate `farput-kernel` does, and loads it. `options` are the device's compiler options.
    ///
    /// It needs NVRTC and nvJitLink.
    pub fn link(self: &Arc<Self>, ptx: &str, options: &[&str]) -> Result<Program, CompileError> {
        let (capability, driver_major) = self.with(|driver| driver.target())?;
        // SAFETY: the vendor's linker made the image.
        unsafe { self.load_compiled(&link(capability, driver_major, ptx, options)?) }
    }

    /// Like `link`, but returns machine code for a compute capability such as 90. It needs no GPU.
    pub fn link_for(capability: u32, ptx: &str, options: &[&str]) -> Result<Vec<u8>, CompileError> {
        link(capability, i32::MAX, ptx, options)
    }
}

fn link(
    capability: u32,
    driver_major: i32,
    ptx: &str,
    options: &[&str],
) -> Result<Vec<u8>, CompileError> {
    let source = "#include <farput/c_linkage.hpp>\n";
    let (functions, major) = nvrtc::compile_relocatable(capability, driver_major, source, options)?;
    let (library, target, ptx) =
        (open(major)?, c_string(&format!("-arch=sm_{capability}"))?, c_string(ptx)?);
    let mut linker = ptr::null_mut();
    // SAFETY: these are the functions' types, the inputs are whole, and the linker is used only
    // between its creation and its end.
    unsafe {
        let (add, complete) =
            (function::<Add>(library, "AddData")?, function::<Complete>(library, "Complete")?);
        let destroy = function::<Destroy>(library, "Destroy")?;
        if function::<Create>(library, "Create")?(&mut linker, 1, &target.as_ptr()) != 0 {
            return Err(CompileError::Rejected(format!(
                "nvJitLink cannot link for sm_{capability}"
            )));
        }
        let inputs = [
            (INPUT_PTX, ptx.as_bytes_with_nul(), c"kernel.ptx"),
            (INPUT_CUBIN, &functions[..], c"farput"),
        ];
        let are_added = inputs.iter().all(|(kind, bytes, name)| {
            add(linker, *kind, bytes.as_ptr(), bytes.len(), name.as_ptr()) == 0
        });
        let image = match are_added && complete(linker) == 0 {
            true => output(library, linker, "LinkedCubin"),
            false => output(library, linker, "ErrorLog").and_then(|log| {
                Err(CompileError::Rejected(
                    String::from_utf8_lossy(&log).trim_end_matches('\0').into(),
                ))
            }),
        };
        destroy(&mut linker);
        image
    }
}

/// The nvJitLink of the CUDA with this `major` version. It stays loaded, as NVRTC does.
fn open(major: i32) -> Result<&'static Library, CompileError> {
    static LOADED: [OnceLock<Option<Library>>; 32] = [const { OnceLock::new() }; 32];
    let file = format!("libnvJitLink.so.{major}");
    let library = LOADED
        .get(major as usize)
        .and_then(|it| it.get_or_init(|| open_from_either(&file, sys::open)).as_ref());
    library.ok_or_else(|| {
        CompileError::Rejected(format!(
            "{file} was not found: install a CUDA toolkit from 12.3 on, or add its folder to LD_LIBRARY_PATH"
        ))
    })
}

/// # Safety
///
/// `T` is the type of the function whose name ends with `name`.
unsafe fn function<T: Copy>(library: &'static Library, name: &str) -> Result<T, CompileError> {
    // SAFETY: the caller's promise is passed on, and the library is never unloaded.
    let symbol = unsafe { library.get::<T>(format!("nvJitLink{name}").as_bytes()) };
    symbol.map(|symbol| *symbol).map_err(|error| CompileError::Rejected(error.to_string()))
}

/// The linker's code or log.
///
/// # Safety
///
/// The linker is live.
unsafe fn output(
    library: &'static Library,
    linker: Linker,
    kind: &str,
) -> Result<Vec<u8>, CompileError> {
    let (mut len, mut bytes) = (0, Vec::new());
    // SAFETY: the buffer has the size that the linker gave, and room for a NUL.
    let is_read = unsafe {
        function::<Measure>(library, &format!("Get{kind}Size"))?(linker, &mut len) == 0 && {
            bytes.resize(len + 1, 0);
            function::<Read>(library, &format!("Get{kind}"))?(linker, bytes.as_mut_ptr()) == 0
        }
    };
    bytes.truncate(len);
    is_read
        .then_some(bytes)
        .ok_or_else(|| CompileError::Rejected(format!("nvJitLink gave no {kind}")))
}
