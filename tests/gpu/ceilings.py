"""The machine's raw rates, in bytes a second, on checked, non-zero data."""

import json
import random
import socket
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch

COPY, CHUNK, CHUNKS = 256 << 20, 1 << 20, 512


def rate(size: int, move: Callable[[], object]) -> float:
    times = []
    for _ in range(6):  # the first only warms up
        start = time.perf_counter()
        move()
        times.append(time.perf_counter() - start)
    return size / statistics.median(times[1:])


def pinned_copies() -> dict[str, float]:
    data = (torch.arange(COPY // 4, device="cuda") % 1021 + 1).float()
    pinned, back = torch.zeros(len(data), pin_memory=True), torch.zeros_like(data)
    rates = {  # these copies block
        "pinned copy out": rate(COPY, lambda: pinned.copy_(data)),
        "pinned copy in": rate(COPY, lambda: back.copy_(pinned)),
    }
    if not torch.equal(back, data):
        raise SystemExit("a pinned copy is wrong")
    return rates


def send(to: socket.socket, chunk: bytes) -> None:
    for _ in range(CHUNKS):
        to.sendall(chunk)


def receive(source: socket.socket, chunk: bytes) -> None:
    room = bytearray(CHUNK)
    for _ in range(CHUNKS):
        source.recv_into(room, CHUNK, socket.MSG_WAITALL)
    if room != chunk:
        raise SystemExit("TCP gave wrong bytes")


def loopback(streams: int) -> float:
    """Has a thread at each end of each stream. Python holds no lock during their system calls."""
    chunk, ends = random.Random(streams).randbytes(CHUNK), []
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for _ in range(streams):
            ends.append(partial(send, socket.create_connection(listener.getsockname()), chunk))
            ends.append(partial(receive, listener.accept()[0], chunk))
    with ThreadPoolExecutor(len(ends)) as pool:
        return rate(streams * CHUNKS * CHUNK, lambda: list(pool.map(lambda end: end(), ends)))


def main() -> None:
    rates = pinned_copies() | {f"TCP on {n} streams": loopback(n) for n in (1, 2, 4, 8)}
    print(json.dumps({"rates": rates, "gpu": torch.cuda.get_device_name()}))


if __name__ == "__main__":
    main()
