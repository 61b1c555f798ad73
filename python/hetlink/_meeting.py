"""Hands a new id from rank 0 to the others, through a store that may still hold earlier ones.

A launcher's store outlives groups and even processes. So each rank echoes the id that it sees
with a nonce, and believes it only once rank 0 has sent that nonce back.
"""

import os
import threading
from typing import Any

from . import _api

POLL_EVERY = 0.005  # seconds


def share_id(store: Any, name: str, rank: int, size: int, given_up: threading.Event) -> bytes:
    def read(key: str) -> bytes:
        # A blocking read would hold the store's one connection, which other lines need.
        return bytes(store.get(f"{name}/{key}")) if store.check([f"{name}/{key}"]) else b""

    def pause() -> None:
        if given_up.wait(POLL_EVERY):
            raise _api.Error("not every rank has come")

    if rank == 0:
        unique_id = _api.new_id()
        store.set(f"{name}/id", unique_id)
        for other in range(1, size):
            while not (echo := read(f"echo {other}")).startswith(unique_id):
                pause()
            store.set(f"{name}/answer {other}", echo)
        return unique_id
    nonce, echo = os.urandom(16), b""
    while not (answer := read(f"answer {rank}")).endswith(nonce):
        if (seen := read("id") + nonce) != echo:
            store.set(f"{name}/echo {rank}", echo := seen)
        pause()
    return answer.removesuffix(nonce)
