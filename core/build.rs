//! Refuses a target that lacks 64-bit atomics. A `compile_error!` would come with an error for every
//! use of them.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    let widths = std::env::var("CARGO_CFG_TARGET_HAS_ATOMIC").unwrap_or_default();
    if !widths.split(',').any(|width| width == "64") {
        println!(
            "cargo::error=farput-core needs a target with 64-bit atomics, and this one has none"
        );
    }
}
