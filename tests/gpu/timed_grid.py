"""One rank of bench_grid.py: times each collective at each size. Takes a folder and the sizes.

As in nccl-tests, the calls are queued one after another, and a size is that of the largest buffer.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable
from ctypes import c_int, c_size_t
from pathlib import Path

import bare
import numpy as np
from bare import FLOAT32, RANK, RANKS, SUM
from contenders import MIB

# A rank's input repeats these, times one more than its rank. No chunk starts a period.
PATTERN = np.random.default_rng(0).standard_normal(250_007, np.float32)
TOTAL, ROOT = RANKS * (RANKS + 1) // 2, c_int(0)

Run = tuple[int, int, int]  # of a result: where it starts in the input, its length and its factor


class Bench:
    def __init__(self, folder: Path, largest: int):
        self.stream, self.comm = bare.open_gpu(), bare.join(folder / "id")
        self.result = np.zeros(largest // 4 + RANKS, np.float32)
        self.src = bare.upload(np.resize(PATTERN * (RANK + 1), len(self.result)))
        self.dst = bare.upload(self.result)
        self.wait = bare.bound("cuStreamSynchronize", self.stream)

    def collective(self, name: str, count: int, *args: object) -> Callable[[], None]:
        return bare.bound(
            name, self.src, self.dst, c_size_t(count), FLOAT32, *args, self.comm, self.stream
        )

    def cases(self, size: int) -> dict[str, tuple[Callable[[], None], list[Run]]]:
        part = max(size // 4 // RANKS, 1)
        whole, everyone = size // 4, range(1, RANKS + 1)
        return {
            "all-reduce": (self.collective("ncclAllReduce", whole, SUM), [(0, whole, TOTAL)]),
            "all-gather": (
                self.collective("ncclAllGather", part),
                [(0, part, r) for r in everyone],
            ),
            "reduce-scatter": (
                self.collective("ncclReduceScatter", part, SUM),
                [(RANK * part, part, TOTAL)],
            ),
            "broadcast": (self.collective("ncclBroadcast", whole, ROOT), [(0, whole, 1)]),
            "reduce": (
                self.collective("ncclReduce", whole, SUM, ROOT),
                [(0, whole * (RANK == 0), TOTAL)],
            ),
            "all-to-all": (
                self.collective("ncclAlltoAll", part),
                [(RANK * part, part, r) for r in everyone],
            ),
        }

    def batch(self, call: Callable[[], None], calls: int, size: int) -> float:
        self.collective("ncclAllReduce", 1, SUM)()  # for a common start
        bare.call("cuMemsetD8Async", self.dst, 0, c_size_t(size + 4 * RANKS), self.stream)
        self.wait()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        self.wait()
        return (time.perf_counter() - start) / calls

    def is_right(self, runs: list[Run]) -> bool:
        got = bare.download(self.dst, self.result[: sum(length for _, length, _ in runs)])
        for start, length, factor in runs:
            run, got, period = got[:length], got[length:], len(PATTERN)
            expected = np.roll(PATTERN, -start) * factor
            slack = np.abs(expected) * 2**-21  # for the order of a sum
            for part in (run[at : at + period] for at in range(0, length, period)):
                if not (np.abs(part - expected[: len(part)]) <= slack[: len(part)]).all():
                    return False
        return True

    def measure(self, size: int) -> dict[str, float]:
        calls, batches = min(max(16 * MIB // size, 2), 50), 3 if size < 64 * MIB else 1
        times = {}
        for name, (call, runs) in self.cases(size).items():
            self.batch(call, calls // 4 + 1, size)  # which only warms up
            times[name] = statistics.median(self.batch(call, calls, size) for _ in range(batches))
            if not self.is_right(runs):
                raise SystemExit(f"wrong result of {name} at {size} bytes")
        return times


def main() -> None:
    sizes = [int(size) for size in sys.argv[2:]]
    bench = Bench(Path(sys.argv[1]), max(sizes))
    print(json.dumps({"times": {size: bench.measure(size) for size in sizes}}))
    bare.call("ncclCommDestroy", bench.comm)


if __name__ == "__main__":
    main()
