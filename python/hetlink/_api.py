"""hetlink.h through ctypes. The library is loaded at the first call."""

import contextlib
import ctypes
import functools
import itertools
import os
from collections.abc import Iterator
from ctypes import c_char_p, c_int, c_size_t, c_uint64, c_void_p
from pathlib import Path

ID_SIZE = 128
LOADER = "libhetlink-python.so"

# By hetlink_type and hetlink_op, under PyTorch's names.
TYPES = (
    *("int8", "uint8", "int32", "uint32", "int64", "uint64", "float16", "float32", "float64"),
    *("bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"),
)
OPS = ("SUM", "PRODUCT", "MAX", "MIN", "AVG")
BYTE = TYPES.index("uint8")

# By hetlink_kind.
ALL_REDUCE, ALL_GATHER, BROADCAST, REDUCE, REDUCE_SCATTER, EXCHANGE, ALL_TO_ALL = range(7)
ANY_RANK = PENDING = -1

_SIGNATURES = {
    "use_level_zero": (c_void_p, c_void_p),
    "new_id": (c_char_p,),
    "wait": (c_uint64, c_int, c_void_p),
    "group_join": (c_char_p, c_int, c_int, c_int, c_void_p),
    "group_use_gpu": (c_uint64,),
    "group_start": (c_uint64, c_void_p, c_size_t, c_void_p, c_int, c_void_p),
    "group_send": (c_uint64, c_void_p, c_size_t, c_int, c_uint64, c_void_p),
    "group_receive": (c_uint64, c_void_p, c_size_t, c_void_p, c_uint64, c_void_p),
    "group_status": (c_uint64,),
    "group_abort": (c_uint64, c_char_p),
    "group_close": (c_uint64, c_int),
    "experts_measure": (c_uint64, c_void_p, c_int, c_void_p),
    "experts_start": (c_uint64, c_void_p, c_void_p, c_int, c_void_p),
    "experts_finish": (c_uint64, c_uint64, c_void_p, c_int),
}


class Error(RuntimeError):
    """A call has failed or timed out. The message names the cause."""


class Transfer(ctypes.Structure):
    _fields_ = (("buffer", c_void_p), ("size", c_size_t), ("peer", c_int), ("sends", c_int))


class Call(ctypes.Structure):
    _fields_ = (
        *((name, c_int) for name in ("kind", "type", "op", "root")),
        ("send", c_void_p),
        ("receive", c_void_p),
        ("count", c_size_t),
    )


class CommandList(ctypes.Structure):
    _fields_ = tuple((name, c_void_p) for name in ("context", "device", "stream", "handle"))


@functools.cache
def _shim() -> ctypes.CDLL:
    package = Path(__file__).resolve().parent
    folder = package if (package / LOADER).exists() else package.parents[1]  # a wheel, or a tree
    return ctypes.CDLL(str(folder / LOADER))


def _call_shim(name: str, *arguments: object) -> None:
    function = getattr(_shim(), f"hetlink_private_{name}")
    function.restype = c_char_p
    if cause := function(*arguments):
        raise Error(cause.decode(errors="replace"))


@functools.cache
def _library() -> ctypes.CDLL:
    _call_shim("load")
    library = ctypes.CDLL("libhetlink.so", os.RTLD_NOLOAD)
    library.hetlink_last_error.restype = c_char_p
    for name, arguments in _SIGNATURES.items():
        getattr(library, f"hetlink_{name}").argtypes = arguments
    return library


def call(name: str, *arguments: object) -> None:
    library = _library()
    if getattr(library, f"hetlink_{name}")(*arguments) > 0:
        raise Error(library.hetlink_last_error().decode(errors="replace"))


class Handle:
    """A request of hetlink.h. The core tells its outcome only once."""

    def __init__(self, number: int) -> None:
        self._number, self.size = number, c_size_t()
        self._outcomes: list[tuple[int, bytes]] = []  # the first counts

    def wait(self, seconds: float) -> bool:
        """Reports whether it has ended. A signal's handler may call this in the middle."""
        if not self._outcomes:
            library, arguments = _library(), (milliseconds(seconds), ctypes.byref(self.size))
            # No bytecode runs between the call and the list, so no handler can raise there.
            statuses = itertools.starmap(library.hetlink_wait, [(self._number, *arguments)])
            causes = itertools.starmap(library.hetlink_last_error, [()])
            self._outcomes.extend(zip(filter(PENDING.__ne__, statuses), causes, strict=False))
        return bool(self._outcomes)

    def error(self) -> Error | None:
        status, cause = self._outcomes[0]
        return Error(cause.decode(errors="replace")) if status else None


def make(name: str, *arguments: object) -> int:
    """Calls a function that gives a handle."""
    handle = c_uint64()
    call(name, *arguments, ctypes.byref(handle))
    return handle.value


@contextlib.contextmanager
def command_list(sycl_queue: int) -> Iterator[CommandList]:
    """Gives a list that runs after all that a queue holds, and before what it gets next."""
    beside = CommandList()
    try:
        _call_shim("enter", c_void_p(sycl_queue), ctypes.byref(beside))
        yield beside
    finally:
        _call_shim("leave")


def new_id() -> bytes:
    buffer = ctypes.create_string_buffer(ID_SIZE)
    call("new_id", buffer)
    return buffer.raw


def milliseconds(seconds: float) -> int:
    """Returns a timeout_ms. What does not fit one is for ever."""
    return round(seconds * 1000) if seconds < 2_000_000 else -1
