//! The two libraries that run direct.cu's kernels.

use std::io::{BufRead, BufReader, Read, Write};
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::Arc;

use anyhow::{Context as _, Result, bail, ensure};
use cudarc::driver::{
    CudaModule, CudaSlice, CudaStream, DeviceRepr, LaunchConfig, PushKernelArg, result,
};
use farput::Device;
use farput::gpu::Handle;

/// The length of the symmetric array, which is 256 MiB.
pub const WORDS: u64 = 1 << 25;

pub const ONE_THREAD: Launch =
    Launch { kernel: "", grid: (1, 1), first: 0, count: 1, repeats: 1, pe: 1 };

/// A kernel, its blocks and threads, and the arguments that direct.cu describes.
#[derive(Clone, Copy)]
pub struct Launch {
    pub kernel: &'static str,
    pub grid: (u32, u32),
    pub first: u64,
    pub count: u64,
    pub repeats: u64,
    pub pe: i32,
}

pub struct Reading {
    pub nanoseconds: f64,
    pub registers: f64,
}

impl Reading {
    /// Decodes the words of a kernel's `Report`, which are followed by its count of registers.
    fn new(launch: Launch, words: &[u64]) -> Result<Self> {
        let &[wrong, inverted_start, end, registers] = words else { bail!("a report is cut off") };
        ensure!(wrong == 0, "the kernel {} saw a wrong value", launch.kernel);
        let nanoseconds = end.saturating_sub(!inverted_start) as f64;
        Ok(Self { nanoseconds, registers: registers as f64 })
    }
}

pub trait Side {
    /// Runs a kernel on PE 0, to its end.
    fn run(&mut self, launch: Launch) -> Result<Reading>;
}

pub struct Farput<'a> {
    pub device: Device<'a>,
    pub module: Arc<CudaModule>,
    pub stream: Arc<CudaStream>,
    /// The address of the symmetric `words`, which `source` follows.
    pub words: u64,
}

#[repr(transparent)]
struct Library(Handle);

// SAFETY: a handle is plain words, laid out as the kernels' first parameter.
unsafe impl DeviceRepr for Library {}

impl Farput<'_> {
    fn source(&self) -> u64 {
        self.words + 8 * WORDS
    }

    /// Queues a kernel, and returns its count of registers.
    pub fn queue(&self, launch: Launch, report: &mut CudaSlice<u64>) -> Result<u64> {
        let Launch { kernel, grid: (blocks, threads), first, count, repeats, pe } = launch;
        let (kernel, library) = (self.module.load_function(kernel)?, Library(self.device.handle()));
        let (words, mut call) = (
            [self.words, self.source(), first, count, repeats],
            self.stream.launch_builder(&kernel),
        );
        call.arg(&library).arg(report);
        words.iter().fold(&mut call, |call, word| call.arg(word)).arg(&pe);
        let (grid_dim, block_dim) = ((blocks, 1, 1), (threads, 1, 1));
        if blocks > 0 {
            // SAFETY: all kernels take these arguments and stay within `WORDS`, and `read` awaits them.
            unsafe { call.launch(LaunchConfig { grid_dim, block_dim, shared_mem_bytes: 0 }) }?;
        }
        Ok(kernel.num_regs()? as u64)
    }

    pub fn read(&self, launch: Launch, report: &CudaSlice<u64>, registers: u64) -> Result<Reading> {
        let words = self.stream.clone_dtoh(report)?;
        self.stream.synchronize()?;
        self.device.check()?;
        Reading::new(launch, &[&words[..], &[registers]].concat())
    }
}

impl Side for Farput<'_> {
    fn run(&mut self, launch: Launch) -> Result<Reading> {
        let mut report = self.stream.alloc_zeros(3)?;
        let registers = self.queue(launch, &mut report)?;
        self.read(launch, &report, registers)
    }
}

/// Like `Farput`, but the driver's copy within PE 0's heap takes the place of the block's put.
pub struct DriverCopy<'a, 'job>(pub &'a mut Farput<'job>);

impl Side for DriverCopy<'_, '_> {
    fn run(&mut self, launch: Launch) -> Result<Reading> {
        if launch.kernel != "block_put" {
            return self.0.run(launch);
        }
        let (farput, stamp) = (&self.0, Launch { kernel: "stamp", grid: (1, 1), ..launch });
        let (mut report, stream) = (farput.stream.alloc_zeros(3)?, farput.stream.cu_stream());
        // The host queues the copies while this runs, so that its own speed does not count.
        farput.queue(Launch { kernel: "hold", ..stamp }, &mut report)?;
        farput.queue(stamp, &mut report)?;
        for _ in 0..launch.repeats {
            let bytes = 8 * launch.count as usize;
            // SAFETY: both hold `WORDS` words, and `read` awaits the copy.
            unsafe { result::memcpy_dtod_async(farput.words, farput.source(), bytes, stream) }?;
        }
        farput.queue(stamp, &mut report)?;
        farput.read(launch, &report, 0)
    }
}

/// A running nvshmem_peer.cpp.
pub struct Nvshmem {
    child: Child,
    answers: BufReader<ChildStdout>,
    /// The library's name, with its version.
    pub name: String,
}

impl Nvshmem {
    pub fn start(program: &Path) -> Result<Self> {
        let mut child = Command::new(program)
            .arg(WORDS.to_string())
            .env("NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME", "lo")
            .env("NVSHMEM_REMOTE_TRANSPORT", "none")
            .env("NVSHMEM_DISABLE_NCCL", "1")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .with_context(|| format!("{}, which scripts/gpu-bundle builds", program.display()))?;
        let answers = BufReader::new(child.stdout.take().context("it is piped")?);
        let mut peer = Self { child, answers, name: String::new() };
        peer.name = peer.answer()?;
        Ok(peer)
    }

    /// Reads its next line. If it has ended, the error holds what it printed.
    fn answer(&mut self) -> Result<String> {
        let mut line = String::new();
        if self.answers.read_line(&mut line)? == 0 {
            self.child.stderr.take().context("it has ended")?.read_to_string(&mut line)?;
            bail!("{} ({})", line.trim(), self.child.wait()?);
        }
        Ok(line.trim().into())
    }
}

impl Side for Nvshmem {
    fn run(&mut self, launch: Launch) -> Result<Reading> {
        let Launch { kernel, grid: (blocks, threads), first, count, repeats, pe } = launch;
        let requests = self.child.stdin.as_mut().context("it is piped")?;
        writeln!(requests, "{kernel} {blocks} {threads} {first} {count} {repeats} {pe}")?;
        let words: Result<Vec<u64>, _> = self.answer()?.split(' ').map(str::parse).collect();
        Reading::new(launch, &words?).context("on NVSHMEM")
    }
}

impl Drop for Nvshmem {
    fn drop(&mut self) {
        // `wait` closes the process's input, which makes it exit.
        let _ = self.child.wait();
    }
}
