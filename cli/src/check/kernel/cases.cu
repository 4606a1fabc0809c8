// The kernels of `farput check`. They use only the header's public calls, and run on a GPU or as
// plain C++ on CPU threads. cases.rs gives each its memory, and judges what it found.
#include <farput/device.hpp>

using farput::Block;
using farput::Compare;
using farput::Context;
using farput::SignalOp;
using farput::Status;
using farput::u32;
using farput::u64;

// What one thread has found.
struct Finding {
    u64 failed_calls;
    u64 wrong_values;
    // The sum of the scrambled values that its atomics fetched.
    u64 fetched;
};

// As `Arguments` in program.rs.
struct Arguments {
    Finding* findings;
    // Zeroed symmetric memory.
    u64* words;
    // Memory outside the heap, with `length` words for each block.
    u64* outside;
    u64 rounds;
    u64 length;
    u64 blocks;
    // The number of the block, when a CPU thread runs it.
    u64 block;
};

#if defined(__CUDACC__) || defined(__HIP__)
#define KERNEL extern "C" __global__ void
FARPUT_DEVICE u64 block_of(const Arguments&) { return blockIdx.x; }
#else
#define KERNEL extern "C" void
inline u64 block_of(const Arguments& arguments) { return arguments.block; }
#endif

// As `scramble` in cases.rs.
FARPUT_DEVICE u64 scramble(u64 seed) {
    const u64 mixed = (seed + 1) * 0x9e3779b97f4a7c15ULL;
    return mixed ^ mixed >> 29;
}

// This thread's finding.
struct Checker {
    Finding* finding;

    FARPUT_DEVICE explicit Checker(const Arguments& arguments)
        : finding(arguments.findings + block_of(arguments) * Block{}.size() + Block{}.rank()) {}

    FARPUT_DEVICE bool ok(Status status) const {
        if (status != Status::Ok) {
            ++finding->failed_calls;
        }
        return status == Status::Ok;
    }

    FARPUT_DEVICE void expect(u64 value, u64 expected) const {
        if (value != expected) {
            ++finding->wrong_values;
        }
    }
};

// A block's data for one round. No two words of a run are alike.
struct Message {
    u64 seed;
    u64 length;

    FARPUT_DEVICE Message(const Arguments& arguments, int sender, u64 round)
        : seed(scramble((static_cast<u64>(sender) << 16 | block_of(arguments)) << 24 | round)),
          // Every path handles small, medium and large transfers differently, so all three are
          // tried.
          length(round % 3 == 0   ? arguments.length
                 : round % 3 == 1 ? 200
                                  : 1) {}

    FARPUT_DEVICE void write(u64* to) const {
        for (u64 nth = Block{}.rank(); nth < length; nth += Block{}.size()) {
            to[nth] = seed + nth;
        }
    }

    // The last words are the likeliest to arrive late, so they are read first.
    FARPUT_DEVICE void check(const Checker& checker, const volatile u64* in) const {
        for (u64 nth = Block{}.rank(); nth < length; nth += Block{}.size()) {
            checker.expect(in[length - 1 - nth], seed + length - 1 - nth);
        }
    }
};

// One block's part of `words`: a buffer of its own, and for each round a flag and an inbox. Each PE
// hears from one other in a round, and the blocks' rounds go through the distances between PEs.
struct Round {
    u64* local;
    u64* flag;
    u64* inbox;
    int to;
    int from;

    FARPUT_DEVICE Round(const Context& pe, const Arguments& arguments, u64 round) {
        const u64 block = block_of(arguments);
        const u64 slot = 1 + arguments.length;
        u64* own = arguments.words + block * (1 + arguments.rounds) * slot;
        local = round % 4 < 2 ? own : arguments.outside + block * arguments.length;
        flag = own + (1 + round) * slot;
        inbox = flag + 1;
        const u64 size = pe.size();
        const u64 distance = size == 1 ? 0 : 1 + (round + block * arguments.rounds) % (size - 1);
        to = static_cast<int>((pe.pe() + distance) % size);
        from = static_cast<int>((pe.pe() + size - distance) % size);
    }
};

