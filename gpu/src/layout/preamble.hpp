// Generated from gpu/src/layout and core/src/queue, which explain each field. Do not edit:
// run `REGENERATE=1 cargo test -p farput-gpu`.
// clang-format off
#pragma once

// NVRTC has no `offsetof`, so only the other compilers check offsets.
#ifdef __CUDACC_RTC__
#define FARPUT_FIELD_AT(type, field, offset) static_assert(sizeof(type) > (offset))
#else
#define FARPUT_FIELD_AT(type, field, offset) static_assert(__builtin_offsetof(type, field) == (offset))
#endif

namespace farput {

using u32 = unsigned int;
using u64 = unsigned long long;

