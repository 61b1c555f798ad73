"""What differs between PyTorch's two kinds of GPU: "cuda", which includes ROCm, and "xpu"."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch

from . import _api

HOST = torch.device("cpu")
GPUS = ("cuda", "xpu")


def kinds() -> list[str]:
    """Returns those that this process sees."""
    return [kind for kind in GPUS if getattr(torch, kind).is_available()]


def current() -> torch.device:
    """Returns this thread's GPU, or the host."""
    for kind in kinds():
        return torch.device(kind, getattr(torch, kind).current_device())
    return HOST


def is_gpu(device: torch.device) -> bool:
    return device.type in GPUS


def module(device: torch.device) -> Any:
    return getattr(torch, device.type)


def current_stream(device: torch.device) -> Any:
    return module(device).current_stream(device)


def is_capturing(device: torch.device) -> bool:
    return is_gpu(device) and bool(module(device).is_current_stream_capturing())


@contextlib.contextmanager
def handle_of(stream: Any) -> Iterator[int]:
    """Gives the core's name for a stream. What is put there in the block is ordered with it."""
    if stream.device.type == "cuda":
        yield stream.cuda_stream
        return
    with _api.command_list(stream.sycl_queue) as beside:
        yield beside.stream


@contextlib.contextmanager
def chosen(device: torch.device) -> Iterator[None]:
    """Makes a GPU the one that the core sees on this thread."""
    stream = current_stream(device)
    if device.type == "cuda":
        with torch.cuda.device(device):
            stream.record_event()  # which gives this thread the GPU's context
            yield
        return
    with _api.command_list(stream.sycl_queue) as beside:
        _api.call("use_level_zero", beside.context, beside.device)
    try:
        yield
    finally:
        _api.call("use_level_zero", None, None)


@functools.cache
def introduce(device: torch.device) -> None:
    """The core must know an XPU's context before it meets its memory."""
    with chosen(device):
        pass
