"""Whole workloads on four ranks in two islands, with real NCCL inside."""

import unittest

import launch

# What DDP's and the object collectives' own small messages, and setting up a connector, may add.
SLACK = 10_000


class SharedGPU(unittest.TestCase):
    """The ranks take turns on the GPU, which makes every step take milliseconds."""

    replays = 10
    cases = (("aabb", "tcp"), ("aaba", "shm"))

    def assert_only_what_must_crossed(self, letters, name, ranks):
        """Between two islands, a byte crosses once, or once each way if it is all-reduced."""
        expected = 2 * ranks[0].get("reduced", 0) + ranks[0].get("spread", 0)
        for letter, rank in zip(letters, ranks, strict=True):
            sent = zip(letters, rank.get("sent", [0] * 4), strict=True)
            expected += sum(size for other, size in sent if other != letter)
        if name == "graph":  # a tail goes by the butterfly, which sends it 8 times and not twice
            runs, size = ranks[0]["sums"]
            expected += 6 * runs * (size % {"aabb": 64, "aaba": 96}[letters])
        if name == "ddp inside an island":
            expected = 0
        crossed = sum(rank["crossed"] for rank in ranks)
        print(f"{letters} {name}: {crossed} bytes crossed, {expected} expected")
        self.assertAlmostEqual(crossed, expected, delta=SLACK)

    def test_workloads_match_one_device(self):
        self.check_workloads(launch.islands, self.cases)

    def test_workloads_on_the_backend(self):
        self.check_workloads(launch.backend, (("aabb", "tcp"), ("aaba", "shm")))

    def test_workloads_by_the_algorithms_that_the_model_chooses(self):
        command = ["islands.py", str(self.replays)]
        jobs = {case: (command, 4, launch.islands(*case)) for case in SharedGPU.cases}
        for (letters, lane), results in launch.run_all(jobs):
            with self.subTest(letters, lane=lane):
                launch.assert_carried(results(), lane, 10_000_000)

    def check_workloads(self, route, cases):
        command = ["islands.py", str(self.replays)]
        jobs = {case: (command, 4, route(*case, **launch.IN_LIBRARY)) for case in cases}
        for (letters, lane), results in launch.run_all(jobs):
            with self.subTest(letters, lane=lane):
                results = results()
                for name in results[0]["workloads"]:
                    with self.subTest(name):
                        ranks = [result["workloads"][name] for result in results]
                        # The backend's sends have tags, so they never go through NCCL.
                        tagged = route is launch.backend and name == "pipeline"
                        islands = "abcd" if tagged else letters
                        self.assert_only_what_must_crossed(islands, name, ranks)
                launch.assert_carried(results, lane, 10_000_000)

    def test_library_opens_by_path(self):
        def env(lane):
            preloaded = launch.islands("aba", lane)
            return lambda rank: {**preloaded(rank), **launch.gloo()(rank), "LD_PRELOAD": ""}

        command = ["by_path.py", str(launch.LIB / "libhetlink-preload.so")]
        for lane, results in launch.run_all({x: (command, 3, env(x)) for x in ("shm", "tcp")}):
            with self.subTest(lane):
                launch.assert_carried(results(), lane, 4_000_000)


class UnderMPS(SharedGPU):
    """The ranks' kernels run at the same time, as they would on separate GPUs."""

    replays = 1000
    cases = tuple((x, lane) for x in ("aabb", "aaba") for lane in ("shm", "tcp", "ipc"))

    @classmethod
    def setUpClass(cls):
        cls.enterClassContext(launch.mps())
