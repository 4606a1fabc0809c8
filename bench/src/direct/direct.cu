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
    __device__ void put_by_warp(u64* to, const u64* from, u64 bytes, int pe) const {
        nvshmemx_putmem_nbi_warp(to, from, bytes, pe);
    }
    __device__ void get_by_block(u64* into, const u64* from, u64 bytes, int pe) const {
        nvshmemx_getmem_nbi_block(into, from, bytes, pe);
    }
    __device__ void iput_by_block(u64* to, const u64* from, u64 stride, u64 count, int pe) const {
        nvshmemx_ulonglong_iput_block(to, from, stride, stride, count, pe);
    }
    __device__ void signal(u64* on, u64 value, int pe) const {
        nvshmemx_signal_op(reinterpret_cast<uint64_t*>(on), value, NVSHMEM_SIGNAL_SET, pe);
    }
    __device__ void put_signal_by_block(u64* to, const u64* from, u64 bytes, u64* on, u64 value,
                                        int pe) const {
        nvshmemx_putmem_signal_nbi_block(to, from, bytes, reinterpret_cast<uint64_t*>(on), value,
                                         NVSHMEM_SIGNAL_SET, pe);
    }
    __device__ void wait(u64* on, u64 value) const {
        nvshmem_ulonglong_wait_until(on, NVSHMEM_CMP_EQ, value);
    }
    __device__ void wait_for_all_other(u64* on, u64 count, u64 value) const {
        nvshmem_ulonglong_wait_until_all(on, count, nullptr, NVSHMEM_CMP_NE, value);
    }
    __device__ u64 wait_for_any(u64* on, u64 count, u64 value) const {
        return nvshmem_ulonglong_wait_until_any(on, count, nullptr, NVSHMEM_CMP_EQ, value);
    }
    __device__ void barrier_by_block() const { nvshmemx_barrier_all_block(); }
    __device__ void fence() const { nvshmem_fence(); }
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
    __device__ void put_by_warp(u64* to, const u64* from, u64 bytes, int pe) const {
        context.put_nbi(to, from, bytes, pe, farput::Warp{});
    }
    __device__ void get_by_block(u64* into, const u64* from, u64 bytes, int pe) const {
        context.get_nbi(into, from, bytes, pe, farput::Block{});
    }
    __device__ void iput_by_block(u64* to, const u64* from, u64 stride, u64 count, int pe) const {
        context.iput(to, from, stride, stride, count, pe, farput::Block{});
    }
    __device__ void signal(u64* on, u64 value, int pe) const {
        context.signal(on, farput::SignalOp::Set, value, pe);
    }
    __device__ void put_signal_by_block(u64* to, const u64* from, u64 bytes, u64* on, u64 value,
                                        int pe) const {
        context.put_signal_nbi(to, from, bytes, on, farput::SignalOp::Set, value, pe,
                               farput::Block{});
    }
    __device__ void wait(u64* on, u64 value) const {
        context.wait_until(on, farput::Compare::Eq, value);
    }
    __device__ void wait_for_all_other(u64* on, u64 count, u64 value) const {
        context.wait_until_all(on, count, farput::Compare::Ne, value);
    }
    __device__ u64 wait_for_any(u64* on, u64 count, u64 value) const {
        return context.wait_until_any(on, count, farput::Compare::Eq, value).value;
    }
    __device__ void barrier_by_block() const { farput::Team(context).barrier(farput::Block{}); }
    __device__ void fence() const { context.fence(); }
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

// Launching this twice times what the stream does in between.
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

