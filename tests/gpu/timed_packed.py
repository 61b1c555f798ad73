"""One rank of bench_packing.py: times checked all-reduces of what gradients.py has saved.

Takes the folder, the bytes, the number of calls, and the kinds of data.
"""

import json
import sys
from pathlib import Path

import launch
import torch
import torch.distributed as dist
from stopwatch import timed


def data_of(kind: str, folder: Path, rank: int, size: int) -> torch.Tensor:
    if kind == "random":
        generator = torch.Generator("cuda").manual_seed(rank)
        bits = torch.randint(256, (size,), dtype=torch.uint8, device="cuda", generator=generator)
        return bits.view(torch.int32)
    gradient = torch.load(folder / f"{rank}.pt", mmap=True).cuda()
    gradient /= dist.get_world_size()  # as DDP does
    if kind == "bfloat16":
        gradient = gradient.bfloat16().repeat(2)
    return gradient[-size // gradient.element_size() :]


def sent(name: str) -> int:
    return sum(value for series, value in launch.metrics().items() if series.startswith(name))


def measure(kind: str, folder: Path, size: int, calls: int) -> dict[str, float]:
    inputs = [data_of(kind, folder, rank, size) for rank in range(dist.get_world_size())]
    own = inputs[dist.get_rank()]
    x = torch.empty_like(own)
    names = ("hetlink_sent_bytes_total", "hetlink_sent_wire_bytes_total")
    before = [sent(name) for name in names]
    took = timed(lambda: dist.all_reduce(x), lambda: x.copy_(own), calls)
    raw, wire = (sent(name) - earlier for name, earlier in zip(names, before, strict=True))
    # Two ranks have one order of adding, and so one right result.
    slack = 0 if len(inputs) == 2 else 2**-6 if kind == "bfloat16" else 2**-22
    error, scale = (x - sum(inputs)).abs(), sum(each.abs() for each in inputs)
    if error.any() and (kind == "random" or not (error <= slack * scale).all()):
        raise SystemExit(f"wrong sum of {kind}")
    return {"time": took, "raw": raw, "wire": wire}


def main() -> None:
    folder, size, calls, *kinds = sys.argv[1:]
    dist.init_process_group("nccl")
    print(json.dumps({kind: measure(kind, Path(folder), int(size), int(calls)) for kind in kinds}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
