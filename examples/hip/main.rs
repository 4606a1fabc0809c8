//! Kernels on AMD GPUs pass a row of numbers round the PEs. Not run on hardware.
//!
//! ```text
//! hipcc --genco --offload-arch=gfx90a -std=c++17 -Igpu/include examples/hip/pass.hip -o pass.hsaco
//! cargo build --release --features hip --example hip
//! farput run -n 2 target/release/examples/hip pass.hsaco
//! ```

use std::process::ExitCode;

const COUNT: usize = 1000;
const STEPS: usize = 50;

fn run() -> Result<(), Box<dyn std::error::Error>> {
    let path = std::env::args_os().nth(1).ok_or("usage: hip CODE_OBJECT, built from pass.hip")?;
    let image = std::fs::read(&path).map_err(|why| format!("{}: {why}", path.display()))?;
    let job = farput::Job::start()?;
    let (pe, gpu) = (job.context(), job.hip()?);
    let device = job.device_on(&(gpu.clone() as _))?;
    // SAFETY: the file is hipcc's output, as the usage asks.
    let module = unsafe { gpu.load(&image) }?;

    let (rows, arrived) = (pe.alloc::<u64>((STEPS + 1) * COUNT)?, pe.alloc_zeroed::<u64>(1)?);
    let first_row = |pe: usize| (0..COUNT).map(move |i| (pe * COUNT + i) as u64);
    pe.write(&rows, &Vec::from_iter(first_row(pe.pe())))?;
    let mut arguments = device.handle().to_words().to_vec();
    arguments.extend([device.address(&rows)?, device.address(&arrived)?]);
    arguments.extend([COUNT as u64, STEPS as u64]);
    pe.barrier_all()?;
    // SAFETY: the arguments are the kernel's.
    unsafe { module.run(c"pass", (1, 256), &arguments) }?;
    device.quiet()?;

    let mut last = vec![0; COUNT];
    pe.read(&mut last, rows.slice(STEPS * COUNT..)?)?;
    let origin = (pe.pe() + pe.size() - STEPS % pe.size()) % pe.size();
    if !last.into_iter().eq(first_row(origin).map(|number| number + STEPS as u64)) {
        return Err(format!("PE {} ended with a wrong row", pe.pe()).into());
    }
    println!("PE {} verified, by a kernel on {}", pe.pe(), gpu.name()?);
    Ok(pe.barrier_all()?)
}

fn main() -> ExitCode {
    run()
        .inspect_err(|error| eprintln!("{error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
