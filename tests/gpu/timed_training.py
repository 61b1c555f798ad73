"""One rank of bench_training.py: times DDP steps of a transformer the size of GPT-2's smallest."""

import json
import statistics
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from train import Transformer, digest

VOCABULARY, LENGTH, BATCH, WARM_UP, STEPS = 24_576, 512, 8, 4, 11


def main() -> None:
    dist.init_process_group(sys.argv[1])
    torch.cuda.set_device(dist.get_rank() % torch.cuda.device_count())
    torch.manual_seed(dist.get_rank())
    with torch.device("cuda"):
        replica = Transformer(VOCABULARY, LENGTH, 768, 12, 12)
    model = DistributedDataParallel(replica, broadcast_buffers=False)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    tokens = torch.randint(VOCABULARY, (BATCH, LENGTH + 1), device="cuda")
    times, losses = [], []
    for _ in range(WARM_UP + STEPS):
        start = time.perf_counter()
        with torch.autocast("cuda", torch.bfloat16):
            logits = model(tokens[:, :-1])
            loss = nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
        losses.append(loss.item())
    step = statistics.median(times[WARM_UP:])
    print(json.dumps({"step": step, "losses": losses, **digest(model)}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
