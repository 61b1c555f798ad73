"""A group of hetlink.h, and how its calls meet PyTorch's streams, tensors and threads."""

import atexit
import contextlib
import ctypes
import math
import os
import queue
import sys
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _api
from ._api import Error
from ._calls import Calls
from ._meeting import share_id
from ._work import Base, Message, OnStream, Request

WATCH_EVERY, AT_EXIT = 0.1, 2  # seconds
HOST = torch.device("cpu")

Operation = Callable[[Calls], None]
Extents = list[tuple[int, int]]


def _extents(tensors: Sequence[Tensor]) -> Extents:
    def end(x: Tensor) -> int:
        last = sum((length - 1) * step for length, step in zip(x.shape, x.stride(), strict=True))
        return int(x.data_ptr() + (last + 1) * x.element_size())

    return [(x.data_ptr(), end(x)) for x in tensors if x.layout == torch.strided and x.numel()]


def _overlap(these: Extents, those: Extents) -> bool:
    return any(start < stop and begin < end for start, end in these for begin, stop in those)


class Pending(NamedTuple):
    """A collective that has not been seen to end."""

    work: Request
    outputs: Sequence[Tensor]
    inputs: Sequence[Tensor]
    staged: bool


class Ranks:
    def __init__(self, store: Any, rank: int, size: int, timeout: float, on_host: bool):
        self.timeout = timeout
        self.named_device: torch.device | None = None
        self._rank, self._size = rank, size
        self._device = HOST if on_host or not torch.cuda.is_available() else None
        self._stream: Any = None
        self._last: Any = None  # the event after the last operation that nobody on the host awaits
        self._captured = False  # so a replay may be waiting at any time
        self._enqueuing = threading.Lock()  # held until those two show an operation
        self._order = threading.RLock()  # held while an operation starts
        self._collectives: deque[Pending] = deque()
        self._messages: set[Request] = set()
        self._look_at = 1  # so many of those
        self._kept: list[object] = []
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._threads: dict[object, threading.Thread] = {}
        self._starting = threading.Lock()  # of those
        self._closed = threading.Event()
        unique_id = share_id(store, rank, size, timeout)
        self._handle = _api.make("group_join", unique_id, rank, size, _api.milliseconds(timeout))
        atexit.register(self._exit)

    def run(self, target: Callable[[], None]) -> threading.Thread:
        """Starts a thread for the target, unless it has one."""

        def whole() -> None:
            try:
                target()
            finally:
                del self._threads[target]

        with self._starting:
            if not (thread := self._threads.get(target)):
                thread = threading.Thread(target=whole, name="hetlink", daemon=True)
                self._threads[target] = thread
                thread.start()
        return thread

    def _use_gpu(self, tensors: Sequence[Tensor]) -> torch.device:
        """A rank that sees a CUDA or ROCm GPU uses it. An XPU's tensors go through the host."""
        device = next((x.device for x in tensors if x.is_cuda), self.named_device)
        device = device or torch.device("cuda", torch.cuda.current_device())
        # Of high priority, because PyTorch deals out a few streams of each in turn.
        self._stream = torch.cuda.Stream(device, -1)
        with torch.cuda.stream(self._stream):
            self._stream.record_event()  # which gives this thread the GPU's context
            _api.call("group_use_gpu", self._handle)
        self.run(self._watch)
        return device

    def _record(self, operation: Operation, device: torch.device) -> Calls:
        calls = Calls(self._rank, self._size, device)
        with torch.no_grad():
            operation(calls)
        return calls

    def submit(
        self, operation: Operation, outputs: list[Tensor], inputs: list[Tensor], limit: float
    ) -> Base:
        tensors, time = [*outputs, *inputs], _api.milliseconds(limit)
        with self._order:
            if self._closed.is_set():
                raise Error("the group has been destroyed")
            if self._device != HOST and torch.cuda.is_current_stream_capturing():
                return self._capture(operation, outputs, tensors, time)
            self.catch_up()
            device = self._device = self._device or self._use_gpu(tensors)
            if not self._stream:
                calls = self._record(operation, device)
                staged = self._is_staged(calls, tensors)
                if self._await_earlier(outputs, inputs, staged) and staged:
                    calls = self._record(operation, device)
                handle = _api.make("group_start", self._handle, *calls.array(), 0, time)
            else:
                self._await_earlier(outputs, inputs, staged := True)
                if all(x.device == device for x in tensors):
                    return self._enqueue(operation, outputs, tensors, time)
                with self._on_own_stream():
                    calls, stream = self._record(operation, device), self._stream.cuda_stream
                    handle = _api.make("group_start", self._handle, *calls.array(), stream, time)
            work = Request(self, handle, calls, outputs)
            self._collectives.append(Pending(work, outputs, inputs, staged))
            return work

    def _on_own_stream(self) -> Any:
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        return torch.cuda.stream(self._stream)

    def _capture(
        self, operation: Operation, outputs: list[Tensor], tensors: list[Tensor], time: int
    ) -> OnStream:
        if not self._stream:
            raise ValueError(
                "hetlink: a group must make one collective before a graph captures any"
            )
        if any(x.device != self._device or x.is_sparse for x in tensors):
            raise ValueError("hetlink: a graph captures only dense tensors on the group's GPU")
        self._captured = True
        return self._enqueue(operation, outputs, tensors, time)

    def _enqueue(
        self, operation: Operation, outputs: list[Tensor], tensors: list[Tensor], time: int
    ) -> OnStream:
        stream = self._stream
        with self._on_own_stream():
            calls = self._record(operation, stream.device)
            with self._enqueuing:
                _api.call(
                    "group_start", self._handle, *calls.array(), stream.cuda_stream, time, None
                )
                event = stream.record_event()
                if not torch.cuda.is_current_stream_capturing():
                    self._last = event
            calls.finish()
            for x in tensors:
                for part in (x._indices(), x._values()) if x.is_sparse else (x,):
                    part.record_stream(stream)
            return OnStream(outputs, stream.record_event() if calls.sequels else event)

    @staticmethod
    def _is_staged(calls: Calls, tensors: Sequence[Tensor]) -> bool:
        given = set(map(id, tensors))
        return bool(calls.sequels) or not given.issuperset(map(id, calls.buffers))

    def _await_earlier(self, outputs: list[Tensor], inputs: list[Tensor], staged: bool) -> bool:
        """The core keeps its calls in order, but the copies before and after them are made here."""
        earlier = [x for x in self._collectives.copy() if staged or x.staged]
        written, read = (_extents(outputs), _extents(inputs)) if earlier else ([], [])
        for x in reversed(earlier):
            if _overlap(written + read, _extents(x.outputs)) or _overlap(
                written, _extents(x.inputs)
            ):
                x.work.settle(math.inf)
                self.catch_up()
                return True
        return False

    def catch_up(self) -> None:
        """Finishes the collectives that have ended, since a program may wait for the last alone."""
        works = [x.work for x in self._collectives.copy()]
        ended = max((i for i, work in enumerate(works) if not work.calls), default=0)
        for i, work in enumerate(works):
            if not work.settle(math.inf if i < ended else 0):  # another thread may be finishing it
                break
        with self._order:
            while self._collectives and not self._collectives[0].work.calls:
                self._collectives.popleft()

    def forget(self, work: Request) -> None:
        self._messages.discard(work)
        if work.error and self._stream:  # which may use the buffers until the group ends
            self._kept.append(work.calls)

    def transfer(self, tensor: Tensor, peer: int, tag: int, sends: bool) -> Message:
        """The core reaches a CUDA or ROCm tensor where it lies."""
        if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
            raise ValueError("hetlink: a graph cannot capture a send or a receive")
        calls = Calls(self._rank, self._size, tensor.device if tensor.is_cuda else HOST)
        with self._order, torch.no_grad():
            self._await_earlier([] if sends else [tensor], [tensor], True)
            x = calls.read(tensor) if sends else calls.update(tensor)
            calls.buffers.append(x)
            if x.is_cuda:
                torch.cuda.current_stream(x.device).synchronize()
            word = ctypes.c_int(peer)
            name, whom = ("group_send", peer) if sends else ("group_receive", ctypes.byref(word))
            handle = _api.make(name, self._handle, x.data_ptr(), x.nbytes, whom, tag % (1 << 64))
            work = Message(self, handle, calls, [tensor])
            work.peer, work.expected = word, x.nbytes
            if len(self._messages) >= self._look_at:  # for those that nobody waits for
                self._look_at = 2 * sum(not x.is_completed() for x in self._messages.copy()) + 1
            self._messages.add(work)
        return work

    def later(self, job: Callable[[], None]) -> None:
        self._jobs.put(job)
        self.run(self._serve)

    def _serve(self) -> None:
        while job := self._jobs.get():
            job()
            del job  # and with it the tensors

    def _watch(self) -> None:
        """A failure leaves the stream waiting, and with it whoever synchronizes the GPU."""
        while not self._closed.wait(WATCH_EVERY):
            try:
                _api.call("group_status", self._handle)
            except Error as error:
                if not self._closed.is_set():
                    self._end_if_harmed(str(error))  # in case a full queue holds up a launch
                    with self._enqueuing, contextlib.suppress(Error):  # if it has just been closed
                        self.abort(str(error))

    def _is_exposed(self) -> bool:
        """An operation that a stream has cannot raise, and a failure would leave half a result."""
        return self._captured or bool(self._last and not self._last.query())

    def _end_if_harmed(self, cause: str) -> None:
        if self._is_exposed():
            print(f"hetlink: {cause}; ending the process", file=sys.stderr, flush=True)
            os._exit(1)

    def abort(self, cause: str, fatal: bool = True) -> None:
        if fatal:
            self._end_if_harmed(cause)
        self._last, self._captured = None, False
        if not self._closed.is_set():
            _api.call("group_abort", self._handle, cause.encode())

    def close(self, limit: float) -> None:
        if self._closed.is_set():
            return
        self._closed.set()
        exposed = self._is_exposed()
        try:
            _api.call("group_close", self._handle, _api.milliseconds(limit))
        except Error as error:
            if exposed:
                raise Error(f"a GPU went on without a result: {error}") from None
        finally:
            for work in self._pending():
                work.settle(math.inf)
            self._collectives.clear()
            self._kept.clear()
            self._stop(AT_EXIT)  # not for ever, since a callback may be waiting for the caller
            if not self._threads:
                atexit.unregister(self._exit)

    def _pending(self) -> list[Request]:
        return [*(x.work for x in self._collectives.copy()), *self._messages.copy()]

    def _stop(self, limit: float | None) -> None:
        """A thread that is inside PyTorch when Python ends would crash the process."""
        self._closed.set()
        self._jobs.put(None)
        with self._starting:
            threads = set(self._threads.copy().values())
        for thread in threads - {threading.current_thread()}:
            thread.join(limit)

    def _exit(self) -> None:
        """Python is about to free the tensors. The core itself waits for a GPU's streams."""
        if not all(work.is_completed() for work in self._pending()):
            self.close(AT_EXIT)
        self._stop(None)
