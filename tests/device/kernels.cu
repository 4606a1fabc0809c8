// The kernels of the device tests. They run on a GPU, and as plain C++ on CPU threads.
// src/cases.rs gives each its arguments and checks what it leaves behind.
#ifdef FARPUT_REVERSE_OFFLOAD
#include <farput/reverse_offload.hpp>
#else
#include <farput/device.hpp>
#endif

using farput::Compare;
using farput::Context;
using farput::SignalOp;
using farput::Status;
using farput::u32;
using farput::u64;

struct Arguments {
    // The source line of a failed check, or 0.
    u64* failed_line;
    u64 words[7];

    template <class T> FARPUT_DEVICE T* array(int nth) const {
        return farput::detail::at<T>(words[nth]);
    }
};

#if defined(__CUDACC__) || defined(__HIP__)
#define KERNEL extern "C" __global__ void
FARPUT_DEVICE u64 block() { return blockIdx.x; }
FARPUT_DEVICE u64 blocks() { return gridDim.x; }
#else
#define KERNEL extern "C" void
static thread_local u64 grid;
extern "C" void enter_block(u64 block, u64 blocks) {
    farput::detail::block_number() = static_cast<u32>(block);
    grid = blocks;
}
inline u64 block() { return farput::detail::block_number(); }
inline u64 blocks() { return grid; }
#endif

FARPUT_DEVICE u64 thread() { return block() * farput::Block{}.size() + farput::Block{}.rank(); }
FARPUT_DEVICE u64 threads() { return blocks() * farput::Block{}.size(); }
FARPUT_DEVICE int next(const Context& pe) { return pe.pe() + 1 == pe.size() ? 0 : pe.pe() + 1; }

FARPUT_DEVICE farput::detail::Producer producer_of(const Context& pe) {
    return farput::detail::producer_of(farput::detail::caller_of(pe.detail_handle()));
}

#define CHECK(condition)                                                                           \
    ((condition) ? void() : farput::detail::raise_device(arguments.failed_line, __LINE__))
#define OK(call) CHECK((call) == Status::Ok)

// As `scramble` in src/cases.rs.
FARPUT_DEVICE u64 scramble(u64 seed) {
    const u64 mixed = (seed + 1) * 0x9e3779b97f4a7c15ULL;
    return mixed ^ mixed >> 29;
}

template <class T> FARPUT_DEVICE bool gave(farput::Result<T> result, T value) {
    return result.ok() && result.value == value;
}

template <class T>
FARPUT_DEVICE void put_and_get_back(const Context& pe, const Arguments& arguments, T* place,
                                    T value) {
    OK(pe.p(place, value, next(pe)));
    OK(pe.quiet());
    CHECK(gave(pe.g(place, next(pe)), value));
}

// Each thread fills 32 bytes of the next PE with scalars of every size.
KERNEL scalars(Context pe, Arguments arguments) {
    auto* bytes = arguments.array<unsigned char>(0) + 32 * thread();
    const u64 value = scramble(thread());
    put_and_get_back(pe, arguments, reinterpret_cast<u64*>(bytes), value);
    put_and_get_back(pe.no_store(), arguments, reinterpret_cast<double*>(bytes + 8),
                     -0.5 * static_cast<double>(thread()));
    put_and_get_back(pe, arguments, reinterpret_cast<int*>(bytes + 16), -1);
    put_and_get_back(pe, arguments, reinterpret_cast<short*>(bytes + 22), static_cast<short>(-2));
    put_and_get_back(pe, arguments, bytes + 25, static_cast<unsigned char>(0xfd));
}

