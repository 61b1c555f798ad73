"""One MPI rank on CuPy's arrays. It checks every collective or, given a size, times one."""

import ctypes
import json
import os
import statistics
import sys

import cupy
import numpy
from mpi4py import MPI

WORLD = MPI.COMM_WORLD
RANK, RANKS = WORLD.rank, WORLD.size


def collectives(n):
    """Each method's name, and its arguments for two buffers."""
    counts = [n + 7 * r for r in range(RANKS)]
    offsets = [2 * n * r for r in reversed(range(RANKS))]
    pairs = [n + RANK + r for r in range(RANKS)]
    in_bytes, floats = [4 * x for x in offsets], [MPI.FLOAT] * RANKS
    all_ = n * RANKS

    def listed(x, lengths=counts):
        return [x, (lengths, offsets), MPI.FLOAT]

    def typed(x):
        return [x, (pairs, in_bytes), floats]

    return [
        ("Bcast", lambda s, r: (r[:n], 1)),
        ("Gather", lambda s, r: (s[:n], r[:all_], 1)),
        ("Gatherv", lambda s, r: (s[: counts[RANK]], listed(r), 1)),
        ("Scatter", lambda s, r: (s[:all_], r[:n], 1)),
        ("Scatterv", lambda s, r: (listed(s), r[: counts[RANK]], 1)),
        ("Allgather", lambda s, r: (s[:n], r[:all_])),
        ("Allgather", lambda s, r: (MPI.IN_PLACE, r[:all_])),
        ("Allgatherv", lambda s, r: (s[: counts[RANK]], listed(r))),
        ("Alltoall", lambda s, r: (s[:all_], r[:all_])),
        ("Alltoallv", lambda s, r: (listed(s, pairs), listed(r, pairs))),
        ("Alltoallw", lambda s, r: (typed(s), typed(r))),
        ("Reduce", lambda s, r: (s[:n], r[:n], MPI.MAX, 1)),
        ("Allreduce", lambda s, r: (s[:n], r[:n])),
        ("Allreduce", lambda s, r: (MPI.IN_PLACE, r[:n])),
        ("Reduce_scatter", lambda s, r: (s[: sum(counts)], r[: counts[RANK]], counts)),
        ("Reduce_scatter_block", lambda s, r: (s[:all_], r[:n])),
        ("Scan", lambda s, r: (s[:n], r[:n])),
        ("Exscan", lambda s, r: (s[:n], r[:n])),
    ]


def check():
    """Each runs on the host's arrays too, in a communicator that never sees a GPU."""
    reference, tested, calls = WORLD.Dup(), WORLD.Dup(), 0
    for n in (100, 1_000_003):
        start = numpy.random.default_rng(RANK).integers(-999, 999, (2, 2 * n * RANKS)).astype("f")
        for name, arguments in collectives(n):
            want = start.copy()
            getattr(reference, name)(*arguments(*want))
            for form in (name, "I" + name.lower()):
                got = cupy.asarray(start.copy())
                cupy.cuda.Device().synchronize()
                if (request := getattr(tested, form)(*arguments(got[0], got[1]))) is not None:
                    request.Wait()
                is_undefined = name == "Exscan" and RANK == 0
                if not (is_undefined or numpy.array_equal(cupy.asnumpy(got), want)):
                    raise SystemExit(f"{form} of {n} differs on rank {RANK}")
                calls += 1
    return {"calls": calls}


def measure(size, by_hand):
    pattern = cupy.random.default_rng(0).standard_normal(size // 4, dtype="f")
    pinned = numpy.frombuffer(cupy.cuda.alloc_pinned_memory(size), "f", size // 4)
    times = []
    for _ in range(9):
        x = pattern * (RANK + 1)
        cupy.cuda.Device().synchronize()
        WORLD.Barrier()
        start = MPI.Wtime()
        if by_hand:
            WORLD.Allreduce(MPI.IN_PLACE, x.get(out=pinned))
            x.set(pinned)
        else:
            WORLD.Allreduce(MPI.IN_PLACE, x)
        cupy.cuda.Device().synchronize()
        times.append(MPI.Wtime() - start)
        if not cupy.array_equal(x, pattern * 3):
            raise SystemExit("wrong sum")
    return {"median": statistics.median(times[2:])}


if library := os.environ.get("ISLANDS_LIBRARY"):
    ctypes.CDLL(library)
print(json.dumps(measure(int(sys.argv[1]), "by-hand" in sys.argv) if sys.argv[1:] else check()))
