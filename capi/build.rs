//! Compiles OpenSHMEM's typed functions and NVSHMEM's, which are C's.

fn main() {
    println!("cargo::rerun-if-changed=src/shmem/c");
    println!("cargo::rerun-if-changed=src/nvshmem/calls.c");
    println!("cargo::rerun-if-changed=include");
    let files = ["atomic", "collective", "combine", "plain", "rma", "start", "streams", "wait"];
    let nvshmem = std::env::var_os("CARGO_FEATURE_NVSHMEM_COMPAT").map(|_| "src/nvshmem/calls.c");
    cc::Build::new()
        .files(nvshmem)
        .files(files.map(|name| format!("src/shmem/c/{name}.c")))
        .include("include")
        .std("gnu11")
        .compile("farput_shmem");
}
