"""Float32 all-reduce between two ranks through PyTorch: hetlink beside Gloo and NCCL."""

import os
import statistics
from dataclasses import dataclass, field

import launch

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
SIZES = [8, 512, 8 * KIB, *(32 * KIB << n for n in range(8)), 16 * MIB, 64 * MIB, 256 * MIB, GIB]
HEADLINE = 256 * MIB
ROUNDS = int(os.environ.get("ROUNDS", "3"))

# Threads, sockets for each thread, and channels.
TUNINGS = [(2, 1, 4), (1, 1, 8), (4, 1, 2), (2, 2, 8)]
TUNING_NAMES = ("NCCL_SOCKET_NTHREADS", "NCCL_NSOCKS_PERTHREAD", "NCCL_MIN_NCHANNELS")


@dataclass
class Contender:
    name: str
    env: launch.Env
    backend: str = "nccl"
    lane: str | None = None  # which must have carried the bytes
    sizes: list[int] = field(default_factory=lambda: SIZES)
    rounds: int = ROUNDS
    times: dict[int, list[float]] = field(default_factory=dict)
    cpu: list[float] = field(default_factory=list)
    pinned: int = 0

    def run(self) -> str:
        results = launch.run(["timed.py", self.backend, *map(str, self.sizes)], 2, self.env)
        if self.lane and min(launch.sent(r, self.lane) for r in results) < 7 * sum(self.sizes):
            raise SystemExit(f"{self.name}: the data did not go through lane {self.lane}")
        for size in self.sizes:
            self.times.setdefault(size, []).append(max(r["sizes"][str(size)][0] for r in results))
        self.cpu.append(statistics.mean(r["sizes"][str(HEADLINE)][1] for r in results))
        self.pinned = max(r["pinned"] for r in results)
        return str(results[0]["gpu"])

    def time(self, size: int = HEADLINE) -> float:
        return statistics.median(self.times[size])

    def row(self) -> str:
        cells = [f"{self.time(s) * 1e6:.0f}" if s in self.times else "" for s in SIZES]
        cpu = statistics.median(self.cpu) / HEADLINE * 1e9
        return line(self.name, [*cells, f"{HEADLINE / self.time() / 1e9:.2f}", f"{cpu:.2f}"])


def line(name: str, cells: list[str]) -> str:
    return f"{name:14}" + "".join(f"{cell:>9}" for cell in cells)


def label(size: int) -> str:
    unit, name = next(
        u for u in ((GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB"), (1, "B")) if size >= u[0]
    )
    return f"{size // unit} {name}"


def tuned_socket(tuning: tuple[int, int, int]) -> Contender:
    env = launch.nccl_socket(**dict(zip(TUNING_NAMES, map(str, tuning), strict=True)))
    return Contender("Socket {}x{}x{}".format(*tuning), env, sizes=[HEADLINE], rounds=1)


def main() -> None:
    gloo = Contender("Gloo", launch.gloo(), "gloo", sizes=[8, MIB, HEADLINE], rounds=1)
    socket = Contender("Socket", launch.nccl_socket())
    tuned = [tuned_socket(tuning) for tuning in TUNINGS]
    islands = [Contender(f"preload {x}", launch.hetlink(x), lane=x) for x in ("ipc", "shm", "tcp")]
    plugins = [Contender(f"plugin {x}", launch.net_plugin(x), lane=x) for x in ("shm", "tcp")]
    everyone = [gloo, socket, *tuned, *plugins, *islands]
    with launch.mps():
        for turn in range(ROUNDS):  # in turns, so that a slow spell hits all alike
            for contender in everyone:
                if turn < contender.rounds:
                    gpu = contender.run()

    print(f"{gpu}, under MPS, over loopback. Times in microseconds; rate and CPU at 256 MiB.\n")
    print(line("", [*map(label, SIZES), "GB/s", "CPU s/GB"]))
    print(*(contender.row() for contender in everyone), "", sep="\n")
    best = min(tuned, key=Contender.time)
    for c in islands:
        print(
            f"{c.name}: {gloo.time() / c.time():.1f} times Gloo's rate;"
            f" 8 B in {c.time(8) / socket.time(8):.2f} of Socket's time;"
            f" {c.pinned / MIB:.0f} MiB pinned"
        )
    for c in plugins:
        ratio, size = max((c.time(size) / socket.time(size), size) for size in SIZES)
        print(
            f"{c.name}: {best.time() / c.time():.2f} times the rate of {best.name};"
            f" at worst ({label(size)}) {ratio:.2f} of Socket's time"
        )


if __name__ == "__main__":
    main()
