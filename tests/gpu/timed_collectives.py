"""One rank of bench_collectives.py: times each collective on checked, non-zero data."""

import json
import sys
from collections.abc import Callable

import torch
import torch.distributed as dist
from stopwatch import timed
from timed import floats
from workloads import quantise, trade

BYTES = 256 << 20
TOKENS, HIDDEN, TOP, EXPERTS = 4096, 7168, 8, 256


def check(name: str, got: torch.Tensor, expected: torch.Tensor) -> None:
    if not torch.equal(got, expected):
        raise SystemExit(f"wrong result of {name}")


def collectives(rank: int, ranks: int, names: list[str]) -> dict[str, float]:
    """A rank's largest buffer has BYTES, as in nccl-tests."""
    pattern = floats(BYTES // 4)
    own, x, first = pattern * (rank + 1), torch.empty_like(pattern), rank == 0
    total, parts, part = pattern * (ranks * (ranks + 1) // 2), list(x.chunk(ranks)), len(x) // ranks
    mine = pattern.chunk(ranks)[rank]
    gathered = torch.cat([p * (r + 1) for r, p in enumerate(pattern.chunk(ranks))])
    given, sources = own.chunk(ranks)[rank], list(own.chunk(ranks)) if first else None

    def shift() -> None:
        send = dist.P2POp(dist.isend, own, (rank + 1) % ranks)
        for work in dist.batch_isend_irecv([send, dist.P2POp(dist.irecv, x, (rank - 1) % ranks)]):
            work.wait()

    cases: dict[str, tuple[Callable[[], object], torch.Tensor]] = {
        "8 B": (lambda: dist.all_reduce(x[:2]), total[:2]),
        "all-reduce": (lambda: dist.all_reduce(x), total),
        "reduce": (lambda: dist.reduce(x, 0), total if first else own),
        "broadcast": (lambda: dist.broadcast(x, 0), pattern),
        "all-gather": (lambda: dist.all_gather_into_tensor(x, given), gathered),
        "reduce-scatter": (
            lambda: dist.reduce_scatter_tensor(x[:part], own),
            total.chunk(ranks)[rank],
        ),
        "gather": (
            lambda: dist.gather(given, parts if first else None),
            gathered if first else own,
        ),
        "scatter": (lambda: dist.scatter(x[:part], sources), mine),
        "all-to-all": (
            lambda: dist.all_to_all_single(x, own),
            torch.cat([mine * (r + 1) for r in range(ranks)]),
        ),
        "send and receive": (shift, pattern * ((rank - 1) % ranks + 1)),
    }
    times = {}
    for name, (call, expected) in cases.items():
        if name in names:
            times[name] = timed(call, lambda: x.copy_(own), 101 if name == "8 B" else 5)
            check(name, x[: len(expected)], expected)
    return times


def dispatch_and_combine(rank: int, ranks: int) -> dict[str, float]:
    """Each token goes once to every rank that has one of its experts."""

    def routed(source: int) -> list[torch.Tensor]:
        torch.manual_seed(source)
        tokens = torch.randn(TOKENS, HIDDEN, device="cuda").bfloat16()
        homes = torch.rand(TOKENS, EXPERTS, device="cuda").topk(TOP).indices // (EXPERTS // ranks)
        return [tokens[(homes == peer).any(1)] for peer in range(ranks)]

    outgoing, incoming = routed(rank), [routed(peer)[rank] for peer in range(ranks)]
    sent, received = [len(x) for x in outgoing], [len(x) for x in incoming]
    rows, arrived = torch.cat(outgoing), torch.cat(incoming)
    times = {}
    for name, inputs, splits, expected in (
        ("dispatch, FP8", quantise(rows), (sent, received), quantise(arrived)),
        ("dispatch, bfloat16", (rows,), (sent, received), (arrived,)),
        ("combine", (arrived,), (received, sent), (rows,)),
    ):
        out: list[torch.Tensor] = []

        def call(out=out, inputs=inputs, splits=splits) -> None:
            out.extend(trade(x, *splits) for x in inputs)

        times[name] = timed(call, out.clear, 25)
        for got, want in zip(out, expected, strict=True):
            check(name, got.view(torch.uint8), want.view(torch.uint8))
    return times


def main() -> None:
    dist.init_process_group("nccl", device_id=0)
    rank, ranks, names = dist.get_rank(), dist.get_world_size(), sys.argv[1:]
    times = collectives(rank, ranks, names)
    if "combine" in names:
        times |= dispatch_and_combine(rank, ranks)
    print(json.dumps({"times": times, "gpu": torch.cuda.get_device_name()}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
