//! The ways to run the kernels.

use std::sync::Arc;

use farput::gpu::cuda::{Cuda, Program};
use farput::gpu::{Buffer, Cpu, Platform};
use farput::{Device, Heap, HeapKind, Job};
use libloading::Library;

use crate::Outcome;

/// The kernels' files. The lines of each are numbered from 10,000 times its index.
const FILES: [(&str, &str); 3] = [
    ("kernels.cu", include_str!("../kernels.cu")),
    ("calls.cuh", include_str!("../calls.cuh")),
    ("teams.cuh", include_str!("../teams.cuh")),
];

pub fn source() -> String {
    FILES.map(|(_, text)| text).concat() + include_str!("../mlx5.cuh")
}

/// A kernel's two parameters.
pub type Handle = [u64; 32];
pub type Arguments = [u64; 8];

#[repr(C)]
struct ByValue<T>(T);

pub enum Form {
    /// The kernels as a shared library, run on CPU threads.
    Cpu(Library),
    Gpu(Arc<Cuda>, Program),
}

impl Form {
    pub fn is_gpu(&self) -> bool {
        matches!(self, Self::Gpu(..))
    }

    pub fn platform(&self, job: &Job) -> Outcome<Arc<dyn Platform>> {
        Ok(if self.is_gpu() { job.gpu()? } else { Arc::new(Cpu) })
    }

    /// The grid that `blocks` of `threads` become: CPU blocks have one thread.
    pub fn grid(&self, blocks: u32, threads: u32) -> (u32, u32) {
        if self.is_gpu() { (blocks, threads) } else { (blocks.min(3), 1) }
    }

    /// Runs a kernel to its end.
    ///
    /// # Safety
    ///
    /// The arguments are those that the kernel expects.
    pub unsafe fn run(
        &self,
        name: &str,
        grid: (u32, u32),
        handle: Handle,
        arguments: Arguments,
    ) -> Outcome {
        match self {
            Self::Gpu(cuda, program) => {
                let (stream, parameters) =
                    (cuda.stream()?, [&handle[..], &arguments].map(bytemuck::cast_slice));
                // SAFETY: the caller vouches for the arguments, and the kernel ends within this call.
                unsafe { stream.launch(program, name, grid, &parameters) }?;
                stream.synchronize()?;
            }
            // SAFETY: these are the functions' types, and the caller vouches for the arguments.
            Self::Cpu(library) => unsafe {
                let enter = *library.get::<extern "C" fn(u64, u64)>(b"enter_block")?;
                let kernel = *library
                    .get::<extern "C" fn(ByValue<Handle>, ByValue<Arguments>)>(name.as_bytes())?;
                std::thread::scope(|scope| {
                    for block in 0..grid.0 {
                        scope.spawn(move || {
                            enter(block.into(), grid.0.into());
                            kernel(ByValue(handle), ByValue(arguments));
                        });
                    }
                });
            },
        }
        Ok(())
    }
}

/// What one PE needs to run kernels.
pub struct Rig<'a> {
    pub job: &'a Job,
    pub form: &'a Form,
    pub platform: Arc<dyn Platform>,
    pub device: Device<'a>,
    /// Where cases put the arrays that kernels aim at.
    pub heap: Heap<'a>,
    pub failed_line: Buffer<u64>,
}

impl<'a> Rig<'a> {
    pub fn new(job: &'a Job, form: &'a Form) -> Outcome<Self> {
        let platform = form.platform(job)?;
        let on_host = job.context().world().heap().region.host.is_some();
        Ok(Self {
            job,
            form,
            device: job.device_on(&platform)?,
            heap: job.heap(if on_host { HeapKind::Host } else { HeapKind::Device })?,
            failed_line: Buffer::zeroed(&platform, 1)?,
            platform,
        })
    }

    pub fn arguments(&self, words: &[u64]) -> Arguments {
        let mut arguments = [self.failed_line.address(); 8];
        arguments[1..=words.len()].copy_from_slice(words);
        arguments
    }

    /// Runs a kernel on this PE, and fails if one of its checks did.
    ///
    /// # Safety
    ///
    /// The words are those that the kernel expects.
    pub unsafe fn run_alone(&self, name: &str, grid: (u32, u32), words: &[u64]) -> Outcome {
        // SAFETY: the caller's promise is passed on.
        unsafe {
            self.form.run(name, grid, self.device.handle().to_words(), self.arguments(words))
        }?;
        self.verdict()
    }

    pub fn verdict(&self) -> Outcome {
        match self.failed_line.to_vec()?[0] as usize {
            0 => Ok(()),
            line => {
                let ((file, text), line) = (FILES[line / 10_000], line % 10_000);
                let text = text.lines().nth(line - 1).unwrap_or("").trim();
                Err(format!("{file}:{line}: {text} ({:?})", self.device.check()).into())
            }
        }
    }

    /// What the host says has gone wrong, or nothing.
    pub fn error_text(&self) -> String {
        self.device.check().err().map(|error| error.to_string()).unwrap_or_default()
    }

    /// Loads a kernel, and waits until every PE has.
    pub fn prepare(&self, name: &str) -> Outcome {
        if let Form::Gpu(_, program) = self.form {
            program.prepare(name)?;
        }
        Ok(self.job.context().barrier_all()?)
    }

    /// Runs a kernel on all PEs at once, and completes what they sent.
    ///
    /// # Safety
    ///
    /// The words are those that the kernel expects.
    pub unsafe fn run(&self, name: &str, grid: (u32, u32), words: &[u64]) -> Outcome {
        self.prepare(name)?;
        // SAFETY: the caller's promise is passed on.
        unsafe { self.run_alone(name, grid, words) }?;
        self.device.quiet()?;
        Ok(self.job.context().barrier_all()?)
    }
}
