// What each operation on a stream does. One is a kernel's whole argument, and keeps nothing from
// launch to launch, so a graph can replay it. Every field takes 8 bytes, as Rust writes them.
#pragma once

#include "../device.hpp"
#include "any_atomic.hpp"

namespace farput::detail {

// The threads of a block that moves data.
constexpr u32 STREAM_THREADS = 512;

// One block's place in the launch of a call.
struct Place {
    u64 block;
    u64 blocks;

    // This block's run of `count` things. Runs begin at multiples of 256.
    FARPUT_DEVICE u64 each(u64 count) const {
        return ((count + blocks - 1) / blocks + 255) & ~255ULL;
    }
    FARPUT_DEVICE u64 first(u64 count) const { return block * each(count); }
    FARPUT_DEVICE u64 share(u64 count) const {
        const u64 left = first(count) < count ? count - first(count) : 0;
        return left < each(count) ? left : each(count);
    }
};

// A number that is no PE stays none.
FARPUT_DEVICE int narrow(u64 number) { return static_cast<int>(number); }

// Whether all of a range is symmetric. Blocks that checked only their own parts would write some.
FARPUT_DEVICE bool is_symmetric(const Context& pe, u64 address, u64 bytes, u64 peer) {
    const Status status =
        locate(pe.detail_handle(), at<char>(address), bytes, 1, narrow(peer)).status;
    return status == Status::Ok;
}

// No caller sees the status of an operation on a stream. The host hears of misuse and timeouts
// anyway, but of a PE that is gone only while it has not acknowledged that, or if a put was lost.
FARPUT_DEVICE void report_gone(const Context& pe, Status status, u64 peer = ~0ULL) {
    if ((status == Status::PeerFailed || status == Status::PeerFinished) && Block{}.rank() == 0) {
        store_host<8>(&at<Report>(pe.detail_handle().report)->awaited,
                      AWAITED_GONE | static_cast<u64>(status) << 32 | static_cast<u32>(peer));
    }
}

// Completes what this block has sent to `peer`, unless sending it failed.
FARPUT_OUTLINED void complete(const Context& pe, Status sent, u64 peer) {
    if (sent == Status::Ok) {
        const Status done = lead(Block{}, [&] { return pe.quiet(narrow(peer)); });
        // The peer may well finish as soon as it has the data.
        sent = done == Status::PeerFinished ? Status::Ok : done;
    }
    report_gone(pe, sent, peer);
}

// A put or a get of bytes.
template <bool Gets> struct CopyCall {
    u64 to, from, bytes, peer;

    template <class> FARPUT_DEVICE void run(const Context& pe, Place place) const {
        if (!is_symmetric(pe, Gets ? from : to, bytes, peer)) {
            return;
        }
        char* target = at<char>(to + place.first(bytes));
        const char* source = at<char>(from + place.first(bytes));
        if constexpr (Gets) {
            report_gone(pe, pe.get(target, source, place.share(bytes), narrow(peer), Block{}),
                        peer);
        } else {
            complete(pe, pe.put_nbi(target, source, place.share(bytes), narrow(peer), Block{}),
                     peer);
        }
    }
};

// The same for elements that lie apart.
template <bool Gets> struct StridedCall {
    u64 to, from, to_stride, from_stride, count, peer;

    template <class T> FARPUT_DEVICE void run(const Context& pe, Place place) const {
        const u64 bytes = extent(count, Gets ? from_stride : to_stride, sizeof(T));
        if (!is_symmetric(pe, Gets ? from : to, bytes, peer)) {
            return;
        }
        const u64 skipped = place.first(count) * sizeof(T);
        T* target = at<T>(to + skipped * to_stride);
        const T* source = at<T>(from + skipped * from_stride);
        const u64 own = place.share(count);
        if constexpr (Gets) {
            report_gone(pe,
                        pe.iget(target, source, to_stride, from_stride, own, narrow(peer), Block{}),
                        peer);
        } else {
            complete(pe,
                     pe.iput(target, source, to_stride, from_stride, own, narrow(peer), Block{}),
                     peer);
        }
    }
};

// A signal or an atomic begins with a fence, to follow what the stream's earlier kernels have put.
// Another PE's failure is no reason to hold it back.
FARPUT_DEVICE bool goes_on(Status fenced) {
    return fenced == Status::Ok || fenced == Status::PeerFailed;
}

// A signal, after a put that one block can do, which may be empty.
struct SignalCall {
    u64 to, from, bytes, signal, op, value, peer;

