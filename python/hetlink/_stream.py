"""The stream on which a GPU rank's group works."""

import contextlib
import ctypes
import threading
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor

from . import _api, _devices
from ._calls import Calls, Operation, Transfer
from ._work import Deferred, OnStream

Recorder = Callable[[Operation, torch.device], Calls]


class Stream:
    """The group's lock guards it, but for is_exposed and forgive."""

    # For each GPU, those with captured transfers to launch, by a key that all their ranks share.
    _batching_on: ClassVar[dict[torch.device, dict[bytes, "Stream"]]] = {}

    def __init__(self, group: int, key: bytes, device: torch.device, record: Recorder):
        self.device, self._group, self._key, self._record = device, group, key, record
        self._module = _devices.module(device)
        # Of high priority, because PyTorch deals out a few streams of each in turn.
        self.stream = self._module.Stream(device, -1)
        # For each stream, the event after the last operation that nobody on the host awaits.
        self._last: dict[Any, Any] = {}
        self._captured = False  # so a replay may be waiting at any time
        self.enqueuing = threading.Lock()  # held until those two show an operation
        self._batch: list[tuple[Transfer, Deferred]] = []
        self._batch_time, self._batching = 0, self._batching_on.setdefault(device, {})
        with _devices.chosen(device):
            _api.call("group_use_gpu", group)

    def _follow_caller(self) -> None:
        self.stream.wait_stream(_devices.current_stream(self.device))

    def _start(self, calls: Calls, time: int, request: object) -> None:
        with _devices.handle_of(self.stream) as stream:
            _api.call("group_start", self._group, *calls.array(), stream, time, request)

    def start(self, operation: Operation, time: int) -> tuple[Calls, int]:
        """Is for an operation that the host must finish. Returns its request too."""
        self._follow_caller()
        with self._module.stream(self.stream):
            calls, request = self._record(operation, self.device), ctypes.c_uint64()
            self._start(calls, time, ctypes.byref(request))
        return calls, request.value

    def enqueue(
        self, operation: Operation, outputs: list[Tensor], tensors: list[Tensor], time: int
    ) -> OnStream:
        self._follow_caller()
        return OnStream(outputs, self._launch(operation, tensors, time), self.stream)

    def _launch(self, operation: Operation, tensors: list[Tensor], time: int) -> Any:
        with self._module.stream(self.stream):
            calls = self._record(operation, self.device)
            with self.enqueuing:
                self._start(calls, time, None)
                event = self._expose(self.stream)
            calls.finish()
            for x in tensors:
                for part in (x._indices(), x._values()) if x.is_sparse else (x,):
                    part.record_stream(self.stream)
            return self.stream.record_event() if calls.sequels else event

    def _expose(self, stream: Any) -> Any:
        event = stream.record_event()
        if _devices.is_capturing(self.device):
            self._captured = True
        else:
            self._last[stream] = event
        return event

    @contextlib.contextmanager
    def using(self, stream: Any) -> Iterator[int]:
        """Is for calls of the group that go on a stream of the caller's choice."""
        with self.enqueuing:
            with _devices.handle_of(stream) as name:
                yield name
            with self._module.stream(stream):  # since a hook may run under any other
                self._expose(stream)

    def require_capturable(self, tensors: list[Tensor]) -> None:
        if self.device.type != "cuda":
            raise ValueError("hetlink: a graph on an XPU cannot capture a group's calls")
        if any(x.device != self.device or x.is_sparse for x in tensors):
            raise ValueError("hetlink: a graph captures only dense tensors on the group's GPU")

    def defer(self, transfer: Transfer, time: int) -> Deferred:
        """Captured transfers run together, at the next wait or collective, so in any order."""
        self._forget_abandoned()
        self._follow_caller()
        with self._module.stream(self.stream):  # work that fails a capture which never waits
            torch.zeros(1, device=self.device)
        work = Deferred([transfer.tensor], self.launch_batches)
        self._batch.append((transfer, work))
        self._batching[self._key], self._batch_time = self, time
        return work

    def _forget_abandoned(self) -> None:
        with self._module.stream(self.stream):
            if not _devices.is_capturing(self.device):
                self._batch.clear()

    def launch_batches(self) -> None:
        """Takes all this GPU's groups in one order, since a first transfer waits for its peer."""
        while self._batching:
            self._batching.pop(min(self._batching))._launch_batch()

    def _launch_batch(self) -> None:
        self._forget_abandoned()
        batch, self._batch = self._batch, []
        if transfers := [transfer for transfer, _ in batch]:
            tensors = [transfer.tensor for transfer in transfers]
            event = self._launch(lambda c: c.transfer(transfers), tensors, self._batch_time)
            for transfer, work in batch:
                work.launched = OnStream([transfer.tensor], event, self.stream)

    def is_exposed(self) -> bool:
        """An operation that a stream has cannot raise, and a failure would leave half a result."""
        return self._captured or not all(last.query() for last in self._last.copy().values())

    def forgive(self) -> None:
        self._last, self._captured = {}, False
