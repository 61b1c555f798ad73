"""Every collective at every size, as a share of the time on the best-tuned NCCL Socket."""

import tempfile
from collections import defaultdict

import chart
import launch
from bench_collectives import tuned_socket
from contenders import KIB, MIB, TUNINGS, label, line, medians

SIZES = [8, 512, 8 * KIB, 64 * KIB, 512 * KIB, 4 * MIB, 32 * MIB, 256 * MIB]
LAYOUTS = {2: {"1 + 1": "ab"}, 4: {"2 + 2": "aabb", "3 + 1": "aaba"}}
SOCKETS = {"default": launch.nccl_socket()} | {str(x): tuned_socket(x) for x in TUNINGS}

Cell = tuple[str, int]  # a collective and a size


def run(script: str, ranks: int, env: launch.Env, *args: object) -> list[launch.Result]:
    with tempfile.TemporaryDirectory() as folder:
        return launch.run([script, folder, *map(str, args)], ranks, env)


def play(ranks: int, env: launch.Env) -> list[dict[Cell, float]]:
    results = run("timed_grid.py", ranks, env, *SIZES)
    if lane := env(0).get("HETLINK_LANES"):
        launch.assert_carried(results, lane, max(SIZES))
    return [
        {(call, int(size)): took for size, row in r["times"].items() for call, took in row.items()}
        for r in results
    ]


def measure(ranks: int) -> dict[str, chart.Grid]:
    ours = {
        f"{layout}, {lane}": launch.islands(letters, lane, **launch.ON_SOCKETS)
        for layout, letters in LAYOUTS[ranks].items()
        for lane in ("tcp", "shm")
    }
    if ranks == 2:
        ours["Net plugin, tcp"] = launch.net_plugin("tcp")
    envs = SOCKETS | ours
    times = medians(envs, lambda name: play(ranks, envs[name]))
    best = {cell: min(times[x][cell] for x in SOCKETS) for cell in times["default"]}
    print(line(f"Socket, {ranks}: µs", [label(size) for size in SIZES]))
    for call in dict.fromkeys(call for call, _ in best):
        print(line(call, [f"{best[call, size] * 1e6:.0f}" for size in SIZES]))
    grids: dict[str, chart.Grid] = {name: defaultdict(dict) for name in ours}
    for name, grid in grids.items():
        for (call, size), time in times[name].items():
            grid[call][size] = time / best[call, size]
        report(name, grid)
    return grids


def report(name: str, grid: chart.Grid) -> None:
    """A star marks what misses its target: the Socket's time, or half of it."""
    print(name)
    for call, row in grid.items():
        targets = [0.5 if name.endswith("shm") and size <= 64 * KIB else 1 for size in SIZES]
        cells = zip(row.values(), targets, strict=True)
        print(line(call, [f"{share:.2f}{' *'[share > most]}" for share, most in cells]), flush=True)


def report_memory() -> None:
    print(line("A group, MB", ["host", "GPU"]))
    for name, env in (
        ("Socket", launch.nccl_socket()),
        ("2 + 2, tcp", launch.islands("aabb", "tcp", **launch.ON_SOCKETS)),
        ("with libraries", launch.islands("aabb", "tcp")),
    ):
        results = run("group_memory.py", 4, env)
        print(line(name, [f"{max(r[x] for r in results) / 1e6:.0f}" for x in ("host", "gpu")]))


def main() -> None:
    grids = {name: grid for ranks in LAYOUTS for name, grid in measure(ranks).items()}
    chart.draw_grids(launch.OUT / "bench-grid.svg", grids)
    report_memory()


if __name__ == "__main__":
    with launch.mps():
        main()
