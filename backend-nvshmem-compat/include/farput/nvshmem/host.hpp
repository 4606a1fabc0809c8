// The host's side: it tells farput of the program's kernels, and keeps NVSHMEM's own host library
// from starting.
#pragma once

#include <cstddef>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include <nvshmem_host.h>

// farput's host library is built without NVSHMEM's headers. This is all that it assumes of them.
static_assert(sizeof(nvshmemx_uniqueid_t) == 128 && sizeof(nvshmem_team_t) == sizeof(int));
static_assert(offsetof(nvshmemx_init_attr_t, mpi_comm) == 8 &&
              offsetof(nvshmemx_init_attr_t, args.uid_args.id) == 32 &&
              offsetof(nvshmemx_init_attr_t, args.uid_args.myrank) == 40 &&
              offsetof(nvshmemx_init_attr_t, args.uid_args.nranks) == 44);
static_assert(sizeof(nvshmem_team_config_t) == 64 &&
              offsetof(nvshmem_team_config_t, num_contexts) == 4);
static_assert(NVSHMEMX_INIT_WITH_MPI_COMM == 2 && NVSHMEMX_INIT_WITH_SHMEM == 4 &&
              NVSHMEMX_INIT_WITH_UNIQUEID == 8);
static_assert(NVSHMEM_STATUS_IS_BOOTSTRAPPED == 1 && NVSHMEM_STATUS_IS_INITIALIZED == 2 &&
              NVSHMEM_THREAD_SERIALIZED == 2 && NVSHMEMX_ERROR_INVALID_VALUE == 1);
static_assert(NVSHMEM_TEAM_INVALID == -1 && NVSHMEM_TEAM_WORLD == 0 && NVSHMEM_TEAM_SHARED == 1 &&
              NVSHMEMX_TEAM_NODE == 2 && NVSHMEMX_TEAM_SAME_MYPE_NODE == 3 &&
              NVSHMEM_TEAMS_MIN <= 16);
static_assert(NVSHMEM_CMP_EQ == 0 && NVSHMEM_CMP_NE == 1 && NVSHMEM_CMP_GT == 2 &&
              NVSHMEM_CMP_LE == 3 && NVSHMEM_CMP_LT == 4 && NVSHMEM_CMP_GE == 5);
static_assert(NVSHMEM_SIGNAL_SET == 9 && NVSHMEM_SIGNAL_ADD == 10);

namespace farput {
namespace nvshmem_detail {

// Ends the program unless NVSHMEM's host calls lead to farput. NVSHMEM's own library would start
// beside the launcher, and make each process a job of one PE.
static inline void require_farput() {
    char name[NVSHMEM_MAX_NAME_LEN];
    nvshmem_info_get_name(name);
    if (std::strncmp(name, "farput", 6) != 0) {
        std::fprintf(
            stderr,
            "farput: this program has farput/nvshmem.cuh, but would start the host library "
            "of %s: link it with farput-nvcc or farput::nvshmem, and without nvshmem_host\n",
            name);
        std::exit(EXIT_FAILURE);
    }
}

} // namespace nvshmem_detail
} // namespace farput

static inline void farput_nvshmem_init() {
    farput::nvshmem_detail::require_farput();
    nvshmem_init();
}
static inline int farput_nvshmem_init_thread(int requested, int* provided) {
    farput::nvshmem_detail::require_farput();
    return nvshmem_init_thread(requested, provided);
}
static inline int farput_nvshmemx_init_attr(unsigned flags, nvshmemx_init_attr_t* attributes) {
    farput::nvshmem_detail::require_farput();
    return nvshmemx_init_attr(flags, attributes);
}
static inline int farput_nvshmemx_hostlib_init_attr(unsigned flags,
                                                    nvshmemx_init_attr_t* attributes) {
    farput::nvshmem_detail::require_farput();
    return nvshmemx_hostlib_init_attr(flags, attributes);
}
#define nvshmem_init farput_nvshmem_init
#define nvshmem_init_thread farput_nvshmem_init_thread
#define nvshmemx_init_attr farput_nvshmemx_init_attr
#define nvshmemx_hostlib_init_attr farput_nvshmemx_hostlib_init_attr

#ifdef __CUDACC__
// It is weak, so that a program that lacks farput gets as far as `require_farput`.
extern "C" __attribute__((weak)) void farput_nvshmem_list_module(void* (*find)(int gpu),
                                                                 bool is_loaded);

// An executable and each of its shared libraries have a module of their own.
#pragma GCC visibility push(hidden)
namespace farput {
namespace nvshmem_detail {

// Makes `gpu` the current one, and returns a kernel of this module, or null if it cannot be loaded.
inline void* find_kernel(int gpu) {
    cudaFunction_t kernel = nullptr;
    if (cudaSetDevice(gpu) == cudaSuccess) {
        cudaGetFuncBySymbol(&kernel, reinterpret_cast<const void*>(farput_nvshmem_describe));
    }
    return kernel;
}

// Lists this module with farput for as long as it is loaded, so that `nvshmem_init` attaches it.
inline const struct Listing {
    static void list(bool is_loaded) {
        if (farput_nvshmem_list_module != nullptr) {
            farput_nvshmem_list_module(find_kernel, is_loaded);
        }
    }
    Listing() { list(true); }
    ~Listing() { list(false); }
} listing;

} // namespace nvshmem_detail
} // namespace farput
#pragma GCC visibility pop

#if __has_include(<farput_nvshmem.h>)
#include <farput_nvshmem.h>

// Attaches this program's own kernels to the PE `job`, and makes that PE's GPU the current one. All
// PEs call it together, each in a process of its own.
inline farput_status farput_nvshmem_attach(farput_job* job, farput_nvshmem** module,
                                           bool direct = false) {
    int gpu = 0;
    const farput_status status = farput_gpu(job, &gpu);
    if (status != FARPUT_OK) {
        *module = nullptr;
        return status;
    }
    return farput_nvshmem_open(job, farput::nvshmem_detail::find_kernel(gpu), direct, module);
}
#endif
#endif
