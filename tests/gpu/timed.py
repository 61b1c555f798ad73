"""One rank of a benchmark: times all-reduces of checked, non-zero float32 data.

Takes the backend, the number of calls or 0 to suit each size, and the sizes.
"""

import json
import statistics
import sys
import time

import launch
import torch
import torch.distributed as dist


def floats(count: int) -> torch.Tensor:
    """The same on every rank, and as hard to pack as float32 gradients without autocast.

    Multiples of them have one sum in any order. Among more than two ranks that costs four bits.
    """
    x = torch.randn(count, device="cuda", generator=torch.Generator("cuda").manual_seed(0))
    return x if dist.get_world_size() == 2 else (x.view(torch.int32) & -16).view(torch.float32)


def measure(size: int, calls: int, waits: bool = True) -> dict[str, float]:
    """Times each call until its result is on the GPU or, unless it waits, all of them together."""
    ranks = dist.get_world_size()
    pattern = floats(size // 4)
    calls = calls or min(max((1 << 28) // size, 7), 500)
    for batch in (calls // 4 + 1, calls):  # the first only warms up
        tensors = [pattern * (dist.get_rank() + 1) for _ in range(batch)]
        dist.all_reduce(pattern[:1].clone())  # for a common start
        torch.cuda.synchronize()
        times = []
        print(f"timing {size} x {batch}", file=sys.stderr, flush=True)  # among Go's own traces
        cpu, began = time.process_time(), time.perf_counter()
        for x in tensors:
            start = time.perf_counter()
            dist.all_reduce(x)
            if waits:
                torch.cuda.synchronize()
            times.append(time.perf_counter() - start)
        torch.cuda.synchronize()
        cpu, total = time.process_time() - cpu, time.perf_counter() - began
        print("timed", file=sys.stderr, flush=True)
        expected = pattern * (ranks * (ranks + 1) // 2)
        if not all(torch.equal(x, expected) for x in tensors):
            raise SystemExit(f"wrong sum at {size} bytes")
    return {
        "median": statistics.median(times),
        "p99": statistics.quantiles(times, n=100, method="inclusive")[-1],
        "longest": max(times),
        "mean": total / calls,
        "cpu": cpu / calls,
    }


def main() -> None:
    backend, calls, *sizes = sys.argv[1:]
    dist.init_process_group(backend)
    torch.cuda.set_device(dist.get_rank() % torch.cuda.device_count())
    measured = {size: measure(int(size), int(calls)) for size in sizes}
    queued = statistics.median(measure(8, 500, waits=False)["mean"] for _ in range(9))
    pinned = launch.metrics().get("hetlink_pinned_bytes", 0)
    print(json.dumps({"sizes": measured, "queued": queued, "pinned": pinned}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
