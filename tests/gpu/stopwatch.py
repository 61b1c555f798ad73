"""Times a call that all ranks make."""

import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist


def timed(
    call: Callable[[], object],
    reset: Callable[[], object] = lambda: None,
    calls: int = 5,
    warm_ups: int = 1,
) -> float:
    """Returns the median time from a common start until the result is on the GPU."""
    times = []
    for _ in range(warm_ups + calls):
        reset()
        dist.all_reduce(torch.zeros(1, device="cuda"))
        torch.cuda.synchronize()
        start = time.perf_counter()
        call()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[warm_ups:])
