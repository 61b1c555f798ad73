"""The slowest all-reduces while Go's garbage collector runs, beside NCCL's Socket.

Moving data leaves no garbage, so scrapes of the metrics make some.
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
        while not done.wait(0.02):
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


def measure(contender: Contender) -> str:
    ports = [launch.free_port(), launch.free_port()]
    collects = {"GOGC": "10", "GODEBUG": "gctrace=1"}
    watched = dataclasses.replace(
        contender,
        env=lambda rank: {**contender.env(rank), **collects, "HETLINK_METRICS": str(ports[rank])},
    )
    with scraping(ports) if contender.lane else contextlib.nullcontext():
        results = watched.run("timed.py", CALLS, *SIZES, carries=CALLS * sum(SIZES))
    collections = min(len(re.findall(r"^gc \d+ @", r["log"], re.MULTILINE)) for r in results)
    if contender.lane and collections < 5:
        raise SystemExit(f"{contender.name}: the garbage collector ran only {collections} times")
    times = [max(r["sizes"][str(s)][figure] for r in results) for s in SIZES for figure in FIGURES]
    return line(contender.name, [*(f"{time * 1e6:.0f}" for time in times), str(collections)])


def main() -> None:
    print(f"{CALLS} calls of {' and of '.join(map(label, SIZES))}, in microseconds")
    print(line("", [*FIGURES * len(SIZES), "GCs"]))
    with launch.mps():
        for contender in (SOCKET, *PLUGIN.values(), PRELOAD["shm"], PRELOAD["tcp"]):
            print(measure(contender))


if __name__ == "__main__":
    main()
