// What each operation on a stream does, for Rust's `OnStream` and C++'s `Stream` alike. Each call's
// structure is a kernel's whole argument, and keeps nothing from launch to launch, so a graph can
// replay it. Its fields are generated from gpu/src/layout/stream.rs.
#pragma once

#include "../device.hpp"

namespace farput::detail {

// One block's place in the launch of a call.
struct Place {
    u64 block;
    u64 blocks;

    // How many of `count` items each block gets. It is a multiple of 256.
    FARPUT_DEVICE u64 each(u64 count) const {
        return ((count + blocks - 1) / blocks + 255) & ~255ULL;
    }
    FARPUT_DEVICE u64 first(u64 count) const { return block * each(count); }
    FARPUT_DEVICE u64 share(u64 count) const {
        const u64 left = first(count) < count ? count - first(count) : 0;
        return left < each(count) ? left : each(count);
    }
};

// A bad PE number is still out of range after this cast, so the call refuses it.
FARPUT_DEVICE int narrow(u64 number) { return static_cast<int>(number); }

// Whether the whole range is symmetric. If each block checked only its own part, a bad call would
// still write some data.
template <class Path>
FARPUT_DEVICE bool is_symmetric(const BasicContext<Path>& pe, u64 address, u64 bytes, u64 peer) {
    return check<Path>(pe.detail_handle(), at<char>(address), bytes, 1, narrow(peer)) == Status::Ok;
}

// Reports a failed or finished PE to the host, since no caller sees the status of an operation on a
// stream. Misuse and timeouts reach the host anyway. A PE's departure would reach it only while
// unacknowledged, or if a put was lost.
template <class Path>
FARPUT_DEVICE void report_gone(const BasicContext<Path>& pe, Status status, u64 peer = ~0ULL) {
    if ((status == Status::PeerFailed || status == Status::PeerFinished) && Block{}.rank() == 0) {
        store_host<8>(&at<Report>(pe.detail_handle().report)->awaited,
                      AWAITED_GONE | static_cast<u64>(status) << 32 | static_cast<u32>(peer));
    }
}

// Completes what this block has sent to `peer`, unless sending it failed.
template <class Path>
FARPUT_DEVICE void complete(const BasicContext<Path>& pe, Status sent, u64 peer) {
    if (sent == Status::Ok) {
        const Status done = lead(Block{}, [&] { return pe.quiet(narrow(peer)); });
        // The peer may finish as soon as it has the data, which is not an error.
        sent = done == Status::PeerFinished ? Status::Ok : done;
    }
    report_gone(pe, sent, peer);
}

// A put or a get of bytes.
template <bool Gets> struct CopyCall : CopyArguments {
    template <class, class Path>
    FARPUT_DEVICE void run(const BasicContext<Path>& pe, Place place) const {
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

// A strided put or get.
template <bool Gets> struct StridedCall : StridedArguments {
    template <class T, class Path>
    FARPUT_DEVICE void run(const BasicContext<Path>& pe, Place place) const {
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

// Whether a signal or atomic proceeds after its opening fence, which orders it after the puts of
// the stream's earlier kernels. Another PE's failure does not cancel it.
FARPUT_DEVICE bool goes_on(Status fenced) {
    return fenced == Status::Ok || fenced == Status::PeerFailed;
}

struct SignalCall : SignalArguments {
    template <class, class Path>
    FARPUT_DEVICE void run(const BasicContext<Path>& pe, Place /*place*/) const {
        Status status = pe.fence(Block{});
        if (goes_on(status)) {
            status =
                pe.put_signal_nbi(at<char>(put.to), at<char>(put.from), put.bytes, at<u64>(signal),
                                  static_cast<SignalOp>(op), value, narrow(put.peer), Block{});
        }
        complete(pe, status, put.peer);
    }
};

// An atomic on a stream always fetches, since waiting for the old value also completes it.
struct AtomicCall : AtomicArguments {
    template <class, class Path>
    FARPUT_DEVICE void run(const BasicContext<Path>& pe, Place /*place*/) const {
        if (!goes_on(pe.fence())) {
            return;
        }
        const Result<u64> result = call_out_of_line<Path, Access::Fetch>(
            pe.detail_handle(), 0, at<char>(on), bytes, narrow(peer),
            OP_LONG_ATOMIC + 2 * op + bytes / 8, operand, comparand);
        report_gone(pe, result.status, peer);
        if (result.ok() && old != 0) {
            bytes == 8 ? store_host<8>(at<char>(old), result.value)
                       : store_host<4>(at<char>(old), result.value);
        }
    }
};

struct WaitCall : WaitArguments {
    template <class T, class Path>
    FARPUT_DEVICE void run(const BasicContext<Path>& pe, Place /*place*/) const {
        report_gone(pe, pe.wait_until_all(at<T>(variables), count, static_cast<Compare>(compare),
                                          from_bits<T>(value)));
    }
};

struct QuietCall {
    template <class, class Path>
    FARPUT_DEVICE void run(const BasicContext<Path>& pe, Place /*place*/) const {
        pe.quiet();
    }
};

} // namespace farput::detail
