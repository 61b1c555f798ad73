"""What the benchmarks compare, and how they print it."""

import os
import statistics
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeVar

import launch

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
SIZES = [8, 512, 8 * KIB, *(32 * KIB << n for n in range(8)), 16 * MIB, 64 * MIB, 256 * MIB, GIB]
HEADLINE = 256 * MIB
ROUNDS = int(os.environ.get("ROUNDS", "3"))
Row = TypeVar("Row")

# Threads, sockets for each thread, and channels.
TUNINGS = [(2, 1, 4), (1, 1, 8), (4, 1, 2), (2, 2, 8)]
TUNING_NAMES = ("NCCL_SOCKET_NTHREADS", "NCCL_NSOCKS_PERTHREAD", "NCCL_MIN_NCHANNELS")


@dataclass(frozen=True)
class Contender:
    name: str
    env: launch.Env
    lane: str | None = None  # which must have carried the bytes
    backend: str = "nccl"

    def run(self, script: str, *args: object, carries: int) -> list[launch.Result]:
        results = launch.run([script, self.backend, *map(str, args)], 2, self.env)
        if self.lane and min(launch.sent(r, self.lane) for r in results) < carries:
            raise SystemExit(f"{self.name}: the data did not go through lane {self.lane}")
        return results


def settings_of(tuning: tuple[int, int, int]) -> dict[str, str]:
    return dict(zip(TUNING_NAMES, map(str, tuning), strict=True))


def tuned_socket(tuning: tuple[int, int, int]) -> Contender:
    return Contender("Socket {}x{}x{}".format(*tuning), launch.nccl_socket(**settings_of(tuning)))


GLOO = Contender("Gloo", launch.gloo(), backend="gloo")
SOCKET = Contender("Socket", launch.nccl_socket())
TUNED = [tuned_socket(tuning) for tuning in TUNINGS]
PLUGIN = {x: Contender(f"plugin {x}", launch.net_plugin(x), x) for x in ("shm", "tcp")}
PRELOAD = {x: Contender(f"preload {x}", launch.hetlink(x), x) for x in ("ipc", "shm", "tcp")}
COPIES = Contender("no kernel shm", launch.hetlink("shm", HETLINK_KERNEL="off"), "shm")


def medians(
    names: Iterable[str], play: Callable[[str], list[dict[Row, float]]]
) -> dict[str, dict[Row, float]]:
    """The jobs take turns. Each returns its ranks' times, and a round counts with the slowest."""
    rounds = [{name: play(name) for name in names} for _ in range(ROUNDS)]
    return {
        name: {
            row: statistics.median(max(rank[row] for rank in each[name]) for each in rounds)
            for row in ranks[0]
        }
        for name, ranks in rounds[0].items()
    }


def line(name: str, cells: list[str]) -> str:
    return f"{name:14}" + "".join(f"{cell:>9}" for cell in cells)


def label(size: int) -> str:
    unit, name = next(
        u for u in ((GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB"), (1, "B")) if size >= u[0]
    )
    return f"{size // unit} {name}"
