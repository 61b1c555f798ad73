"""One rank of bench_experts.py. Takes "buffer" or "all-to-all", and gives each part's seconds."""

import functools
import json
import sys
from collections.abc import Callable
from typing import Any

import launch
import torch
import torch.distributed as dist
from stopwatch import timed
from torch import Tensor

sys.path += [str(launch.HERE.parent / "torch"), str(launch.LIB / "python")]
import moe

WIDTH, EXPERTS, CHOICES, MANY, FEW = 7168, 256, 8, 4096, 128


def tokens(count: int) -> tuple[Tensor, Tensor, Tensor]:
    weights, picks = torch.randn(count, EXPERTS, device="cuda").softmax(1).topk(CHOICES)
    return torch.randn(count, WIDTH, device="cuda").bfloat16(), picks, weights


def check(summed: Tensor, x: Tensor, weights: Tensor, tolerance: float) -> None:
    """Every expert returns what it gets."""
    expected = x * weights.sum(1, keepdim=True)
    torch.testing.assert_close(summed.float(), expected, rtol=tolerance, atol=1e-4)


def seconds(call: Callable[[], object], calls: int) -> float:
    return timed(call, calls=calls, warm_ups=2)


def padded_all_to_all(x: Tensor, picks: Tensor, weights: Tensor) -> Tensor:
    """A graph has no counts on the host, so each pair of ranks trades room for the worst case."""
    ranks, flat = dist.get_world_size(), picks.flatten()
    local, most = EXPERTS // ranks, FEW * ranks
    room = FEW * min(CHOICES, local)

    def places(keys: Tensor, count: int, each: int) -> Tensor:
        hits = keys[:, None] == torch.arange(count, device="cuda")
        return keys * each + (hits.cumsum(0) * hits).sum(1) - 1

    def trade(sent: Tensor) -> Tensor:
        dist.all_to_all_single(got := torch.empty_like(sent), sent)
        return got

    slots = places(flat // local, ranks, room)
    rows = x.new_empty(ranks * room, WIDTH).index_copy_(0, slots, x.repeat_interleave(CHOICES, 0))
    ids = trade(flat.new_full((ranks * room,), local).index_copy_(0, slots, flat % local))
    into = places(ids, local + 1, most).clamp(max=local * most)  # where the padding ends up
    by_expert = x.new_empty(local * most + 1, WIDTH).index_copy_(0, into, trade(rows))
    results = trade(by_expert[into])[slots].view(FEW, CHOICES, WIDTH)
    return (results * weights[:, :, None]).sum(1).bfloat16()


def low_latency(buffer: Any, x: Tensor, picks: Tensor, weights: Tensor) -> Tensor:
    got, _, handle, _, _ = buffer.low_latency_dispatch(x, picks, FEW, EXPERTS, use_fp8=False)
    return buffer.low_latency_combine(got, picks, weights, handle)[0]


def in_a_graph(layer: Callable[[Tensor, Tensor, Tensor], Tensor]) -> float:
    given = tokens(FEW)
    layer(*given)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        summed = layer(*given)
    for old, new in zip(given, tokens(FEW), strict=True):
        old.copy_(new)
    measured = seconds(graph.replay, 40)
    check(summed, given[0], given[2], 0.01)
    return measured


def with_permutations(send: Callable[..., Any]) -> dict[str, float]:
    x, picks, weights = tokens(MANY)
    rows, _, back = send(x, picks, weights, EXPERTS)
    check(back(rows), x, weights, 0.02)
    return {
        "dispatch": seconds(lambda: send(x, picks, weights, EXPERTS), 5),
        "combine": seconds(lambda: back(rows), 5),
    }


def bare(buffer: Any) -> dict[str, float]:
    """Times the Buffer's calls alone, and an all-to-all of the same tokens."""
    x, picks, weights = tokens(MANY)
    sent, _, per_expert, mask, _ = buffer.get_dispatch_layout(picks, EXPERTS)
    given = x, None, sent, None, mask, per_expert, picks, weights
    got, *_, handle, _ = buffer.dispatch(*given)
    dist.all_to_all_single(received := torch.empty_like(sent), sent)
    rows, splits = x[mask.T.nonzero()[:, 1]], (received.tolist(), sent.tolist())
    dist.all_to_all_single(plain := torch.empty_like(got), rows, *splits)
    if not torch.equal(plain, got):
        raise SystemExit("a dispatch differs from an all-to-all")
    return {
        "bare dispatch": seconds(lambda: buffer.dispatch(*given), 9),
        "bare again": seconds(lambda: buffer.dispatch(x, handle), 9),
        "bare combine": seconds(lambda: buffer.combine(got, handle), 9),
        "send": seconds(lambda: dist.all_to_all_single(plain, rows, *splits), 9),
    }


def main() -> None:
    dist.init_process_group("nccl")
    torch.manual_seed(dist.get_rank())
    if sys.argv[1] == "buffer":
        from hetlink import ep

        buffer = ep.Buffer(dist.group.WORLD)
        times = with_permutations(functools.partial(moe.by_buffer, buffer)) | bare(buffer)
        times["graph"] = in_a_graph(functools.partial(low_latency, buffer))
        buffer.destroy()
    else:
        times = with_permutations(moe.by_all_to_all) | {"graph": in_a_graph(padded_all_to_all)}
    print(json.dumps(times))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
