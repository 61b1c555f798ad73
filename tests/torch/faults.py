"""One of two ranks, which goes wrong in several ways, each in a group of its own."""

import os
import re
import resource
import subprocess
import sys
import time
from datetime import timedelta
from pathlib import Path

import hetlink
import torch
import torch.distributed as dist
from checks import fails
from torch.nn.parallel import DistributedDataParallel


def without_room():
    """Go must not be loaded yet. Each rank fails alone, in a group of one."""

    def used(name):
        return int(re.search(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) << 10

    def alone():
        dist.init_process_group("hetlink", store=dist.HashStore(), rank=0, world_size=1)

    for kind, value, message in (
        (resource.RLIMIT_NOFILE, lambda: len(os.listdir("/proc/self/fd")) + 3, "ulimit -n"),
        (resource.RLIMIT_AS, lambda: used("VmSize") + (600 << 20), "ulimit -v"),
        (resource.RLIMIT_DATA, lambda: used("VmData") + (100 << 20), "ulimit -d"),
    ):
        before = resource.getrlimit(kind)
        resource.setrlimit(kind, (value(), before[1]))
        fails(alone, f"cannot start: .* raise {message}")
        resource.setrlimit(kind, before)


def main():
    without_room()
    for _ in range(2):  # the launcher's store still has the first group's id
        if dist.is_initialized():
            dist.destroy_process_group()
        dist.init_process_group("hetlink")
        dist.barrier()
    rank, x = dist.get_rank(), torch.ones(3)

    group = dist.new_group()
    fails(lambda: dist.all_reduce(x[: 2 + rank], group=group), "different calls.*of [23] float32")

    unjoined, joined, waited = (dist.new_group() for _ in range(3))
    for group in (joined, waited):
        dist.barrier(group)
    for group, seconds in ((unjoined, 0.5), (joined, 1)):
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=seconds), group)
    if rank == 0:
        fails(lambda: dist.all_reduce(x, group=unjoined), "its timeout of 500ms")
        future = dist.all_reduce(x, group=joined, async_op=True).get_future()
        fails(future.wait, "its timeout of 1s", RuntimeError)
        fails(lambda: dist.barrier(joined), "its timeout")
        work = dist.all_reduce(x, group=waited, async_op=True)
        fails(lambda: work.wait(timedelta(seconds=0.2)), "a wait timed out")
        lonely = (dist.HashStore(), 0, 2, timedelta(seconds=0.2))
        fails(lambda: hetlink._register._create(*lonely), "rank 1 has not made the group")
    dist.barrier()

    model = DistributedDataParallel(torch.nn.Linear(3, 3))
    if rank == 1:
        print("failed well", flush=True)
        time.sleep(0.3)
        os._exit(0)  # like a kill, but the launcher lets the other rank live
    fails(model(x).sum().backward, r"rank 1 \(host.* was lost", RuntimeError)
    print("failed well")


def frozen():
    dist.init_process_group("hetlink")
    dist.barrier()
    if dist.get_rank() == 1:
        stand_still = "kill -STOP $PPID; sleep 4; kill -CONT $PPID"
        subprocess.run(["sh", "-c", stand_still], check=True)
    else:
        fails(lambda: dist.all_reduce(torch.ones(3)), r"rank 1 \(host.* was lost .* silent for 2s")
        print("failed well")


if __name__ == "__main__":
    frozen() if "frozen" in sys.argv else main()
