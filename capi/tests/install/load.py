"""Loads the shared library as a language binding does, and uses both of its interfaces."""

import ctypes
import sys

farput = ctypes.CDLL(sys.argv[1])
farput.farput_error_message.restype = ctypes.c_char_p
farput.farput_job_context.restype = ctypes.c_void_p
farput.shmem_calloc.restype = ctypes.c_void_p


def check(status: int) -> None:
    if status != 0:
        sys.exit(farput.farput_error_message().decode())


job, inbox = ctypes.c_void_p(), ctypes.POINTER(ctypes.c_int)()
check(farput.farput_start(None, ctypes.c_size_t(0), ctypes.byref(job)))
context = ctypes.c_void_p(farput.farput_job_context(job))
rank, size = farput.farput_rank(job), farput.farput_size(job)
check(farput.farput_alloc_zeroed(job, ctypes.c_size_t(4), ctypes.byref(inbox)))
mine = ctypes.byref(ctypes.c_int(rank + 1))
check(farput.farput_put(context, inbox, mine, ctypes.c_size_t(4), (rank + 1) % size))
check(farput.farput_barrier_all(context))
received = inbox[0]
check(farput.farput_finish(job))

farput.shmem_init()
total = ctypes.c_void_p(farput.shmem_calloc(ctypes.c_size_t(1), ctypes.c_size_t(4)))
farput.shmem_int_atomic_add(total, received, 0)
farput.shmem_barrier_all()
if rank == 0:
    print("sum", farput.shmem_int_g(total, 0))
farput.shmem_finalize()
