"""Operations that are under way, as PyTorch's Work."""

import contextlib
import ctypes
import math
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from . import _api, _devices
from ._api import Error
from ._calls import Calls

if TYPE_CHECKING:
    from ._ranks import Ranks

SLICE = 0.1  # seconds, after which a wait lets Python take its signals


class _Thread(threading.local):
    in_callback = False


_thread = _Thread()


class Base(dist.Work):  # type: ignore[misc]
    """What is the same however an operation ends."""

    error: Exception | None = None

    def __init__(self, results: list[Tensor]):
        super().__init__()
        self._results = results

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Exception | None:
        return self.error

    def result(self) -> list[Tensor]:
        if error := self.exception():
            raise error
        return self._results

    def _new_future(self) -> Any:
        gpus = {x.device for x in self._results if _devices.is_gpu(x.device)}
        return torch.futures.Future(devices=list(gpus))

    def end_span(self, span: Any) -> None:
        """Is for the profiler. A GPU has a timeline of its own."""
        torch.autograd._record_function_with_args_exit(span)

    def synchronize(self) -> None:
        self.wait()

    block_current_stream = synchronize

    def get_future_result(self) -> Any:
        """Gives a WorkResult: 0 for success, or 2 for a failed communicator."""
        return self.get_future().then(lambda _: 2 * (not self.is_success()))


class OnStream(Base):
    """An operation that a GPU's stream has."""

    def __init__(self, results: list[Tensor], event: Any, stream: Any):
        super().__init__(results)
        self._event, self._device = event, stream.device
        self._future = torch.futures.Future(devices=[self._device])
        with _devices.module(self._device).stream(stream):
            self._future.set_result(results)

    def is_completed(self) -> bool:
        return bool(self._event.query())

    def wait(self, timeout: timedelta | None = None) -> bool:
        self._event.wait(_devices.current_stream(self._device))
        return True

    def get_future(self) -> Any:
        return self._future


class Deferred(Base):
    """A send or a receive that a graph is capturing."""

    launched: OnStream | None = None

    def __init__(self, results: list[Tensor], launch: Callable[[], None]):
        super().__init__(results)
        self._launch = launch

    def _work(self) -> OnStream:
        if not self.launched:
            self._launch()
        if not self.launched:
            raise Error("the capture of this send or receive has failed")
        return self.launched

    def is_completed(self) -> bool:
        return self._work().is_completed()

    def wait(self, timeout: timedelta | None = None) -> bool:
        return self._work().wait()

    def get_future(self) -> Any:
        return self._work().get_future()