template <class T>
FARPUT_DEVICE void every_atomic(const Context& pe, const Arguments& arguments, T* word, int to) {
    const T top = static_cast<T>(1) << (8 * sizeof(T) - 1);
    CHECK(gave<T>(pe.swap(word, top | 12, to), 0));
    CHECK(gave<T>(pe.fetch_and(word, top | 10, to), top | 12));
    CHECK(gave<T>(pe.fetch_or(word, 3, to), top | 8));
    CHECK(gave<T>(pe.fetch_xor(word, 6, to), top | 11));
    CHECK(gave<T>(pe.compare_swap(word, 13, 1, to), top | 13));
    CHECK(gave<T>(pe.compare_swap(word, top | 13, ~T{}, to), top | 13));
    CHECK(gave<T>(pe.fetch_add(word, 2, to), ~T{}));
    OK(pe.atomic_set(word, 12, to));
    OK(pe.fence());
    OK(pe.atomic_and(word, 10, to));
    OK(pe.fence());
    OK(pe.atomic_or(word, 3, to));
    OK(pe.fence());
    OK(pe.atomic_xor(word, 6, to));
    OK(pe.quiet());
    CHECK(gave<T>(pe.fetch(word, to), 13));
}

// Each thread tries every atomic on words of its own, then all contend for words of PE 0.
KERNEL atomics(Context pe, Arguments arguments) {
    u64* own = arguments.array<u64>(0) + 2 * thread();
    every_atomic(pe, arguments, own, next(pe));
    every_atomic(pe, arguments, reinterpret_cast<u32*>(own + 1) + 1, next(pe));
    const farput::Result<u64> ticket = pe.fetch_add(arguments.array<u64>(1), 1, 0);
    OK(ticket.status);
    OK(pe.atomic_add(arguments.array<u32>(2) + ticket.value, 1, 0));
    OK(pe.atomic_add(arguments.array<float>(3), 0.5F, 0));
    OK(pe.fetch_add(arguments.array<double>(4), 0.25, 0).status);
}

// Puts from `local` and gets back to it, at each pair of alignments, and leaves the last put there.
template <class Group>
FARPUT_DEVICE void round_trips(const Context& pe, const Arguments& arguments, Group group,
                               u64 nth) {
    const u64 room = arguments.words[2];
    auto* remote = arguments.array<unsigned char>(0) + nth * room;
    auto* out = arguments.array<unsigned char>(1) + 2 * nth * room;
    unsigned char* back = out + room;
    const u64 shapes[][3] = {{0, 0, 0},     {1, 3, 3},         {15, 1, 2},       {100, 4, 8},
                             {1001, 5, 21}, {room - 40, 7, 1}, {room - 16, 0, 0}};
    for (const auto& shape : shapes) {
        const u64 bytes = shape[0];
        for (u64 i = group.rank(); i < room; i += group.size()) {
            out[i] = static_cast<unsigned char>(scramble(bytes + i));
            back[i] = 0xee;
        }
        const bool blocking = bytes % 2 == 0;
        OK(blocking ? pe.put(remote + shape[1], out + shape[2], bytes, next(pe), group)
                    : pe.put_nbi(remote + shape[1], out + shape[2], bytes, next(pe), group));
        OK(pe.quiet());
        OK(blocking ? pe.get(back + shape[2], remote + shape[1], bytes, next(pe), group)
                    : pe.get_nbi(back + shape[2], remote + shape[1], bytes, next(pe), group));
        OK(pe.quiet());
        for (u64 i = group.rank(); i < room; i += group.size()) {
            CHECK(back[i] == (i - shape[2] < bytes ? out[i] : 0xee));
        }
        group.sync();
    }
}

// Block 0 copies as a block, block 1 as a warp and block 2 as a thread.
KERNEL bulk(Context pe, Arguments arguments) {
    const u32 rank = farput::Block{}.rank();
    if (block() == 0) {
        round_trips(pe, arguments, farput::Block{}, 0);
    } else if (block() == 1 && rank < farput::Warp{}.size()) {
        round_trips(pe, arguments, farput::Warp{}, 1);
    } else if (block() == 2 && rank == 0) {
        round_trips(pe, arguments, farput::Thread{}, 2);
    }
}

