"""The part of torch.xpu that a backend needs, on the device of tests/sycl/torch_device.cpp."""

import contextlib
import ctypes
from pathlib import Path

# First, because PyTorch looks for its accelerator only once.
library = ctypes.CDLL(str(Path(__file__).resolve().parents[2] / "out" / "libtorch_device.so"))

import torch  # noqa: E402

DEVICE_TYPE = int(torch._C._autograd.DeviceType.XPU)


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0, **known):
        return super().__new__(cls, **(known or {"device": "xpu:0", "priority": priority}))

    @property
    def sycl_queue(self):
        return self.native_handle


@contextlib.contextmanager
def stream(chosen):
    before = library.current_stream()
    library.set_stream(chosen.stream_id)
    try:
        yield
    finally:
        library.set_stream(before)


def current_stream(device=None):
    return Stream(stream_id=library.current_stream(), device_index=0, device_type=DEVICE_TYPE)


vars(torch.xpu).update(
    Stream=Stream,
    stream=stream,
    current_stream=current_stream,
    is_available=lambda: True,
    current_device=lambda: 0,
    is_current_stream_capturing=lambda: False,
    _lazy_init=lambda: None,
)
