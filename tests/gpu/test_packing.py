"""Packing changes no bit of a real training run. `make test-gpu` runs this."""

import unittest

import launch

STEPS = 100
SETTINGS = {"AUTOCAST": "1", "EPOCHS": "10", "CUBLAS_WORKSPACE_CONFIG": ":4096:8"}
# Below the ports that the kernel deals out, so that only hetlink's connections have them.
CUT = {"HETLINK_PORTS": "20100-20163", "CUT_EVERY": "0.2"}


def share(result):
    return result["metrics"]['hetlink_sent_wire_bytes_total{lane="tcp"}'] / launch.sent(
        result, "tcp"
    )


class Packing(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.enterClassContext(launch.mps())

    def same_weights(self, route):
        def train(*wrapper, **settings):
            results = launch.run(
                [*wrapper, "train.py", "nccl"], 2, route("tcp", **SETTINGS, **settings)
            )
            self.assertEqual(len(results[0]["losses"]), STEPS)
            self.assertGreater(launch.sent(results[0], "tcp"), STEPS * results[0]["bytes"])
            return results

        plain, packed = train(HETLINK_PACK="off"), train(HETLINK_PACK="on")
        cut = train("cut.py", HETLINK_PACK="on", **CUT)
        reconnects = [r["metrics"]["hetlink_reconnects_total"] for r in cut]
        print(f"{route.__name__}: packed to {share(packed[0]):.2f}, {reconnects} reconnects")
        self.assertGreater(min(reconnects), 10)
        self.assertLess(plain[0]["losses"][-1], plain[0]["losses"][0] / 2)
        self.assertEqual(len({r["weights"] for r in (*plain, *packed, *cut)}), 1)
        self.assertEqual([share(r) for r in plain], [1, 1])
        self.assertLess(max(share(r) for r in (*packed, *cut)), 0.7)

    def test_ddp_has_the_same_weights_under_the_preload(self):
        self.same_weights(launch.hetlink)

    def test_ddp_has_the_same_weights_under_the_net_plugin(self):
        self.same_weights(launch.net_plugin)
