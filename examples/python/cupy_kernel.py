"""A CuPy kernel sends numbers to the next PE, and waits for those of the one before.

farput run -n 2 python examples/python/cupy_kernel.py
"""

import cupy
import farput
import numpy as np

SOURCE = """
#include <farput/device.hpp>

extern "C" __global__ void pass_on(farput::Context pe, float* inbox, farput::u64* arrived) {
    const float mine = 1000 * pe.pe() + threadIdx.x;
    const int next = (pe.pe() + 1) % pe.size();
    pe.put_signal(inbox + threadIdx.x, &mine, sizeof mine, arrived, farput::SignalOp::Add, 1, next);
    pe.wait_until(arrived, farput::Compare::Eq, blockDim.x);
}
"""
THREADS = 128

with farput.start(heap="device", timeout=60) as job:
    cupy.cuda.Device(job.gpu).use()
    inbox, arrived = job.zeros(THREADS, "float32"), job.zeros(1, "uint64")
    device = job.device()

    kernel = cupy.RawKernel(SOURCE, "pass_on", options=device.compiler_options)
    handle = np.frombuffer(device.handle, "V256")
    kernel((1,), (THREADS,), (handle, device.address(inbox), device.address(arrived)))
    # This also raises what went wrong in the kernel, such as a timeout or a dead peer.
    device.synchronize(cupy.cuda.get_current_stream())

    expected = 1000 * ((job.pe - 1) % job.size) + np.arange(THREADS)
    assert (cupy.from_dlpack(inbox).get() == expected).all()
    print(f"PE {job.pe}: verified")
