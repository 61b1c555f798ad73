"""Opens an NCCL library by its path, as vLLM does, beside the one that PyTorch has loaded."""

import ctypes
import json
import sys

import torch
import torch.distributed as dist

FLOAT32, SUM = 7, 0


class UniqueId(ctypes.Structure):
    _fields_ = [("bytes", ctypes.c_byte * 128)]


def main():
    dist.init_process_group("gloo")
    rank, size, library = dist.get_rank(), dist.get_world_size(), ctypes.CDLL(sys.argv[1])

    def call(name, *args):
        words = (x.data_ptr() if torch.is_tensor(x) else x for x in args)
        code = getattr(library, name)(*(ctypes.c_uint64(x) if type(x) is int else x for x in words))
        assert code == 0, (name, code)

    unique, comm = UniqueId(), ctypes.c_void_p()
    if rank == 0:
        call("ncclGetUniqueId", ctypes.byref(unique))
    dist.broadcast(torch.frombuffer(unique, dtype=torch.uint8), 0)
    pattern = (torch.arange(1_000_000, device="cuda") % 1021 + 1).float()
    call("ncclCommInitRank", ctypes.byref(comm), size, unique, rank)
    x, out = pattern * (rank + 1), torch.zeros_like(pattern)

    def all_reduce():
        stream = torch.cuda.current_stream().cuda_stream
        call("ncclAllReduce", x, out, len(x), FLOAT32, SUM, comm, stream)

    all_reduce()
    assert torch.equal(out, pattern * (size * (size + 1) // 2))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        all_reduce()
    x.copy_(pattern)
    graph.replay()
    assert torch.equal(out, pattern * size)
    del graph
    call("ncclCommDestroy", comm)
    print(json.dumps({}))


if __name__ == "__main__":
    main()
