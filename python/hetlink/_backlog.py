"""A group's collectives that the host must finish. No call's cost grows with their number."""

import math
import threading
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from ._extents import LastUses, extents
from ._work import Request


class Pending(NamedTuple):
    work: Request
    outputs: Sequence[Tensor]
    inputs: Sequence[Tensor]
    staged: bool


class Backlog:
    """Collectives take turns, from 1, and the core ends them in that order."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # never held during a wait
        self._pending: dict[int, Pending] = {}
        self._first = self._next = 1  # those have the turns between
        self._last_staged = self._last_ended = 0
        self._clear_uses()

    def _clear_uses(self) -> None:
        self._noted = range(self._first, self._first)
        self._writes = {staged: LastUses() for staged in (False, True)}
        self._reads = {staged: LastUses() for staged in (False, True)}

    def _note_uses(self) -> None:
        """Not before it is needed, since most collectives have ended by then."""
        if self._first - self._noted.start > len(self._pending):
            self._clear_uses()
        for turn in range(max(self._noted.stop, self._first), self._next):
            x = self._pending[turn]
            self._writes[x.staged].note(extents(x.outputs), turn)
            self._reads[x.staged].note(extents(x.inputs), turn)
        self._noted = range(self._noted.start, self._next)

    def add(self, pending: Pending) -> None:
        with self._lock:
            turn = pending.work.turn = self._next
            self._pending[turn], self._next = pending, turn + 1
            if pending.staged:
                self._last_staged = turn

    def note_end(self, work: Request) -> None:
        with self._lock:
            self._last_ended = max(self._last_ended, work.turn)

    def works(self) -> list[Request]:
        with self._lock:
            return [x.work for x in self._pending.values()]

    def last_in_the_way(
        self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], staged: bool
    ) -> Request | None:
        """Two are in each other's way if one is staged, and one writes what the other uses."""
        with self._lock:
            if not self._pending or (not staged and self._last_staged < self._first):
                return None
            self._note_uses()
            written, read = extents(outputs), extents(inputs)
            turn = max(
                max(self._writes[kind].last(written + read), self._reads[kind].last(written))
                for kind in ((True, False) if staged else (True,))
            )
            return self._pending[turn].work if turn in self._pending else None

    def catch_up(self) -> None:
        """Finishes those that have ended, since a program may wait for the last alone."""
        while True:
            with self._lock:
                turn, ended = self._first, self._last_ended
                first = self._pending.get(turn)
            # Another thread may be finishing one that has ended.
            if not (first and first.work.settle(math.inf if turn < ended else 0)):
                return
            with self._lock:
                if turn == self._first:
                    self._first += 1
                    del self._pending[turn]
