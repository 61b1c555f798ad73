"""A DDP step among 2 + 2 ranks with NCCL inside the islands: the backend beside the preload."""

import statistics

import launch
from bench_training import GRADIENTS
from contenders import ROUNDS, line

ROUTES = {"preload": launch.islands, "backend": launch.backend}


def step(env: launch.Env) -> float:
    ranks = launch.run(["timed_training.py", "nccl"], 4, env)
    losses = ranks[0]["losses"]
    if len({rank["weights"] for rank in ranks}) > 1 or not losses[-1] < losses[0]:
        raise SystemExit("the replicas differ, or have not learnt")
    # A ring of all four would send three times the gradients.
    if not 2 * GRADIENTS < sum(launch.sent(rank, "tcp") for rank in ranks) < 2.5 * GRADIENTS:
        raise SystemExit("the gradients did not cross once each way through hetlink")
    return float(max(rank["step"] for rank in ranks))


def main() -> None:
    times: dict[str, list[float]] = {name: [] for name in ROUTES}
    with launch.mps():
        for turn in range(ROUNDS):
            for name in sorted(ROUTES, reverse=turn % 2 == 0):
                times[name].append(step(ROUTES[name]("aabb", "tcp")))
    print("A DDP step in milliseconds, and the ratio of its median to the preload's")
    for name, steps in times.items():
        ratio = statistics.median(steps) / statistics.median(times["preload"])
        print(line(name, [*(f"{x * 1e3:.1f}" for x in steps), f"{ratio:.3f}"]))


if __name__ == "__main__":
    main()
