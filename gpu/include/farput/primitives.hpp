// Loads, stores, fences and clocks that mean the same under CUDA, under HIP and on CPU threads.
// They are for kernels that exchange data through mapped memory by a protocol of their own.
//
// FARPUT_DEVICE marks a function for kernels, FARPUT_OUTLINED one that is not inlined, and
// FARPUT_BLOCK_SHARED a block's shared variable. FARPUT_ROLLED and FARPUT_UNROLLED go before loops.
#pragma once

#include <farput/detail/collective/access.hpp>
#include <farput/group.hpp>

namespace farput::primitives {

// An address that was passed as a number.
using detail::collective::pointer;

// 16 aligned bytes, with a hint of whether they will be used again.
using detail::collective::load;
using detail::collective::Reuse;
using detail::collective::store;
using detail::collective::Vector;

// Drops 128 aligned bytes that nobody needs again from the cache, so that they are not written
// back.
using detail::collective::discard;

// Words that the CPU or another GPU uses meanwhile. `store_host` is relaxed. The last argument of
// `release` says that all readers are on this GPU after all.
using detail::acquire_host;
using detail::fence_system;
using detail::store_host;
using detail::collective::release;

// Words that only this GPU's threads use. All but `acquire_device` are relaxed.
using detail::acquire_device;
using detail::add_device;
using detail::fence_device;
using detail::load_device;
using detail::or_device;
using detail::store_device;

// A clock, and a pause between polls.
using detail::between_polls;
using detail::now_ns;

// For a launch that overlaps the kernel before it.
using detail::collective::await_previous_kernel;
using detail::collective::let_next_kernel_launch;

using detail::copy_bits;
using detail::collective::larger;
using detail::collective::pack_bfloat16;
using detail::collective::smaller;

} // namespace farput::primitives