// Each block passes data round the PEs, by signal in even rounds and by fence and flag in odd ones.
KERNEL signals(Context pe, Arguments arguments) {
    const farput::Block group;
    const u64 count = arguments.words[3];
    u64* inbox = arguments.array<u64>(0) + block() * count;
    u64* outbox = arguments.array<u64>(1) + block() * count;
    u64* arrived = arguments.array<u64>(2) + 2 * block();
    u64* taken = arrived + 1;
    for (u64 round = 1; round <= arguments.words[4]; ++round) {
        for (u64 i = group.rank(); i < count; i += group.size()) {
            outbox[i] = scramble(round * count + i);
        }
        if (round % 2 == 0) {
            const bool adds = round % 4 == 0;
            OK(pe.put_signal(inbox, outbox, 8 * count, arrived,
                             adds ? SignalOp::Add : SignalOp::Set, adds ? 1 : round, next(pe),
                             group));
        } else {
            for (u64 i = group.rank(); i < count; i += group.size() * 64ULL) {
                OK(pe.p(inbox + i, 0, next(pe)));
            }
            // The put must not pass those zeros, whichever path it takes.
            OK(pe.fence());
            OK(pe.put(inbox, outbox, 8 * count, next(pe), group));
            if (group.rank() == 0) {
                OK(pe.fence());
                OK(pe.p(arrived, round, next(pe)));
            }
        }
        if (group.rank() == 0) {
            CHECK(gave(pe.wait_until(arrived, Compare::Ge, round), round));
        }
        group.sync();
        for (u64 i = group.rank(); i < count; i += group.size()) {
            CHECK(inbox[i] == scramble(round * count + i));
        }
        group.sync();
        if (group.rank() == 0) {
            OK(pe.atomic_add(taken, 1, (pe.pe() == 0 ? pe.size() : pe.pe()) - 1));
            OK(pe.wait_until(taken, Compare::Eq, round).status);
        }
        group.sync();
    }
}

// A put to every word, an add for every word, and now and then a command of two cells.
KERNEL stress(Context pe, Arguments arguments) {
    const u64 count = arguments.words[2];
    for (u64 i = thread(); i < count; i += threads()) {
        const u64 value = scramble(arguments.words[3] * count + i);
        u64* sum = arguments.array<u64>(1) + value % 4096;
        OK(pe.p(arguments.array<u64>(0) + i, value, next(pe)));
        OK(value % 1021 == 0 ? pe.fetch_add(sum, value, next(pe)).status
                             : pe.atomic_add(sum, value, next(pe)));
    }
}

// Makes the mistake numbered `words[1]`, and expects the status `words[2]` from then on.
KERNEL misuse(Context pe, Arguments arguments) {
    u64* word = arguments.array<u64>(0);
    const auto expected = static_cast<Status>(arguments.words[2]);
    switch (arguments.words[1]) {
    case 0: CHECK(pe.p(word, 1, pe.size()) == expected); break;
    case 1: CHECK(pe.g(word, -1).status == expected); break;
    case 2: CHECK(pe.atomic_add(arguments.failed_line, 1, 0) == expected); break;
    case 3: CHECK(pe.put(word, word, ~0ULL, 0) == expected); break;
    case 4:
        CHECK(pe.fetch_add(farput::detail::at<u64>(arguments.words[0] + 4), 1, 0).status ==
              expected);
        break;
    case 5:
        CHECK(pe.put_signal(word, word, 8, arguments.failed_line, SignalOp::Set, 1, 0) == expected);
        break;
    case 6: CHECK(pe.p(word, 1, 0) == expected); break;
    default:
        // This is an invalid command, which only a stray write could put into a ring.
        const farput::detail::Producer producer = producer_of(pe);
        const auto write = [&](u64 index) {
            farput::DefaultFormat{producer}.write(index, {1, {{63, 0, 0, 0}}});
        };
        OK(farput::detail::reserve(producer, 1, write).status);
    }
    CHECK(pe.quiet() == expected);
    CHECK(pe.fence() == expected && pe.quiet(0) == expected);
    CHECK(pe.wait_until(word, Compare::Eq, 0).status == expected);
    // No signal may follow the data that was refused.
    CHECK(pe.signal(word, SignalOp::Set, 1, 0) == expected);
    CHECK(pe.signal(word, SignalOp::Add, 1, 0) == expected);
    CHECK(pe.put_signal(word, word, 0, word + 1, SignalOp::Set, 1, 0) == expected);
    CHECK(pe.channel(0).atomic_add(word, 1, 0) == expected);
}

