"""One of two ranks: a checked 64 MiB all-reduce on the CPU, in turns on hetlink and on Gloo."""

import statistics
import time

import torch
import torch.distributed as dist


def main() -> None:
    dist.init_process_group("hetlink")
    groups = {"hetlink": dist.group.WORLD, "Gloo": dist.new_group(backend="gloo")}
    pattern = torch.randn(16 << 20, generator=torch.manual_seed(0))
    times: dict[str, list[float]] = {name: [] for name in groups}
    for _ in range(16):
        for name, group in groups.items():
            x = pattern * (dist.get_rank() + 1)
            dist.barrier(group)
            start = time.perf_counter()
            dist.all_reduce(x, group=group)
            times[name].append(time.perf_counter() - start)
            if not torch.equal(x, 3 * pattern):
                raise SystemExit(f"wrong sum from {name}")
    ours, theirs = (statistics.median(taken[1:]) * 1e3 for taken in times.values())
    if dist.get_rank() == 0:
        print(f"hetlink {ours:.1f} ms, Gloo {theirs:.1f} ms: {theirs / ours:.2f} times as fast")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
