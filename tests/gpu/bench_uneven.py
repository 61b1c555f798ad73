"""What the shares of `hetlink status --job` gain in a job with one rank of half the speed."""

import launch


def main() -> None:
    for lane in ("shm", "tcp"):
        with launch.mps():
            ranks = launch.run(["uneven.py"], 2, launch.hetlink(lane))
        launch.assert_carried(ranks, lane, 1 << 28)
        if ranks[0]["slowest"] != [1]:
            raise SystemExit(f"the slow rank is not named: {ranks[0]}")
        shares, (before, after) = [f"{rank['share']:.2f}" for rank in ranks], ranks[0]["steps"]
        print(f"{lane}: shares {shares}; a step took {before:.3f} s, and with them {after:.3f} s")


if __name__ == "__main__":
    main()
