"""Go's runtime ends the process if it cannot get what it needs, so this tries first.

The amounts are those of cabi/loader/room.c, which does the same for the other front ends.
"""

import contextlib
import mmap
import os
import threading

SPARE = 8  # descriptors, and threads
MAP_NORESERVE = 0x4000


def _descriptors() -> None:
    with contextlib.ExitStack() as held:
        for _ in range(SPARE):
            held.callback(os.close, os.open("/", os.O_PATH))


def _memory(size: int, protection: int) -> None:
    mmap.mmap(-1, size, mmap.MAP_PRIVATE | MAP_NORESERVE, protection).close()


def _threads() -> None:
    gate = threading.Event()
    with contextlib.ExitStack() as held:
        for _ in range(SPARE):
            thread = threading.Thread(target=gate.wait)
            thread.start()
            held.callback(thread.join)
            held.callback(gate.set)


def lack() -> str | None:
    """Returns what the process lacks for Go's runtime to start."""
    writable = mmap.PROT_READ | mmap.PROT_WRITE
    memory = (
        (lambda: _memory(2 << 30, 0), "no room for 2 GiB of addresses; raise ulimit -v"),
        (lambda: _memory(256 << 20, writable), "no room for 256 MiB of data; raise ulimit -d"),
    )
    for trial, message in (
        (_descriptors, "too many open files; raise ulimit -n"),
        *memory,
        (_threads, "cannot make 8 threads; raise ulimit -u, or the container's limit on processes"),
        *memory,  # Python's threads leave arenas behind
    ):
        try:
            trial()
        except (OSError, RuntimeError):
            return message
    return None
