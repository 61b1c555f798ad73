"""An operation that is under way."""

import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ._api import Error


class Work(dist.Work):  # type: ignore[misc]
    """It settles when a host rank has the result, or when a GPU's stream has the operation."""

    def __init__(self, results: list[Tensor], limit: float, abort: Callable[[Error], None]):
        super().__init__()
        self.limit, self.deadline = limit, time.monotonic() + limit
        self.event: Any = None  # follows the operation on a GPU
        self.settled = threading.Event()
        self._results, self._abort = results, abort
        self._error: Exception | None = None
        self._claim = threading.Lock()
        gpus = {x.device for x in results if x.is_cuda}
        self._future = torch.futures.Future(devices=list(gpus))

    def settle(self, error: Exception | None = None) -> None:
        """Only the first call counts. On a GPU, the operation's stream must be current."""
        if self._claim.acquire(blocking=False):
            self._error = error
            self.settled.set()
            self._future.set_result(self._results)

    def is_completed(self) -> bool:
        return self.settled.is_set() and (self.event is None or bool(self.event.query()))

    def is_success(self) -> bool:
        return self._error is None

    def exception(self) -> Exception | None:
        return self._error

    def result(self) -> list[Tensor]:
        if self._error:
            raise self._error
        return self._results

    def wait(self, timeout: timedelta | None = None) -> bool:
        if not self.settled.wait(timeout.total_seconds() if timeout else None):
            self._abort(Error(f"a wait timed out after {timeout}"))
            self.settled.wait()
        self.result()
        if self.event:
            self.event.wait(torch.cuda.current_stream(self.event.device))
        return True

    def get_future(self) -> Any:
        # Only an error that a callback raises is one to PyTorch's C++, such as DDP's.
        return self._future.then(lambda _: self.result())


class Works(dist.Work):  # type: ignore[misc]
    """Those that were submitted in one block."""

    def __init__(self, works: list[Work]):
        super().__init__()
        self._works = works

    def is_completed(self) -> bool:
        return all(work.is_completed() for work in self._works)

    def wait(self, timeout: timedelta | None = None) -> bool:
        return all(work.wait(timeout) for work in self._works)
