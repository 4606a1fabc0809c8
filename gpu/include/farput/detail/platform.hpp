// What differs between a GPU and CPU threads: memory accesses, time, and lanes.
#pragma once

#include "layout.hpp"

#if defined(__HIP__)
#include "platform_hip.hpp"
#elif defined(__CUDACC__)
#include "platform_cuda.hpp"
#else
#include "platform_cpu.hpp"
#endif
