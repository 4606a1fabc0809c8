//! Compiles OpenSHMEM's typed functions, which are C's.

fn main() {
    println!("cargo::rerun-if-changed=src/shmem/c");
    println!("cargo::rerun-if-changed=include");
    let files = ["atomic", "collective", "combine", "plain", "rma", "start", "streams", "wait"];
    cc::Build::new()
        .files(files.map(|name| format!("src/shmem/c/{name}.c")))
        .include("include")
        .std("gnu11")
        .compile("farput_shmem");
}
