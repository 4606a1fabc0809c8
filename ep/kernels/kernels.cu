// The kernels, with plain names for Rust to launch. exchange.hpp is the place to start reading.
#include "low_latency_combine.hpp"
#include "low_latency_dispatch.hpp"
#include "normal.hpp"

FARPUT_EP_KERNEL(low_latency_dispatch, LowLatencyDispatchCall)
FARPUT_EP_KERNEL(low_latency_combine, LowLatencyCombineCall)
FARPUT_EP_KERNEL(layout, LayoutCall)
FARPUT_EP_KERNEL(plan, PlanCall)
FARPUT_EP_KERNEL(dispatch, DispatchCall)
FARPUT_EP_KERNEL(combine, CombineCall)
FARPUT_EP_KERNEL(barrier, Group)
FARPUT_EP_KERNEL(masks, MaskCall)
