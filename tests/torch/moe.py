"""A mixture-of-experts layer, written once with all-to-all calls and once with DeepEP's API."""

import copy

import torch
import torch.distributed as dist
from torch import nn


class AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, received, sent):
        ctx.splits = sent, received
        got = x.new_empty(sum(received), x.size(1))
        dist.all_to_all_single(got, x.contiguous(), received, sent)
        return got

    @staticmethod
    def backward(ctx, gradient):
        return AllToAll.apply(gradient, *ctx.splits), None, None


class Dispatch(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weights, picks, buffer, experts):
        per_rank, _, per_expert, mask, _ = buffer.get_dispatch_layout(picks, experts)
        x, picks, weights, counts, handle, _ = buffer.dispatch(
            x, None, per_rank, None, mask, per_expert, picks, weights
        )
        ctx.buffer, ctx.handle = buffer, handle
        return x, weights, picks, (counts, handle)

    @staticmethod
    def backward(ctx, x, weights, *_):
        return *ctx.buffer.combine(x, ctx.handle, weights)[:2], None, None, None


class Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, buffer, handle):
        ctx.buffer, ctx.handle = buffer, handle
        return buffer.combine(x, handle)[0]

    @staticmethod
    def backward(ctx, gradient):
        return ctx.buffer.dispatch(gradient, ctx.handle)[0], None, None


def weighted_sums(rows, weights, tokens, count):
    total = rows.new_zeros(count, rows.size(1), dtype=torch.float32)
    return total.index_add(0, tokens, rows * weights[:, None]).to(rows.dtype)


def by_all_to_all(x, picks, weights, experts):
    """Returns the rows for this rank's experts, their counts, and what brings results back."""
    ranks, order = dist.get_world_size(), picks.flatten().argsort(stable=True)
    ours = picks.flatten().bincount(minlength=experts)
    dist.all_to_all_single(theirs := torch.empty_like(ours), ours)
    sent, received = (n.view(ranks, -1).sum(1).tolist() for n in (ours, theirs))
    tokens, local = order // picks.size(1), torch.arange(experts, device=x.device)
    local = (local % (experts // ranks)).repeat_interleave(theirs, output_size=sum(received))
    by_expert = local.argsort(stable=True)

    def back(results):
        results = AllToAll.apply(results[by_expert.argsort()], sent, received)
        return weighted_sums(results, weights.flatten()[order], tokens, len(x))

    rows = AllToAll.apply(x[tokens], received, sent)[by_expert]
    return rows, theirs.view(ranks, -1).sum(0).tolist(), back


def by_buffer(buffer, x, picks, weights, experts):
    x, weights, picks, (counts, handle) = Dispatch.apply(x, weights, picks, buffer, experts)
    order = picks.flatten().argsort(stable=True)[picks.numel() - sum(counts) :]  # -1 comes first
    tokens = order // picks.size(1)

    def back(results):
        sums = weighted_sums(results, weights.flatten()[order], tokens, len(x))
        return Combine.apply(sums, buffer, handle)

    return x[tokens], counts, back


class Model(nn.Module):
    def __init__(self, width, local, choices):
        super().__init__()
        self.gate, self.choices = nn.Linear(width, local * dist.get_world_size()), choices
        self.stem = nn.Linear(width, width)
        torch.manual_seed(1 + dist.get_rank())
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))
            for _ in range(local)
        )

    def forward(self, x, send):
        weights, picks = self.gate(x := self.stem(x)).softmax(1).topk(self.choices)
        rows, counts, back = send(x.bfloat16(), picks, weights, self.gate.out_features)
        parts = zip(self.experts, rows.float().split(counts), strict=True)
        return back(torch.cat([expert(part) for expert, part in parts]).bfloat16()).float()


def losses(model, send, device, steps):
    model, curve = copy.deepcopy(model).to(device), []
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    data = torch.Generator().manual_seed(dist.get_rank())
    for _ in range(steps):
        x = torch.randn(96 + 8 * dist.get_rank(), model.gate.in_features, generator=data).to(device)
        loss = (model(x, send) - x.roll(1, 1).tanh()).square().mean()
        optimizer.zero_grad()
        loss.backward()
        for shared in (*model.gate.parameters(), *model.stem.parameters()):
            dist.all_reduce(shared.grad)
        optimizer.step()
        dist.all_reduce(loss := loss.detach())
        curve.append(loss.item() / dist.get_world_size())
    return curve


def trains_alike(buffer, device, steps=60):
    """Returns both last losses. The two round their sums at different points."""
    torch.manual_seed(0)
    model = Model(32, 2, 3)
    ours = losses(model, lambda *given: by_buffer(buffer, *given), device, steps)
    theirs = losses(model, by_all_to_all, device, steps)
    assert ours[-1] < ours[0] / 2, ours
    torch.testing.assert_close(ours[:10], theirs[:10], rtol=2e-3, atol=0)
    torch.testing.assert_close(ours, theirs, rtol=3e-2, atol=0)
    return ours[-1], theirs[-1]
