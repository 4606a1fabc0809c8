"""Trains a small network with DistributedDataParallel. Only the backend's name is farput's.

torchrun --standalone --nproc-per-node 2 examples/pytorch/train.py [--backend gloo] [--device cuda]
"""

import argparse
import hashlib
import os

import farput.torch  # noqa: F401 (it registers the backend)
import torch
import torch.distributed as dist
from torch import nn


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="farput")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--steps", type=int, default=60)
    options = parser.parse_args()
    if options.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group(options.backend)
    rank = dist.get_rank()

    # The ranks begin with different weights, and DDP gives them all those of rank 0.
    torch.manual_seed(rank)
    network = nn.Sequential(
        nn.Linear(16, 512), nn.GELU(), nn.Linear(512, 512), nn.GELU(), nn.Linear(512, 1)
    )
    model = nn.parallel.DistributedDataParallel(network.to(options.device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)

    for step in range(1, options.steps + 1):
        inputs = torch.randn(64, 16).to(options.device)
        loss = nn.functional.mse_loss(model(inputs), inputs.sin().mean(1, keepdim=True) * 4)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step == 1 or step % 20 == 0:
            dist.all_reduce(total := loss.detach())
            if rank == 0:
                print(f"step {step}: loss {total.item() / dist.get_world_size():.4f}")

    weights = nn.utils.parameters_to_vector(model.parameters()).detach().cpu()
    digests = [""] * dist.get_world_size()
    dist.all_gather_object(digests, hashlib.sha256(weights.numpy().tobytes()).hexdigest()[:16])
    if len(set(digests)) != 1:
        raise SystemExit(f"the ranks' weights differ: {digests}")
    if rank == 0:
        print(f"all {len(digests)} ranks have the weights {digests[0]}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
