"""One rank of bench.py: times all-reduces of checked, non-zero float32 data."""

import json
import statistics
import sys
import time

import launch
import torch
import torch.distributed as dist


def median_seconds(size: int) -> float:
    """Each call is timed from before it is made until its result is on the GPU."""
    ranks = dist.get_world_size()
    pattern = (torch.arange(size // 4, device="cuda") % 1021 + 1).float()
    calls = 10 if size > 1 << 24 else 100 if size > 1 << 12 else 500
    times: list[float] = []
    for _ in range(2):  # the first pass warms up
        tensors = [pattern * (dist.get_rank() + 1) for _ in range(calls)]
        torch.cuda.synchronize()
        times.clear()
        for x in tensors:
            start = time.perf_counter()
            dist.all_reduce(x)
            torch.cuda.synchronize()
            times.append(time.perf_counter() - start)
        expected = pattern * (ranks * (ranks + 1) // 2)
        if not all(torch.equal(x, expected) for x in tensors):
            raise SystemExit(f"wrong sum at {size} bytes")
    return statistics.median(times)


def main() -> None:
    backend, *sizes = sys.argv[1:]
    dist.init_process_group(backend)
    torch.cuda.set_device(dist.get_rank() % torch.cuda.device_count())
    seconds = [median_seconds(int(size)) for size in sizes]
    pinned = launch.metrics().get("hetlink_pinned_bytes")
    print(json.dumps({"seconds": seconds, "pinned": pinned, "gpu": torch.cuda.get_device_name()}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
