//! Makes the program pass for `libmlx5.so.1`, so that farput loads the stand-in for rdma-core in it.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if std::env::var_os("CARGO_FEATURE_IBVERBS").is_some() {
        println!("cargo::rustc-link-arg=-Wl,-soname,libmlx5.so.1,--export-dynamic-symbol=mlx5dv_*");
    }
}
