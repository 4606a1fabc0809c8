//! The kernels' source, and compiling it.

use std::ffi::CStr;
use std::sync::Arc;

use farput::gpu::{Kernels, Platform};
use farput::{Device, Result};

use crate::cpu;

pub const LOW_LATENCY_DISPATCH: &CStr = c"farput_ep_low_latency_dispatch";
pub const LOW_LATENCY_COMBINE: &CStr = c"farput_ep_low_latency_combine";
pub const LAYOUT: &CStr = c"farput_ep_layout";
pub const PLAN: &CStr = c"farput_ep_plan";
pub const DISPATCH: &CStr = c"farput_ep_dispatch";
pub const COMBINE: &CStr = c"farput_ep_combine";
pub const BARRIER: &CStr = c"farput_ep_barrier";
pub const MASKS: &CStr = c"farput_ep_masks";

/// Each file comes after those that it includes.
const FILES: [&str; 10] = [
    include_str!("../kernels/abi.hpp"),
    include_str!("../kernels/machine.hpp"),
    include_str!("../kernels/exchange.hpp"),
    include_str!("../kernels/rows.hpp"),
    include_str!("../kernels/low_latency.hpp"),
    include_str!("../kernels/low_latency_dispatch.hpp"),
    include_str!("../kernels/low_latency_combine.hpp"),
    include_str!("../kernels/plan.hpp"),
    include_str!("../kernels/normal.hpp"),
    include_str!("../kernels/kernels.cu"),
];

/// All files as one text, which a run-time compiler can build and cache.
fn source() -> String {
    let is_kept = |line: &&str| !line.starts_with("#include \"") && *line != "#pragma once";
    FILES
        .iter()
        .flat_map(|file| file.lines())
        .filter(is_kept)
        .flat_map(|line| [line, "\n"])
        .collect()
}

/// Compiles and loads them. Only with a `network` do they hold the code that uses a proxy.
pub fn load(gpu: &Arc<dyn Platform>, network: Option<&Device<'_>>) -> Result<Box<dyn Kernels>> {
    let with_network =
        |device: &Device<'_>| [&["-DFARPUT_EP_NETWORK"], device.compiler_options()].concat();
    let options = network.map(with_network).unwrap_or_default();
    if cpu::stands_in(&**gpu) {
        return Ok(Box::new(cpu::compile(&source(), &options)?));
    }
    let kernels = gpu.clone().kernels(&source(), &options)?;
    [LOW_LATENCY_DISPATCH, LOW_LATENCY_COMBINE, LAYOUT, PLAN, DISPATCH, COMBINE, BARRIER, MASKS]
        .into_iter()
        .try_for_each(|name| kernels.load_now(name))?;
    Ok(kernels)
}

#[test]
#[ignore = "it needs the wheel of NVRTC 13 in PYTHONPATH: scripts/checks/40-device runs it"]
fn nvrtc_compiles_the_kernels() {
    farput::gpu::cuda::search_python_packages(std::env::var_os("PYTHONPATH").map(Into::into));
    // The older GPU has no instruction for FP8.
    for (capability, options) in [(90, &["-DFARPUT_EP_NETWORK"][..]), (75, &[])] {
        let options = [options, &["--Ofast-compile=max"]].concat();
        let image = farput::gpu::cuda::Cuda::compile_for(capability, &source(), &options);
        assert!(!image.unwrap_or_else(|error| panic!("{error}")).is_empty());
    }
}
