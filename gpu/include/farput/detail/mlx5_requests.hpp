// Turns operations on one PE's heap into work requests. `within` is an offset from the heap's
// start.
#pragma once

#include "mlx5_queue.hpp"

namespace farput::detail::mlx5 {

// What follows a put: `OP_PUT_SIGNAL_SET` or `_ADD` on a word of the heap, or else nothing.
struct TrailingSignal {
    u64 opcode;
    u64 within;
    u64 value;

    FARPUT_DEVICE bool signals() const { return opcode != OP_PUT && opcode != OP_GET; }
};

// As on a ring, an operation that does not wait leaves it to a quiet to report a lost peer.
FARPUT_DEVICE Status started(Result<u64> end) {
    const bool lost = end.status == Status::PeerFailed || end.status == Status::PeerFinished;
    return lost ? Status::Ok : end.status;
}

FARPUT_DEVICE Status finished(const Pair& pair, Result<u64> end) {
    return end.ok() ? wait_for_entries(pair.producer, pair.queue, end.value, true) : end.status;
}

FARPUT_DEVICE Keyed remote(const Pair& pair, u64 within) {
    return {pair.queue->remote_address + within, pair.queue->remote_key};
}

FARPUT_DEVICE Entry signal_entry(const Pair& pair, const TrailingSignal& trailing_signal) {
    const Keyed variable = remote(pair, trailing_signal.within);
    return trailing_signal.opcode == OP_PUT_SIGNAL_ADD
               ? atomic_entry(MLX5_FETCH_ADD, variable, trailing_signal.value, 0, result(pair, 0))
               : store_entry(variable, trailing_signal.value, 8);
}

FARPUT_OUTLINED Status post_store(const Pair& pair, u64 within, u64 value, u64 bytes) {
    const Entry entry = store_entry(remote(pair, within), value, bytes);
    return started(post(pair, 1, &entry));
}

// A read of `operand` bytes, or an atomic. Unless `word` is 0, it waits for the value to arrive in
// that result word.
FARPUT_OUTLINED Result<u64> post_fetch(const Pair& pair, u64 opcode, u64 within, u64 operand,
                                       u64 comparand, u64 word) {
    const Keyed from = remote(pair, within);
    const Entry entry = opcode == MLX5_READ
                            ? copy_entry(opcode, from, result(pair, word), operand)
                            : atomic_entry(opcode, from, operand, comparand, result(pair, word));
    const Result<u64> end = post(pair, 1, &entry);
    if (word == 0) {
        return {0, started(end)};
    }
    const Status status = finished(pair, end);
    return {acquire_host<8>(at<u64>(pair.table->results) + word), status};
}

// A put of up to `MOST_INLINE` bytes from any memory, which may be reused on return.
FARPUT_OUTLINED Status post_inline(const Pair& pair, u64 within, const void* source, u64 bytes,
                                   TrailingSignal trailing_signal) {
    const Entry entries[2] = {inline_entry(remote(pair, within), source, bytes),
                              signal_entry(pair, trailing_signal)};
    const u32 first = bytes == 0 ? 1 : 0;
    const u32 end = trailing_signal.signals() ? 2 : 1;
    return first == end ? stopped(pair.producer)
                        : started(post(pair, end - first, entries + first));
}

// A put or get of at least one byte. If it `waits`, its local side is free on return.
FARPUT_OUTLINED Status post_copy(const Pair& pair, u64 within, Keyed local, u64 bytes,
                                 TrailingSignal trailing_signal, bool waits) {
    const u64 opcode = trailing_signal.opcode == OP_GET ? MLX5_READ : MLX5_WRITE;
    Result<u64> end{0, Status::Ok};
    for (u64 sent = 0; sent < bytes && started(end) == Status::Ok;) {
        const u64 piece = bytes - sent < pair.table->largest ? bytes - sent : pair.table->largest;
        const Entry entries[2] = {
            copy_entry(opcode, remote(pair, within + sent), local + sent, piece),
            signal_entry(pair, trailing_signal)};
        sent += piece;
        end = post(pair, sent == bytes && trailing_signal.signals() ? 2 : 1, entries);
    }
    return waits ? finished(pair, end) : started(end);
}

// Completes all that was posted, before an operation goes to the same PE by proxy.
FARPUT_OUTLINED Status drain(const Pair& pair) {
    const Status status = finished(pair, {load_device(&pair.queue->reserved), Status::Ok});
    if (status != Status::Ok) {
        // The proxy's operation is lost too. Counting it makes the next quiet report that.
        add_device(&pair.queue->reserved, 1);
    }
    return status;
}

// Completes every entry that any thread has reserved so far in `count` queues.
FARPUT_OUTLINED Status complete(const Producer& producer, Mlx5Queue* queues, u64 count) {
    Status outcome = Status::Ok;
    for (Mlx5Queue* queue = queues; queue < queues + count; ++queue) {
        const u64 end = load_device(&queue->reserved);
        if (end > load_device(&queue->acknowledged_lost)) {
            const Status status = wait_for_entries(producer, queue, end, false);
            if (started({end, status}) != Status::Ok) {
                return status;
            }
            outcome = status == Status::Ok ? outcome : Status::PeerFailed;
        }
    }
    return outcome;
}

} // namespace farput::detail::mlx5
