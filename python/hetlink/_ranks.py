"""A group of hetlink.h, and how its calls meet PyTorch's streams, tensors and threads."""

import atexit
import contextlib
import ctypes
import math
import os
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from . import _api, _devices
from ._api import Error
from ._backlog import Backlog, Pending
from ._calls import Calls, Operation, Transfer
from ._devices import HOST
from ._stream import Stream
from ._threads import Threads
from ._work import Base, Message, Request

WATCH_EVERY, AT_EXIT = 0.1, 2  # seconds


class Ranks:
    def __init__(self, unique_id: bytes, rank: int, size: int, timeout: float, on_host: bool):
        self.timeout = timeout
        self.named_index: int | None = None  # of the GPU, if the program has named one
        self.threads, self.backlog = Threads(), Backlog()
        self._rank, self._size, self._like_gloo = rank, size, on_host
        self._gpus = [] if on_host else _devices.kinds()
        self._stream: Stream | None = None
        self._order = threading.RLock()  # held while an operation starts
        self._messages: set[Request] = set()
        self._look_at = 1  # so many of those
        self._kept: list[object] = []
        self._closed = threading.Event()
        self._id = unique_id
        self._handle = _api.make("group_join", self._id, rank, size, _api.milliseconds(timeout))
        atexit.register(self._exit)

    def _gpu_for(self, tensors: Sequence[Tensor]) -> torch.device:
        """A rank that sees a GPU uses it."""
        if self._stream:
            return self._stream.device
        if given := next((x.device for x in tensors if _devices.is_gpu(x.device)), None):
            return given
        index = self.named_index
        return _devices.current() if index is None else torch.device(self._gpus[0], index)

    def _stream_on(self, device: torch.device) -> Stream:
        if not self._stream:
            self._stream = Stream(self._handle, self._id, device, self._record)
            self.threads.run(self._watch)
        return self._stream

    def own_stream(self, device: torch.device) -> Any:
        """Makes this the group's GPU, and returns the stream that it has there."""
        return self._stream_on(device).stream

    def _require_open(self) -> None:
        if self._closed.is_set():
            raise Error("the group has been destroyed")

    def measure(self, call: object, needs: object) -> None:
        self._require_open()
        _api.call("experts_measure", self._handle, call, _api.milliseconds(self.timeout), needs)

    @contextlib.contextmanager
    def using(self, stream: Any) -> Iterator[tuple[int, int, int]]:
        """Gives the core's names for the group and for any stream of its GPU, and the time-out."""
        with self._order:
            self._require_open()
            with self._stream.using(stream) if self._stream else contextlib.nullcontext(0) as name:
                yield self._handle, name, _api.milliseconds(self.timeout)

    def _record(self, operation: Operation, device: torch.device) -> Calls:
        calls = Calls(self._rank, self._size, device)
        with torch.no_grad(), torch._C._DisableAutocast():
            operation(calls)
        return calls

    def submit(
        self, operation: Operation, outputs: list[Tensor], inputs: list[Tensor], limit: float
    ) -> Base:
        tensors, time = [*outputs, *inputs], _api.milliseconds(limit)
        with self._order:
            self._require_open()
            device = self._gpu_for(tensors) if self._gpus else HOST
            if _devices.is_capturing(device):
                stream = self._capturing(tensors)
                stream.launch_batches()
                return stream.enqueue(operation, outputs, tensors, time)
            self.backlog.catch_up()
            if device == HOST:
                calls = self._record(operation, device)
                staged = self._is_staged(calls, tensors)
                if self._await_earlier(outputs, inputs, staged) and staged:
                    calls = self._record(operation, device)  # its copies were made too soon
                handle = _api.make("group_start", self._handle, *calls.array(), 0, time)
            else:
                stream = self._stream_on(device)
                self._await_earlier(outputs, inputs, staged := True)
                if all(x.device == device for x in tensors):
                    return stream.enqueue(operation, outputs, tensors, time)
                calls, handle = stream.start(operation, time)
            work = Request(self, handle, calls, outputs)
            self.backlog.add(Pending(work, outputs, inputs, staged))
            return work

    def _capturing(self, tensors: list[Tensor]) -> Stream:
        if not self._stream:
            raise ValueError("hetlink: a group must make one collective before a graph's capture")
        self._stream.require_capturable(tensors)
        return self._stream

    @staticmethod
    def _is_staged(calls: Calls, tensors: Sequence[Tensor]) -> bool:
        given = set(map(id, tensors))
        return bool(calls.sequels) or not given.issuperset(map(id, calls.buffers))

    def _await_earlier(self, outputs: list[Tensor], inputs: list[Tensor], staged: bool) -> bool:
        """The core keeps its calls in order, but the copies before and after them are made here."""
        if earlier := self.backlog.last_in_the_way(outputs, inputs, staged):
            earlier.settle(math.inf)
            self.backlog.catch_up()
        return earlier is not None

    def forget(self, work: Request) -> None:
        self.backlog.note_end(work)
        self._messages.discard(work)
        if work.error and self._stream:  # which may use the buffers until the group ends
            self._kept.append(work.calls)

    def capture(self, transfer: Transfer, tag: int) -> Base:
        """A replay runs without the host, so it takes the collectives' way, which has no tags."""
        if tag or transfer.peer == _api.ANY_RANK:
            raise ValueError("hetlink: a graph captures no tag, and no receive from any source")
        with self._order:
            time = _api.milliseconds(self.timeout)
            return self._capturing([transfer.tensor]).defer(transfer, time)

    def transfer(self, transfer: Transfer, tag: int) -> Message:
        """The core reaches a GPU's tensor where it lies."""
        tensor, peer, sends = transfer
        device = tensor.device if _devices.is_gpu(tensor.device) else HOST
        calls = Calls(self._rank, self._size, device)
        with self._order, torch.no_grad():
            self._await_earlier([] if sends else [tensor], [tensor], True)
            x = calls.read(tensor) if sends else calls.update(tensor)
            calls.buffers.append(x)
            if device != HOST:
                _devices.introduce(device)
                _devices.current_stream(device).synchronize()
            word = ctypes.c_int(peer)
            name, whom = ("group_send", peer) if sends else ("group_receive", ctypes.byref(word))
            handle = _api.make(name, self._handle, x.data_ptr(), x.nbytes, whom, tag % (1 << 64))
            work = Message(self, handle, calls, [tensor])
            work.peer, work.least = word, 0 if self._like_gloo else x.nbytes
            if len(self._messages) >= self._look_at:  # for those that nobody waits for
                self._look_at = 2 * sum(not x.is_completed() for x in self._messages.copy()) + 1
            self._messages.add(work)
        return work

    def _watch(self) -> None:
        """A failure leaves the stream waiting, and with it whoever synchronizes the GPU."""
        assert self._stream
        while not self._closed.wait(WATCH_EVERY):
            try:
                _api.call("group_status", self._handle)
            except Error as error:
                if not self._closed.is_set():
                    self._end_if_harmed(str(error))  # in case a full queue holds up a launch
                    with self._stream.enqueuing, contextlib.suppress(Error):  # if just closed
                        self.abort(str(error))

    def _is_exposed(self) -> bool:
        return bool(self._stream and self._stream.is_exposed())

    def _end_if_harmed(self, cause: str) -> None:
        if self._is_exposed():
            print(f"hetlink: {cause}; ending the process", file=sys.stderr, flush=True)
            os._exit(1)

    def abort(self, cause: str, fatal: bool = True) -> None:
        if fatal:
            self._end_if_harmed(cause)
        if self._stream:
            self._stream.forgive()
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
            self.backlog.catch_up()
            self._kept.clear()
            if self.threads.stop(AT_EXIT):  # not for ever: a callback may wait for the caller
                atexit.unregister(self._exit)

    def _pending(self) -> list[Request]:
        return [*self.backlog.works(), *self._messages.copy()]

    def _exit(self) -> None:
        """Python is about to free the tensors. The core itself waits for a GPU's streams."""
        if not all(work.is_completed() for work in self._pending()):
            self.close(AT_EXIT)
        self._closed.set()
        self.threads.stop(None)
