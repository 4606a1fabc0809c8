// A block's three ways of moving rows: copying, summing, and casting to FP8.
#pragma once

#include "machine.hpp"

namespace farput::ep {

// A block describes this many rows at once in shared memory, with this many entries for them in
// all.
constexpr u32 BATCH_ROWS = 256;
constexpr u32 BATCH_ENTRIES = 2048;

FARPUT_DEVICE u32 rows_in_batch(u32 entries_each) {
    if (entries_each <= BATCH_ENTRIES / BATCH_ROWS) {
        return BATCH_ROWS;
    }
    return BATCH_ENTRIES / entries_each;
}

// Cuts rows into pieces of `Vectors` for each lane, and shares them among the warps. It calls
// `body(row, offsets)` with this lane's byte offsets, some of which may be past the row's end.
template <u32 Vectors, class Body> FARPUT_DEVICE void each_piece(u32 rows, u32 bytes, Body body) {
    constexpr u32 PIECE_BYTES = 16 * LANES * Vectors;
    const u32 pieces = divide_up(bytes, PIECE_BYTES);
    FARPUT_ROLLED
    for (u32 nth = thread() / LANES; nth < rows * pieces; nth += WARPS) {
        const u32 row = nth / pieces;
        body(row, (nth - row * pieces) * PIECE_BYTES + thread() % LANES * 16);
    }
}

// Reads each of some rows once, at `from(row)`, and writes it to `to(row, nth)` for every `nth`
// below `copies(row)`.
template <Reuse Source, Reuse Target, class Copies, class From, class To>
FARPUT_DEVICE void copy_rows(u32 rows, u32 bytes, Copies copies, From from, To to) {
    constexpr u32 VECTORS = 4;
    constexpr u32 STRIDE = 16 * LANES;
    each_piece<VECTORS>(rows, bytes, [&](u32 row, u32 offset) {
        const u32 count = copies(row);
        if (count == 0) {
            return;
        }
        const u64 source = from(row) + offset;
        Vector values[VECTORS];
        FARPUT_UNROLLED
        for (u32 v = 0; v < VECTORS; ++v) {
            if (offset + v * STRIDE < bytes) {
                values[v] = load<Source>(source + u64{v} * STRIDE);
            }
        }
        FARPUT_ROLLED
        for (u32 nth = 0; nth < count; ++nth) {
            const u64 target = to(row, nth) + offset;
            FARPUT_UNROLLED
            for (u32 v = 0; v < VECTORS; ++v) {
                if (offset + v * STRIDE < bytes) {
                    store<Target>(target + u64{v} * STRIDE, values[v]);
                }
            }
        }
    });
}

// The same with one copy of each row.
template <Reuse Source, Reuse Target, class From, class To>
FARPUT_DEVICE void move_rows(u32 rows, u32 bytes, From from, To to) {
    copy_rows<Source, Target>(
        rows, bytes, [](u32) { return 1U; }, from, [&](u32 row, u32) { return to(row); });
}

FARPUT_DEVICE void unpack(const Vector& vector, float (&values)[8]) {
    FARPUT_UNROLLED
    for (u32 pair = 0; pair < 4; ++pair) {
        const auto bits =
            static_cast<u32>((pair < 2 ? vector.low : vector.high) >> 32 * (pair % 2));
        values[2 * u64{pair}] = bits_as<float>(bits << 16);
        values[2 * u64{pair} + 1] = bits_as<float>(bits & 0xffff0000);
    }
}

FARPUT_DEVICE Vector pack(const float (&values)[8]) {
    const auto half = [&](const float* four) {
        return u64{pack_bfloat16(four[2], four[3])} << 32 | pack_bfloat16(four[0], four[1]);
    };
    return {half(values), half(values + 4)};
}

FARPUT_DEVICE void add_weighted(float (&totals)[8], const Vector& term, float weight) {
    float values[8];
    unpack(term, values);
    FARPUT_UNROLLED
    for (u32 nth = 0; nth < 8; ++nth) {
        totals[nth] += weight * values[nth];
    }
}

// A batch of weighted sums of `bfloat16` rows. It lives in shared memory.
struct Sums {
    // Marks the address of a row in this GPU's mailbox, which begins a line and is needed only
    // once. It is then dropped from the cache, so that it is never written to memory.
    static constexpr u64 SPENT = 1;

    // Each sum has `width` entries here. An address of 0 is no term.
    u64 terms[BATCH_ENTRIES];
    float weights[BATCH_ENTRIES];
    // Where each sum goes, or 0 if it is not wanted.
    u64 targets[BATCH_ROWS];
    u32 counts[BATCH_ROWS];

    // Computes the sums that the block has described. Terms are added in their order, as floats.
    template <Reuse Source, Reuse Target> FARPUT_DEVICE void run(u32 sums, u32 width, u32 bytes) {
        sync();
        each(sums, [&](u32 sum) {
            u32 kept = sum * width;
            FARPUT_ROLLED
            for (u32 entry = sum * width; entry < (sum + 1) * width; ++entry) {
                if (const u64 term = terms[entry]; term != 0) {
                    terms[kept] = term;
                    weights[kept++] = weights[entry];
                }
            }
            counts[sum] = kept - sum * width;
        });
        sync();
        each_piece<VECTORS>(sums, bytes, [&](u32 sum, u32 offset) {
            if (targets[sum] != 0) {
                add_piece<Source, Target>(sum * width, counts[sum], targets[sum], offset, bytes);
            }
        });
        sync();
    }

