"""CUDA and NCCL without PyTorch, whose own time for a call would hide that of a short one."""

import ctypes
import os
import time
from collections.abc import Callable
from ctypes import byref, c_int, c_size_t, c_void_p
from pathlib import Path

import numpy as np
import nvidia.nccl

RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
FLOAT32, SUM, NON_BLOCKING = c_int(7), c_int(0), 1

for library in ("libcuda.so.1", f"{nvidia.nccl.__path__[0]}/lib/libnccl.so.2"):
    ctypes.CDLL(library, os.RTLD_GLOBAL)
PROCESS = ctypes.CDLL(None)  # in which a preload comes first


class UniqueID(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 128),)


def bound(name: str, *args: object) -> Callable[[], None]:
    function = getattr(PROCESS, name)

    def checked() -> None:
        if code := function(*args):
            raise SystemExit(f"{name} returned {code}")

    return checked


def call(name: str, *args: object) -> None:
    bound(name, *args)()


def created(name: str, *args: object) -> c_void_p:
    call(name, byref(handle := c_void_p()), *args)
    return handle


def open_gpu() -> c_void_p:
    """Returns a stream."""
    call("cuInit", 0)
    call("cuCtxSetCurrent", created("cuDevicePrimaryCtxRetain", 0))
    return created("cuStreamCreate", NON_BLOCKING)


def join(place: Path) -> c_void_p:
    """The ranks meet by a file that is not there yet."""
    if RANK == 0:
        call("ncclGetUniqueId", byref(made := UniqueID()))
        place.with_suffix(".part").write_bytes(made)
        place.with_suffix(".part").rename(place)
    while not place.exists():
        time.sleep(0.01)
    return created("ncclCommInitRank", RANKS, UniqueID.from_buffer_copy(place.read_bytes()), RANK)


def upload(values: np.ndarray) -> c_void_p:
    address = created("cuMemAlloc_v2", size := c_size_t(values.nbytes))
    call("cuMemcpyHtoD_v2", address, c_void_p(values.ctypes.data), size)
    call("cuCtxSynchronize")
    return address


def download(address: c_void_p, into: np.ndarray) -> np.ndarray:
    call("cuMemcpyDtoH_v2", c_void_p(into.ctypes.data), address, c_size_t(into.nbytes))
    return into
