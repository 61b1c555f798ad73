"""What packing gains on real gradients, over shaped links: bench_packing.py [CASE...]"""

import statistics
import sys
import tempfile
from collections import defaultdict
from typing import NamedTuple

import launch
import network
import turns
from bench_training import step_of
from contenders import MIB, PLUGIN, PRELOAD, ROUNDS, SOCKET, TUNED, Contender

SIZE, CALLS = 256 * MIB, 5
KINDS = ["autocast", "bfloat16", "random"]
SOCKETS = [SOCKET, *TUNED]


def unpacked(of: Contender) -> Contender:
    return Contender(f"{of.name}, off", lambda r: {**of.env(r), "HETLINK_PACK": "off"}, of.lane)


class Case(NamedTuple):
    hosts: list[int]  # of each rank
    gigabits: list[int]  # of each link that is tried, or 0 for loopback
    ours: list[Contender]
    sockets: list[Contender] = SOCKETS
    trains: bool = False


TCP, SHM, NET = PRELOAD["tcp"], PRELOAD["shm"], PLUGIN["tcp"]
ISLANDS = Contender("preload tcp", launch.islands("aabb", "tcp", **launch.IN_LIBRARY), "tcp")
CASES = {
    "shaped": Case([0, 1], [10, 25], [TCP, NET], trains=True),
    "loopback": Case([0, 0], [0], [TCP, unpacked(TCP), NET, SHM, unpacked(SHM)]),
    "three": Case([0, 1, 2], [10], [TCP], [TUNED[1]]),
    "islands": Case([0, 0, 1, 1], [10], [ISLANDS, unpacked(ISLANDS)], [TUNED[1]]),
}


class Contest:
    """A case's jobs. On each link, the fastest Socket takes turns with hetlink."""

    def __init__(self, case: Case, net: network.Network, jobs: turns.Jobs):
        self.case, self.net = case, net
        self.jobs = {each: self.start(jobs, each) for each in (*case.sockets, *case.ours)}

    def start(self, jobs: turns.Jobs, contender: Contender) -> turns.Job:
        hosts, where = self.case.hosts, {}
        if any(hosts):
            where = dict.fromkeys(["NCCL_SOCKET_IFNAME", "HETLINK_IFNAME"], "=eth0")
            where["MASTER_ADDR"] = network.address(0)
        return jobs.start(
            len(hosts), lambda r: {**contender.env(r), **where}, lambda r: self.net.on(hosts[r])
        )

    def all_reduce(self, contender: Contender, folder: str, kind: str) -> tuple[float, float]:
        """Returns the slowest rank's time, and the share of its bytes that hetlink sent."""
        calls = CALLS * (1 if any(self.case.hosts) else 3)
        results = self.jobs[contender].play(f"timed_packed.py {folder} {SIZE} {calls} {kind}")
        raw, wire = (sum(r[kind][name] for r in results) for name in ("raw", "wire"))
        if contender.lane and raw < 2 * calls * SIZE:
            raise SystemExit(f"{contender.name}: the data did not go through hetlink")
        return max(r[kind]["time"] for r in results), wire / raw if raw else 1

    def run(self, folder: str, gigabits: int) -> None:
        if gigabits:
            self.net.shape(gigabits)
        best = min(self.case.sockets, key=lambda each: self.all_reduce(each, folder, "autocast"))
        runs = defaultdict(list)
        for _ in range(ROUNDS):
            for kind in KINDS:
                for each in (best, *self.case.ours):
                    runs[each, kind].append(self.all_reduce(each, folder, kind))
        link = f"{gigabits} Gbit/s" if gigabits else "loopback"
        print(f"\nRanks on hosts {self.case.hosts}, {link}")
        print(" " * 20 + "".join(f"{kind:>24}" for kind in KINDS))
        for each in (best, *self.case.ours):
            cells = []
            for kind in KINDS:
                time, share = map(statistics.median, zip(*runs[each, kind], strict=True))
                gain = statistics.median(took for took, _ in runs[best, kind]) / time
                cells.append(f"{SIZE / time / 1e9:12.2f}{gain:6.2f}{share:6.2f}")
            print(f"{each.name:20}{''.join(cells)}", flush=True)
        if self.case.trains and gigabits == self.case.gigabits[0]:
            self.train([best, *self.case.ours])

    def train(self, contenders: list[Contender]) -> None:
        steps = [step_of(x, self.jobs[x].play("timed_training.py nccl")) for x in contenders]
        for each, step in zip(contenders, steps, strict=True):
            print(
                f"A DDP step, {each.name}: {step * 1e3:.1f} ms, {steps[0] / step:.2f}", flush=True
            )


def compare(case: Case, net: network.Network, folder: str) -> None:
    with turns.Jobs() as jobs:
        contest = Contest(case, net, jobs)
        jobs.warm_up()
        for gigabits in case.gigabits:
            contest.run(folder, gigabits)
    for each in case.ours:
        launch.assert_carried(contest.jobs[each].results.result(), str(each.lane), SIZE)


def main() -> None:
    network.leave_the_machine()
    with launch.mps(), network.hosts(3) as net, tempfile.TemporaryDirectory() as folder:
        (trained,) = launch.run(["gradients.py", folder, "4"], 1, lambda rank: {})
        print(
            "The gradients are of GPT-2, whose loss fell from {:.2f} to {:.2f}.".format(
                *trained["losses"]
            )
        )
        print("Each cell has GB/s, its multiple of the best Socket's, and the share of bytes sent.")
        for name in sys.argv[1:] or CASES:
            compare(CASES[name], net, folder)


if __name__ == "__main__":
    main()
