//! Runs the kernels on CPU threads, as the system's C++ compiler builds them.

use std::process::Command;
use std::sync::Arc;
use std::{fs, ptr, thread};

use anyhow::{Context as _, Result, ensure};
use farput::gpu::{Cpu, HEADERS, Platform};
use libloading::Library;

use crate::problem::MAX_PES;
use crate::stream::{Arguments, Machine, SOURCES, Stream, Work};

pub struct CpuThreads {
    kernels: Library,
    why: String,
}

impl CpuThreads {
    /// `why` says why there is no GPU.
    pub fn new(why: String) -> Result<Self> {
        let folder = tempfile::tempdir()?;
        for (name, text) in HEADERS.iter().chain(&SOURCES) {
            let file = folder.path().join(name);
            fs::create_dir_all(file.parent().context("it is in the folder")?)?;
            fs::write(file, text)?;
        }
        let options = "-std=c++17 -O1 -I. -shared -fPIC cpu.cpp -o kernels.so";
        let built = Command::new("c++").args(options.split(' ')).current_dir(&folder).status();
        let built = built.with_context(|| format!("{why}, and c++ does not start"))?;
        ensure!(built.success(), "c++ did not build the kernels");
        // SAFETY: the library has no initialisers of its own.
        Ok(Self { kernels: unsafe { Library::new(folder.path().join("kernels.so")) }?, why })
    }
}

impl Machine for CpuThreads {
    fn name(&self) -> String {
        format!("CPU threads ({})", self.why)
    }

    fn platform(&self) -> Arc<dyn Platform> {
        Arc::new(Cpu)
    }

    fn resident_blocks(&self) -> u32 {
        2 * MAX_PES as u32
    }

    fn stream(&self, _: usize, _: usize) -> Result<Box<dyn Stream + '_>> {
        Ok(Box::new(self))
    }
}

#[repr(C)]
struct ByValue<const N: usize>([u64; N]);

/// Each call is complete when it returns, so there is nothing to order or await.
impl Stream for &CpuThreads {
    unsafe fn launch(&self, kernel: &str, grid: (u32, u32), arguments: Arguments) -> Result<()> {
        type Kernel = extern "C" fn(ByValue<32>, ByValue<9>, ByValue<2>);
        // SAFETY: these are the functions' types, but for a last parameter, which C's calling
        // convention lets a function leave out. The caller vouches for the arguments.
        let (enter, kernel) = unsafe {
            let enter = *self.kernels.get::<extern "C" fn(u32, u32)>(b"enter_block")?;
            (enter, *self.kernels.get::<Kernel>(kernel.as_bytes())?)
        };
        let blocks = grid.0.min(self.resident_blocks());
        thread::scope(|scope| {
            for block in 0..blocks {
                scope.spawn(move || {
                    enter(block, blocks);
                    kernel(ByValue(arguments.0), ByValue(arguments.1), ByValue(arguments.2));
                });
            }
        });
        Ok(())
    }

    unsafe fn copy(&self, to: u64, from: u64, bytes: u64) -> Result<()> {
        // SAFETY: the caller vouches for the ranges, and this platform's addresses are the host's.
        unsafe { ptr::copy(from as *const u8, to as *mut u8, bytes as usize) };
        Ok(())
    }

    fn record(&self, _: usize) -> Result<()> {
        Ok(())
    }

    fn follow(&self, _: usize) -> Result<()> {
        Ok(())
    }

    fn capture<'a>(&'a self, work: Work<'a>) -> Result<Work<'a>> {
        Ok(work)
    }

    fn synchronize(&self, _: bool) -> Result<()> {
        Ok(())
    }
}
