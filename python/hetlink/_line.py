"""A communicator, the order of its operations, and their time limits."""

import atexit
import contextlib
import os
import queue
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import _api
from ._api import Error
from ._calls import Calls
from ._meeting import share_id
from ._work import Work

WATCH_EVERY, LAST_JOB = 0.1, 2  # seconds

Operation = Callable[[Calls], None]


def device_for(tensors: Sequence[Tensor], named: torch.device | None) -> torch.device:
    """A rank that sees a CUDA or ROCm GPU uses it. An XPU's tensors go through the host."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    gpus = (x.device for x in tensors if x.is_cuda)
    return next(gpus, named) or torch.device("cuda", torch.cuda.current_device())


class Line:
    """A thread joins the communicator, and runs a host rank's operations, which block.

    A GPU's only enqueue, so once the thread is done they run on the caller's, where a graph
    can capture them.
    """

    def __init__(self, store: Any, name: str, rank: int, size: int, device: torch.device):
        self._name, self._rank, self._size, self._device = name, rank, size, device
        # Of high priority, because PyTorch deals out a few streams of each in turn.
        self._stream = torch.cuda.Stream(device, -1) if device.type == "cuda" else None
        self._captured = False  # so a replay may be waiting at any time
        self._handle = 0
        self._error: Error | None = None
        self._lock = threading.Lock()
        self._works: deque[Work] = deque()  # not yet seen to have ended
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._ended = threading.Event()
        self._threads = [
            threading.Thread(target=target, name="hetlink", daemon=True)
            for target in (lambda: self._serve(store), self._watch)
        ]
        for thread in self._threads:
            thread.start()
        atexit.register(self._stop)

    def submit(
        self, operation: Operation, tensors: Sequence[Tensor], results: list[Tensor], limit: float
    ) -> Work:
        work = Work(results, limit, self.abort)
        capturing = self._stream is not None and torch.cuda.is_current_stream_capturing()
        # What the caller's streams have been given so far comes first.
        ready = self._stream and torch.cuda.current_stream(self._device).record_event()
        xpus = [torch.xpu.current_stream(x.device).record_event() for x in tensors if x.is_xpu]

        def job() -> None:
            for event in xpus:
                event.synchronize()
            self._run(work, operation, tensors, ready)

        with self._lock:
            if self._error:
                raise self._error
            while not capturing and self._works and self._works[0].is_completed():
                self._works.popleft()
            idle = self._handle and (not self._works or self._works[-1].settled.is_set())
            if capturing and not idle:
                raise Error(f"{self._name} must finish one call before a graph captures any")
            if capturing:
                self._captured = True
            else:
                self._works.append(work)
        if self._stream and idle and all(x.device == self._device for x in tensors):
            job()
        else:
            self._jobs.put(job)
            if threading.current_thread() is self._threads[0]:
                self._catch_up()
        return work

    def _run(self, work: Work, operation: Operation, tensors: Sequence[Tensor], ready: Any) -> None:
        stream = self._stream
        with torch.cuda.stream(stream) if stream else contextlib.nullcontext():
            try:
                if self._error:
                    raise self._error
                if stream:
                    stream.wait_event(ready)
                    for x in (x for x in tensors if x.device == self._device):
                        x.record_stream(stream)
                native = stream.cuda_stream if stream else 0
                calls = Calls(self._handle, self._rank, self._size, self._device, native)
                with torch.inference_mode():  # which alone may write any kind of tensor
                    operation(calls)
                    calls.finish()
                with self._lock:
                    if self._error:  # an abort may be what let it end
                        raise self._error
                    work.event = stream and stream.record_event()
            except Exception as error:
                work.settle(self._error or Error(f"{self._name}: {error}"))
            else:
                work.settle()

    def _serve(self, store: Any) -> None:
        try:
            unique_id = share_id(store, self._name, self._rank, self._size, self._ended)
            if self._stream:
                torch.cuda.set_device(self._device)
            handle = _api.join(unique_id, self._rank, self._size)
        except Exception as error:
            self.abort(Error(f"{self._name}: {error}"))
            return
        with self._lock:
            self._handle, late = handle, self._ended.is_set()
        if late:
            self._end("abort")
        while job := self._jobs.get():
            job()
            del job  # and with it the tensors

    def _catch_up(self) -> None:
        """A future's callback runs on the line's thread, and may wait for what it has submitted."""
        while not self._jobs.empty() and not self._ended.is_set():
            if job := self._jobs.get():
                job()
            else:
                self._jobs.put(None)

    def _watch(self) -> None:
        while not self._ended.wait(WATCH_EVERY):
            self._check()

    def _check(self) -> None:
        """It asks a GPU only when there is trouble, since that can spoil a graph's capture."""
        with self._lock:
            while self._works and self._has_ended_on_host(self._works[0]):
                self._works.popleft()
            works, handle = list(self._works), self._handle
        try:
            if works and time.monotonic() > works[0].deadline:
                if not works[0].is_completed():
                    raise Error(f"an operation timed out after {works[0].limit:g} s")
                self._forget(works[0])
            if handle and self._stream and (works or self._captured):
                _api.call("communicator_status", handle)
        except Exception as error:
            harms = self._captured or not isinstance(error, Error) or not works[-1].is_completed()
            if harms and not self._ended.is_set():
                self.abort(Error(f"{self._name}: {error}"))

    @staticmethod
    def _has_ended_on_host(work: Work) -> bool:
        return work.settled.is_set() and work.event is None

    def _forget(self, work: Work) -> None:
        with self._lock, contextlib.suppress(ValueError):
            self._works.remove(work)

    def abort(self, error: Error, fatal: bool = True) -> None:
        """Fails every operation. One that a stream has cannot raise, and so ends the process."""
        with self._lock:
            self._error = self._error or error
            works = list(self._works)
        if fatal and (self._captured or any(w.event and not w.is_completed() for w in works)):
            print(f"hetlink: {error}; ending the process", file=sys.stderr, flush=True)
            os._exit(1)
        self._end("abort")  # first, so that no tensor is still being written
        for work in works:
            work.settle(self._error)

    def close(self) -> None:
        for work in list(self._works):
            work.settled.wait()
        with self._lock:
            self._error = self._error or Error(f"{self._name} has been destroyed")
        self._end("close")
        self._stop()
        atexit.unregister(self._stop)

    def _stop(self) -> None:
        """A thread that is inside PyTorch when Python ends would crash the process."""
        self._ended.set()
        self._jobs.put(None)
        for thread in self._threads:
            thread.join(LAST_JOB)

    def _end(self, how: str) -> None:
        with self._lock:
            self._ended.set()
            handle, self._handle = self._handle, 0
        self._jobs.put(None)
        if handle:
            _api.call(f"communicator_{how}", handle)
