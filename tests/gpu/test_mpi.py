"""mpi4py on CuPy's arrays, under a stock Open MPI. `make test-gpu` runs this."""

import unittest

import launch
import nvidia.nccl

NCCL = {"ISLANDS_LIBRARY": f"{nvidia.nccl.__path__[0]}/lib/libnccl.so.2"}


class MPI(unittest.TestCase):
    def test_every_collective_across_two_islands(self):
        for letters, lane in (("aabb", "tcp"), ("ab", "shm")):
            with self.subTest(letters), launch.mps():
                env = launch.islands(letters, lane, **NCCL, **launch.IN_LIBRARY)
                ranks = launch.run_mpi(["mpi_ranks.py"], len(letters), env)
                self.assertEqual({rank["calls"] for rank in ranks}, {72})
                launch.assert_carried(ranks, lane, 40_000_000)
