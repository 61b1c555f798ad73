"""Draws what the benchmarks have measured."""

from pathlib import Path

from contenders import GIB, KIB, MIB, label
from matplotlib import rc_context
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

Grid = dict[str, dict[int, float]]  # by collective and size


def save(figure: Figure, path: Path) -> None:
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)


def draw(path: Path, title: str, curves: dict[str, dict[int, float]], limit: float) -> None:
    """Takes seconds by contender and size, and the limit for staging in bytes a second."""
    figure = Figure(figsize=(11, 4.5), layout="constrained")
    rates, times = figure.subplots(1, 2)
    for name, curve in curves.items():
        style = "o-" if name.startswith(("plugin", "preload")) else "x--"
        large = {size: size / time / 1e9 for size, time in curve.items() if size >= 256 * KIB}
        small = {size: time * 1e6 for size, time in curve.items() if size <= MIB}
        rates.loglog(list(large), list(large.values()), style, label=name, markersize=4)
        times.loglog(list(small), list(small.values()), style, markersize=4)
    rates.axhline(limit / 1e9, color="black", linestyle=":", label="limit for staging")
    for axes, unit, ticks in (
        (rates, "GB/s", [MIB, 16 * MIB, 256 * MIB, GIB]),
        (times, "microseconds", [8, 512, 32 * KIB, MIB]),
    ):
        axes.set_xticks(ticks, [label(size) for size in ticks])
        axes.set_xticks([], minor=True)
        axes.set_ylabel(unit)
        axes.grid(which="both", alpha=0.3)
    figure.suptitle(f"Float32 all-reduce: {title}")
    figure.legend(loc="outside right center")
    save(figure, path)


def draw_grids(path: Path, grids: dict[str, Grid]) -> None:
    """Takes shares of the best Socket's time."""
    figure = Figure(figsize=(8, 2.3 * len(grids)), layout="constrained")
    for axes, (name, grid) in zip(figure.subplots(len(grids)), grids.items(), strict=True):
        shares, sizes = [list(row.values()) for row in grid.values()], next(iter(grid.values()))
        axes.imshow(shares, cmap="coolwarm", norm=LogNorm(1 / 4, 4), aspect="auto")
        axes.set_xticks(range(len(sizes)), [label(size) for size in sizes])
        axes.set_yticks(range(len(grid)), list(grid))
        axes.set_title(name)
        for y, row in enumerate(shares):
            for x, share in enumerate(row):
                axes.text(x, y, f"{share:.2f}", ha="center", va="center")
    figure.suptitle("Time, as a share of the best-tuned NCCL Socket's")
    save(figure, path)
