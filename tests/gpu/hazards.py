"""What one rank does in each test of test_hazards.py."""

import ctypes
import json
import os
import signal
import subprocess
import sys
import time

import launch
import torch
import torch.distributed as dist
from scenarios import EVERYONE, RANK, SIZE, check_sum, pattern


def report(result):
    print(json.dumps(result), json.dumps(launch.metrics()), sep="\n", flush=True)


def in_place():
    for count in (1, 1 << 20, 9_000_011):
        x = torch.cat([pattern(count, 10 * RANK + peer + 1) for peer in range(SIZE)])
        dist.all_to_all_single(x, x)
        want = [pattern(count, 10 * peer + RANK + 1) for peer in range(SIZE)]
        assert torch.equal(x, torch.cat(want)), count
    dist.destroy_process_group()
    return {}


def late():
    """The last rank comes after three time-outs, and the others are by then on their way out."""
    check_sum()
    x = pattern(100_003, RANK + 1)
    if RANK == SIZE - 1:
        time.sleep(3 * float(os.environ["HETLINK_TIMEOUT"]))
    dist.all_reduce(x)
    if RANK == SIZE - 1:
        assert torch.equal(x, pattern(100_003, EVERYONE))
    if "exit" in sys.argv:  # past Python's own end, at which PyTorch would abort
        report({})
        ctypes.CDLL(None).exit(0)
    dist.destroy_process_group()
    return {}


def unheard():
    """Rank 0 aborts while rank 1 is stopped, and so hears nothing while its GPU runs on."""
    check_sum(1000)
    store, x = dist.distributed_c10d._get_default_store(), pattern(1000, RANK + 1)
    torch.cuda.synchronize()
    went_on = False
    if RANK < 2:
        dist.all_reduce(x)
    if RANK == 0:
        store.wait(["stopping"])
        time.sleep(1)
        dist.distributed_c10d._abort_process_group()
        store.wait(["looked"])
    elif RANK == 1:
        subprocess.Popen(["sh", "-c", f"sleep 5; kill -CONT {os.getpid()}"])
        store.set("stopping", "yes")
        os.kill(os.getpid(), signal.SIGSTOP)
        went_on = torch.cuda.current_stream().query()
        store.set("looked", "yes")
    else:
        store.wait(["looked"])
    report({"went_on": went_on})
    time.sleep(1 if RANK == 0 else 0)  # it holds the store
    os._exit(0)


if __name__ == "__main__":
    dist.init_process_group("nccl", device_id=0)
    print(json.dumps(globals()[sys.argv[1]]()))
