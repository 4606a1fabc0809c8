//! Finds a missing fence without a cluster.
//!
//! `cargo run --example missing_fence` fails, and prints the seed that repeats the failure.
//! `cargo run --example missing_fence -- --fenced` passes with every seed.
//!
//! On shared memory the unfenced program would almost certainly work.

use std::error::Error;
use std::process::ExitCode;

use farput::{Compare, Context};
use farput_conformance::Simulator;

const SEEDS: u64 = 200;

/// Each PE sends a message to the next, and then raises a flag there.
fn pass_on(pe: Context<'_>, fenced: bool) -> Result<(), Box<dyn Error>> {
    let (inbox, flag) = (pe.alloc_zeroed::<u8>(5)?, pe.alloc_zeroed::<u32>(1)?);
    let next = (pe.pe() + 1) % pe.size();

    pe.put(&inbox, b"hello", next)?;
    if fenced {
        pe.fence()?;
    }
    pe.p(flag.at(0), 1, next)?;

    let mut message = [0; 5];
    pe.wait_until(flag.at(0), Compare::Eq, 1)?;
    pe.read(&mut message, &inbox)?;
    if &message != b"hello" {
        return Err(
            format!("the flag was up, but the inbox held \"{}\"", message.escape_ascii()).into()
        );
    }
    Ok(())
}

fn main() -> ExitCode {
    let fenced = std::env::args().any(|argument| argument == "--fenced");
    match Simulator::new(3).explore(0..SEEDS, |node| pass_on(node.context(), fenced)) {
        Ok(()) => {
            println!("all {SEEDS} seeds passed");
            ExitCode::SUCCESS
        }
        Err(failure) => {
            eprintln!("{failure}");
            ExitCode::FAILURE
        }
    }
}
