"""Ordinary PyTorch workloads for four ranks. They know nothing of hetlink.

Each checks itself against the same work done on one device, and returns the bytes that it
asked to have all-reduced, otherwise spread to or from all ranks, and sent to each peer.
"""

import copy
import random

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

WIDTH, BATCH, STEPS = 1024, 96, 5
LAYER, ACTIVATIONS = 4 * WIDTH * WIDTH, 4 * BATCH * WIDTH


def network():
    torch.manual_seed(0)
    layers = (nn.Sequential(nn.Linear(WIDTH, WIDTH, bias=False), nn.Tanh()) for _ in range(4))
    return nn.Sequential(*layers).cuda()


def batch(step):
    x = torch.randn(BATCH, WIDTH, generator=torch.manual_seed(step)).cuda()
    return x, x.roll(1, 1).tanh()


def train(model, part=0, parts=1, backward=None):
    optimizer = torch.optim.SGD(model.parameters(), lr=50)
    for step in range(STEPS):
        x, y = (t.chunk(parts)[part] for t in batch(step))
        optimizer.zero_grad()
        if backward:
            backward(x, y)
        else:
            nn.functional.mse_loss(model(x), y).backward()
        optimizer.step()
    return [p.detach() for p in model.parameters()]


def assert_trained(weights, pick=lambda layers: layers):
    """Compares what training changed, which is much less than the weights."""
    model = network()
    before, after = pick(copy.deepcopy(list(model.parameters()))), pick(train(model))
    for ours, start, end in zip(weights, before, after, strict=True):
        change = (end - start).abs().max().item()
        assert change > 1e-4
        assert_close(ours, end, rtol=0, atol=1e-3 * change)


def ddp(group=None):
    if group == dist.GroupMember.NON_GROUP_MEMBER:
        return {}
    model = DistributedDataParallel(network(), process_group=group, bucket_cap_mb=5)
    rank = dist.get_rank(group)
    assert_trained(train(model, rank, dist.get_world_size(group)))
    return {"reduced": STEPS * 4 * LAYER, "spread": 4 * LAYER}


def fsdp(mesh):
    model, rank = network(), dist.get_rank()
    for module in (*model, model):
        fully_shard(module, mesh=mesh, reshard_after_forward=True)
    shards = [w.to_local() for w in train(model, rank, 4)]
    assert_trained(shards, lambda layers: [w.chunk(4)[rank] for w in layers])
    return {"spread": STEPS * 3 * 4 * LAYER}


def tensor_parallel(mesh):
    plan = {f"{i}.0": (ColwiseParallel, RowwiseParallel)[i % 2]() for i in range(4)}
    model, rank = parallelize_module(network(), mesh, plan, src_data_rank=None), dist.get_rank()
    shards = [w.to_local() for w in train(model)]
    assert_trained(shards, lambda layers: [w.chunk(4, i % 2)[rank] for i, w in enumerate(layers)])
    return {"reduced": STEPS * 3 * ACTIVATIONS}


def pipeline():
    """One forward, one backward: a stage trades with both its neighbours in each batch."""
    rank, last, pieces = dist.get_rank(), 3, 6
    stage = network()[rank]

    def backward(x, y):
        inputs = list(x.chunk(pieces)) if rank == 0 else []
        outputs, gradients = [], []
        for tick in range(pieces + 2 * last):
            ahead, back, ops = tick - rank, tick - 2 * last + rank, []
            if 0 <= ahead < pieces:
                outputs.append(stage(inputs[ahead].requires_grad_(rank > 0)))
                if rank < last:
                    ops.append(dist.P2POp(dist.isend, outputs[ahead].detach(), rank + 1))
            if 0 <= back < pieces:
                if rank == last:
                    loss = nn.functional.mse_loss(outputs[back], y.chunk(pieces)[back])
                    (loss / pieces).backward()
                else:
                    outputs[back].backward(gradients[back])
                if rank > 0:
                    ops.append(dist.P2POp(dist.isend, inputs[back].grad, rank - 1))
            for due, peer, into in ((ahead, rank - 1, inputs), (back, rank + 1, gradients)):
                if 0 <= due + 1 < pieces and 0 <= peer <= last:
                    into.append(torch.empty_like(x.chunk(pieces)[0]))
                    ops.append(dist.P2POp(dist.irecv, into[-1], peer))
            for work in dist.batch_isend_irecv(ops) if ops else []:
                work.wait()

    assert_trained(train(stage, backward=backward), lambda layers: [layers[rank]])
    return {"sent": [STEPS * ACTIVATIONS * (abs(peer - rank) == 1) for peer in range(4)]}


