"""Ranks 0 and 1 have an XPU, and rank 2 has only its CPU. An argument is a oneCCL to load."""

import contextlib
import copy
import ctypes
import os
import sys

if int(os.environ["RANK"]) < 2:
    import xpu_device

import torch
import torch.distributed as dist
from checks import sent
from torch import nn
from torch.nn.parallel import DistributedDataParallel

RANK, COUNT = int(os.environ["RANK"]), 300_007
DEVICE = "xpu:0" if RANK < 2 else "cpu"


def pattern(factor, count=COUNT, device=DEVICE):
    return ((torch.arange(count) % 1021 + 1.0) * factor).to(device)


def holds(x, expected):
    assert torch.equal(x.cpu(), expected.cpu())


@contextlib.contextmanager
def staying_on_the_gpus():
    """PyTorch copies nothing to or from the host, and hetlink goes from one GPU to the other."""
    copied, before = xpu_device.library.copied_to_or_from_host(), sent()
    yield
    torch.xpu.current_stream().synchronize()
    assert xpu_device.library.copied_to_or_from_host() == copied
    lanes = {lane: count - before[lane] for lane, count in sent().items()}
    assert lanes.pop("ipc") >= 6 * 4 * COUNT and sum(lanes.values()) < 10_000, lanes


def every_call(group, watching):
    size = dist.get_world_size(group)
    everyone, ahead, behind = size * (size + 1) // 2, (RANK + 1) % size, (RANK - 1) % size
    own, summed, shared, part, taken = (pattern(RANK + 1) for _ in range(5))
    whole, traded, gaps = (pattern(RANK + 1, size * COUNT) for _ in range(3))
    with watching:
        dist.all_reduce(summed, group=group)
        dist.all_reduce(gaps[::2], group=group)
        dist.broadcast(shared, 1, group=group)
        dist.reduce_scatter_single(part, whole, group=group)
        dist.all_gather_single(whole, own, group=group)
        dist.all_to_all_single(traded, whole, group=group)
        ops = (
            dist.P2POp(dist.irecv, taken, behind, group),
            dist.P2POp(dist.isend, own, ahead, group),
        )
        for work in dist.batch_isend_irecv(list(ops)):
            work.wait()
    holds(summed, pattern(everyone))
    holds(gaps[::2], pattern(everyone, size * COUNT)[::2])
    holds(gaps[1::2], pattern(RANK + 1, size * COUNT)[1::2])
    holds(shared, pattern(2))
    holds(part, pattern(everyone, size * COUNT).chunk(size)[RANK])
    holds(whole, torch.cat([pattern(rank + 1, device="cpu") for rank in range(size)]))
    holds(traded, own.cpu().repeat(size))
    holds(taken, pattern(behind + 1))


def runs_ahead(group):
    """Rank 1 starts once rank 0 has made all its calls, between copies on a stream."""
    store = dist.distributed_c10d._get_default_store()
    sources = [pattern(turn * (RANK + 1)) for turn in range(1, 6)]
    results, side = [torch.empty_like(x) for x in sources], torch.xpu.Stream()
    if RANK == 1:
        store.wait(["made"])
    with torch.xpu.stream(side):
        for source, result in zip(sources, results, strict=True):
            x = source.clone()
            dist.all_reduce(source.clone(), group=group, async_op=True)  # its memory must stay
            work = dist.all_reduce(x, group=group, async_op=True)
            work.get_future().then(lambda f, to=result: to.copy_(f.value()[0])).wait()
        assert RANK == 1 or not work.is_completed()
        store.set("made", "")
        for turn, result in enumerate(results, 1):
            holds(result, pattern(3 * turn))


def trains():
    torch.manual_seed(0)
    alone = nn.Sequential(nn.Linear(16, 200), nn.Tanh(), nn.Linear(200, 16))
    model = DistributedDataParallel(copy.deepcopy(alone).to(DEVICE), bucket_cap_mb=0.01)
    for _ in range(3):
        batch = torch.randn(12, 16)
        for network, x in ((alone, batch), (model, batch.chunk(3)[RANK].to(DEVICE))):
            network.zero_grad()
            (network(x) - x).square().mean().backward()
        for ours, expected in zip(model.parameters(), alone.parameters(), strict=True):
            torch.testing.assert_close(ours.grad.cpu(), expected.grad)


def main():
    dist.init_process_group("xccl" if RANK < 2 else "nccl")
    pair = dist.new_group([0, 1])
    oneccl = ctypes.CDLL(sys.argv[1]) if sys.argv[1:] and RANK < 2 else None
    if RANK < 2 and not oneccl:
        dist.barrier(pair)
        every_call(pair, staying_on_the_gpus())
        runs_ahead(pair)
    every_call(None, contextlib.nullcontext())
    if oneccl:
        oneccl.simLatestBytes(ctypes.byref(moved := ctypes.c_uint64()))
        assert moved.value > 4 * COUNT
        print("oneCCL took part")
    trains()
    dist.destroy_process_group()
    print("stayed on the GPU")


if __name__ == "__main__":
    main()
