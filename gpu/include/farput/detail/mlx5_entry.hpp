// The bytes of mlx5's work queue entries and completions.
#pragma once

#include "mlx5_platform.hpp"

namespace farput::detail::mlx5 {

// Registered memory, as the NIC names it.
struct Keyed {
    u64 address;
    u64 key;

    FARPUT_DEVICE Keyed operator+(u64 bytes) const { return {address + bytes, key}; }
};

// The most inline data that fits in one queue slot, after the control and address segments and the
// length field.
constexpr u64 MOST_INLINE = 28;

// A work request of up to four 16-byte segments. The first, the control segment, depends on the
// entry's index in the queue.
struct Entry {
    u64 opcode;
    u64 segments;
    Keyed remote;
    // The third and fourth segments, as they lie in memory.
    u64 tail[4];

    // The entry's first eight bytes, which are also what rings the doorbell.
    FARPUT_DEVICE u64 control(u64 index, u64 pair) const {
        return big_endian((index & 0xffff) << 40 | opcode << 32 | pair << 8 | segments);
    }

    // Every entry asks for a completion, so completion `index` is that of entry `index`. One that
    // is `fenced` starts only when the reads and atomics before it have ended.
    FARPUT_DEVICE void write(u64* slot, u64 index, u64 pair, bool fenced) const {
        const u64 flags = MLX5_SIGNALLED | (fenced ? MLX5_FENCED : 0);
        store_pair(slot, control(index, pair), big_endian(flags << 32));
        store_pair(slot + 2, big_endian(remote.address), big_endian(remote.key << 32));
        store_pair(slot + 4, tail[0], tail[1]);
        if (segments == 4) {
            store_pair(slot + 6, tail[2], tail[3]);
        }
    }
};

// A write or a read of 1 to 2^31 - 1 bytes.
FARPUT_DEVICE Entry copy_entry(u64 opcode, Keyed remote, Keyed local, u64 bytes) {
    return {opcode, 3, remote, {big_endian(bytes << 32 | local.key), big_endian(local.address)}};
}

// A write of the low `bytes` of `value`.
FARPUT_DEVICE Entry store_entry(Keyed remote, u64 value, u64 bytes) {
    const u64 length = big_endian((MLX5_INLINE | bytes) << 32);
    return {MLX5_WRITE, 3, remote, {length | value << 32, value >> 32}};
}

// A write of 1 to `MOST_INLINE` bytes, which are read now.
FARPUT_DEVICE Entry inline_entry(Keyed remote, const void* source, u64 bytes) {
    Entry entry = store_entry(remote, 0, bytes);
    entry.segments = bytes <= 12 ? 3 : 4;
    for (u64 nth = 0; nth < MOST_INLINE; ++nth) {
        const u64 byte = nth < bytes ? static_cast<const unsigned char*>(source)[nth] : 0;
        entry.tail[(4 + nth) / 8] |= byte << (4 + nth) % 8 * 8;
    }
    return entry;
}

// A fetch-add or compare-and-swap of 8 bytes, whose old value lands in `result`.
FARPUT_DEVICE Entry atomic_entry(u64 opcode, Keyed remote, u64 operand, u64 comparand,
                                 Keyed result) {
    const Entry data = copy_entry(opcode, remote, result, 8);
    return {opcode,
            4,
            remote,
            {big_endian(operand), big_endian(comparand), data.tail[0], data.tail[1]}};
}

// Encodes `count` for a doorbell record, of which the NIC reads the low `bits` bits.
FARPUT_DEVICE u64 record(u64 count, u32 bits) {
    return big_endian((count & ((1ULL << bits) - 1)) << 32);
}

enum class Outcome { Pending, Done, Failed };

// Decodes the state of entry `index` from the last eight bytes of its completion slot.
FARPUT_DEVICE Outcome outcome_of(u64 last_word, u64 index, u64 slots) {
    const u64 opcode = last_word >> 60;
    const bool odd_lap = (index & slots) != 0;
    if (opcode == MLX5_NO_COMPLETION || ((last_word >> 56 & 1) != 0) != odd_lap) {
        return Outcome::Pending;
    }
    return opcode == MLX5_COMPLETED ? Outcome::Done : Outcome::Failed;
}

} // namespace farput::detail::mlx5