  private:
    // A thread has this many vectors, of this many terms, in flight.
    static constexpr u32 VECTORS = 2;
    static constexpr u32 TERMS = 2;
    static constexpr u32 STRIDE = 16 * LANES;

    template <Reuse Source, Reuse Target>
    FARPUT_DEVICE void add_piece(u32 first, u32 count, u64 target, u32 offset, u32 bytes) const {
        float totals[VECTORS][8] = {};
        FARPUT_ROLLED
        for (u32 next = first; next < first + count; next += TERMS) {
            Vector loaded[TERMS][VECTORS];
            FARPUT_UNROLLED
            for (u32 t = 0; t < TERMS; ++t) {
                FARPUT_UNROLLED
                for (u32 v = 0; v < VECTORS; ++v) {
                    if (next + t < first + count && offset + v * STRIDE < bytes) {
                        loaded[t][v] =
                            load<Source>((terms[next + t] & ~SPENT) + offset + u64{v} * STRIDE);
                    }
                }
            }
            FARPUT_UNROLLED
            for (u32 t = 0; t < TERMS; ++t) {
                FARPUT_UNROLLED
                for (u32 v = 0; v < VECTORS && next + t < first + count; ++v) {
                    add_weighted(totals[v], loaded[t][v], weights[next + t]);
                }
            }
        }
        FARPUT_UNROLLED
        for (u32 v = 0; v < VECTORS; ++v) {
            if (offset + v * STRIDE < bytes) {
                store<Target>(target + offset + u64{v} * STRIDE, pack(totals[v]));
            }
        }
        // The lanes then take one line of the piece each, for several terms at once.
        constexpr u32 LINES = VECTORS * STRIDE / 128;
        const u32 lane = thread() % LANES;
        Warp{}.sync();
        FARPUT_ROLLED
        for (u32 nth = lane; nth < count * LINES; nth += LANES) {
            const u64 term = terms[first + nth / larger(LINES, 1U)];
            const u32 line = offset - 16 * lane + nth % larger(LINES, 1U) * 128;
            if ((term & SPENT) != 0 && line < bytes) {
                discard(term - SPENT + line);
            }
        }
    }
};

// Casts a vector to FP8 at `to`, given its group's largest magnitude, and returns the group's
// scale.
FARPUT_DEVICE float cast_vector(const Vector& vector, float largest, u32 format, u64 to) {
    constexpr float LARGEST_FP8 = 448;
    float scale = largest * (1 / LARGEST_FP8);
    float factor = 0;
    if (format == FP8) {
        factor = LARGEST_FP8 / largest;
    } else {
        const u32 exponent = smaller((bits_as<u32>(scale) + 0x7fffff) >> 23, 253U);
        scale = bits_as<float>(exponent << 23);
        factor = bits_as<float>((254 - exponent) << 23);
    }
    float values[8];
    unpack(vector, values);
    const auto half = [&](u32 first) {
        const float* four = values + first;
        return pack_fp8(four[0] * factor, four[1] * factor) |
               pack_fp8(four[2] * factor, four[3] * factor) << 16;
    };
    at<u64>(to) = u64{half(4)} << 32 | half(0);
    return scale;
}

// Casts rows of `bfloat16` at `from(row)` to FP8 at `to(row)`, with their scales right after them.
template <class From, class To>
FARPUT_DEVICE void cast_rows(u32 rows, u32 hidden, u32 format, From from, To to) {
    constexpr u32 STRIDE = 16 * LANES;
    const u32 bytes = 2 * hidden;
    each_piece<CAST_VECTORS>(rows, bytes, [&](u32 row, u32 offset) {
        const u64 source = from(row) + offset;
        const u64 target = to(row);
        Vector vectors[CAST_VECTORS];
        float largest[CAST_VECTORS];
        FARPUT_UNROLLED
        for (u32 v = 0; v < CAST_VECTORS; ++v) {
            if (offset + v * STRIDE < bytes) {
                vectors[v] = load<Reuse::Soon>(source + u64{v} * STRIDE);
            }
        }
        FARPUT_UNROLLED
        for (u32 v = 0; v < CAST_VECTORS; ++v) {
            float values[8];
            unpack(vectors[v], values);
            largest[v] = 1e-4F;
            FARPUT_UNROLLED
            for (const float value : values) {
                largest[v] = fmaxf(largest[v], fabsf(value));
            }
        }
        spread_largest(largest);
        FARPUT_UNROLLED
        for (u32 v = 0; v < CAST_VECTORS; ++v) {
            const u32 place = offset + v * STRIDE;
            if (place >= bytes) {
                break;
            }
            const float scale = cast_vector(vectors[v], largest[v], format, target + place / 2);
            const u32 group = place / 256;
            if (place % 256 == 0 && format != FP8_UE8M0) {
                at<float>(target + hidden, group) = scale;
            } else if (place % 256 == 0) {
                at<u8>(target + hidden, group) = static_cast<u8>(bits_as<u32>(scale) >> 23);
                FARPUT_ROLLED
                for (u32 spare = group + 1; place + 256 == bytes && spare % 4 != 0; ++spare) {
                    at<u8>(target + hidden, spare) = 0;
                }
            }
        }
    });
}

} // namespace farput::ep
