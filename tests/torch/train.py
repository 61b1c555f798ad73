"""Ordinary DDP and FSDP2 training on whatever the rank has. It knows nothing of hetlink."""

import hashlib
import json
import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

DEVICE = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def network(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(64, 600), nn.Tanh(), nn.Linear(600, 64)).to(DEVICE)


def train(model):
    """Yields the loss of each step, while its gradients are in place."""
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    for step in range(20):
        x = torch.randn(32, 64, generator=torch.manual_seed(100 * step + dist.get_rank()))
        x = x.to(DEVICE)
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(x), x.roll(1, 1))
        loss.backward()
        yield loss.item()
        optimizer.step()


def main():
    dist.init_process_group(*sys.argv[1:2])
    # Seeded by rank, so that only DDP's broadcast makes the replicas equal.
    model = DistributedDataParallel(network(dist.get_rank()), bucket_cap_mb=0.1)
    losses, gradients = [], hashlib.sha256()
    for loss in train(model):
        losses.append(loss)
        for parameter in model.parameters():
            gradients.update(parameter.grad.cpu().numpy().tobytes())
    if "sharded" in sys.argv:
        losses += train(fully_shard(network(0)))
    result = {"rank": dist.get_rank(), "device": DEVICE.type, "backend": dist.get_backend()}
    print(
        json.dumps({**result, "losses": losses, "gradients": gradients.hexdigest()}) + "\n", end=""
    )
    dist.barrier()
    dist.destroy_process_group()
    # FSDP keeps Gloo's threads alive, and one that drops a tensor while Python ends aborts.
    if result["backend"] == "gloo":
        sys.stdout.flush()
        os._exit(0)


if __name__ == "__main__":
    main()
