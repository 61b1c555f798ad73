"""Hands a new id from rank 0 to the others, through a store that may still hold earlier ones.

A launcher's store outlives groups and even processes. So each rank echoes the id that it sees
with a nonce, and believes it only once rank 0 has sent that nonce back.
"""

import os
import time
from typing import Any

from . import _api

SHORTEST_NAP, LONGEST_NAP = 0.0002, 0.1  # seconds


def share_id(store: Any, rank: int, size: int, limit: float) -> bytes:
    waited = 0.0  # in naps, so that time for which the job was stopped does not count

    def read(key: str) -> bytes:
        # A blocking read would hold the store's one connection, which other threads need.
        return bytes(store.get(key)) if store.check([key]) else b""

    def pause(late: str) -> None:
        nonlocal waited
        if waited > limit:
            raise _api.Error(f"joining timed out after {limit:g} s: {late} has not made the group")
        time.sleep(nap := min(max(waited / 16, SHORTEST_NAP), LONGEST_NAP))
        waited += nap

    if rank == 0:
        unique_id = _api.new_id()
        store.set("id", unique_id)
        echoes = {}
        for other in range(1, size):
            while not (echo := read(f"echo {other}")).startswith(unique_id):
                pause(f"rank {other}")
            echoes[other] = echo
        for other, echo in echoes.items():
            store.set(f"answer {other}", echo)
        return unique_id
    nonce, echo = os.urandom(16), b""
    while not (answer := read(f"answer {rank}")).endswith(nonce):
        if (seen := read("id") + nonce) != echo:
            store.set(f"echo {rank}", echo := seen)
        pause("rank 0" if echo == nonce else "some rank")
    return answer.removesuffix(nonce)