// Each block puts data, and checks that a get returns the same.
KERNEL transfers(Context pe, Arguments arguments) {
    const Checker checker(arguments);
    for (u64 nth = 0; nth < arguments.rounds; ++nth) {
        const Round round(pe, arguments, nth);
        const Message message(arguments, pe.pe(), nth);
        message.write(round.local);
        checker.ok(pe.put(round.inbox, round.local, 8 * message.length, round.to, Block{}));
        checker.ok(pe.quiet(Block{}));
        Message(arguments, -1, nth).write(round.local);
        checker.ok(pe.get(round.local, round.inbox, 8 * message.length, round.to, Block{}));
        message.check(checker, round.local);
        if (Block{}.rank() == 0) {
            checker.ok(pe.p(round.flag, message.seed, round.to));
            checker.ok(pe.quiet());
            const farput::Result<u64> back = pe.g(round.flag, round.to);
            checker.ok(back.status);
            checker.expect(back.value, message.seed);
        }
        if (Block{}.any(checker.finding->failed_calls != 0)) {
            return;
        }
    }
}

// All blocks of all PEs `send` at once. Each reads its data the moment that it sees the flag.
template <class Send>
FARPUT_DEVICE void data_before_flag(const Context& pe, const Arguments& arguments, Send send) {
    const Checker checker(arguments);
    for (u64 nth = 0; nth < arguments.rounds; ++nth) {
        const Round round(pe, arguments, nth);
        const Message message(arguments, pe.pe(), nth);
        message.write(round.local);
        bool is_well = checker.ok(send(round, 8 * message.length));
        if (is_well && Block{}.rank() == 0) {
            is_well = checker.ok(pe.wait_until(round.flag, Compare::Eq, 1).status);
        }
        if (Block{}.any(!is_well)) {
            return;
        }
        Message(arguments, round.from, nth).check(checker, round.inbox);
    }
}

FARPUT_DEVICE void with_signal(const Context& pe, const Arguments& arguments, SignalOp op) {
    data_before_flag(pe, arguments, [&](const Round& round, u64 bytes) {
        return pe.put_signal(round.inbox, round.local, bytes, round.flag, op, 1, round.to, Block{});
    });
}

KERNEL signal_sets(Context pe, Arguments arguments) { with_signal(pe, arguments, SignalOp::Set); }

KERNEL signal_adds(Context pe, Arguments arguments) { with_signal(pe, arguments, SignalOp::Add); }

KERNEL fence(Context pe, Arguments arguments) {
    data_before_flag(pe, arguments, [&](const Round& round, u64 bytes) {
        Status status = pe.put(round.inbox, round.local, bytes, round.to, Block{});
        status = status == Status::Ok ? pe.fence(Block{}) : status;
        return status == Status::Ok && Block{}.rank() == 0 ? pe.p(round.flag, 1, round.to) : status;
    });
}

KERNEL channel(Context pe, Arguments arguments) {
    const Context own = pe.channel(static_cast<u32>(block_of(arguments)));
    data_before_flag(pe, arguments, [&](const Round& round, u64 bytes) {
        const Status status = own.put(round.inbox, round.local, bytes, round.to, Block{});
        return status == Status::Ok && Block{}.rank() == 0
                   ? own.signal(round.flag, SignalOp::Set, 1, round.to)
                   : status;
    });
}

// Every thread of every PE takes `rounds` tickets from one word of PE 0.
template <class Word>
FARPUT_DEVICE void take_tickets(const Context& pe, const Arguments& arguments) {
    const Checker checker(arguments);
    for (u64 nth = 0; nth < arguments.rounds; ++nth) {
        const farput::Result<Word> ticket =
            pe.fetch_add(reinterpret_cast<Word*>(arguments.words), 1, 0);
        if (!checker.ok(ticket.status)) {
            return;
        }
        checker.finding->fetched += scramble(ticket.value);
    }
}

KERNEL tickets_64(Context pe, Arguments arguments) { take_tickets<u64>(pe, arguments); }

KERNEL tickets_32(Context pe, Arguments arguments) { take_tickets<u32>(pe, arguments); }
