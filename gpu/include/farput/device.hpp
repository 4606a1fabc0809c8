// farput's device API. It compiles with nvcc, NVRTC and hipcc, and as plain C++17 for CPU threads.
//
// A kernel takes a `farput::Context` by value. It needs no relocatable device code, no link step
// and no global symbol. A symmetric object is named by its address in this PE's heap.
//
//     extern "C" __global__ void greet(farput::Context pe, unsigned long long* inbox) {
//         pe.p(inbox, 42, (pe.pe() + 1) % pe.size());
//         farput::Team(pe).barrier();
//     }
//
// Every call returns a status. One that a kernel ignores is not lost: the host's `Device::quiet`
// reports misuse, timeouts and failed PEs.
//
// context.hpp and team.hpp have the calls. To see how they work, read detail/direct.hpp for what a
// call checks in line, detail/scalar.hpp for how it picks a path, and detail/ring.hpp for how it
// reaches the proxy. docs/architecture.md explains the terms that they use.
#pragma once

#include "context.hpp"
#include "team.hpp"
