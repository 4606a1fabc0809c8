/* Serving kernels that were built against NVSHMEM. Only a library that was built with the feature
 * nvshmem-compat has these calls. */
#ifndef FARPUT_NVSHMEM_H
#define FARPUT_NVSHMEM_H

#include "farput.h"

#ifdef __cplusplus
extern "C" {
#endif

/* A module of kernels that is attached to a PE, with its ring and its proxy. */
typedef struct farput_nvshmem farput_nvshmem;

/* Collective. `kernel` is the CUfunction of any kernel in the module; farput_nvshmem_attach, in
 * farput/nvshmem.cuh, finds one. With `direct`, kernels load and store host heaps on this machine.
 */
farput_status farput_nvshmem_open(farput_job* job, void* kernel, int direct,
                                  farput_nvshmem** module);

/* Collective, once its kernels have ended. */
farput_status farput_nvshmem_close(farput_job* job, farput_nvshmem* module);

/* The address by which its kernels name an object on the heap. */
farput_status farput_nvshmem_address(farput_nvshmem* module, const void* address,
                                     void** for_kernels);

/* Waits for a cudaStream_t, and completes all that its kernels sent. Unlike cudaStreamSynchronize
 * it ends at a bad request, a peer's failure, nvshmem_global_exit or the job's timeout. After an
 * error the kernels' results are void, and one may run until the process ends. */
farput_status farput_nvshmem_synchronize(farput_nvshmem* module, void* stream);

#ifdef __cplusplus
}

/* The same for typed pointers. */
template <class T>
farput_status farput_nvshmem_address(farput_nvshmem* module, const T* address, T** for_kernels) {
    return farput_nvshmem_address(module, address, reinterpret_cast<void**>(for_kernels));
}
#endif

#endif
