"""This build beside another: bench_against.py OTHER/lib [CASE...]

Each build gets ROUNDS jobs. All start at once, since that takes longer than their work, and then
take turns at each script, so that a slow spell hits both builds alike.
"""

import contextlib
import functools
import json
import shlex
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import bench_tail
import launch
from bench_collectives import COLLECTIVES, TRANSFERS
from contenders import ROUNDS, SIZES, label
from torch.distributed import TCPStore

WARM_UP = "timed_collectives.py '8 B'"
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
    "aabb": Kind(functools.partial(launch.islands, "aabb"), 4, [FEW, FEW]),
    "aaba": Kind(functools.partial(launch.islands, "aaba"), 4, [FEW, FEW]),
    "plugin-tail": Kind(launch.net_plugin, 2, [TAIL]),
    "preload-tail": Kind(launch.hetlink, 2, [TAIL]),
}
CASES = [f"{kind}:{lane}" for kind in KINDS if kind != "aaba" for lane in ("shm", "tcp")]
CASES += ["aaba:shm", "preload:ipc"]


class Job:
    def __init__(self, pool: ThreadPoolExecutor, store: TCPStore, kind: Kind, env: launch.Env):
        self.store, self.ranks, self.turn = store, range(kind.ranks), 0
        self.name = str(store.add("jobs", 1))
        self.scraped = [launch.free_port() for _ in self.ranks if TAIL in kind.scripts]
        env = bench_tail.collecting(env, self.scraped) if self.scraped else env
        command = ["timed_in_turn.py", str(store.port), self.name]
        self.results = pool.submit(launch.run, command, kind.ranks, env, 1800)

    def tell(self, command: str) -> list[str]:
        """Returns the keys of the ranks' answers. An empty command ends the job."""
        key, self.turn = f"{self.name} {self.turn}", self.turn + 1
        self.store.set(key, command)
        return [f"{key} {rank}" for rank in self.ranks]

    def play(self, command: str) -> dict[str, float]:
        """Returns the slowest rank's time for each row."""
        answers = self.tell(command)
        with bench_tail.scraping(self.scraped) if self.scraped else contextlib.nullcontext():
            while not self.store.check(answers):
                if self.results.done():
                    raise SystemExit(self.results.exception())
                time.sleep(0.02)
        ranks = [self.rows(json.loads(self.store.get(key))) for key in answers]
        return {row: max(rank[row] for rank in ranks) for row in ranks[0]}

    def rows(self, result: launch.Result) -> dict[str, float]:
        rows = {name: took for name, took in result.items() if name in ("queued", "step")}
        for size, times in result.get("sizes", {}).items():
            rows[label(int(size))] = times["median"]
            if self.scraped:
                rows[f"{label(int(size))}, p99"] = times["p99"]
        return {**rows, **result.get("times", {})}


def measure(case: str, builds: list[Path]) -> dict[str, list[list[float]]]:
    """Returns each row's times in each build."""
    name, lane = case.split(":")
    kind, store = KINDS[name], TCPStore("127.0.0.1", 0, is_master=True)
    times: dict[str, list[list[float]]] = {}
    jobs: list[tuple[int, Job]] = []
    with ThreadPoolExecutor(ROUNDS * len(builds)) as pool:
        for turn in range(ROUNDS):
            for build in sorted(range(len(builds)), reverse=turn % 2 == 1):
                launch.LIB = builds[build]
                jobs.append((build, Job(pool, store, kind, kind.settings(lane))))
        try:
            for _, job in jobs:
                job.play(WARM_UP)
            for script in kind.scripts:
                for build, job in jobs:
                    for row, took in job.play(script).items():
                        times.setdefault(row, [[] for _ in builds])[build].append(took * 1e6)
        finally:
            for _, job in jobs:
                job.tell("")
    for _, job in jobs:
        results = job.results.result()
        if job.scraped:  # the log has the collector's trace
            bench_tail.fewest_collections(case, results)
        launch.assert_carried(results, lane, 100 << 20)
    return times


def compare(case: str, builds: list[Path]) -> None:
    print(f"\n{case}: microseconds in the other build, in this one, and the ratio of their medians")
    for row, (other, this) in measure(case, builds).items():
        ranges = "".join(f"{f'{min(t):.0f} to {max(t):.0f}':>18}" for t in (other, this))
        ratio = statistics.median(this) / statistics.median(other)
        print(f"{row:20}{ranges}{ratio:6.2f}", flush=True)


if __name__ == "__main__":
    builds = [Path(sys.argv[1]).resolve(), launch.LIB]
    with launch.mps():
        for case in sys.argv[2:] or CASES:
            compare(case, builds)
