//! Compiles the MPI constants that the `mpi` crate lacks. Each library defines them in its own way.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    #[cfg(feature = "transport")]
    {
        const SOURCE: &str = "#include <mpi.h>\n\
            MPI_Op farput_mpi_replace(void) { return MPI_REPLACE; }\n\
            MPI_Op farput_mpi_no_op(void) { return MPI_NO_OP; }\n\
            int farput_mpi_unified(void) { return MPI_WIN_UNIFIED; }\n";
        let library = build_probe_mpi::probe().expect(
            "the feature ro-mpi needs an MPI library: install libopenmpi-dev or libmpich-dev, or set MPICC",
        );
        let folder = std::path::PathBuf::from(std::env::var_os("OUT_DIR").expect("cargo sets it"));
        let file = folder.join("constants.c");
        std::fs::write(&file, SOURCE).expect("OUT_DIR is writable");
        let mut build = cc::Build::new();
        if let Some(mpicc) = library.mpicc {
            build.compiler(mpicc);
        }
        // libfarput exports every visible name that starts like these.
        build.flag("-fvisibility=hidden");
        build.file(file).includes(library.include_paths).compile("farput_mpi_constants");
    }
}
