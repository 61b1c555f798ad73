"""This build beside another: bench_against.py OTHER/lib [CASE...]

Each build gets five jobs, which take turns at each script, so that a slow spell hits both alike.
Jobs of one build differ too, so a rank test says which rows differ by more than chance.
"""

import contextlib
import functools
import shlex
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import bench_tail
import launch
import turns
from bench_collectives import COLLECTIVES, TRANSFERS
from contenders import HEADLINE, SIZES, label
from scipy.stats import mannwhitneyu

JOBS, CHANCE = 5, 0.05
SWEEP = shlex.join(["timed.py", "nccl", "0", *map(str, SIZES)])
TAIL = shlex.join(["timed.py", "nccl", *map(str, [bench_tail.CALLS, *bench_tail.SIZES])])
EVERY = shlex.join(["timed_collectives.py", *COLLECTIVES, *TRANSFERS])
FEW = "timed_collectives.py '8 B' all-reduce all-gather reduce-scatter"
STEP = "timed_training.py nccl"


class Kind(NamedTuple):
    settings: Callable[[str], launch.Env]  # for a lane
    ranks: int
    scripts: list[str]


KINDS = {
    "plugin": Kind(launch.net_plugin, 2, [SWEEP, STEP]),
    "preload": Kind(launch.hetlink, 2, [SWEEP, EVERY, STEP]),
    "aabb": Kind(functools.partial(launch.islands, "aabb", **launch.ON_SOCKETS), 4, [FEW, FEW]),
    "aaba": Kind(functools.partial(launch.islands, "aaba", **launch.ON_SOCKETS), 4, [FEW, FEW]),
    "plugin-tail": Kind(launch.net_plugin, 2, [TAIL]),
    "preload-tail": Kind(launch.hetlink, 2, [TAIL]),
}
CASES = [f"{kind}:{lane}" for kind in KINDS if kind != "aaba" for lane in ("shm", "tcp")]
CASES += ["aaba:shm", "preload:ipc"]


class Job:
    def __init__(self, jobs: turns.Jobs, kind: Kind, env: launch.Env):
        self.scraped = [launch.free_port() for _ in range(kind.ranks) if TAIL in kind.scripts]
        env = bench_tail.collecting(env, self.scraped) if self.scraped else env
        self.job = jobs.start(kind.ranks, env)

    def play(self, command: str) -> dict[str, float]:
        """Returns the slowest rank's time for each row."""
        with bench_tail.scraping(self.scraped) if self.scraped else contextlib.nullcontext():
            ranks = [self.rows(result) for result in self.job.play(command)]
        return {row: max(rank[row] for rank in ranks) for row in ranks[0]}

    def rows(self, result: launch.Result) -> dict[str, float]:
        rows = {name: took for name, took in result.items() if name in ("queued", "step")}
        for size, times in result.get("sizes", {}).items():
            name = label(int(size))
            rows[name] = times["median"]
            if self.scraped:
                rows |= {f"{name}, {figure}": times[figure] for figure in ("p99", "longest")}
            if int(size) == HEADLINE:
                rows[f"{name}, CPU"] = times["cpu"]
        return {**rows, **result.get("times", {})}


def measure(case: str, builds: list[Path]) -> dict[str, list[list[float]]]:
    """Returns each row's times in each build."""
    name, lane = case.split(":")
    kind = KINDS[name]
    times: dict[str, list[list[float]]] = {}
    jobs: list[tuple[int, Job]] = []
    began = time.monotonic()

    def tell(done: str) -> None:
        """The table comes last, so until then this is all that tells a slow run from a hung one."""
        print(f"{case}: {done} after {time.monotonic() - began:.0f} s", file=sys.stderr)

    with turns.Jobs() as started:
        for turn in range(JOBS):
            for build in sorted(range(len(builds)), reverse=turn % 2 == 1):
                launch.LIB = builds[build]
                jobs.append((build, Job(started, kind, kind.settings(lane))))
        started.warm_up()
        tell("all jobs warm")
        for script in kind.scripts:
            for number, (build, job) in enumerate(jobs, 1):
                for row, took in job.play(script).items():
                    times.setdefault(row, [[] for _ in builds])[build].append(took * 1e6)
                tell(f"job {number} of {len(jobs)} ran {script.split()[0]}")
    for _, job in jobs:
        results = job.job.results.result()
        if job.scraped:  # the log has the collector's trace
            bench_tail.fewest_collections(case, results)
        launch.assert_carried(results, lane, 100 << 20)
    return times


def verdict(other: list[float], this: list[float]) -> str:
    if mannwhitneyu(this, other).pvalue >= CHANCE:
        return ""
    return " slower" if statistics.median(this) > statistics.median(other) else " faster"


def compare(case: str, builds: list[Path]) -> None:
    times = measure(case, builds)
    print(f"\n{case}: microseconds in the other build, in this one, and the ratio of their medians")
    for row, (other, this) in times.items():
        ranges = "".join(f"{f'{min(t):.0f} to {max(t):.0f}':>18}" for t in (other, this))
        ratio = statistics.median(this) / statistics.median(other)
        print(f"{row:20}{ranges}{ratio:6.2f}{verdict(other, this)}", flush=True)


if __name__ == "__main__":
    builds = [Path(sys.argv[1]).resolve(), launch.LIB]
    with launch.mps():
        for case in sys.argv[2:] or CASES:
            compare(case, builds)
