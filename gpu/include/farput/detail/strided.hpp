// Strided puts and gets. The group's threads share the elements, and move them word by word.
#pragma once

#include "transfer.hpp"

namespace farput::detail {

// Elements of `words` words each. Strides count bytes.
struct Strided {
    u64 remote;
    u64 remote_stride;
    u64 local;
    u64 local_stride;
    u64 count;
    u64 words;
};

// Calls `move` with the two addresses of each of this thread's words, until it fails.
template <unsigned Word, class Group, class Move>
FARPUT_DEVICE Status for_each_word(Group group, const Strided& shape, Move move) {
    Status status = Status::Ok;
    for (u64 word = group.rank(); word < shape.count * shape.words && status == Status::Ok;
         word += group.size()) {
        const u64 element = shape.words == 1 ? word : word / shape.words;
        const u64 inside = (word - element * shape.words) * Word;
        status = move(shape.remote + element * shape.remote_stride + inside,
                      at<Unsigned<Word>>(shape.local + element * shape.local_stride + inside));
    }
    return status;
}

template <class Path, bool Gets, unsigned Word, class Group>
FARPUT_OUTLINED Status strided_out_of_line(Caller caller, const Strided& shape, u64 bytes, u32 pe) {
    const Group group;
    const Producer producer = producer_of(caller);
    Target first = target_of(caller, shape.remote, pe);
    if (const Status located = locate(producer, first, bytes, Word); located != Status::Ok) {
        return located;
    }
    group.sync();
    const auto move = [&](u64 remote, Unsigned<Word>* own) {
        Target target = first;
        target.offset += remote - shape.remote;
        Unsigned<Word> bits{};
        if constexpr (Gets) {
            const Result<u64> loaded =
                scalar_on<Path, Access::Load>(producer, target, OP_LOAD + LOG2<Word>);
            bits = static_cast<Unsigned<Word>>(loaded.value);
            if (loaded.ok()) {
                copy_bits(own, &bits, Word);
            }
            return loaded.status;
        } else {
            copy_bits(&bits, own, Word);
            return scalar_on<Path, Access::Store>(producer, target, OP_STORE + LOG2<Word>, bits)
                .status;
        }
    };
    return agree(group, for_each_word<Word>(group, shape, move));
}

// Strides count elements.
template <class Path, bool Gets, class T, class Group>
FARPUT_DEVICE Status strided(const Handle& handle, Group group, const T* symmetric,
                             u64 remote_stride, const T* local, u64 local_stride, u64 count,
                             int pe) {
    constexpr unsigned WORD = alignof(T) < 8 ? alignof(T) : 8;
    using Word = Unsigned<WORD>;
    const u64 bytes = extent(count, remote_stride, sizeof(T));
    const auto shape_at = [&](u64 remote) {
        return Strided{
            remote, remote_stride * sizeof(T), address_of(local), local_stride * sizeof(T),
            count,  sizeof(T) / WORD};
    };
    const bool inside = in_heap(handle, symmetric, bytes, WORD);
    if (__builtin_expect(all_of(inside, reaches<Path>(handle, pe)), 1)) {
        const auto move = [](u64 remote, Word* own) {
            Word* word = global(at<Word>(remote));
            *(Gets ? own : word) = load_piece<Gets>(Gets ? word : own);
            return Status::Ok;
        };
        group.sync();
        keep_accesses_apart();
        for_each_word<WORD>(group, shape_at(address_of(peer_address(handle, symmetric, pe))), move);
        keep_accesses_apart();
        group.sync();
        return Status::Ok;
    }
    if (!accepts<Path>(handle)) {
        return Status::WrongVersion;
    }
    const bool checked = all_of(inside, is_pe(handle, pe));
    return strided_out_of_line<Path, Gets, WORD, Group>(
        caller_of(handle, checked ? CALL_CHECKED : 0),
        shape_at(place_of(handle, symmetric, checked)), bytes, pe);
}

} // namespace farput::detail
