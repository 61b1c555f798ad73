"""A 256 MiB all-reduce between two ranks: MPI's, beside the preload's and staging by hand."""

import statistics

import launch
from contenders import MIB, PRELOAD, ROUNDS, line

SIZE = 256 * MIB


def one_round(lane: str) -> dict[str, float]:
    btl, timed = {"tcp": "tcp", "shm": "vader"}[lane], ["mpi_ranks.py", str(SIZE)]
    ours = launch.run_mpi(timed, 2, launch.hetlink(lane), btl)
    launch.assert_carried(ours, lane, 8 * SIZE)
    by_hand = launch.run_mpi([*timed, "by-hand"], 2, lambda rank: {}, btl)
    preload = PRELOAD[lane].run("timed.py", 7, SIZE, carries=7 * SIZE)
    return {
        "preload": max(rank["sizes"][str(SIZE)]["median"] for rank in preload),
        "MPI": max(rank["median"] for rank in ours),
        "by hand": max(rank["median"] for rank in by_hand),
    }


def main() -> None:
    print("GB/s, and the share of the preload's rate")
    with launch.mps():
        for lane in ("tcp", "shm"):
            rounds = [one_round(lane) for _ in range(ROUNDS)]
            rates = {x: SIZE / statistics.median(r[x] for r in rounds) / 1e9 for x in rounds[0]}
            for name, rate in rates.items():
                print(line(f"{name} {lane}", [f"{rate:.2f}", f"{rate / rates['preload']:.2f}"]))


if __name__ == "__main__":
    main()
