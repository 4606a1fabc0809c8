// A GPU atomic whose operation and width are chosen at run time.
#pragma once

#include "platform.hpp"

namespace farput::detail {

template <class Word> FARPUT_DEVICE u64 any_atomic_on(u64 op, Word* word, u64 first, u64 second) {
    const auto operand = static_cast<Word>(first);
    const auto comparand = static_cast<Word>(second);
    switch (op) {
    case ATOMIC_SWAP: return atomic_direct<ATOMIC_SWAP>(word, operand, comparand);
    case ATOMIC_COMPARE_SWAP: return atomic_direct<ATOMIC_COMPARE_SWAP>(word, operand, comparand);
    case ATOMIC_ADD: return atomic_direct<ATOMIC_ADD>(word, operand, comparand);
    case ATOMIC_AND: return atomic_direct<ATOMIC_AND>(word, operand, comparand);
    case ATOMIC_OR: return atomic_direct<ATOMIC_OR>(word, operand, comparand);
    case ATOMIC_XOR: return atomic_direct<ATOMIC_XOR>(word, operand, comparand);
    case ATOMIC_FLOAT_ADD: return atomic_direct<ATOMIC_FLOAT_ADD>(word, operand, comparand);
    default: return atomic_direct<ATOMIC_FETCH>(word, operand, comparand);
    }
}

// `kind` is twice the number of the operation, plus 1 for a word of 64 bits. Returns the old value.
FARPUT_DEVICE u64 any_atomic(u64 kind, void* word, u64 operand, u64 comparand) {
    return kind % 2 == 1 ? any_atomic_on(kind / 2, static_cast<u64*>(word), operand, comparand)
                         : any_atomic_on(kind / 2, static_cast<u32*>(word), operand, comparand);
}

} // namespace farput::detail
