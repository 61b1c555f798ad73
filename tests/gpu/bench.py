"""Float32 all-reduce between two ranks through PyTorch: hetlink beside Gloo and NCCL."""

import json
import statistics
import sys
from dataclasses import dataclass, field

import chart
import launch
from contenders import (
    COPIES,
    GLOO,
    HEADLINE,
    MIB,
    PLUGIN,
    PRELOAD,
    ROUNDS,
    SIZES,
    SOCKET,
    TUNED,
    Contender,
    label,
    line,
)


@dataclass
class Sweep:
    """One contender's figures, in seconds, from each of its rounds."""

    of: Contender
    sizes: list[int]
    rounds: int = ROUNDS
    times: dict[int, list[float]] = field(default_factory=dict)
    queued: list[float] = field(default_factory=list)
    cpu: list[float] = field(default_factory=list)
    pinned: int = 0

    def run(self) -> None:
        results = self.of.run("timed.py", 0, *self.sizes, carries=7 * sum(self.sizes))
        for size in self.sizes:
            slower = max(r["sizes"][str(size)]["median"] for r in results)
            self.times.setdefault(size, []).append(slower)
        self.queued.append(max(r["queued"] for r in results))
        self.cpu.append(statistics.mean(r["sizes"][str(HEADLINE)]["cpu"] for r in results))
        self.pinned = max(r["pinned"] for r in results)
        print(self.row(), file=sys.stderr)  # so far, in case a later run fails

    def time(self, size: int = HEADLINE) -> float:
        return statistics.median(self.times[size])

    def queued_time(self) -> float:
        return statistics.median(self.queued)

    def cpu_per_gb(self) -> float:
        return statistics.median(self.cpu) / HEADLINE * 1e9

    def row(self) -> str:
        cells = [f"{self.time(s) * 1e6:.0f}" if s in self.times else "" for s in SIZES]
        rate, queued = HEADLINE / self.time() / 1e9, self.queued_time() * 1e6
        return line(
            self.of.name, [*cells, f"{queued:.0f}", f"{rate:.2f}", f"{self.cpu_per_gb():.2f}"]
        )


def compare(ours: Sweep, gloo: Sweep, socket: Sweep, best: Sweep, limit: float) -> str:
    worst, size = max((ours.time(size) / socket.time(size), size) for size in SIZES)
    staged = f", {HEADLINE / ours.time() / limit:.0%} of the limit for staging"
    return (
        f"{ours.of.name}, with {ours.pinned / MIB:.0f} MiB pinned\n"
        f"  256 MiB: {best.time() / ours.time():.2f} times the rate of {best.of.name}"
        f" for {ours.cpu_per_gb() / best.cpu_per_gb():.2f} of its CPU time,"
        f" {gloo.time() / ours.time():.1f} times Gloo's"
        f"{'' if ours.of.lane == 'ipc' else staged}\n"
        f"  of default Socket's time: {ours.time(8) / socket.time(8):.2f} at 8 B,"
        f" {ours.queued_time() / socket.queued_time():.2f} when those are queued,"
        f" {worst:.2f} at worst ({label(size)})"
    )


def main() -> None:
    gloo, socket = Sweep(GLOO, [8, MIB, HEADLINE], rounds=1), Sweep(SOCKET, SIZES)
    tuned = [Sweep(contender, [HEADLINE], rounds=1) for contender in TUNED]
    ours = [Sweep(each, SIZES) for each in (*PLUGIN.values(), *PRELOAD.values(), COPIES)]
    everyone = [gloo, socket, *tuned, *ours]
    with launch.mps():
        (raw,) = launch.run(["ceilings.py"], 1, lambda rank: {})
        for turn in range(ROUNDS):  # in turns, so that a slow spell hits all alike
            for sweep in everyone:
                if turn < sweep.rounds:
                    sweep.run()
            if turn == 0:  # or the yardstick would be the luckiest of several single runs
                best = min(tuned, key=Sweep.time)
                best.sizes, best.rounds = SIZES, ROUNDS

    title = f"{raw['gpu']}, both ranks on it under MPS, over loopback"
    print(f"{title}. Times in microseconds; rate and CPU at 256 MiB.\n")
    print(line("", [*map(label, SIZES), "8 B, q.", "GB/s", "CPU s/GB"]))
    print(*(sweep.row() for sweep in everyone), "", sep="\n")
    print(*(f"{name}: {rate / 1e9:.1f} GB/s" for name, rate in raw["rates"].items()), "", sep="\n")
    # Both ranks' copies cross the one PCIe link.
    limit = min(raw["rates"]["pinned copy out"], raw["rates"]["pinned copy in"]) / 2
    print(*(compare(sweep, gloo, socket, best, limit) for sweep in ours), sep="\n")

    curves = {s.of.name: {size: s.time(size) for size in sorted(s.times)} for s in everyone}
    drawn = {name: curve for name, curve in curves.items() if len(curve) > 1}
    (launch.OUT / "bench.json").write_text(json.dumps({"times": curves, **raw["rates"]}))
    chart.draw(launch.OUT / "bench.svg", title, drawn, limit)
    print("\nThe chart is out/bench.svg.")


if __name__ == "__main__":
    main()
