"""A DDP step between two ranks: hetlink beside NCCL's Socket."""

import statistics
import sys

import launch
from contenders import PLUGIN, PRELOAD, ROUNDS, SOCKET, TUNED, Contender, line

GRADIENTS = 15 * 4 * 120_000_000  # bytes of all steps, at least


def step(contender: Contender) -> float:
    return step_of(contender, contender.run("timed_training.py", carries=GRADIENTS))


def step_of(contender: Contender, results: list[launch.Result]) -> float:
    first, second = results
    if first["weights"] != second["weights"] or not first["losses"][-1] < first["losses"][0]:
        raise SystemExit(f"{contender.name}: the replicas differ, or have not learnt")
    slower = float(max(first["step"], second["step"]))
    # In case a later one fails.
    print(line(contender.name, [f"{slower * 1e3:.1f}"]), file=sys.stderr)
    return slower


def main() -> None:
    with launch.mps():
        times = {contender: [step(contender)] for contender in (SOCKET, *TUNED)}
        best = min(times, key=lambda contender: times[contender])
        for turn in range(ROUNDS):
            for contender in (best, PRELOAD["tcp"], PLUGIN["tcp"], PRELOAD["shm"]):
                if len(times.setdefault(contender, [])) == turn:
                    times[contender].append(step(contender))
    medians = {contender: statistics.median(steps) for contender, steps in times.items()}
    print(f"A DDP step, in milliseconds, and how many times as fast as {best.name}")
    for contender, time in medians.items():
        print(line(contender.name, [f"{time * 1e3:.1f}", f"{medians[best] / time:.2f}"]))


if __name__ == "__main__":
    main()
