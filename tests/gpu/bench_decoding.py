"""Tensor-parallel decoding among 2 + 2 ranks: the preload beside NCCL's Socket."""

import os
import statistics
import tempfile

import decoder
import launch
from contenders import ROUNDS, line
from turns import Job, Jobs

LANES = ("tcp", "shm")
ENVS = {"Socket": launch.nccl_socket()}
ENVS |= {lane: launch.islands("aabb", lane, **launch.ON_SOCKETS) for lane in LANES}
TURNS = 10  # for each of ROUNDS jobs: Python has most of a token's time, and differs between both


def rates(jobs: list[tuple[str, Job]], folder: str) -> dict[str, list[float]]:
    """Returns the tokens a second of each job's median turn."""
    turns: dict[Job, list[float]] = {job: [] for _, job in jobs}
    texts = set()
    for _ in range(TURNS):
        for job, times in turns.items():
            ranks = job.play(f"timed_decoding.py {folder}")
            times.append(max(rank["token"] for rank in ranks))
            texts |= {tuple(rank["tokens"]) for rank in ranks}
    if len(texts) > 1:
        raise SystemExit(f"the ranks decoded different tokens: {texts}")
    return {x: [1 / statistics.median(turns[job]) for name, job in jobs if name == x] for x in ENVS}


def report(measured: dict[str, list[float]]) -> None:
    print("Tokens a second: least, median and most, and the median's multiple of the first row's")
    peer = statistics.median(next(iter(measured.values())))
    for name, jobs in measured.items():
        figures = min(jobs), statistics.median(jobs), max(jobs)
        print(line(name, [*(f"{rate:.1f}" for rate in figures), f"{figures[1] / peer:.2f}"]))


def main() -> None:
    os.environ["HF_HUB_OFFLINE"] = "1"
    with launch.mps(), tempfile.TemporaryDirectory() as folder, Jobs() as jobs:
        started = [(name, jobs.start(4, env)) for _ in range(ROUNDS) for name, env in ENVS.items()]
        decoder.save(folder)
        for _, job in started:  # all at once, since loading takes longer than the turns
            job.tell(f"timed_decoding.py {folder}")
        jobs.warm_up()
        report(rates(started, folder))
    for name, job in started:
        if name in LANES:
            launch.assert_carried(job.results.result(), name, 1 << 20)


if __name__ == "__main__":
    main()
