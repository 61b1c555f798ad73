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


def collections(log: str, size: int) -> int:
    """Counts those during the timed calls."""
    during = log.partition(f"timing {size} x {CALLS}")[2].partition("timed")[0]
    return len(re.findall(r"gc \d+ @", during))


def measure(contender: Contender) -> str:
    ports = [launch.free_port(), launch.free_port()]
    collects = {"GOGC": "10", "GODEBUG": "gctrace=1"}
    watched = dataclasses.replace(
        contender,
        env=lambda rank: {**contender.env(rank), **collects, "HETLINK_METRICS": str(ports[rank])},
    )
    with scraping(ports) if contender.lane else contextlib.nullcontext():
        results = watched.run("timed.py", CALLS, *SIZES, carries=CALLS * sum(SIZES))
    cells = []
    for size in SIZES:
        fewest = min(collections(r["log"], size) for r in results)
        if contender.lane and fewest == 0:
            raise SystemExit(f"{contender.name}: no garbage was collected at {label(size)}")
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
