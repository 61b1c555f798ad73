"""hetlink.h through ctypes. The library is loaded at the first call."""

import ctypes
import functools
import os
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

_DATA = (c_uint64, c_void_p, c_void_p, c_size_t, c_int)
_SIGNATURES = {
    "new_id": (c_char_p,),
    "join": (c_char_p, c_int, c_int, c_void_p),
    "all_reduce": (*_DATA, c_int, c_void_p),
    "reduce_scatter": (*_DATA, c_int, c_void_p),
    "reduce": (*_DATA, c_int, c_int, c_void_p),
    "all_gather": (*_DATA, c_void_p),
    "broadcast": (*_DATA, c_int, c_void_p),
    "exchange": (c_uint64, c_void_p, c_size_t, c_void_p),
    "communicator_status": (c_uint64,),
    "communicator_close": (c_uint64,),
    "communicator_abort": (c_uint64,),
}


class Error(RuntimeError):
    """A call has failed or timed out. The message names the cause."""


class Transfer(ctypes.Structure):
    _fields_ = (("buffer", c_void_p), ("size", c_size_t), ("peer", c_int), ("sends", c_int))


@functools.cache
def _library() -> ctypes.CDLL:
    package = Path(__file__).resolve().parent
    folder = package if (package / LOADER).exists() else package.parents[1]  # a wheel, or a tree
    load = ctypes.CDLL(str(folder / LOADER)).hetlink_private_load
    load.restype = c_char_p
    if cause := load():
        raise Error(cause.decode(errors="replace"))
    library = ctypes.CDLL("libhetlink.so", os.RTLD_NOLOAD)
    library.hetlink_last_error.restype = c_char_p
    for name, arguments in _SIGNATURES.items():
        getattr(library, f"hetlink_{name}").argtypes = arguments
    return library


def call(name: str, *arguments: object) -> None:
    library = _library()
    if getattr(library, f"hetlink_{name}")(*arguments):
        raise Error(library.hetlink_last_error().decode(errors="replace"))


def new_id() -> bytes:
    buffer = ctypes.create_string_buffer(ID_SIZE)
    call("new_id", buffer)
    return buffer.raw


def join(unique_id: bytes, rank: int, size: int) -> int:
    handle = c_uint64()
    call("join", unique_id, rank, size, ctypes.byref(handle))
    return handle.value
