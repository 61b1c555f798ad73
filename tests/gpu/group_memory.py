"""One rank of bench_grid.py: the memory of further communicators, once used. Takes a folder."""

import json
import os
import sys
from ctypes import byref, c_size_t, c_void_p
from pathlib import Path

import bare
import numpy as np
from contenders import MIB

GROUPS = 2


def main() -> None:
    stream, buffer = bare.open_gpu(), bare.upload(np.ones(16 * MIB, np.float32))
    comms: list[c_void_p] = []

    def add_group() -> None:
        comms.append(comm := bare.join(Path(sys.argv[1], str(len(comms)))))
        for count in (16 * MIB, MIB // 4, 2):
            args = (c_size_t(count), bare.FLOAT32, bare.SUM, comm, stream)
            bare.call("ncclAllReduce", buffer, buffer, *args)
        bare.call("cuStreamSynchronize", stream)

    def used() -> np.ndarray:
        """The GPU is all ranks', so none goes on until all have looked."""
        bare.call("cuMemGetInfo_v2", byref(free := c_size_t()), byref(c_size_t()))
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        bare.call(
            "ncclAllReduce", buffer, buffer, c_size_t(1), bare.FLOAT32, bare.SUM, comms[0], stream
        )
        bare.call("cuStreamSynchronize", stream)
        return np.array([pages * os.sysconf("SC_PAGE_SIZE"), -free.value / bare.RANKS])

    add_group()
    before = used()
    for _ in range(GROUPS):
        add_group()
    host, gpu = (used() - before) / GROUPS
    print(json.dumps({"host": host, "gpu": gpu}))
    for comm in comms:
        bare.call("ncclCommDestroy", comm)


if __name__ == "__main__":
    main()