    template <class> FARPUT_DEVICE void run(const Context& pe, Place /*place*/) const {
        Status status = pe.fence(Block{});
        if (goes_on(status)) {
            status = pe.put_signal_nbi(at<char>(to), at<char>(from), bytes, at<u64>(signal),
                                       static_cast<SignalOp>(op), value, narrow(peer), Block{});
        }
        complete(pe, status, peer);
    }
};

// An atomic, whose old value goes to `old` unless that is 0. `kind` is as for `any_atomic`. Calling
// `Context` for each kind would take eight times as long to compile.
struct AtomicCall {
    u64 old, on, kind, operand, comparand, peer;

    template <class> FARPUT_DEVICE void run(const Context& pe, Place /*place*/) const {
        const u64 bytes = 4 << kind % 2;
        const Target word = locate(pe.detail_handle(), at<char>(on), bytes, bytes, narrow(peer));
        if (word.status != Status::Ok || !goes_on(pe.fence())) {
            return;
        }
        // Fetching is also what completes it.
        const Result<u64> result = fetch(pe.detail_handle(), word);
        report_gone(pe, result.status, peer);
        if (result.ok() && old != 0) {
            bytes == 8 ? store_host<8>(at<char>(old), result.value)
                       : store_host<4>(at<char>(old), result.value);
        }
    }

    FARPUT_DEVICE Result<u64> fetch(const Handle& handle, const Target& word) const {
        if (has(handle, FLAG_DEVICE_PEERS)) {
            return {any_atomic(kind, word.direct(handle), operand, comparand), Status::Ok};
        }
        return fetch_by_proxy(handle, word, kind, operand, comparand);
    }
};

struct WaitCall {
    u64 variables, count, compare, value;

    template <class T> FARPUT_DEVICE void run(const Context& pe, Place /*place*/) const {
        report_gone(pe, pe.wait_until_all(at<T>(variables), count, static_cast<Compare>(compare),
                                          from_bits<T>(value)));
    }
};

struct QuietCall {
    template <class> FARPUT_DEVICE void run(const Context& pe, Place /*place*/) const {
        pe.quiet();
    }
};

// A team of size 0 stands for the world.
FARPUT_DEVICE Team team_of(const Context& pe, const TeamId& id) {
    return id.detail_members.size == 0 ? Team(pe) : Team(pe, id);
}

// A collective that combines nothing.
struct TeamCall {
    enum Kind : u64 { SYNC, BARRIER, BROADCAST, FCOLLECT, ALLTOALL };

    TeamId id;
    u64 kind, to, from, bytes, root;

    template <class> FARPUT_DEVICE void run(const Context& pe, Place /*place*/) const {
        report_gone(pe, call(team_of(pe, id)));
    }

    FARPUT_DEVICE Status call(const Team& team) const {
        switch (kind) {
        case SYNC: return team.sync(Block{});
        case BARRIER: return team.barrier(Block{});
        case BROADCAST:
            return team.broadcast(at<char>(to), at<char>(from), bytes, narrow(root), Block{});
        case FCOLLECT: return team.fcollect(at<char>(to), at<char>(from), bytes, Block{});
        default: return team.alltoall(at<char>(to), at<char>(from), bytes, Block{});
        }
    }
};

struct ReduceCall {
    TeamId id;
    u64 scatters, to, from, count, reduction;

    template <class T> FARPUT_DEVICE void run(const Context& pe, Place /*place*/) const {
        const Team team = team_of(pe, id);
        const auto how = static_cast<Reduction>(reduction);
        report_gone(pe, scatters != 0
                            ? team.reduce_scatter(at<T>(to), at<T>(from), count, how, Block{})
                            : team.reduce(at<T>(to), at<T>(from), count, how, Block{}));
    }
};

} // namespace farput::detail
