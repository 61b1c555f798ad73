"""This build beside another, in turns: bench_against.py OTHER/lib [CASE...]"""

import functools
import shlex
import statistics
import sys
from collections.abc import Callable
from pathlib import Path

import launch
from bench_collectives import COLLECTIVES, TRANSFERS
from contenders import ROUNDS, SIZES

SWEEP = shlex.join(["timed.py", "nccl", "0", *map(str, SIZES)])
EVERY = shlex.join(["timed_collectives.py", *COLLECTIVES, *TRANSFERS])
FEW = "timed_collectives.py '8 B' all-reduce all-gather reduce-scatter"
STEP = "timed_training.py nccl"

# For each kind of case: its settings for a lane, its ranks and its scripts.
KINDS: dict[str, tuple[Callable[[str], launch.Env], int, list[str]]] = {
    "plugin": (launch.net_plugin, 2, [SWEEP, STEP]),
    "preload": (launch.hetlink, 2, [SWEEP, EVERY, STEP]),
    "aabb": (functools.partial(launch.islands, "aabb"), 4, [FEW]),
    "aaba": (functools.partial(launch.islands, "aaba"), 4, [FEW]),
}
CASES = "plugin:shm plugin:tcp preload:shm preload:tcp preload:ipc aabb:tcp aabb:shm aaba:shm"


def compare(case: str, builds: list[Path]) -> None:
    kind, lane = case.split(":")
    settings, ranks, scripts = KINDS[kind]
    times: dict[str, tuple[list[float], list[float]]] = {}
    for turn in range(ROUNDS):
        for build in (turn % 2, 1 - turn % 2):
            launch.LIB = builds[build]
            results = launch.run(["timed_in_turn.py", *scripts], ranks, settings(lane))
            launch.assert_carried(results, lane, 100 << 20)
            for row in results[0]["rows"]:
                slowest = max(r["rows"][row] for r in results)
                times.setdefault(row, ([], []))[build].append(slowest * 1e6)
    print(f"\n{case}: microseconds in the other build, in this one, and the ratio of their medians")
    for row, (other, this) in times.items():
        ranges = "".join(f"{f'{min(t):.0f} to {max(t):.0f}':>20}" for t in (other, this))
        ratio = statistics.median(this) / statistics.median(other)
        print(f"{row:20}{ranges}{ratio:8.2f}", flush=True)


if __name__ == "__main__":
    builds = [Path(sys.argv[1]).resolve(), launch.LIB]
    with launch.mps():
        for case in sys.argv[2:] or CASES.split():
            compare(case, builds)
