"""An expert layer between two ranks: hetlink.ep, beside all-to-all calls on NCCL's Socket."""

import sys

import launch
from contenders import MIB, PRELOAD, SOCKET, TUNED, Contender, line

PARTS = ("dispatch", "combine", "graph")


def timed(contender: Contender, how: str) -> dict[str, float]:
    ranks = launch.run(["timed_experts.py", how], 2, contender.env)
    if contender.lane:
        launch.assert_carried(ranks, contender.lane, 1000 * MIB)
    parts = ranks[0].keys() - {"metrics", "log"}
    times = {part: max(rank[part] for rank in ranks) for part in sorted(parts)}
    print(contender.name, times, file=sys.stderr)
    return times


def main() -> None:
    with launch.mps():
        ours = {lane: timed(contender, "buffer") for lane, contender in PRELOAD.items()}
        peers = [timed(contender, "all-to-all") for contender in (SOCKET, *TUNED)]
    best = {part: min(peer[part] for peer in peers) for part in PARTS}
    print("Milliseconds; then the multiple of the best Socket's speed")
    print(line("", [*PARTS, *PARTS]))
    for name, times in {"best Socket": best, **ours}.items():
        multiples = [f"{best[part] / times[part]:.2f}" for part in PARTS]
        print(line(name, [*(f"{1000 * times[part]:.2f}" for part in PARTS), *multiples]))
    print("Without the permutations, as a share of the rate of a plain all-to-all")
    for lane, times in ours.items():
        print(line(lane, [f"{times['send'] / times[f'bare {part}']:.2f}" for part in PARTS[:2]]))


if __name__ == "__main__":
    main()
