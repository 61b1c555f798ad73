"""The events with which a program overlaps its own work and a Buffer's."""

from typing import Any

import torch

from . import _devices


class EventHandle:
    """The point that the current stream has got to. Without a GPU there is nothing to wait for."""

    def __init__(self, stream: Any = None) -> None:
        if stream is None and _devices.is_gpu(device := _devices.current()):
            stream = _devices.current_stream(device)
        self._stream, self._event = stream, None if stream is None else stream.record_event()

    def hold_back(self, stream: Any) -> None:
        if stream != self._stream:  # HIP crashes if a captured stream waits for its own event
            stream.wait_event(self._event)

    def current_stream_wait(self) -> None:
        if self._stream is not None:
            self.hold_back(_devices.current_stream(self._stream.device))


class EventOverlap:
    """As a context manager, it has the current stream wait at the end of the block."""

    def __init__(
        self,
        event: EventHandle | None = None,
        extra_tensors: tuple[torch.Tensor, ...] | None = None,
    ) -> None:
        self.event, self.extra_tensors = event, extra_tensors

    def current_stream_wait(self) -> None:
        if self.event:
            self.event.current_stream_wait()

    def __enter__(self) -> "EventOverlap":
        return self

    def __exit__(self, *_: Any) -> None:
        self.current_stream_wait()
