/* What Rust cannot say: the constants that the mpi crate lacks, and a non-local jump. */
#include <mpi.h>
#include <setjmp.h>
#include <stdbool.h>

MPI_Op farput_mpi_replace(void) { return MPI_REPLACE; }
MPI_Op farput_mpi_no_op(void) { return MPI_NO_OP; }
int farput_mpi_unified(void) { return MPI_WIN_UNIFIED; }

/* Only the thread whose turn it is in MPI uses this. */
static jmp_buf way_out;

/* Calls `body`, and returns false if farput_mpi_escape cut it short. */
bool farput_mpi_escapable(void (*body)(void*), void* argument) {
    if (_setjmp(way_out))
        return false;
    body(argument);
    return true;
}

void farput_mpi_escape(void) { _longjmp(way_out, 1); }
