//! The example's kernels. For the host's target they are plain functions, which CPU threads run.
#![cfg_attr(target_arch = "nvptx64", no_std, feature(abi_ptx, stdarch_nvptx))]

use core::ptr::NonNull;
use core::time::Duration;

use farput_kernel::{Compare, Context, Result, SignalOp, Symmetric};

#[cfg(target_arch = "nvptx64")]
#[panic_handler]
fn panic(_: &core::panic::PanicInfo<'_>) -> ! {
    // SAFETY: a trap only ends the kernel with an error.
    unsafe { core::arch::nvptx::trap() }
}

/// Exports a function as a kernel. The host's `Device::quiet` reports the error that it returns.
macro_rules! kernel {
    ($name:literal = $function:ident) => {
        #[cfg(target_arch = "nvptx64")]
        kernel!("ptx-kernel", $name, $function);
        #[cfg(not(target_arch = "nvptx64"))]
        kernel!("C", $name, $function);
    };
    ($abi:literal, $name:literal, $function:ident) => {
        const _: () = {
            #[unsafe(export_name = $name)]
            extern $abi fn kernel(pe: Context, words: Symmetric<u64>, halves: Symmetric<i32>, sum: Symmetric<f32>) {
                let _ = $function(&pe, words, halves, sum);
            }
        };
    };
}

kernel!("exchange" = exchange);
kernel!("ping" = ping);

/// Each PE works on the next one's memory, with every kind of call. The host checks what is left.
fn exchange(
    pe: &Context,
    words: Symmetric<u64>,
    halves: Symmetric<i32>,
    sum: Symmetric<f32>,
) -> Result<()> {
    let (me, next) = (pe.pe(), (pe.pe() + 1) % pe.size());

    // A message with a signal, and one with a fence and a flag.
    pe.put_signal(words.at(1), &[10, 20 + me as u64], words, SignalOp::Set, 1, next)?;
    pe.put(words.at(3), &[30], next)?;
    pe.fence()?;
    pe.p(halves, -1, next)?;
    pe.wait_until(words, Compare::Eq, 1)?;
    let flag = pe.wait_until(halves, Compare::Lt, 0)?;
    let mut message = [0; 3];
    pe.get(&mut message, words.at(1), me)?;
    pe.signal(words.at(4), SignalOp::Add, message.iter().sum(), next)?;

    // Each of these atomics takes the result of the one before.
    let old = pe.fetch_add(halves.at(1), 5 * flag, next)?;
    let old = pe.compare_swap(halves.at(1), old - 5, 0b1100, next)?;
    let old = pe.fetch_xor(halves.at(1), -old, next)?;
    let old = pe.fetch_or(halves.at(1), 4 * old, next)?;
    let old = pe.fetch_and(halves.at(1), 0b11_0000 + old - 1, next)?;
    let old = pe.swap(halves.at(1), 1000 + old, next)?;
    pe.set(halves.at(2), old + pe.fetch(halves.at(1), next)?, next)?;
    pe.add(sum, 0.5, 0)?;
    pe.barrier()?;

    let own = |index| {
        NonNull::new(words.at(index).as_ptr()).map(|word| NonNull::slice_from_raw_parts(word, 1))
    };
    if let (Some(from), Some(into)) = (own(1), own(6)) {
        // SAFETY: both are this PE's symmetric memory, which nothing else uses until the quiet.
        unsafe { pe.put_nbi(words.at(5), from, next).and(pe.get_nbi(into, words.at(3), next)) }?;
    }
    pe.quiet()?;
    pe.p(words.at(7), pe.g(words.at(1), next)? + 1, me)?;
    pe.within(Duration::from_secs(100)).barrier()
}

/// A thousand round trips to the next PE.
fn ping(pe: &Context, words: Symmetric<u64>, _: Symmetric<i32>, _: Symmetric<f32>) -> Result<()> {
    let next = (pe.pe() + 1) % pe.size();
    (1..=1000).try_for_each(|number| pe.p(words, number, next).and_then(|()| pe.quiet()))
}
