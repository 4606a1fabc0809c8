//! Compiles the transport's few lines of C against the MPI library.

fn main() {
    const SOURCE: &str = "src/transport/shim.c";
    println!("cargo::rerun-if-changed={SOURCE}");
    #[cfg(feature = "transport")]
    {
        let library = build_probe_mpi::probe().expect(
            "the feature ro-mpi needs an MPI library: install libopenmpi-dev or libmpich-dev, or set MPICC",
        );
        let mut build = cc::Build::new();
        if let Some(mpicc) = library.mpicc {
            build.compiler(mpicc);
        }
        // Hides the shim's symbols, since libfarput exports every visible name with their prefix.
        build.flag("-fvisibility=hidden");
        build.file(SOURCE).includes(library.include_paths).compile("farput_mpi_shim");
    }
}
