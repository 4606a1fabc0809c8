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
#pragma once

#include "context.hpp"
#include "team.hpp"
