// What the whole programs beside this file share.
#pragma once

#include <cstdio>
#include <cstdlib>

#define CHECK(claim)                                                                               \
    ((claim) ? void()                                                                              \
             : (std::fprintf(stderr, "%s:%d: this is false: %s\n", __FILE__, __LINE__, #claim),    \
                std::_Exit(9)))

// Set once the PEs have met.
inline int me, pes, next, previous;

inline void find_neighbours() {
    me = nvshmem_my_pe(), pes = nvshmem_n_pes();
    next = (me + 1) % pes, previous = (me + pes - 1) % pes;
}

template <class T> T* zeroed(size_t count) {
    T* array = static_cast<T*>(nvshmem_calloc(count, sizeof(T)));
    CHECK(array != nullptr);
    return array;
}
