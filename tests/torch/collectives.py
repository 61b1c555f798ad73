"""One rank: every collective on hetlink and on Gloo, whose results must be equal."""

import os
from datetime import timedelta

import torch
import torch.distributed as dist
from checks import fails, sent
from torch.distributed import ReduceOp
from torch.distributed import _functional_collectives as functional

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
EVERYONE = range(SIZE)


def data(*shape, dtype=torch.float32, seed=0):
    """Small whole numbers, so that no order of adding rounds."""
    return torch.randint(1, 5, shape, generator=torch.manual_seed(100 * seed + RANK)).to(dtype)


def reductions(group):
    for dtype in (torch.int8, torch.int64, torch.float16, torch.bfloat16, torch.float64):
        ops = [ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MAX, ReduceOp.MIN]
        if not dtype.is_floating_point:
            ops += [ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR]
        for op in ops:
            x, y, out = data(1021, dtype=dtype), data(7, 3, dtype=dtype), data(5, dtype=dtype)
            dist.all_reduce(x, op, group)
            dist.reduce(y, 1, op, group)
            dist.reduce_scatter_tensor(out, data(5 * SIZE, dtype=dtype), op, group)
            yield from (x, y if RANK == 1 else None, out)
    for x in (data(3_000_017), data(0), data(), data(9, dtype=torch.complex64), data(9) > 3):
        dist.all_reduce(x, group=group)
        yield x if x.dtype != torch.bool else x.view(torch.uint8) != 0


def copies(group):
    for dtype in (torch.float32, torch.uint8):
        parts = [data(70_001, dtype=dtype, seed=i) for i in EVERYONE]
        x, whole = parts[0].clone(), torch.cat(parts)
        outs = [[torch.zeros_like(x) for _ in EVERYONE] for _ in range(2)]
        dist.all_gather(outs[0], x, group)
        dist.gather(x, outs[1] if RANK == 2 else None, 2, group)
        dist.all_gather_into_tensor(whole, x, group)
        dist.broadcast(x, 1, group)
        yield outs, whole, x.clone()
        dist.scatter(x, parts if RANK == 0 else None, 0, group)
        yield x.clone()
        dist.reduce_scatter(x, parts, group=group)
        yield x


def all_to_alls(group):
    out = data(2 * SIZE, 5)
    dist.all_to_all_single(out, data(2 * SIZE, 5, seed=1), group=group)
    given, received = [RANK * peer for peer in EVERYONE], [peer * RANK for peer in EVERYONE]
    uneven = data(sum(received), 3)
    dist.all_to_all_single(uneven, data(sum(given), 3, seed=2), received, given, group)
    yield out, uneven


def transfers(group):
    """Every rank sends first, and more than any buffer holds."""
    out = data(5_000_000)
    ops = [
        dist.P2POp(dist.isend, data(5_000_000, seed=1), (RANK + 1) % SIZE, group),
        dist.P2POp(dist.irecv, out, (RANK - 1) % SIZE, group),
    ]
    for work in dist.batch_isend_irecv(ops):
        work.wait()
    x = data(3)
    if RANK < 2:
        (dist.recv, dist.send)[RANK](x, 1 - RANK, group)
    yield out, x


def objects(group):
    gathered, shared, mine = [None] * SIZE, [RANK, "x" * RANK], [None]
    dist.all_gather_object(gathered, {RANK: "y" * 1000 * RANK}, group)
    dist.broadcast_object_list(shared, 2, group)
    dist.scatter_object_list(mine, [f"to {i}" for i in EVERYONE], 1, group)
    yield torch.tensor(list(repr((gathered, shared, mine)).encode()))


def asynchronous(group):
    xs = [data(100_003, seed=i) for i in range(8)]
    works = [dist.all_reduce(x, group=group, async_op=True) for x in xs]
    doubled = works[-1].get_future().then(lambda done: 2 * done.value()[0])
    for work in reversed(works):
        assert work.wait() and work.is_completed()
    dist.barrier(group)
    yield xs, doubled.wait()
    yield functional.all_reduce(data(9), "sum", group) + 0
    yield functional.all_gather_tensor(data(9), 0, group) + 0
    yield functional.reduce_scatter_tensor(data(9 * SIZE), "sum", 0, group) + 0


