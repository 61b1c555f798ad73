"""The PyTorch backend with tensors on a real NVIDIA GPU. test_islands.py has whole workloads."""

import unittest

import launch
from launch import ONE_QUEUE, assert_carried, backend, run_all


class Backend(unittest.TestCase):
    def test_scenarios(self):
        cases = {
            ("collectives", "ab", "tcp"): 160_000_000,
            ("every_collective", "abc", "shm"): 15_000_000,
            ("graph", "ab", "shm"): 30 * 20_000_000,
            ("captured_transfers", "abc", "tcp"): 100_000_000,
            ("captured_transfers", "aab", "shm"): 50_000_000,
            ("beyond_nccl", "ab", "shm"): 4_000_000,
        }
        jobs = {x: (["scenarios.py", x[0]], len(x[1]), backend(*x[1:])) for x in cases}
        for case, results in run_all(jobs):
            with self.subTest(case):
                assert_carried(results(), case[2], cases[case])

    def test_one_island_goes_to_nccl(self):
        env = backend("aa", "shm", **launch.IN_LIBRARY)
        for result in launch.run(["scenarios.py", "collectives"], 2, env):
            self.assertLess(0, launch.sent(result, "shm"), "hetlink did not introduce the ranks")
            self.assertLess(launch.sent(result, "shm"), 100_000, "hetlink carried the data")

    def test_receives_come_first_on_one_hardware_queue(self):
        command = ["scenarios.py", "receives_first"]
        jobs = {x: (command, 6, backend("aaabbb", x, **ONE_QUEUE)) for x in ("ipc", "tcp")}
        for lane, results in run_all(jobs):
            with self.subTest(lane):
                assert_carried(results(), lane, 5 * (4 << 20))

    def test_killed_rank_is_named(self):
        named = r"(?s)ended with \[1, -9\].*rank 1 \(cuda.* was lost.*ending the process"
        with self.assertRaisesRegex(RuntimeError, named):
            launch.run(["scenarios.py", "killed"], 2, backend("ab", "tcp"))

    def test_captured_send_is_not_lost_for_want_of_a_wait(self):
        with self.assertRaisesRegex(RuntimeError, "unjoined"):
            launch.run(["scenarios.py", "capture_without_a_wait"], 2, backend("ab", "shm"))
