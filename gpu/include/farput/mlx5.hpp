// The device API, with kernels that write an mlx5 NIC's work requests, ring its doorbell and poll
// its completions themselves. Not run on a NIC.
//
// Include it before any other of farput's headers, or compile with -DFARPUT_MLX5. The calls and
// their rules stay the same. Where the host has not set FARPUT_MLX5, all goes by proxy as before.
#pragma once

#if defined(FARPUT_DEVICE) && !defined(FARPUT_MLX5)
#error "include farput/mlx5.hpp before farput's other headers, or compile with -DFARPUT_MLX5"
#endif

#ifndef FARPUT_MLX5
#define FARPUT_MLX5
#endif

#include "device.hpp"
