"""Times the host's part of an all-reduce, beside a backend that does nothing.

python python/bench/torch_eager.py

The group has one rank, so no time goes into waiting. On a GPU each call still launches its kernel.
"""

import time

import farput.torch  # noqa: F401 (it registers the backend)
import torch
import torch.distributed as dist

# Few enough that a stream's queue never fills.
CALLS = 200


class Ended(dist.Work):  # type: ignore[misc]
    def wait(self, timeout: object = None) -> bool:
        return True


class Nothing(dist.ProcessGroup):  # type: ignore[misc]
    ended = Ended()

    def allreduce(self, tensors: object, options: object) -> Ended:
        return self.ended


def microseconds(group: dist.ProcessGroup, tensor: torch.Tensor, async_op: bool) -> float:
    began = time.perf_counter()
    for _ in range(CALLS):
        work = dist.all_reduce(tensor, group=group, async_op=async_op)
        if async_op:
            work.wait()
    seconds = time.perf_counter() - began
    if tensor.sum() != len(tensor):
        raise SystemExit("the sum is wrong")
    return seconds / CALLS * 1e6


def main() -> None:
    dist.init_process_group("farput", store=dist.HashStore(), rank=0, world_size=1)
    groups = [dist.group.WORLD, Nothing(0, 1)]
    print("| µs | farput | Nothing | Difference |")
    for device in ["cpu", "cuda"][: 1 + torch.cuda.is_available()]:
        tensor = torch.ones(2048, device=device)
        for async_op in (False, True):
            rounds = [
                [microseconds(group, tensor, async_op) for group in groups] for _ in range(21)
            ]
            ours, nothing = torch.tensor(rounds).median(0).values.tolist()
            name = device + ", asynchronous, and its wait" * async_op
            print(f"| {name} | {ours:.1f} | {nothing:.1f} | {ours - nothing:.1f} |")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
