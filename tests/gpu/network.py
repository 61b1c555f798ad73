"""Hosts in network namespaces, each joined to every other by a link of a chosen rate."""

import contextlib
import itertools
import os
import subprocess
import sys
from collections.abc import Iterator

INSIDE = "BENCH_HAS_OWN_NETWORK"


def leave_the_machine() -> None:
    """Runs this script again as host 0, in a namespace that has only loopback."""
    if INSIDE not in os.environ:
        as_root = ["--map-root-user"] if os.geteuid() else []
        argv = ["unshare", "--net", *as_root, sys.executable, *sys.argv]
        os.execvpe(argv[0], argv, {**os.environ, INSIDE: "1"})
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)


def address(host: int) -> str:
    return f"192.0.2.{host + 1}"


def device(host: int, to: int) -> str:
    """Every host has an eth0, and the same address on all its devices."""
    return f"eth{to - (to > host)}"


class Network:
    def __init__(self, pids: list[int]):
        self.pids = pids
        self.ends = list(itertools.permutations(range(len(pids)), 2))
        for a, b in itertools.combinations(range(len(pids)), 2):
            self.run(a, f"ip link add {device(a, b)} type veth peer {device(b, a)} netns {pids[b]}")
        for a, b in self.ends:
            self.run(a, "ip link set lo up")
            self.run(a, f"ip link set {device(a, b)} mtu 9000 up")
            self.run(a, f"ip address add {address(a)}/32 dev {device(a, b)}")
            self.run(a, f"ip route add {address(b)} dev {device(a, b)}")

    def on(self, host: int) -> list[str]:
        """Returns what goes before a command."""
        return ["nsenter", f"--net=/proc/{self.pids[host]}/ns/net"]

    def run(self, host: int, command: str) -> None:
        subprocess.run([*self.on(host), *command.split()], check=True)

    def shape(self, gigabits: int) -> None:
        for a, b in self.ends:
            limit = f"tbf rate {gigabits}gbit burst {gigabits * 100}kb latency 20ms"
            self.run(a, f"tc qdisc replace dev {device(a, b)} root {limit}")


@contextlib.contextmanager
def hosts(count: int) -> Iterator[Network]:
    """This process is on the first. The others last until their input ends."""
    argv = ["unshare", "--net", "sh", "-c", "echo; exec cat"]
    with contextlib.ExitStack() as stack:
        pids = [os.getpid()]
        for _ in range(1, count):
            holder = subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            stack.enter_context(holder)
            if not (holder.stdout and holder.stdout.readline()):
                raise SystemExit("cannot make a network namespace")
            pids.append(holder.pid)
        yield Network(pids)
