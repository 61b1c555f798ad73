"""One of three ranks. The last is killed in mid-training, and the others train on without it.

With "restart" they fail instead, and all go on from a checkpoint when torchrun starts them again.
"""

import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

HOW, FOLDER = sys.argv[1], Path(sys.argv[2])
RANK, STEPS = int(os.environ["RANK"]), 12
FIRST_TRY = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") == "0"


def train(model, first):
    wrapped = DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(first, STEPS):
        x = torch.randn(16, 8, generator=torch.Generator().manual_seed(step * 3 + RANK))
        loss = (wrapped(x) - x.sum(1, keepdim=True)).square().mean()
        if step == 5 and RANK == 2 and FIRST_TRY:
            os.kill(os.getpid(), signal.SIGKILL)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step == 3 and RANK == 0:
            torch.save(model.state_dict(), FOLDER / "model")
    return loss.item()


def main():
    torch.manual_seed(0)
    model = torch.nn.Linear(8, 1)
    store = None if HOW == "restart" else f"file://{FOLDER}/store"
    dist.init_process_group("hetlink", store, rank=RANK, world_size=3)
    if not FIRST_TRY:
        model.load_state_dict(torch.load(FOLDER / "model"))
    try:
        loss = train(model, 0 if FIRST_TRY else 4)
    except RuntimeError as error:
        assert "rank 2 (host" in str(error), error
        if HOW == "restart":
            raise
        if HOW == "shrink":
            dist.shrink_group([2], shrink_flags=dist.distributed_c10d.SHRINK_ABORT)
        else:
            dist.destroy_process_group()
            dist.init_process_group("hetlink", store + "2", rank=RANK, world_size=2)
        (model := torch.nn.Linear(8, 1)).load_state_dict(torch.load(FOLDER / "model"))
        loss = train(model, 4)
    weights = [None] * dist.get_world_size()
    dist.all_gather_object(weights, model.weight.tolist())
    assert loss < 0.5 and all(x == weights[0] for x in weights), (loss, weights)
    os.write(1, f"trained among {dist.get_world_size()}\n".encode())
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
