"""One end of a channel of hetlink.h that carries slices of PyTorch's tensors."""

from ctypes import CDLL, byref, c_char_p, c_uint64, create_string_buffer

import launch
import torch
import torch.distributed as dist

FOREVER = -1
library = CDLL(str(launch.LIB / "libhetlink.so"))
library.hetlink_last_error.restype = c_char_p


def call(name, *args):
    assert getattr(library, "hetlink_" + name)(*args) == 0, library.hetlink_last_error()


def connect():
    listener, channel, address = c_uint64(), c_uint64(), create_string_buffer(128)
    if dist.get_rank() == 0:
        call("listen", byref(listener), address)
    shared = [address.raw]
    dist.broadcast_object_list(shared)
    if dist.get_rank() == 0:
        call("accept", listener, FOREVER, byref(channel))
    else:
        call("dial", shared[0], byref(channel))
    return channel


def main():
    dist.init_process_group("gloo")
    channel, sending = connect(), dist.get_rank() == 0
    for turn, count in enumerate([1, 100_003, 40_000_003] * 4):
        want = torch.arange(count + 3, device="cuda", dtype=torch.int32) + turn
        tensor = (want.clone() if sending else torch.zeros_like(want))[3:]
        torch.cuda.synchronize()
        request, buffer = c_uint64(), (c_uint64(tensor.data_ptr()), c_uint64(4 * count))
        call("send" if sending else "receive", channel, *buffer, byref(request))
        call("wait", request, FOREVER, None)
        assert torch.equal(tensor, want[3:]), turn
        del tensor, want
        if turn % 2:  # so that addresses come back with other memory behind them
            torch.cuda.empty_cache()
    call("channel_close", channel)
    print("{}")


if __name__ == "__main__":
    main()
