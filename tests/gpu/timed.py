"""One rank of bench.py: times all-reduces of checked, non-zero float32 data."""

import json
import statistics
import sys
import time

import launch
import torch
import torch.distributed as dist


def measure(size: int) -> tuple[float, float]:
    """Returns the median time of a call until its result is on the GPU, and its mean CPU time."""
    ranks = dist.get_world_size()
    pattern = (torch.arange(size // 4, device="cuda") % 1021 + 1).float()
    calls = min(max((1 << 28) // size, 7), 500)
    for batch in (calls // 4 + 1, calls):  # the first only warms up
        tensors = [pattern * (dist.get_rank() + 1) for _ in range(batch)]
        torch.cuda.synchronize()
        times = []
        cpu = time.process_time()
        for x in tensors:
            start = time.perf_counter()
            dist.all_reduce(x)
            torch.cuda.synchronize()
            times.append(time.perf_counter() - start)
        cpu = time.process_time() - cpu
        expected = pattern * (ranks * (ranks + 1) // 2)
        if not all(torch.equal(x, expected) for x in tensors):
            raise SystemExit(f"wrong sum at {size} bytes")
    return statistics.median(times), cpu / calls


def main() -> None:
    backend, *sizes = sys.argv[1:]
    dist.init_process_group(backend)
    torch.cuda.set_device(dist.get_rank() % torch.cuda.device_count())
    measured = {size: measure(int(size)) for size in sizes}
    pinned = launch.metrics().get("hetlink_pinned_bytes", 0)
    print(json.dumps({"sizes": measured, "pinned": pinned, "gpu": torch.cuda.get_device_name()}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