def trade(rows, sent, received):
    out = rows.new_empty(sum(received), rows.shape[1])
    dist.all_to_all_single(out, rows, received, sent)
    return out


def quantise(x):
    """FP8, with a scale for every 128 values."""
    blocks = x.float().unflatten(1, (-1, 128))
    scales = blocks.abs().amax(2) / 448
    return (blocks / scales[..., None]).flatten(1).to(torch.float8_e4m3fn), scales


def restore(codes, scales):
    return (codes.float().unflatten(1, (-1, 128)) * scales[..., None]).flatten(1).bfloat16()


def experts(rounds=24):
    """One expert has most tokens and one has none, and the ranks' streams run late at random."""
    rank, total, late = dist.get_rank(), [0] * 4, random.Random(dist.get_rank())
    weights = torch.randn(4, WIDTH, generator=torch.manual_seed(0)).bfloat16().cuda()
    for turn in range(rounds):
        torch.manual_seed(4 * turn + rank)
        tokens = torch.randn(1 if rank == turn % 5 else 3000, WIDTH, device="cuda").bfloat16()
        odds = torch.tensor([0.9, 0.099, 0, 0.001]).roll(turn)
        choices = torch.multinomial(odds, len(tokens), replacement=True).sort().values.cuda()
        counts = choices.bincount(minlength=4)[:, None]
        sent, received = counts.flatten().tolist(), trade(counts, *[[1] * 4] * 2).flatten().tolist()
        torch.cuda._sleep(late.randrange(3_000_000))
        if turn % 2:
            parts = quantise(tokens)
            arrived, tokens = restore(*(trade(x, sent, received) for x in parts)), restore(*parts)
        else:
            arrived = trade(tokens, sent, received)
        torch.cuda._sleep(late.randrange(3_000_000))
        combined = trade(arrived * weights[rank], received, sent)
        assert torch.equal(combined, tokens * weights[choices]), f"round {turn}"
        row = WIDTH + WIDTH // 32 if turn % 2 else 2 * WIDTH
        for peer in range(4):
            total[peer] += 8 + sent[peer] * row + received[peer] * 2 * WIDTH
    return {"sent": total}


def objects():
    rank, size = dist.get_rank(), 300_000
    things = [{"rank": r, "bytes": random.Random(r).randbytes(size)} for r in range(4)]
    gathered, at_root, mine = [None] * 4, [None] * 4, [None]
    shared = [things[3] if rank == 3 else None]
    dist.all_gather_object(gathered, things[rank])
    dist.broadcast_object_list(shared, src=3)
    dist.gather_object(things[rank], at_root if rank == 1 else None, dst=1)
    dist.scatter_object_list(mine, things if rank == 2 else None, src=2)
    assert (gathered, shared, mine) == (things, [things[3]], [things[rank]])
    assert rank != 1 or at_root == things
    return {"spread": 5 * size, "sent": [size * ((peer == 1) + (rank == 2)) for peer in range(4)]}


def graph(replays):
    rank, count = dist.get_rank(), 100_003
    pattern = (torch.arange(4 * count, device="cuda") % 1021 + 1).float()
    x, small = torch.zeros_like(pattern), torch.zeros(3, device="cuda")
    part, whole, traded = torch.zeros(count, device="cuda"), x.clone(), x.clone()

    def calls():
        dist.all_to_all_single(traded, x)
        dist.reduce_scatter_tensor(part, x)
        dist.all_gather_into_tensor(whole, part)
        dist.all_reduce(x, async_op=True).wait()
        dist.all_reduce(small)

    calls()
    captured, eager = torch.cuda.CUDAGraph(), 1
    with torch.cuda.graph(captured):
        calls()
    for turn in range(1, replays + 1):
        x.copy_(pattern * (turn + rank))
        small.fill_(turn + rank)
        captured.replay()
        expected = pattern * (4 * turn + 6)
        assert torch.equal(x, expected) and torch.equal(whole, expected), f"replay {turn}"
        assert torch.equal(small, expected[:1].expand(3)), f"replay {turn}"
        mine = pattern.chunk(4)[rank]
        assert torch.equal(traded, torch.cat([mine * (turn + peer) for peer in range(4)]))
        if turn % 10 == 0:
            calls()
            eager += 1
            assert torch.equal(x, 4 * expected), f"the eager call after replay {turn}"
    runs = replays + eager
    block = runs * 4 * count
    # The short sum goes by the butterfly, in which each of the four ranks sends it twice.
    sizes = {"reduced": 4 * block, "spread": 8 * block + runs * 8 * 12, "sent": [block] * 4}
    return {**sizes, "sums": (runs, 16 * count)}