def beyond_gloo():
    total = SIZE * (SIZE + 1) / 2
    x = torch.full((4, 6), RANK + 1.0)
    dist.all_reduce(x.T[::2])  # which has gaps
    assert x[0].tolist() == [total, RANK + 1] * 3
    dist.all_reduce(x := torch.tensor([3.0 * RANK], dtype=torch.float64), ReduceOp.AVG)
    assert x.item() == 1.5 * (SIZE - 1)
    dist.all_reduce(x := torch.ones(2), dist._make_nccl_premul_sum(RANK + 1.0))
    assert x.tolist() == [total] * 2
    uneven = [torch.zeros(i) for i in EVERYONE]
    dist.all_gather(uneven, torch.full((RANK,), float(RANK)))
    assert [x.tolist() for x in uneven] == [[i] * i for i in EVERYONE]
    dist.reduce_scatter(x := torch.zeros(RANK), uneven)
    assert x.tolist() == [SIZE * RANK] * RANK
    dist.all_to_all(uneven := [torch.zeros(i) for i in EVERYONE], [x + i for i in EVERYONE])
    assert [x.tolist() for x in uneven] == [[SIZE * i + RANK] * i for i in EVERYONE]
    dist.all_to_all_single(x := torch.arange(SIZE) + 10 * RANK, x)
    assert x.tolist() == [RANK + 10 * i for i in EVERYONE]
    x, y = torch.ones(2), torch.ones(2)
    with dist._coalescing_manager(device=x.device):
        dist.all_reduce(x)
        dist.all_reduce(y)
    assert x.tolist() == y.tolist() == [SIZE] * 2

    def again(done):  # as DDP's PowerSGD hook does
        return dist.all_reduce(done.value()[0], async_op=True).get_future().wait()[0]

    assert dist.all_reduce(x, async_op=True).get_future().then(again).wait()[0] == SIZE**3
    pair = dist.new_group([0, 2])
    if RANK != 1:
        dist.all_reduce(x := torch.tensor(RANK + 1), group=pair)
        assert x.item() == 4


def refusals():
    x = torch.ones(6)
    for call, message in (
        (lambda: dist.all_reduce(x, ReduceOp.BAND), "cannot reduce torch.float32 with BAND"),
        (lambda: dist.all_reduce(x.to(torch.int16)), "cannot reduce torch.int16"),
        (lambda: dist.broadcast(x.to_sparse(), 0), "must be dense"),
        (lambda: dist.all_reduce(x.to_sparse(), ReduceOp.MAX), "can only be summed"),
        (lambda: dist.all_gather_into_tensor(x, x), "are not 3 times 6"),
        (lambda: dist.all_gather([x], x), "the list has 1 of 3"),
        (lambda: dist.all_to_all_single(x[:4], x[:4]), "4 rows cannot be split"),
        (lambda: dist.broadcast(x, group_src=3), "root 3 is not one of 3 ranks"),
        (lambda: dist.recv(x, group_src=3), "there is no rank 3"),
    ):
        fails(call, message, ValueError)


def main():
    dist.init_process_group("hetlink", timeout=timedelta(seconds=40))
    gloo = dist.new_group(backend="gloo")
    for case in (reductions, copies, all_to_alls, transfers, objects, asynchronous):
        ours, theirs = list(case(dist.group.WORLD)), list(case(gloo))
        torch.testing.assert_close(
            ours, theirs, rtol=0, atol=0, msg=f"{case.__name__}: {{}}".format
        )
    refusals()
    beyond_gloo()
    assert sum(sent().values()) > 35_000_000
    dist.destroy_process_group()
    print("matches")


if __name__ == "__main__":
    main()
