"""One rank of bench_grid.py: times each collective at each of the sizes that it is given."""

import json
import sys

import torch.distributed as dist
from contenders import MIB
from timed_collectives import collectives

NAMES = ["all-reduce", "all-gather", "reduce-scatter", "broadcast", "reduce", "all-to-all"]


def main() -> None:
    dist.init_process_group("nccl", device_id=0)
    rank, ranks, times = dist.get_rank(), dist.get_world_size(), {}
    for size in map(int, sys.argv[1:]):
        calls = min(max(32 * MIB // size, 3), 51)
        times[size] = collectives(rank, ranks, NAMES, max(size, 4 * ranks), calls)
    print(json.dumps(times))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