class Request(Base):
    """An operation that the host waits for. Whoever sees it end does what was left."""

    turn = 0  # among its group's collectives

    def __init__(self, ranks: "Ranks", handle: int, calls: Calls, results: list[Tensor]):
        super().__init__(results)
        self.calls: Calls | None = calls  # until it has ended
        self._ranks, self._handle = ranks, _api.Handle(handle)
        # A signal's handler may use the group while its thread holds these.
        self._asking, self._publishing = threading.RLock(), threading.RLock()
        self._futures: tuple[Any, Any] | None = None
        self._published = False
        self._observer: threading.Thread | None = None

    def settle(self, seconds: float) -> bool:
        """Reports whether the operation has ended within the time."""
        while self.calls and not self._ask(min(seconds, SLICE)):
            if (seconds := seconds - SLICE) <= 0:
                return False
        return True

    def _ask(self, seconds: float) -> bool:
        if not self._asking.acquire(timeout=seconds):
            return False
        try:
            if self._handle.wait(seconds) and (calls := self.calls):
                self._conclude(calls)
        finally:
            self._asking.release()
        return self.calls is None

    def _conclude(self, calls: Calls) -> None:
        try:
            if error := self._handle.error():
                self.error = error
            else:
                self._finish(calls, self._handle.size.value)
        except Exception as error:
            self.error = error
        self._ranks.forget(self)
        self.calls = None

    def _finish(self, calls: Calls, size: int) -> None:
        calls.finish()
        if calls.sequels and _devices.is_gpu(calls.device):  # the waiter's stream may be another
            _devices.current_stream(calls.device).synchronize()

    def is_completed(self) -> bool:
        return self.settle(0)

    def end_span(self, span: Any) -> None:
        ended = torch.futures.Future()  # which brings this thread's profiler to the other
        torch.ops.profiler._call_end_callbacks_on_jit_fut._RecordFunction(span, ended)

        def observe() -> None:
            self.settle(math.inf)
            ended.set_result(None)

        self._observer = self._ranks.threads.run(observe)

    def _limit(self) -> float:
        return math.inf  # the core keeps a collective's

    def wait(self, timeout: timedelta | None = None) -> bool:
        self._await(timeout.total_seconds() if timeout else self._limit())
        self.result()
        return True

    def _await(self, limit: float) -> None:
        if not self.settle(limit):
            self._ranks.abort(f"a wait timed out after {limit:g} s")
            self.settle(math.inf)
        self._ranks.backlog.catch_up()
        if self._observer:
            self._observer.join()
        if self._futures:
            self._publish(*self._futures)

    def _publish(self, inner: Any, outer: Any) -> None:
        """Returns once the future is done, which PyTorch's C++ takes for granted after a wait."""
        with self._publishing:
            first, self._published = not self._published, True
        if first:
            before, _thread.in_callback = _thread.in_callback, True
            inner.set_result(None)
            _thread.in_callback = before
        elif not outer.done():
            with contextlib.suppress(RuntimeError):
                outer.wait()

    def get_future(self) -> Any:
        with self._publishing:
            fresh = self._futures is None
            if self._futures is None:
                inner = self._new_future()
                # Only an error that a callback raises is one to PyTorch's C++, such as DDP's.
                self._futures = inner, inner.then(lambda _: self.result())
        # A callback may wait for the future, on the thread that would complete it.
        if fresh and (_thread.in_callback or self.is_completed()):
            self._await(self._limit())
        elif fresh:
            self._later(lambda: self._await(self._limit()))
        return self._futures[1]

    def _later(self, job: Callable[[], None]) -> None:
        self._ranks.threads.later(job)


class Message(Request):
    """A send or a receive."""

    peer: ctypes.c_int
    least: int  # bytes

    def _finish(self, calls: Calls, size: int) -> None:
        if size < self.least:
            raise Error(f"rank {self.peer.value} sent {size} bytes to a receive of {self.least}")
        super()._finish(calls, size)

    def _limit(self) -> float:
        return self._ranks.timeout

    def _later(self, job: Callable[[], None]) -> None:
        self._ranks.threads.run(job)  # it ends in no order

    def _source_rank(self) -> int:
        return self.peer.value

    source_rank = _source_rank


class Several(Base):
    """Those that were submitted in one block."""

    def __init__(self, works: list[Base]):
        super().__init__([x for work in works for x in work._results])
        self._works = works

    def is_completed(self) -> bool:
        return all(work.is_completed() for work in self._works)

    def wait(self, timeout: timedelta | None = None) -> bool:
        return all(work.wait(timeout) for work in self._works)

    def get_future(self) -> Any:
        """Only a future that knows the devices orders their streams, and only in a wait."""
        inner, futures = self._new_future(), [work.get_future() for work in self._works]
        outer = inner.then(lambda _: self._value([x for each in futures for x in each.wait()]))
        torch.futures.collect_all(futures).add_done_callback(lambda _: inner.set_result(None))
        return outer

    def _value(self, results: list[Tensor]) -> object:
        return results

    def exception(self) -> Exception | None:
        return next(filter(None, (work.exception() for work in self._works)), None)


class IntoLists(Several):
    """A gather into several lists. Like Gloo's, its future gives them as they were given."""

    def __init__(self, work: Base, lists: list[list[Tensor]]):
        super().__init__([work])
        self._lists = lists

    def _value(self, results: list[Tensor]) -> object:
        return self._lists if len(self._lists) > 1 else results
