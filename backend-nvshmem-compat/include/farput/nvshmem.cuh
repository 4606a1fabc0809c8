// Lets programs and kernels that were written for NVSHMEM run on farput.
//
// Put it first in every source file that uses NVSHMEM. `farput-nvcc` and the CMake target
// `farput::nvshmem` do that with the compiler's -include. Programs call nothing here directly,
// except a host that is written on farput's own API, which may call `farput_nvshmem_attach`.
#pragma once

// C has no kernels, and cannot include NVSHMEM's headers in all versions.
#ifdef __cplusplus

#if defined(_NVSHMEM_H_) || defined(_NVSHMEMX_H_)
#error "include farput/nvshmem.cuh before NVSHMEM's headers, or name it with nvcc's -include"
#endif
#if defined(__CUDACC__) && !defined(__CUDACC_RDC__)
#error "compile with -rdc=true, as NVSHMEM's device library requires"
#endif
#if defined(__CUDACC__) && __cplusplus < 201703L
#error "compile with -std=c++17 or later, as farput/nvshmem.cuh requires"
#endif

#if __has_include(<c_api/nvshmem_version.h>)
#include <c_api/nvshmem_version.h>
#include <non_abi/c/nvshmem_build_options.h>
#elif __has_include(<non_abi/nvshmem_version.h>)
#include <non_abi/nvshmem_build_options.h>
#include <non_abi/nvshmem_version.h>
#else
#error "NVSHMEM's headers were not found: set NVSHMEM_HOME, or name their folder with -I"
#endif

#define FARPUT_NVSHMEM_RELEASE                                                                     \
    (NVSHMEM_VENDOR_MAJOR_VERSION * 10000 + NVSHMEM_VENDOR_MINOR_VERSION * 100 +                   \
     NVSHMEM_VENDOR_PATCH_VERSION)
#if FARPUT_NVSHMEM_RELEASE != 30405 && FARPUT_NVSHMEM_RELEASE != 30800 &&                          \
    FARPUT_NVSHMEM_RELEASE != 30901
#error "farput does not know this version of NVSHMEM: the known versions are 3.4.5, 3.8.0 and 3.9.1"
#endif

#ifdef __CUDACC__
#include "nvshmem/state.cuh"
#include "nvshmem/streams.cuh"
#endif
#include "nvshmem/host.hpp"

#undef FARPUT_NVSHMEM_RELEASE
#endif
