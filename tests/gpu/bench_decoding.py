"""Tensor-parallel decoding among 2 + 2 ranks: the preload beside NCCL's Socket."""

import os
import statistics
import tempfile

import decoder
import launch
from contenders import ROUNDS, line
from turns import Job, Jobs

LANES = ("tcp", "shm")
TURNS = 5 * ROUNDS  # Python has most of a token's time, and that wanders


def rates(jobs: dict[str, Job], folder: str) -> dict[str, list[float]]:
    """Returns the tokens a second of each turn."""
    measured: dict[str, list[float]] = {name: [] for name in jobs}
    texts = set()
    for _ in range(TURNS):
        for name, job in jobs.items():
            ranks = job.play(f"timed_decoding.py {folder}")
            measured[name].append(1 / max(rank["token"] for rank in ranks))
            texts |= {tuple(rank["tokens"]) for rank in ranks}
    if len(texts) > 1:
        raise SystemExit(f"the ranks decoded different tokens: {texts}")
    return measured


def report(measured: dict[str, list[float]]) -> None:
    print("Tokens a second: least, median and most, and the median's multiple of the first row's")
    peer = statistics.median(next(iter(measured.values())))
    for name, turns in measured.items():
        figures = min(turns), statistics.median(turns), max(turns)
        print(line(name, [*(f"{rate:.1f}" for rate in figures), f"{figures[1] / peer:.2f}"]))


def main() -> None:
    os.environ["HF_HUB_OFFLINE"] = "1"
    envs = {"Socket": launch.nccl_socket()}
    envs |= {lane: launch.islands("aabb", lane, **launch.ON_SOCKETS) for lane in LANES}
    with launch.mps(), tempfile.TemporaryDirectory() as folder, Jobs() as jobs:
        started = {name: jobs.start(4, env) for name, env in envs.items()}
        decoder.save(folder)
        jobs.warm_up()
        report(rates(started, folder))
    for lane in LANES:
        launch.assert_carried(started[lane].results.result(), lane, 1 << 20)


if __name__ == "__main__":
    main()
