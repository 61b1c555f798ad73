"""Every collective at every size, as a share of the time on the best-tuned NCCL Socket."""

import statistics
from collections import defaultdict

import chart
import launch
from bench_collectives import tuned_socket
from contenders import KIB, MIB, ROUNDS, TUNINGS, label, line
from turns import Job, Jobs

SIZES = [8, 512, 8 * KIB, 64 * KIB, 512 * KIB, 4 * MIB, 32 * MIB, 256 * MIB]
LAYOUTS = {2: {"1 + 1": "ab"}, 4: {"2 + 2": "aabb", "3 + 1": "aaba"}}

Cell = tuple[str, int]  # a collective and a size


def medians(jobs: dict[str, Job]) -> dict[str, dict[Cell, float]]:
    """The jobs take turns, and a round counts with its slowest rank."""
    times: dict[str, dict[Cell, list[float]]] = {name: defaultdict(list) for name in jobs}
    for _ in range(ROUNDS):
        for name, job in jobs.items():
            ranks = job.play(" ".join(["timed_grid.py", *map(str, SIZES)]))
            for size, row in ranks[0].items():
                for call in row:
                    times[name][call, int(size)].append(max(r[size][call] for r in ranks))
    return {name: {c: statistics.median(t) for c, t in job.items()} for name, job in times.items()}


def measure(ranks: int) -> dict[str, chart.Grid]:
    ours = {
        f"{layout}, {lane}": (launch.islands(letters, lane), lane)
        for layout, letters in LAYOUTS[ranks].items()
        for lane in ("tcp", "shm")
    }
    if ranks == 2:
        ours["Net plugin, tcp"] = launch.net_plugin("tcp"), "tcp"
    sockets = {str(x): tuned_socket(x) for x in TUNINGS} | {"default": launch.nccl_socket()}
    with Jobs() as jobs:
        envs = sockets | {name: env for name, (env, _) in ours.items()}
        started = {name: jobs.start(ranks, env) for name, env in envs.items()}
        jobs.warm_up()
        times = medians(started)
    grids: dict[str, chart.Grid] = {}
    for name, (_, lane) in ours.items():
        launch.assert_carried(started[name].results.result(), lane, max(SIZES) // ranks)
        grids[name] = defaultdict(dict)
        for (call, size), time in times[name].items():
            grids[name][call][size] = time / min(times[x][call, size] for x in sockets)
    return grids


def report(name: str, grid: chart.Grid) -> None:
    """A star marks what misses its target: the Socket's time, or half of it."""
    print(line(name, [label(size) for size in SIZES]))
    for call, row in grid.items():
        targets = [0.5 if name.endswith("shm") and size <= 64 * KIB else 1 for size in SIZES]
        cells = zip(row.values(), targets, strict=True)
        print(line(call, [f"{share:.2f}{' *'[share > most]}" for share, most in cells]))


def main() -> None:
    grids = {name: grid for ranks in LAYOUTS for name, grid in measure(ranks).items()}
    for name, grid in grids.items():
        report(name, grid)
    chart.draw_grids(launch.OUT / "bench-grid.svg", grids)


if __name__ == "__main__":
    with launch.mps():
        main()
