"""What the scripts here check in the same way."""

import ctypes
import os
import re

import hetlink


def fails(call, message, kind=hetlink.Error):
    try:
        call()
    except kind as error:
        assert re.search(message, str(error)), error
    else:
        raise AssertionError(f"no error like {message}")


def sent():
    """Returns the bytes that hetlink has sent on each lane, before packing."""
    text = ctypes.create_string_buffer(1 << 16)
    ctypes.CDLL("libhetlink.so", os.RTLD_NOLOAD).hetlink_metrics(text, ctypes.c_size_t(len(text)))
    lanes = re.findall(r'hetlink_sent_bytes_total{lane="(\w+)"} (\d+)', text.value.decode())
    return {lane: int(count) for lane, count in lanes}
