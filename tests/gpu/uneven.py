"""One rank of a DDP job whose second rank does all its work twice. It takes the shares that
`hetlink status --job` suggests, and gives the seconds of a step before and after."""

import json
import statistics
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import launch
import torch
import torch.distributed as dist
from torch import nn

BATCH, WIDTH = 96, 1024  # the batch is that of both ranks
CYCLES_A_SAMPLE = 100_000  # in each layer


class Work(torch.autograd.Function):
    """Takes time and only one thread, since the ranks share a GPU and must not slow each other."""

    @staticmethod
    def forward(_, x):
        torch.cuda._sleep(CYCLES_A_SAMPLE * len(x) * (1 + dist.get_rank()))
        return x.clone()

    @staticmethod
    def backward(_, gradient):
        torch.cuda._sleep(2 * CYCLES_A_SAMPLE * len(gradient) * (1 + dist.get_rank()))
        return gradient


class Layer(nn.Linear):
    def forward(self, x):
        return Work.apply(super().forward(x).tanh())


def train(model, samples, steps):
    times = []
    for _ in range(steps):
        start = time.perf_counter()
        model.zero_grad()
        model(torch.randn(samples, WIDTH, device="cuda")).square().mean().backward()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def status():
    command = [launch.LIB.parent / "bin" / "hetlink", "status", "--job", "--json", "--interval=2s"]
    job = json.loads(subprocess.check_output(command, env=launch.inherited()))["jobs"][0]
    if "trouble" in job:
        raise SystemExit(job["trouble"])
    return job


def main():
    dist.init_process_group("nccl")
    layers = nn.Sequential(*(Layer(WIDTH, WIDTH) for _ in range(8))).cuda()
    model = nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=8)
    train(model, BATCH // 2, 3)
    with ThreadPoolExecutor() as pool:
        asked = pool.submit(status) if dist.get_rank() == 0 else None
        before = train(model, BATCH // 2, 30)
    jobs = [asked.result() if asked else None]
    dist.broadcast_object_list(jobs)
    share = jobs[0]["ranks"][dist.get_rank()].get("share", 0.5)
    after = train(model, round(share * BATCH), 12)
    print(json.dumps({"slowest": jobs[0]["slowest"], "share": share, "steps": (before, after)}))
    dist.destroy_process_group()


main()