// The values must be in this PE's `source`.
KERNEL(check_source) {
    for (u64 i = this_thread(); i < count; i += all_threads()) {
        if (source[i] != value_of(first + i)) {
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

// Changes each word from the previous value to its own. Each operand depends on the previous
// result, so the atomics cannot overlap. There are many words, since their distance from a
// multiprocessor varies.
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

// The same with the atomic that returns no result.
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

// The blocks share `count` words, and each gets its share in `repeats` pieces. No piece is read
// twice, so a cache that would be stale for a real peer's data gains nothing.
KERNEL(__launch_bounds__(1024) block_get) {
    const u64 piece = count / gridDim.x / repeats;
    timed(library, report, [&] {
        for (u64 i = 0, at = blockIdx.x * piece; i < repeats; ++i, at += gridDim.x * piece) {
            library.get_by_block(source + at, words + at, 8 * piece, pe);
        }
    });
}

// Times one group's calls on each of `repeats` equal pieces of the words.
template <class Call>
__device__ void in_pieces(const Library& library, Report* report, u64 count, u64 repeats,
                          Call call) {
    const u64 piece = count / repeats;
    timed(library, report, [&] {
        for (u64 at = 0; at < count; at += piece) {
            call(at, piece);
        }
    });
}

#define IN_PIECES(name, ...)                                                                       \
    KERNEL(name) {                                                                                 \
        in_pieces(library, report, count, repeats, [&](u64 at, u64 piece) { __VA_ARGS__; });       \
    }

IN_PIECES(thread_put, library.put(words + at, source + at, 8 * piece, pe))
IN_PIECES(warp_put, library.put_by_warp(words + at, source + at, 8 * piece, pe))
// The even words, and then the odd ones.
IN_PIECES(block_iput, library.iput_by_block(words + at, source + at, 2, piece / 2, pe),
          library.iput_by_block(words + at + 1, source + at + 1, 2, piece / 2, pe))
IN_PIECES(signals, library.signal(words + at, value_of(first + at), pe))
// The signals go to a word past the data.
IN_PIECES(block_put_signal,
          library.put_signal_by_block(words + at, source + at, 8 * piece, words + count, at, pe))
IN_PIECES(p_and_fence, library.p(words + at, value_of(first + at), pe), library.fence())
IN_PIECES(gets_of_one, source[at] = library.g(words + at, pe))
// These wait for words of `source` that are ready.
IN_PIECES(waits, library.wait(source + at, value_of(first + at)))
IN_PIECES(waits_for_all, library.wait_for_all_other(source + at, piece, 0))
IN_PIECES(
    waits_for_any, const u64 ready = at / piece % piece;
    if (library.wait_for_any(source + at, piece, value_of(first + at + ready)) != ready) {
        report->wrong = 1;
    })

#ifndef WITH_NVSHMEM
// Every PE runs these, each `count` times and once more to start together.
template <class Meet> __device__ void time_meetings(Report* report, u64 count, Meet meet) {
    bool met = count == 0 || meet(0);
    const u64 start = now_ns();
    for (u64 nth = 1; nth <= count && met; ++nth) {
        met = meet(nth);
    }
    if (threadIdx.x == 0) {
        *report = {!met, ~start, now_ns()};
    }
}

KERNEL(team_syncs) {
    time_meetings(report, count, [&](u64) {
        return farput::Team(library.context).sync(farput::Block{}) == farput::Status::Ok;
    });
}

// A minimal barrier: one release store to each peer, and one acquire poll for each. `words` has a
// counter for each PE, which is below `first`.
KERNEL(bare_meetings) {
    const farput::Context& context = library.context;
    const int peer = static_cast<int>(threadIdx.x);
    const bool takes_part = peer < context.size() && peer != context.pe();
    u64* theirs = context.ptr(words + context.pe(), peer);
    time_meetings(report, count, [&](u64 nth) {
        u64 seen = 0;
        __syncthreads();
        if (takes_part) {
            asm volatile("st.release.sys.global.u64 [%0], %1;" ::"l"(theirs), "l"(first + nth)
                         : "memory");
            for (unsigned polls = 0; polls < 1U << 24 && seen < first + nth; ++polls) {
                seen = farput::detail::acquire_host<8>(words + peer);
            }
        }
        return __syncthreads_or(takes_part && seen < first + nth) == 0;
    });
}
#endif

// This one is never launched. Its count of registers is read.
KERNEL(one_barrier) { library.barrier_by_block(); }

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
