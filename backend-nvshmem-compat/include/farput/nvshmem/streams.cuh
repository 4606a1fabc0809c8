// The kernels behind those of NVSHMEM's `_on_stream` calls that farput's own cannot serve.
#pragma once

#include "wrappers.cuh"

namespace farput {
namespace nvshmem_detail {

// As `Wait` in src/attach/module.rs.
struct Wait {
    const char* variables;
    u64 count;
    u64 bytes_each;
    u64 is_signed;
    u64 compare;
    // Where it is not 0, the variable is left out. It may be null.
    const int* status;
    // A value for each variable, or null for `value`.
    const char* values;
    u64 value;
};

// An integer of 2, 4 or 8 bytes as a number that compares in the same way without a sign.
__device__ inline u64 ordered(const Wait& wait, u64 bits) {
    return bits << (64 - 8 * wait.bytes_each) ^ wait.is_signed << 63;
}

__device__ inline u64 element(const Wait& wait, const char* array, u64 index) {
    switch (wait.bytes_each) {
    case 2: return ordered(wait, reinterpret_cast<const volatile uint16_t*>(array)[index]);
    case 4: return ordered(wait, reinterpret_cast<const volatile uint32_t*>(array)[index]);
    default: return ordered(wait, reinterpret_cast<const volatile u64*>(array)[index]);
    }
}

__device__ inline bool holds(const Wait& wait, u64 index) {
    const u64 seen = element(wait, wait.variables, index);
    const u64 value = wait.values ? element(wait, wait.values, index) : ordered(wait, wait.value);
    switch (wait.compare) {
    case NVSHMEM_CMP_EQ: return seen == value;
    case NVSHMEM_CMP_NE: return seen != value;
    case NVSHMEM_CMP_GT: return seen > value;
    case NVSHMEM_CMP_LE: return seen <= value;
    case NVSHMEM_CMP_LT: return seen < value;
    default: return seen >= value;
    }
}

} // namespace nvshmem_detail
} // namespace farput

// Completes what earlier kernels have left in NVSHMEM's ring, which farput's kernels do not see.
FARPUT_NVSHMEM_KERNEL(farput_nvshmem_quiet, uint64_t /*unused*/) { nvshmem_quiet(); }

FARPUT_NVSHMEM_KERNEL(farput_nvshmem_wait, farput::nvshmem_detail::Wait wait) {
    for (uint64_t index = 0; index < wait.count; ++index) {
        while (!(wait.status && wait.status[index]) && !holds(wait, index)) {
        }
    }
    // Orders what was written before the variables ahead of the reads of later kernels.
    __threadfence_system();
}
