//! The kernels, compiled for this PE's GPU or for CPU threads.

use std::ffi::CString;
use std::process::Command;

use anyhow::{Context as _, Result, ensure};
use farput::Job;
use farput::gpu::{HEADERS, Handle};
use libloading::Library;

const SOURCE: &str = include_str!("cases.cu");

/// As `Arguments` in cases.cu, but for the last word, which is a CPU thread's block.
pub type Arguments = [u64; 6];

/// Makes an array a C structure that is passed by value.
#[repr(C)]
struct ByValue<T>(T);

pub enum Program {
    Cpu(Library),
    #[cfg(feature = "cuda")]
    Cuda(farput::gpu::cuda::Program),
    #[cfg(feature = "hip")]
    Hip(farput::gpu::hip::Module),
}

impl Program {
    /// Compiles for CPU threads, or for the GPU that [`Job::gpu`] gives.
    #[cfg_attr(not(any(feature = "cuda", feature = "hip")), expect(unused_variables))]
    pub fn compile(job: &Job, on_cpu: bool, options: &[&str]) -> Result<Self> {
        // A PE uses an AMD GPU only if it has no NVIDIA one.
        #[cfg(feature = "cuda")]
        if !on_cpu && let Ok(cuda) = job.cuda() {
            return Ok(Self::Cuda(cuda.compile(SOURCE, options)?));
        }
        #[cfg(feature = "hip")]
        if !on_cpu {
            return Ok(Self::Hip(job.hip()?.compile(SOURCE, options)?));
        }
        ensure!(on_cpu, "this PE has no GPU");
        compile_for_cpu(options).map(Self::Cpu)
    }

    /// Blocks, and threads in each. The grid is small enough to be resident all at once on any GPU,
    /// even one that several PEs share.
    pub fn grid(&self) -> (u32, u32) {
        if matches!(self, Self::Cpu(_)) { (2, 1) } else { (8, 64) }
    }

    /// Runs a kernel to its end.
    ///
    /// # Safety
    ///
    /// The arguments name the memory that the kernel expects.
    pub unsafe fn run(&self, name: &str, handle: Handle, arguments: Arguments) -> Result<()> {
        let (name, handle) = (CString::new(name)?, handle.to_words());
        let with_block = |block: u64| -> [u64; 7] {
            std::array::from_fn(|nth| arguments.get(nth).copied().unwrap_or(block))
        };
        #[cfg(any(feature = "cuda", feature = "hip"))]
        let for_gpu = || [&handle[..], &with_block(0)].concat();
        // SAFETY: these are the kernels' parameters, and the caller vouches for their memory.
        unsafe {
            match self {
                Self::Cpu(library) => {
                    type Kernel = extern "C" fn(ByValue<[u64; 32]>, ByValue<[u64; 7]>);
                    let kernel = *library.get::<Kernel>(name.as_bytes())?;
                    std::thread::scope(|scope| {
                        for arguments in (0..self.grid().0.into()).map(with_block) {
                            scope.spawn(move || kernel(ByValue(handle), ByValue(arguments)));
                        }
                    });
                }
                #[cfg(feature = "cuda")]
                Self::Cuda(program) => program.run(&name, self.grid(), &for_gpu())?,
                #[cfg(feature = "hip")]
                Self::Hip(module) => module.run(&name, self.grid(), &for_gpu())?,
            }
        }
        Ok(())
    }
}

fn compile_for_cpu(options: &[&str]) -> Result<Library> {
    let folder = tempfile::tempdir().context("cannot make a temporary folder")?;
    for (name, text) in HEADERS.iter().chain(&[("cases.cpp", SOURCE)]) {
        let path = folder.path().join(name);
        std::fs::create_dir_all(path.parent().expect("it is in the folder"))?;
        std::fs::write(path, text)?;
    }
    // By custom, CXX may hold a launcher or options beside the compiler's name.
    let compiler = std::env::var("CXX").unwrap_or_default();
    let mut words = compiler.split_whitespace();
    let name = words.next().unwrap_or("c++");
    let (source, library) = (folder.path().join("cases.cpp"), folder.path().join("cases.so"));
    let mut command = Command::new(name);
    command.args(words).args(["-std=c++17", "-shared", "-fPIC"]).args(options);
    let output = command.arg("-I").arg(folder.path()).arg("-o").arg(&library).arg(source).output();
    let output =
        output.with_context(|| format!("cannot run {name}: name a C++ compiler in CXX"))?;
    ensure!(output.status.success(), "{name} failed: {}", String::from_utf8_lossy(&output.stderr));
    // SAFETY: the library is cases.cu, which does nothing as it loads.
    Ok(unsafe { Library::new(library) }?)
}