KERNEL time_out(Context pe, Arguments arguments) {
    u64* word = arguments.array<u64>(0);
    CHECK(pe.within(2000000).wait_until(word, Compare::Ne, 0).status == Status::Timeout);
    put_and_get_back(pe, arguments, word + 1, 7ULL);
    CHECK(gave(pe.test(word, Compare::Eq, 0), true) && gave(pe.test(word, Compare::Gt, 0), false));
}

// PE 1 fails once PE 0 has told it that this kernel runs.
KERNEL survive(Context pe, Arguments arguments) {
    u64* word = arguments.array<u64>(0);
    CHECK(pe.failed_pe() == -1);
    OK(pe.peer_status(1));
    OK(pe.p(word, 1, 1));
    CHECK(pe.wait_until(word, Compare::Ne, 0).status == Status::PeerFailed);
    CHECK(pe.failed_pe() == 1);
    CHECK(pe.peer_status(1) == Status::PeerFailed);
    CHECK(pe.fetch_add(word, 1, 1).status == Status::PeerFailed);
    pe.acknowledge_failures();
    OK(pe.p(word, 1, 1));
    CHECK(pe.quiet() == Status::PeerFailed);
    pe.acknowledge_failures();
    CHECK(gave(pe.fetch_add(word, 5, 2), 0ULL));
    OK(pe.quiet());
    OK(pe.wait_until(word, Compare::Ne, 0).status);
}

// Puts straight into PE 1, which fails on seeing that, until a quiet says so.
KERNEL outlive(Context pe, Arguments arguments) {
    const u64 one = 1;
    const u64 start = farput::detail::now_ns();
    Status status = Status::Ok;
    while (status == Status::Ok && farput::detail::now_ns() - start < arguments.words[1]) {
        status = pe.put(arguments.array<u64>(0), &one, 8, 1);
        status = status == Status::Ok ? pe.quiet() : status;
    }
    CHECK(status == Status::PeerFailed);
}

// Says that it runs, and then needs the proxy again and again for `words[2]` nanoseconds.
KERNEL keep_waiting(Context pe, Arguments arguments) {
    u64* word = arguments.array<u64>(0);
    u64* local = arguments.array<u64>(1);
    OK(pe.p(word, 1, pe.pe()));
    const u64 start = farput::detail::now_ns();
    for (u64 round = 1; farput::detail::now_ns() - start < arguments.words[2]; ++round) {
        local[0] = round;
        OK(pe.put_signal(word + 1, local, 8, word + 2, SignalOp::Add, 1, pe.pe()));
        OK(pe.wait_until(word + 2, Compare::Eq, round).status);
        OK(pe.get(local + 1, word + 1, 8, pe.pe()));
        CHECK(local[1] == round);
    }
}

// Uses no context: adds 1 to the word that it is given.
KERNEL increment(Context /*pe*/, Arguments arguments) { ++*arguments.array<u64>(0); }

#ifdef FARPUT_REVERSE_OFFLOAD

// Checks a block's words, and keeps the members from going on until all have.
template <class Expected>
FARPUT_DEVICE void expect(const farput::Collectives& team, const Arguments& arguments,
                          const u64* words, u64 count, Expected expected) {
    const farput::Block group;
    for (u64 i = group.rank(); i < count; i += group.size()) {
        CHECK(words[i] == expected(i));
    }
    OK(team.sync(group));
}

