//! Runs the kernels on CPU threads, as the system's C++ compiler builds them. A thread stands for a
//! block, and a launch returns when its kernel has ended.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_void};
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::{fs, io, thread};

use farput::gpu::{CompileError, Cpu, Grid, HEADERS, Kernels, Platform};
use farput::{Error, Loss, Result};
use farput_os::error::could_not;
use libloading::Library;

use crate::locked;

/// Whether `gpu` is the platform of CPU threads.
pub fn stands_in(gpu: &dyn Platform) -> bool {
    gpu.id() == Cpu.id()
}

#[derive(Clone, Debug)]
pub struct OnCpu(Arc<Library>);

/// Compiles `source`, unless this process has done so with these options.
pub fn compile(source: &str, options: &[&'static str]) -> Result<OnCpu> {
    static BUILT: Mutex<BTreeMap<Vec<&str>, OnCpu>> = Mutex::new(BTreeMap::new());
    let mut built = locked(&BUILT);
    if let Some(kernels) = built.get(options) {
        return Ok(kernels.clone());
    }
    let compile = || -> io::Result<_> {
        let folder = tempfile::tempdir()?;
        for (name, text) in HEADERS.iter().chain([&("kernels.cpp", source)]) {
            let file = folder.path().join(name);
            fs::create_dir_all(file.parent().expect("it is in the folder"))?;
            fs::write(file, text)?;
        }
        let usual =
            "-std=c++17 -O1 -fno-strict-aliasing -I. -shared -fPIC kernels.cpp -o kernels.so";
        let mut command = Command::new("c++");
        Ok((command.args(usual.split(' ')).args(options).current_dir(&folder).output()?, folder))
    };
    let (output, folder) = compile()
        .map_err(could_not("run c++, which builds kernels for CPU threads", Loss::Call))?;
    if !output.status.success() {
        return Err(CompileError::Rejected(String::from_utf8_lossy(&output.stderr).into()).into());
    }
    // SAFETY: the library has no initialisers of its own.
    let library = unsafe { Library::new(folder.path().join("kernels.so")) };
    let kernels = OnCpu(library.map_err(|error| CompileError::Rejected(error.to_string()))?.into());
    built.insert(options.into(), kernels.clone());
    Ok(kernels)
}

impl Kernels for OnCpu {
    fn load_now(&self, _: &CStr) -> Result<()> {
        Ok(())
    }

    unsafe fn enqueue(&self, _: *mut c_void, name: &CStr, grid: Grid, call: &[u64]) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.complete(name, grid, call) }
    }

    unsafe fn complete(&self, name: &CStr, grid: Grid, call: &[u64]) -> Result<()> {
        // SAFETY: this is the type of every kernel, and the caller vouches for the arguments.
        let kernel = unsafe { self.0.get::<extern "C" fn(*const u64, u32, u32)>(name.to_bytes()) };
        let kernel = *kernel.or(Err(Error::Invalid { rule: "there is no such kernel" }))?;
        let blocks = grid.blocks[0];
        thread::scope(|scope| {
            for block in 1..blocks {
                scope.spawn(move || kernel(call.as_ptr(), block, blocks));
            }
            kernel(call.as_ptr(), 0, blocks);
        });
        Ok(())
    }
}
