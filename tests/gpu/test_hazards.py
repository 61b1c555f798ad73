"""Mistakes and mishaps under PyTorch, and JAX, with real NCCL inside the islands."""

import unittest

import launch


class Hazards(unittest.TestCase):
    def test_all_to_all_in_place(self):
        cases = (("abc", "shm"), ("abc", "tcp"), ("aab", "shm"))
        jobs = {x: (["hazards.py", "in_place"], 3, launch.islands(*x)) for x in cases}
        for (letters, lane), results in launch.run_all(jobs):
            with self.subTest(letters, lane=lane):
                launch.assert_carried(results(), lane, 36_000_000)

    def test_late_rank_gets_the_last_collective(self):
        jobs = {
            (letters, ending): (
                ["hazards.py", "late", ending],
                len(letters),
                launch.islands(letters, "tcp", HETLINK_TIMEOUT="4", **launch.IN_LIBRARY),
            )
            for letters in ("ab", "aab")
            for ending in ("destroy", "exit")
        }
        for (letters, ending), results in launch.run_all(jobs):
            with self.subTest(letters, ending=ending):
                self.assertRegex(
                    results()[0]["log"], f'still waiting.*late="rank {len(letters) - 1}'
                )

    def test_abort_passes_no_half_result_to_a_rank_that_hears_late(self):
        env = launch.islands("aab", "shm", TORCH_NCCL_ASYNC_ERROR_HANDLING="0", **launch.IN_LIBRARY)
        self.assertFalse(launch.run(["hazards.py", "unheard"], 3, env)[1]["went_on"])

    def test_jax_goes_through_hetlink(self):
        routed = launch.routed("preload", "shm")
        for letters in ("ab", "aabb"):

            def env(rank, letters=letters):
                own = {"HETLINK_ISLAND": letters[rank], "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
                return {**routed(rank), **launch.ONLY_SOCKETS, **own}

            with self.subTest(letters):
                results = launch.run(["jax_psum.py"], len(letters), env, timeout=90)
                print(letters, "sent", [launch.sent(result, "shm") for result in results])
                launch.assert_carried(results, "shm", 3 * (8 << 20) // len(letters))
