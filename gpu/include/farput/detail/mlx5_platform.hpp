// What posting to a NIC needs of a platform, beyond platform.hpp.
#pragma once

#include "platform.hpp"

namespace farput::detail::mlx5 {

// Turns a word into the NIC's byte order, or back.
FARPUT_DEVICE u64 big_endian(u64 word) {
#if defined(__CUDACC__) && !defined(__HIP__)
    const u64 high = __byte_perm(static_cast<u32>(word), 0, 0x0123);
    return high << 32 | __byte_perm(static_cast<u32>(word >> 32), 0, 0x0123);
#else
    return __builtin_bswap64(word);
#endif
}

} // namespace farput::detail::mlx5
