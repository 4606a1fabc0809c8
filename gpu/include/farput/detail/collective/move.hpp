// Copying and reducing arrays of any alignment. Stores are whole aligned vectors wherever they can
// be, and the loads are shifted to suit them.
#pragma once

#include <farput/detail/collective/total.hpp>

namespace farput::detail::collective {

constexpr u32 RUN = RUN_BYTES;

// How many vectors each thread of a copy has in flight.
constexpr u32 COPY_DEPTH = RUN_BYTES / 32 / sizeof(Vector);

// Splits a byte range into aligned vectors, with a head and a tail of under 16 bytes each.
struct Cut {
    u32 head;
    u32 vectors;
    u32 edges;

    FARPUT_DEVICE Cut(u64 start, u32 bytes)
        : head(smaller((0 - static_cast<u32>(start)) % 16, bytes)), vectors((bytes - head) / 16),
          edges(bytes - 16 * vectors) {}

    // The offset in the range of the `nth` byte of the head and tail.
    FARPUT_DEVICE u32 edge(u32 nth) const { return nth < head ? nth : nth + 16 * vectors; }
};

// The threads that copy one run together: a warp, or the whole block if that is smaller.
struct Crew {
    u32 size = smaller(CREW_LANES, block_size());
    u32 count = block_size() / size;
    // Crews are numbered from the end of the block, since a short reduction uses its first threads.
    u32 number = count - 1 - thread_in_block() / size;
    u32 rank = thread_in_block() % size;
};

// The indices of up to `Depth` vectors that one thread has in flight. They start at `first`, are
// `apart` from each other, and stay below `end`. There is at least one.
template <u32 Depth> struct Share {
    u32 first, apart, end;

    // Calls `step` with each vector's number and its distance in bytes from the first.
    template <class Step> FARPUT_DEVICE void each(Step step) const {
        FARPUT_UNROLLED
        for (u32 nth = 0; nth < Depth; ++nth) {
            if (nth == 0 || first + nth * apart < end) {
                step(nth, 16 * nth * apart);
            }
        }
    }
};

// A crew copies up to `RUN_BYTES`.
template <Reuse Target, Reuse Source>
FARPUT_DEVICE void copy_run(const Crew& crew, u64 to, u64 from, u32 bytes) {
    const Cut cut(to, bytes);
    const u64 target = to + cut.head;
    const u64 source = from + cut.head;
    FARPUT_ROLLED
    for (u32 first = crew.rank; first < cut.vectors; first += COPY_DEPTH * crew.size) {
        Vector values[COPY_DEPTH];
        const Share<COPY_DEPTH> own{first, crew.size, cut.vectors};
        const u32 skipped = 16 * first;
        if (source % 16 == 0) {
            own.each([&](u32 nth, u32 at) { values[nth] = load<Source>(source + skipped + at); });
        } else {
            own.each([&](u32 nth, u32 at) { values[nth] = load_unaligned(source + skipped + at); });
        }
        own.each([&](u32 nth, u32 at) { store<Target>(target + skipped + at, values[nth]); });
    }
    FARPUT_ROLLED
    for (u32 nth = crew.rank; nth < cut.edges; nth += crew.size) {
        *pointer<char>(to + cut.edge(nth)) = *pointer<char>(from + cut.edge(nth));
    }
}

// One of `blocks` blocks does its part of a copy.
FARPUT_OUTLINED void copy_part(u64 to, u64 from, u64 bytes, u32 block, u32 blocks) {
    const Crew crew{};
    const u64 stride = u64{blocks} * crew.count * RUN_BYTES;
    for (u64 at = (u64{crew.number} * blocks + block) * RUN_BYTES;
         at < bytes && crew.number < crew.count; at += stride) {
        const auto run = static_cast<u32>(clip(at, RUN_BYTES, bytes));
        copy_run<Reuse::Soon, Reuse::Soon>(crew, to + at, from + at, run);
    }
}

// `Arrays` is a `Fold`, or anything with its fields.
template <class Arrays> FARPUT_DEVICE Operator operator_of(const Arrays& fold) {
    return {static_cast<ElementType>(fold.element), static_cast<Reduction>(fold.reduction)};
}

// Reduces whole vectors. A thread has `Depth` vectors of each of `Width` sources in flight.
template <class T, u32 Depth, u32 Width, bool Aligned, class Arrays>
FARPUT_DEVICE void fold_vectors(const Arrays& fold, u64 start, u32 vectors) {
    const u32 threads = block_size();
    const auto count = static_cast<u32>(fold.source_count);
    const auto targets = static_cast<u32>(fold.target_count);
    const Operator how = operator_of(fold);
    FARPUT_ROLLED
    for (u32 vector = thread_in_block(); vector < vectors; vector += Depth * threads) {
        const u64 at = start + 16ULL * vector;
        const Share<Depth> own{vector, threads, vectors};
        Total<T, 2 * Depth> total{};
        FARPUT_ROLLED
        for (u32 first = 0; first < count; first += Width) {
            u64 words[Width][2 * Depth] = {};
            FARPUT_UNROLLED
            for (u32 source = 0; source < Width; ++source) {
                if (source == 0 || first + source < count) {
                    const u64 address = fold.sources[first + source] + at;
                    own.each([&](u32 nth, u32 further) {
                        const Vector value = Aligned ? load<Reuse::Soon>(address + further)
                                                     : load_unaligned(address + further);
                        words[source][2 * nth] = value.low;
                        words[source][2 * nth + 1] = value.high;
                    });
                }
            }
            first == 0 ? total.start(words[0]) : total.add(words[0], how);
            FARPUT_UNROLLED
            for (u32 source = 1; source < Width; ++source) {
                if (first + source < count) {
                    total.add(words[source], how);
                }
            }
        }
        u64 result[2 * Depth];
        FARPUT_UNROLLED
        for (u32 nth = 0; nth < 2 * Depth; ++nth) {
            result[nth] = total.word(nth);
        }
        FARPUT_ROLLED
        for (u32 target = 0; target < targets; ++target) {
            const u64 address = fold.targets[target] + at;
            own.each([&](u32 nth, u32 further) {
                store<Reuse::Soon>(address + further, {result[2 * nth], result[2 * nth + 1]});
            });
        }
    }
}

template <class T, class Arrays>
FARPUT_DEVICE void fold_edges(const Arrays& fold, u64 start, const Cut& cut) {
    using Bits = Unsigned<sizeof(T)>;
    FARPUT_ROLLED
    for (u32 nth = thread_in_block() * sizeof(T); nth < cut.edges;
         nth += block_size() * sizeof(T)) {
        const u64 at = start + cut.edge(nth);
        Total<T, 1> total;
        total.start({*pointer<Bits>(fold.sources[0] + at)});
        FARPUT_ROLLED
        for (u32 rank = 1; rank < fold.source_count; ++rank) {
            total.add({*pointer<Bits>(fold.sources[rank] + at)}, operator_of(fold));
        }
        FARPUT_ROLLED
        for (u32 target = 0; target < fold.target_count; ++target) {
            *pointer<Bits>(fold.targets[target] + at) = static_cast<Bits>(total.word(0));
        }
    }
}

// Whether every source has the same alignment modulo 16 as the targets.
template <class Arrays> FARPUT_DEVICE bool is_aligned(const Arrays& fold) {
    u64 differences = 0;
    for (u32 nth = 0; nth < static_cast<u32>(fold.source_count); ++nth) {
        differences |= fold.sources[nth] ^ fold.targets[0];
    }
    return differences % 16 == 0;
}

template <class T> struct RangeReduction {
    template <class Arrays>
    static FARPUT_DEVICE void run(const Arrays& fold, u64 start, const Cut& cut, bool aligned) {
        // Narrow integers need a lot of code per vector and are rarely reduced, so unroll less.
        constexpr bool IS_NARROW = sizeof(T) < 4 && !IS_FLOAT16<T>;
        fold_edges<T>(fold, start, cut);
        if (!aligned) {
            fold_vectors<T, 2, 1, false>(fold, start + cut.head, cut.vectors);
        } else if (sizeof(T) == 1 && fold.source_count == 1) {
            // Collectives that only move data have bytes for elements, and one source.
            fold_vectors<u64, COPY_DEPTH, 1, true>(fold, start + cut.head, cut.vectors);
        } else if (IS_NARROW || fold.source_count <= 2) {
            fold_vectors<T, IS_NARROW ? 2 : 4, 2, true>(fold, start + cut.head, cut.vectors);
        } else if constexpr (!IS_NARROW) {
            fold_vectors<T, 2, 4, true>(fold, start + cut.head, cut.vectors);
        }
    }
};

// The block reduces `bytes` of the arrays, from `start` on.
template <class Arrays> FARPUT_OUTLINED void fold_range(const Arrays& fold, u64 start, u32 bytes) {
    with_type<RangeReduction>(static_cast<ElementType>(fold.element), fold, start,
                              Cut(fold.targets[0] + start, bytes), is_aligned(fold));
}

// How many bytes each of `blocks` blocks reduces at a time.
FARPUT_DEVICE u32 share_of(u64 bytes, u32 blocks) {
    constexpr u32 GRAIN = 512;
    // Keeping the blocks' addresses close together lets them share open DRAM pages.
    constexpr u32 LONGEST = 32 << 10;
    return bytes >= u64{blocks} * LONGEST
               ? LONGEST
               : (static_cast<u32>(bytes / GRAIN) + blocks) / blocks * GRAIN;
}

// Calls `body` with the start and length of each share that belongs to block number `block`.
template <class Body>
FARPUT_DEVICE void for_each_share(u64 bytes, u32 share, u32 block, u32 blocks, Body body) {
    FARPUT_ROLLED
    for (u64 start = u64{block} * share; start < bytes; start += u64{blocks} * share) {
        body(start, static_cast<u32>(clip(start, share, bytes)));
    }
}

// Reduces those shares.
template <class Arrays>
FARPUT_DEVICE void fold_part(const Arrays& fold, u64 bytes, u32 share, u32 block, u32 blocks) {
    for_each_share(bytes, share, block, blocks,
                   [&](u64 start, u32 length) { fold_range(fold, start, length); });
}

} // namespace farput::detail::collective
