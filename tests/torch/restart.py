"""One of two ranks. At the first attempt, rank 1 dies after rank 0 has put an id in the store."""

import os
import time

import torch
import torch.distributed as dist

if os.environ["RANK"] == "0":
    time.sleep(0.5)  # so that rank 1 finds the old id first
elif os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    time.sleep(2)
    os._exit(1)
dist.init_process_group("hetlink")
dist.all_reduce(x := torch.ones(1))
print("sum", x.item())