// Block 0 runs every collective on the team `words[1]`, in which this PE has rank `words[2]` of
// `words[3]`. It has two arrays of `words[4]` words for each member.
KERNEL collectives(Context pe, Arguments arguments) {
    using farput::Reduction;
    const farput::Block group;
    const farput::Collectives team(pe, arguments.words[1]);
    const u64 rank = arguments.words[2];
    const u64 size = arguments.words[3];
    const u64 count = arguments.words[4];
    u64* from = arguments.array<u64>(0);
    u64* to = from + size * count;
    const auto value = [=](u64 member, u64 i) { return scramble(member * size * count + i); };
    for (u64 i = group.rank(); i < size * count; i += group.size()) {
        from[i] = value(rank, i);
    }
    OK(team.broadcast(to, from, 8 * count, static_cast<int>(size - 1), group));
    expect(team, arguments, to, count, [&](u64 i) { return value(size - 1, i); });
    OK(team.fcollect(to, from, 8 * count, group));
    expect(team, arguments, to, size * count, [&](u64 i) { return value(i / count, i % count); });
    OK(team.alltoall(to, from, 8 * count, group));
    expect(team, arguments, to, size * count,
           [&](u64 i) { return value(i / count, rank * count + i % count); });
    OK(team.reduce(to, from, count, Reduction::Xor, group));
    expect(team, arguments, to, count, [&](u64 i) {
        u64 total = 0;
        for (u64 member = 0; member < size; ++member) {
            total ^= value(member, i);
        }
        return total;
    });
    if (group.rank() == 0) {
        auto* real = reinterpret_cast<double*>(to);
        auto* whole = reinterpret_cast<int*>(to + 1);
        *real = 0.5;
        *whole = -static_cast<int>(rank);
        OK(team.reduce(real, real, 1, Reduction::Sum));
        OK(team.reduce(whole, whole, 1, Reduction::Min));
        CHECK(*real == 0.5 * static_cast<double>(size) && *whole == 1 - static_cast<int>(size));
        OK(farput::finalize(pe));
    }
}

// PE 0 joins the barrier only after each other PE has sent it a word from beside the barrier, in
// which that PE's first thread is waiting by then. The barrier completes the puts before it.
KERNEL beside_a_barrier(Context pe, Arguments arguments) {
    u64* words = arguments.array<u64>(0);
    if (block() == 1 && pe.pe() != 0) {
        OK(pe.wait_until(words + 1, Compare::Eq, 1).status);
        for (int trip = 0; trip < 5; ++trip) {
            OK(pe.g(words, 0).status);
        }
        OK(pe.atomic_add(words, 1, 0));
    } else if (block() == 0) {
        if (pe.pe() == 0) {
            OK(pe.wait_until(words, Compare::Eq, pe.size() - 1).status);
        }
        OK(pe.p(words + 2, 7, next(pe)));
        OK(pe.p(words + 1, 1, pe.pe()));
        OK(farput::Collectives(pe).barrier());
        CHECK(farput::detail::acquire_host<8>(words + 2) == 7);
    }
}

// Names memory outside the heap if `words[1]` is 0, and otherwise a team that does not exist.
KERNEL bad_collective(Context pe, Arguments arguments) {
    const bool outside = arguments.words[1] == 0;
    const Status status =
        farput::Collectives(pe, arguments.words[1])
            .fcollect(outside ? arguments.failed_line : arguments.array<u64>(0) + 1,
                      arguments.array<u64>(0), 8);
    CHECK(status == (outside ? Status::NotSymmetric : Status::Stopped));
}

#endif

// NVRTC is given these after this file's text.
#ifndef __CUDACC_RTC__
#include "mlx5.cuh"
#ifndef FEW_KERNELS
#include "calls.cuh"
#include "teams.cuh"
#endif
#endif
