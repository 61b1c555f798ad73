"""The slowest all-reduces while Go's garbage collector runs, beside NCCL's Socket.

An all-reduce leaves no garbage, so scrapes of the metrics make some.
"""

import contextlib
import dataclasses
import http.client
import re
import threading
from collections.abc import Iterator

import launch
from contenders import MIB, PLUGIN, PRELOAD, SOCKET, Contender, label, line

CALLS, SIZES, FIGURES = 5000, [8, MIB], ["median", "p99", "longest"]


@contextlib.contextmanager
def scraping(ports: list[int]) -> Iterator[None]:
    done = threading.Event()

    def scrape() -> None:
        while not done.wait(0.003):
            for port in ports:
                connection = http.client.HTTPConnection("127.0.0.1", port, timeout=5)
                # A rank may not listen yet, or no longer.
                with contextlib.suppress(OSError, http.client.HTTPException):
                    connection.request("GET", "/metrics")
                    connection.getresponse().read()
                connection.close()

    scraper = threading.Thread(target=scrape)
    scraper.start()
    try:
        yield
    finally:
        done.set()
        scraper.join()


def collecting(env: launch.Env, ports: list[int]) -> launch.Env:
    # With blocking waits PyTorch starts no watchdog, whose pauses of 10 ms would hide Go's.
    settings = {"GOGC": "10", "GODEBUG": "gctrace=1", "TORCH_NCCL_BLOCKING_WAIT": "1"}
    return lambda rank: {**env(rank), **settings, "HETLINK_METRICS": str(ports[rank])}


def fewest_collections(name: str, results: list[launch.Result]) -> list[int]:
    """Counts those during the timed calls of each size."""

    def count(log: str, size: int) -> int:
        during = log.partition(f"timing {size} x {CALLS}")[2].partition("timed")[0]
        return len(re.findall(r"gc \d+ @", during))

    fewest = [min(count(r["log"], size) for r in results) for size in SIZES]
    if 0 in fewest:
        raise SystemExit(f"{name}: no garbage was collected at {label(SIZES[fewest.index(0)])}")
    return fewest


def measure(contender: Contender) -> str:
    ports = [launch.free_port(), launch.free_port()]
    watched = dataclasses.replace(contender, env=collecting(contender.env, ports))
    with scraping(ports) if contender.lane else contextlib.nullcontext():
        results = watched.run("timed.py", CALLS, *SIZES, carries=CALLS * sum(SIZES))
    collected = fewest_collections(contender.name, results) if contender.lane else [0] * len(SIZES)
    cells = []
    for size, fewest in zip(SIZES, collected, strict=True):
        times = [max(r["sizes"][str(size)][figure] for r in results) for figure in FIGURES]
        cells += [*(f"{time * 1e6:.0f}" for time in times), str(fewest)]
    return line(contender.name, cells)


def main() -> None:
    print(f"{CALLS} calls of {' and of '.join(map(label, SIZES))}, in microseconds")
    print(line("", [*FIGURES, "GCs"] * len(SIZES)))
    with launch.mps():
        for contender in (SOCKET, *PLUGIN.values(), PRELOAD["shm"], PRELOAD["tcp"]):
            print(measure(contender), flush=True)


if __name__ == "__main__":
    main()
