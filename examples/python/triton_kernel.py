"""A Triton kernel adds up an array of all PEs, by loading it straight from their memory.

farput run -n 2 python examples/python/triton_kernel.py
"""

import farput
import torch
import triton
import triton.language as tl

COUNT, BLOCK = 100_000, 1024


# Triton reads a kernel's annotations as its own types.
@triton.jit  # type: ignore[misc]
def add_up(total, pointers, count, PES: tl.constexpr, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN201
    indices = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    partial = tl.zeros([BLOCK], tl.float32)
    for pe in tl.static_range(PES):
        theirs = tl.load(pointers + pe).to(tl.pointer_type(tl.float32))
        partial += tl.load(theirs + indices, mask=indices < count)
    tl.store(total + indices, partial, mask=indices < count)


with farput.start(heap="device", timeout=60) as job:
    torch.cuda.set_device(job.gpu)
    array = job.empty(COUNT, "float32")
    peers = [view for pe in range(job.size) if (view := array.peer(pe)) is not None]
    assert len(peers) == job.size, "this needs GPUs that map each other's memory"
    pointers = torch.tensor([view.address for view in peers], device="cuda")

    ramp = torch.arange(COUNT, dtype=torch.float32, device="cuda")
    torch.from_dlpack(array).copy_(ramp * (job.pe + 1))
    # A barrier on the host waits for no kernel.
    torch.cuda.synchronize()
    job.barrier()

    total = torch.empty_like(ramp)
    add_up[(triton.cdiv(COUNT, BLOCK),)](total, pointers, COUNT, job.size, BLOCK)
    assert torch.equal(total, ramp * (job.size * (job.size + 1) // 2))
    print(f"PE {job.pe}: verified")
