//! Exports the stand-in for rdma-core, so that farput finds it in place of the real libraries.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if std::env::var_os("CARGO_FEATURE_IBVERBS").is_some() {
        println!("cargo::rustc-link-arg=-Wl,--export-dynamic-symbol=ibv_*");
        // The calls of libmlx5 are looked up in the library of that name, so the program takes it.
        println!("cargo::rustc-link-arg=-Wl,-soname,libmlx5.so.1,--export-dynamic-symbol=mlx5dv_*");
    }
}
