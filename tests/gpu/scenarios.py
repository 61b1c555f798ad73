"""What one rank does in each test of test_pytorch.py and test_backend.py, other than training."""

import json
import os
import signal
import sys
import time

import launch
import torch
import torch.distributed as dist

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
EVERYONE = SIZE * (SIZE + 1) // 2


def pattern(count, factor):
    return (torch.arange(count, device="cuda", dtype=torch.int32) % 1021 + 1).float().mul_(factor)


def check_sum(count=1, **options):
    x = pattern(count, RANK + 1)
    dist.all_reduce(x, **options)
    assert torch.equal(x, pattern(count, EVERYONE))


def huge():
    """Rank 1 starts only once rank 0 says, through the store, that its call has returned."""
    store = dist.distributed_c10d._get_default_store()
    check_sum()
    x = pattern(1 << 30, RANK + 1)
    torch.cuda.synchronize()
    if RANK == 1:
        store.wait(["returned"])
    dist.all_reduce(x)
    waiting = not torch.cuda.current_stream().query()
    store.set("returned", "yes")
    assert torch.equal(x, pattern(1 << 30, EVERYONE))
    return {"waiting": waiting, "pinned": launch.metrics()["hetlink_pinned_bytes"]}


def graph():
    check_sum()
    small, large = torch.zeros(3, device="cuda"), torch.zeros(5_000_011, device="cuda")
    captured = torch.cuda.CUDAGraph()
    with torch.cuda.graph(captured):
        dist.all_reduce(large, async_op=True).wait()  # on PyTorch's own stream
        dist.all_reduce(small)
    for turn in range(1, 31):
        for x in (small, large):
            x.copy_(pattern(len(x), turn * (RANK + 1)))
        captured.replay()
        if turn % 5 == 0:
            with torch.cuda.stream(torch.cuda.Stream()):  # an eager call that must wait its turn
                check_sum(70_001)
        for x in (small, large):
            assert torch.equal(x, pattern(len(x), turn * EVERYONE)), f"replay {turn}"
    del captured
    time.sleep(0.5)
    before = time.process_time()
    time.sleep(1)
    return {"idle_cpu": time.process_time() - before}


def collectives():
    for count in (1, 1_000_003, 40_000_003):
        check_sum(count)
    works, xs = [], [pattern(100_003 * i, RANK + 1) for i in range(1, 9)]
    for i, x in enumerate(xs):  # alternately on this stream and on PyTorch's own
        works.append(dist.all_reduce(x, async_op=i % 2 == 0))
    for work, x in zip(works, xs, strict=True):
        if work:
            work.wait()
        assert torch.equal(x, pattern(len(x), EVERYONE))
    for dtype in (torch.float16, torch.bfloat16):
        torch.manual_seed(0)
        parts = torch.randn(SIZE, 1_000_003, device="cuda").to(dtype)
        x = parts[RANK].clone()
        dist.all_reduce(x)
        assert SIZE > 2 or torch.equal(x, parts.float().sum(0).to(dtype))
    for factor in (RANK + 1.0, torch.tensor([RANK + 1.0], device="cuda")):
        x = pattern(1021, 1)
        dist.all_reduce(x, dist._make_nccl_premul_sum(factor))
        assert torch.equal(x, pattern(1021, EVERYONE))
    gathered = [None] * SIZE
    dist.all_gather_object(gathered, RANK)
    assert gathered == list(range(SIZE))
    check_sum(1000, group=dist.new_group(list(range(SIZE))))
    return {}


