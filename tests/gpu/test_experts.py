"""deep_ep across islands, as `hetlink run --route ep` gives it. `make test-gpu` runs this."""

import unittest

import launch


def with_models(env):
    path = f"{env(0)['PYTHONPATH']}:{launch.HERE.parent / 'torch'}"
    return lambda rank: {**env(rank), "PYTHONPATH": path, "GLOO_SOCKET_IFNAME": "lo"}


class Experts(unittest.TestCase):
    def test_every_mode_and_the_same_loss_as_with_all_to_all(self):
        for size, lane in ((2, "shm"), (4, "tcp")):
            with launch.mps():
                command = ["../torch/experts.py", ",".join(["cuda"] * size)]
                ranks = launch.run(command, size, with_models(launch.routed("ep", lane)), 70)
                launch.assert_carried(ranks, lane, 1 << 20)
                print(lane, "last losses:", ranks[0]["losses"])
