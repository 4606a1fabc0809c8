// The kernels that mod.rs times. This one source is built against farput and, by nvshmem_peer.cpp,
// against NVSHMEM. The kernels time themselves, so the host that starts them makes no difference.
//
// NVSHMEM's calls have no status. farput's are left to the host, which asks after each kernel.

using u64 = unsigned long long;

#ifdef WITH_NVSHMEM
#include <nvshmem.h>
#include <nvshmemx.h>

struct Library {
    __device__ void p(u64* to, u64 value, int pe) const { nvshmem_ulonglong_p(to, value, pe); }
    __device__ u64 g(const u64* from, int pe) const { return nvshmem_ulonglong_g(from, pe); }
    __device__ u64 fetch_add(u64* on, u64 value, int pe) const {
        return nvshmem_ulonglong_atomic_fetch_add(on, value, pe);
    }
    __device__ void add(u64* on, u64 value, int pe) const {
        nvshmem_ulonglong_atomic_add(on, value, pe);
    }
    __device__ void put(u64* to, const u64* from, u64 bytes, int pe) const {
        nvshmem_putmem_nbi(to, from, bytes, pe);
    }
    __device__ void put_by_block(u64* to, const u64* from, u64 bytes, int pe) const {
        nvshmemx_putmem_nbi_block(to, from, bytes, pe);
    }
    __device__ void quiet() const { nvshmem_quiet(); }
};
#else
#include <farput/device.hpp>

struct Library {
    farput::Context context;

    __device__ void p(u64* to, u64 value, int pe) const { context.p(to, value, pe); }
    __device__ u64 g(const u64* from, int pe) const { return context.g(from, pe).value; }
    __device__ u64 fetch_add(u64* on, u64 value, int pe) const {
        return context.fetch_add(on, value, pe).value;
    }
    __device__ void add(u64* on, u64 value, int pe) const { context.atomic_add(on, value, pe); }
    __device__ void put(u64* to, const u64* from, u64 bytes, int pe) const {
        context.put_nbi(to, from, bytes, pe);
    }
    __device__ void put_by_block(u64* to, const u64* from, u64 bytes, int pe) const {
        context.put_nbi(to, from, bytes, pe, farput::Block{});
    }
    __device__ void quiet() const { context.quiet(); }
};
#endif

// Zero before each kernel. The start is kept inverted, so that a maximum finds the earliest.
struct Report {
    u64 wrong;
    u64 inverted_start_ns;
    u64 end_ns;
};

// `words` and `source` are symmetric. A kernel leaves `value_of(first + i)` in `words[i]` on `pe`,
// for each `i` below `count`, unless it says otherwise.
#define KERNEL(name)                                                                               \
    extern "C" __global__ void name(Library library, Report* report, u64* words, u64* source,      \
                                    u64 first, u64 count, u64 repeats, int pe)

constexpr u64 STEP = 0x9e3779b97f4a7c15ULL;

__device__ u64 value_of(u64 index) { return index * STEP; }
__device__ u64 this_thread() { return static_cast<u64>(blockIdx.x) * blockDim.x + threadIdx.x; }
__device__ u64 all_threads() { return static_cast<u64>(gridDim.x) * blockDim.x; }

__device__ u64 now_ns() {
    u64 time;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time)::"memory");
    return time;
}

// Times `work` from the start of the first block until the last has completed it with a quiet.
template <class Work> __device__ void timed(const Library& library, Report* report, Work work) {
    const u64 start = now_ns();
    work();
    __syncthreads();
    if (threadIdx.x == 0) {
        library.quiet();
        atomicMax(&report->end_ns, now_ns());
        atomicMax(&report->inverted_start_ns, ~start);
    }
}

// Two of these time what the stream does between them.
KERNEL(stamp) {
    atomicMax(&report->inverted_start_ns, ~now_ns());
    atomicMax(&report->end_ns, now_ns());
}

// Holds the stream up for 2 ms.
KERNEL(hold) {
    for (const u64 start = now_ns(); now_ns() - start < 2000000;) {
    }
}

// Writes the values to this PE's `source`.
KERNEL(fill) {
    for (u64 i = this_thread(); i < count; i += all_threads()) {
        source[i] = value_of(first + i);
    }
}

// The values must be on `pe`, and not on the other PE.
KERNEL(check) {
    for (u64 i = this_thread(); i < count; i += all_threads()) {
        const u64 value = value_of(first + i);
        if (library.g(words + i, pe) != value || library.g(words + i, 1 - pe) == value) {
            report->wrong = 1;
        }
    }
}

KERNEL(p_and_quiet) {
    timed(library, report, [&] {
        for (u64 i = 0; i < count; ++i) {
            library.p(words + i, value_of(first + i), pe);
            library.quiet();
        }
    });
}

KERNEL(stream) {
    timed(library, report, [&] {
        for (u64 i = this_thread(); i < count; i += all_threads()) {
            library.p(words + i, value_of(first + i), pe);
        }
    });
}

// Takes each word from the value before its own to that. Each operand comes from the result before
// it. Some words are nearer to a multiprocessor than others, so there are many.
KERNEL(fetch_add_chain) {
    timed(library, report, [&] {
        u64 operand = STEP;
        for (u64 i = 0; i < count; ++i) {
            operand = value_of(first + i) - library.fetch_add(words + i, operand, pe);
        }
        report->wrong = operand != STEP;
    });
}

// The same, but the results are not used.
KERNEL(fetch_add_unused) {
    timed(library, report, [&] {
        for (u64 i = 0; i < count; ++i) {
            library.fetch_add(words + i, STEP, pe);
        }
    });
}

// The same with the call that has none.
KERNEL(add) {
    timed(library, report, [&] {
        for (u64 i = 0; i < count; ++i) {
            library.add(words + i, STEP, pe);
        }
    });
}

// Each block puts an equal share of `source`, `repeats` times.
KERNEL(__launch_bounds__(1024) block_put) {
    const u64 share = count / gridDim.x;
    timed(library, report, [&] {
        for (u64 i = 0; i < repeats; ++i) {
            library.put_by_block(words + blockIdx.x * share, source + blockIdx.x * share, 8 * share,
                                 pe);
        }
    });
}

// These four differ by one call, and are there for their counts of registers.
__device__ void own_work(u64* source, u64 first) {
    source[threadIdx.x] = value_of(first + threadIdx.x);
}

KERNEL(no_put) { own_work(source, first); }

KERNEL(one_p) {
    own_work(source, first);
    library.p(words, value_of(first), pe);
}

KERNEL(one_thread_put) {
    own_work(source, first);
    library.put(words, source, 8 * count, pe);
}

KERNEL(one_block_put) {
    own_work(source, first);
    library.put_by_block(words, source, 8 * count, pe);
}
