"""The events with which a program overlaps its own work and a Buffer's."""

from typing import Any

import torch

from . import _devices


class EventHandle:
    """The point that the current stream has got to. Without a GPU there is nothing to wait for."""

    def __init__(self) -> None:
        self._device = _devices.current()
        on_gpu = _devices.is_gpu(self._device)
        self._event = _devices.current_stream(self._device).record_event() if on_gpu else None

    def current_stream_wait(self) -> None:
        if self._event:
            _devices.current_stream(self._device).wait_event(self._event)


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
