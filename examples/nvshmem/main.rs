//! An ordinary NVSHMEM kernel, a ring exchange, on farput. docs/nvshmem.md says how to build it.
//!
//! `nvshmem CUBIN` starts four PEs as threads. Under a launcher, each process is one.

use farput::gpu::{Buffer, Grid};
use farput::nvshmem::Options;
use farput::{Builder, Job};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const LEN: usize = 1 << 16;

fn number(pe: usize, index: usize) -> i32 {
    ((pe + 1) * (index % 1000)) as i32
}

fn exchange(job: &Job, image: &[u8]) -> Result<()> {
    let pe = job.context();
    // SAFETY: the image is nvcc's output.
    let program = unsafe { job.cuda()?.load(image) }?;
    program.prepare("ring_sum")?;
    let nvshmem = job.nvshmem(program, Options::default())?; // nvshmem_init

    let blocks = pe.alloc::<i32>(pe.size() * LEN)?; // nvshmem_malloc
    let arrived = pe.alloc_zeroed::<u64>(1)?; // nvshmem_calloc
    let sums = Buffer::<i32>::zeroed(&job.gpu()?, LEN)?;
    pe.put(&blocks, &Vec::from_iter((0..LEN).map(|index| number(pe.pe(), index))), pe.pe())?;
    pe.barrier_all()?;

    let arguments =
        [nvshmem.address(&blocks)?, nvshmem.address(&arrived)?, sums.address(), LEN as u64]
            .map(u64::to_ne_bytes);
    // SAFETY: these are the kernel's parameters, with arrays as long as it expects.
    unsafe {
        nvshmem.launch("ring_sum", Grid::new(1, 256), &arguments.each_ref().map(|a| &a[..]))
    }?;
    nvshmem.synchronize()?;

    let expected = |index: usize| (0..pe.size()).map(|pe| number(pe, index)).sum::<i32>();
    if !sums.to_vec()?.into_iter().eq((0..LEN).map(expected)) {
        return Err(format!("PE {} has a wrong sum", pe.pe()).into());
    }
    let version = nvshmem.version();
    nvshmem.detach()?; // nvshmem_finalize
    if pe.pe() == 0 {
        let (pes, gpu) = (pe.size(), job.cuda()?.name()?);
        println!(
            "{pes} PEs summed {LEN} numbers with NVSHMEM {version}, by kernels on {gpu}: verified"
        );
    }
    Ok(())
}

fn main() -> Result<()> {
    let image = std::fs::read(std::env::args_os().nth(1).ok_or("usage: nvshmem CUBIN")?)?;
    let builder = Builder::new().heap_size(64 << 20).timeout(std::time::Duration::from_secs(30));
    let job = builder.start()?;
    if let Err(error) = job.cuda() {
        println!("skipped: {error}");
    } else if job.context().size() == 1 {
        builder.spawn(4, |job| exchange(job, &image))?;
    } else {
        exchange(&job, &image)?;
    }
    Ok(job.finish()?)
}
