"""An expert layer between two ranks: hetlink.ep, beside all-to-all calls on NCCL's Socket."""

import launch
from bench_collectives import Times
from bench_grid import SOCKETS
from contenders import MIB, PRELOAD, line, medians
from turns import Jobs

PARTS = ("dispatch", "combine", "graph")
BARE = ("dispatch", "again", "combine")  # the second is a dispatch with a handle


def script(name: str) -> str:
    return f"timed_experts.py {'buffer' if name in PRELOAD else 'all-to-all'}"


def report(times: dict[str, Times]) -> None:
    best = {part: min(times[name][part] for name in SOCKETS) for part in PARTS}
    print("Milliseconds; then the multiple of the best Socket's speed")
    print(line("", [*PARTS, *PARTS]))
    for name, row in ({"best Socket": best} | {lane: times[lane] for lane in PRELOAD}).items():
        multiples = [f"{best[part] / row[part]:.2f}" for part in PARTS]
        print(line(name, [*(f"{1000 * row[part]:.2f}" for part in PARTS), *multiples]))
    print("Without the permutations, and a plain all-to-all; then the share of its rate")
    print(line("", [*BARE, "plain", *BARE]))
    for lane in PRELOAD:
        bare, send = [times[lane][f"bare {part}"] for part in BARE], times[lane]["send"]
        shares = [f"{send / took:.2f}" for took in bare]
        print(line(lane, [*(f"{1000 * took:.2f}" for took in (*bare, send)), *shares]))


def main() -> None:
    envs = SOCKETS | {lane: contender.env for lane, contender in PRELOAD.items()}
    with launch.mps(), Jobs() as jobs:
        started = {name: jobs.start(2, env) for name, env in envs.items()}
        jobs.warm_up()
        report(medians(started, lambda name: started[name].play(script(name))))
    for lane in PRELOAD:
        launch.assert_carried(started[lane].results.result(), lane, 1000 * MIB)


if __name__ == "__main__":
    main()