def every_collective():
    for count in (1, 1021, 1_000_003):
        check_sum(count)
        parts = [pattern(count, rank + 1) for rank in range(SIZE)]
        whole, out = torch.cat(parts), torch.zeros(SIZE * count, device="cuda")
        dist.all_gather_into_tensor(out, parts[RANK])
        assert torch.equal(out, whole)
        dist.reduce_scatter_tensor(out[:count], whole * (RANK + 1))
        assert torch.equal(out[:count], parts[RANK] * EVERYONE)
        dist.all_to_all_single(out, whole + RANK)
        assert torch.equal(out, torch.cat([parts[RANK] + rank for rank in range(SIZE)]))
        send = dist.P2POp(dist.isend, parts[RANK], (RANK + 1) % SIZE)
        receive = dist.P2POp(dist.irecv, out[:count], (RANK - 1) % SIZE)
        for work in dist.batch_isend_irecv([send, receive]):
            work.wait()
        assert torch.equal(out[:count], parts[RANK - 1])
    return {}


def trade(own, taken):
    """With every other rank, and the receives first."""
    others = [rank for rank in range(SIZE) if rank != RANK]
    ops = [dist.P2POp(dist.irecv, taken[rank], rank) for rank in others]
    for work in dist.batch_isend_irecv(ops + [dist.P2POp(dist.isend, own, r) for r in others]):
        work.wait()
    taken[RANK].copy_(own)


def receives_first():
    taken = torch.zeros(SIZE, 1 << 20, device="cuda")
    trade(pattern(1 << 20, RANK + 1), taken)
    assert torch.equal(taken, torch.stack([pattern(1 << 20, r + 1) for r in range(SIZE)]))
    check_sum()
    return {}


def captured_transfers():
    check_sum()
    count, captured = 3_000_017, torch.cuda.CUDAGraph()
    own, taken = torch.zeros(count, device="cuda"), torch.zeros(count, SIZE, device="cuda").T
    with torch.cuda.graph(captured):
        trade(own * 2, taken)
        total = taken.sum(0)
    for turn in range(1, 6):
        own.copy_(pattern(count, turn * (RANK + 1)))
        captured.replay()
        assert torch.equal(total, pattern(count, 2 * turn * EVERYONE)), f"replay {turn}"
        check_sum()
    return {}


def capture_without_a_wait():
    check_sum()
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        dist.isend(torch.ones(1, device="cuda"), 1 - RANK)
    return {}


def beyond_nccl():
    """What only the backend has."""
    on_host, sparse = pattern(1_000_003, RANK + 1).cpu(), pattern(9, RANK + 1).to_sparse()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        check_sum()
        dist.all_reduce(on_host)
    assert sum(event.name == "hetlink:all_reduce" for event in profile.events()) == 2
    assert torch.equal(on_host, pattern(len(on_host), EVERYONE).cpu())
    dist.all_reduce(sparse)
    assert torch.equal(sparse.to_dense(), pattern(9, EVERYONE))
    tagged = [pattern(1021, tag * (RANK == 0)) for tag in (1, 2)]
    if RANK == 0:
        works = [dist.isend(tagged[i], 1, tag=i) for i in (0, 1)]
    else:
        works = [dist.irecv(tagged[i], tag=i) for i in (1, 0)]
    for work in works:
        work.wait()
    assert all(torch.equal(x, pattern(1021, tag)) for tag, x in enumerate(tagged, 1))
    return {}


def one_after_another():
    """NCCL unloads its plugin with each group, because the default one has no communicator."""
    for _ in range(3):
        group = dist.new_group(list(range(SIZE)))
        check_sum(1_000_003, group=group)
        dist.destroy_process_group(group)
    return {}


def killed():
    """Rank 1 dies while its forked child lives on; rank 0 waits for it in a collective."""
    check_sum()
    if RANK == 1:
        if os.fork() == 0:
            time.sleep(8)
            os._exit(0)
        time.sleep(1)
        os.kill(os.getpid(), signal.SIGKILL)
    check_sum(1000)
    return {}


if __name__ == "__main__":
    torch.cuda.set_device(RANK % torch.cuda.device_count())
    eager = {"device_id": torch.cuda.current_device()} if "eager" in sys.argv else {}
    dist.init_process_group("nccl", **eager)
    print(json.dumps(globals()[sys.argv[1]]()))
    if "careless" not in sys.argv:
        dist.destroy_process_group()
