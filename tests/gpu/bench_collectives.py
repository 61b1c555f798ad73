"""Every collective at 256 MiB, and an expert layer's traffic: the preload beside NCCL's Socket."""

import launch
from contenders import TUNINGS, settings_of

COLLECTIVES = ["all-reduce", "reduce", "broadcast", "all-gather", "reduce-scatter"]
TRANSFERS = ["gather", "scatter", "all-to-all", "send and receive", "combine"]

Times = dict[str, float]


def measure(names: list[str], ranks: int, env: launch.Env, lane: str | None = None) -> Times:
    results = launch.run(["timed_collectives.py", *names], ranks, env)
    if lane:
        launch.assert_carried(results, lane, 256 << 20)
    return {name: max(r["times"][name] for r in results) for name in results[0]["times"]}


def tuned_socket(tuning: tuple[int, int, int]) -> launch.Env:
    """Sends and receives take their number of channels from settings of their own."""
    settings = settings_of(tuning)
    for name in ("NCCL_MIN_P2P_NCHANNELS", "NCCL_NCHANNELS_PER_NET_PEER"):
        settings[name] = settings["NCCL_MIN_NCHANNELS"]
    return launch.nccl_socket(**settings)


def report(title: str, columns: dict[str, Times]) -> None:
    print(f"{title}, in milliseconds\n{'':20}" + "".join(f"{name:>14}" for name in columns))
    for row in next(iter(columns.values())):
        print(f"{row:20}" + "".join(f"{times[row] * 1e3:14.3f}" for times in columns.values()))


def two_ranks() -> None:
    names = COLLECTIVES + TRANSFERS
    columns = {"Socket": measure(names, 2, launch.nccl_socket())}
    tuned = [measure(names, 2, tuned_socket(tuning)) for tuning in TUNINGS]
    columns["best Socket"] = {
        row: min(t[row] for t in [columns["Socket"], *tuned]) for row in tuned[0]
    }
    for lane in ("tcp", "shm", "ipc"):
        columns[lane] = measure(names, 2, launch.hetlink(lane), lane)
    report("Two islands of one rank", columns)
    for lane, peer in (("tcp", "Socket"), ("shm", "best Socket")):
        ratio, row = min((columns[peer][row] / time, row) for row, time in columns[lane].items())
        print(f"{lane}: at least {ratio:.2f} times the rate of {peer} ({row})")


def four_ranks() -> None:
    names = ["8 B", "all-reduce", "all-gather", "reduce-scatter"]
    columns = {"Socket": measure(names, 4, launch.nccl_socket())}
    for letters, lane in (("aabb", "tcp"), ("aabb", "shm"), ("aaba", "shm")):
        env = launch.islands(letters, lane, **launch.ON_SOCKETS)
        columns[f"{letters}, {lane}"] = measure(names, 4, env, lane)
    report("Four ranks", columns)


if __name__ == "__main__":
    with launch.mps():
        two_ranks()
        four_ranks()
