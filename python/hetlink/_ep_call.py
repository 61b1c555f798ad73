"""One call of hetlink_experts.h, and how it meets PyTorch's tensors and streams."""

import contextlib
import ctypes
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _api, _devices
from ._ep_events import EventHandle, EventOverlap
from ._ranks import Ranks

LAYOUT, COUNT, DISPATCH, COMBINE = range(4)
COUNTED, BOUNDED, LOW_LATENCY = range(3)
WITH_EXPERTS, WITH_WEIGHTS, AGAIN, TO_FP8, ROUND_SCALES, EXPONENTS = (1 << i for i in range(6))

_TOKENS = ("values", "scales", "experts", "weights")


class Words(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_uint64)
        for name in (
            *("kind", "flags", "mode", "experts", "tokens", "most", "counts", "route"),
            *("route_size", "type", "width", "scales", "choices"),
            *(f"{side}_{field}" for side in ("send", "receive") for field in _TOKENS),
            *("token_stride", "scale_stride", "bias", "other_bias", "mask", "per_rank"),
            *("per_expert", "arrived", "tally", "origins", "ranges", "room", "room_size"),
        )
    )


class Needs(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_uint64) for name in ("received", "route", "room", "fp8"))


class Route(NamedTuple):
    """Any Buffer of the same ranks can follow it."""

    mode: int
    experts: int
    tokens: int
    most: int = 0
    counts: Tensor | None = None
    memory: Tensor | None = None


def type_of(dtype: torch.dtype) -> int:
    if (name := str(dtype).removeprefix("torch.")) not in _api.TYPES:
        raise ValueError(f"hetlink: tokens cannot be {dtype}")
    return _api.TYPES.index(name)


class Call:
    """A block that makes one, on the current stream or beside it on the group's own.

    After an earlier event it cannot use the current stream's memory, which may be in use since.
    """

    def __init__(
        self,
        ranks: Ranks,
        device: torch.device,
        beside: bool = False,
        overlaps: bool = False,
        after: EventOverlap | None = None,
    ) -> None:
        self.words, self.tensors, self.event = Words(), list[Tensor](), EventOverlap()
        self._ranks, self._device, self._overlaps = ranks, device, overlaps
        self._caller: Any = None
        self._stream: Any = None
        self._after: EventHandle | None = None
        if _devices.is_gpu(device):
            self._caller, self._after = (
                _devices.current_stream(device),
                after.event if after else None,
            )
            self._stream = ranks.own_stream(device) if beside else self._caller
        self._made: list[Tensor] = []
        self._leaving = contextlib.ExitStack()

    def __enter__(self) -> "Call":
        if self._after:
            self._after.hold_back(self._stream)
            self._leaving.enter_context(_devices.module(self._device).stream(self._stream))
        return self

    def __exit__(self, *_: object) -> None:
        self._leaving.close()
        if self._stream != self._caller:
            self._share_tensors()
            if not self._overlaps:
                EventHandle(self._stream).hold_back(self._caller)
        if self._overlaps:
            self.event = EventOverlap(EventHandle(self._stream), self.event.extra_tensors)

    def _share_tensors(self) -> None:
        for x in self._made if self._after else ():
            x.record_stream(self._caller)
        if self._overlaps and _devices.is_capturing(self._device):
            self.event.extra_tensors = tuple(self.tensors)  # or each would last the whole capture
        elif self._overlaps:
            for x in self.tensors:
                x.record_stream(self._stream)

    def set(self, **words: int) -> None:
        for name, value in words.items():
            if not 0 <= value < 1 << 64:
                raise ValueError(f"hetlink: {name} cannot be {value}")
            setattr(self.words, name, value)

    def point(self, word: str, x: Tensor) -> Tensor:
        setattr(self.words, word, x.data_ptr())
        self.tensors.append(x)
        return x

    def _require(self, name: str, x: Tensor, shape: tuple[int, ...]) -> None:
        if x.device != self._device or x.shape != shape:
            raise ValueError(
                f"hetlink: {name} must have the shape {shape} on {self._device}, "
                f"not {tuple(x.shape)} on {x.device}"
            )

    def take(self, word: str, name: str, x: Tensor, dtype: torch.dtype, *shape: int) -> None:
        """Points to an input, or to a copy that is as the core wants it."""
        self._require(name, x, shape)
        if x.dtype != dtype and x.is_floating_point() != dtype.is_floating_point:
            raise ValueError(f"hetlink: {name} must be {dtype}, not {x.dtype}")
        self.tensors.append(x)
        x = x.detach().to(dtype).contiguous()
        self.point(word, x.clone() if x.data_ptr() % 16 else x)

    def take_scales(self, x: Tensor, tokens: int) -> None:
        self._require("the scales", x, (tokens, x.size(-1)))
        if x.dtype not in (torch.float32, torch.int32):
            raise ValueError(f"hetlink: scales must be float32 or int32, not {x.dtype}")
        self.point("send_scales", x)
        self.set(scales=x.size(1), token_stride=x.stride(0), scale_stride=x.stride(1))
        self.words.flags |= EXPONENTS * (x.dtype == torch.int32)

    def fill(self, word: str, name: str, x: Tensor, dtype: torch.dtype, *shape: int) -> Tensor:
        """Points to an output that the caller has made."""
        self._require(name, x, shape)
        if x.dtype != dtype or not x.is_contiguous():
            raise ValueError(f"hetlink: {name} must be contiguous {dtype}")
        return self.point(word, x)

    def make(self, word: str, dtype: torch.dtype, *shape: int) -> Tensor:
        self._made.append(torch.empty(shape, dtype=dtype, device=self._device))
        return self.point(word, self._made[-1])

    def follow(self, route: Route) -> None:
        self.set(mode=route.mode, experts=route.experts, tokens=route.tokens, most=route.most)
        if route.counts is not None:
            self.words.counts = route.counts.data_ptr()
        if route.memory is not None:
            self.words.route_size = self.point("route", route.memory).nbytes

    def measure(self, kind: int) -> Needs:
        self.words.kind, needs = kind, Needs()
        self._ranks.measure(ctypes.byref(self.words), ctypes.byref(needs))
        return needs

    def make_route(self, route: Route, needs: Needs) -> Route:
        self.words.route_size = needs.route
        return route._replace(memory=self.make("route", torch.uint8, needs.route))

    def start(self, needs: Needs, hold: bool = False) -> int:
        """Follows measure, and returns the ticket."""
        self.words.room_size, ticket = needs.room, ctypes.c_uint64()
        self.point("room", torch.empty(needs.room, dtype=torch.uint8, device=self._device))
        if self._stream != self._caller and not self._after:
            EventHandle(self._caller).hold_back(self._stream)
        with self._ranks.using(self._stream) as (group, stream, time):
            asked = ctypes.byref(ticket) if hold else None
            _api.call("experts_start", group, ctypes.byref(self.words), stream, time, asked)
        return ticket.value

    def finish(self, ticket: int) -> None:
        with self._ranks.using(self._stream) as (group, stream, time):
            _api.call("experts_finish", group, ticket, stream, time)
