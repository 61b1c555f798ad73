"""Unmodified PyTorch on a real NVIDIA GPU, through the preload and the net plugin.

`make test-gpu` runs these.
"""

import unittest
from typing import ClassVar

import launch
from launch import ONE_QUEUE, assert_carried, run_all

LANES = ("shm", "tcp")
ALL_LANES = ("ipc", *LANES)


class SharedGPU(unittest.TestCase):
    """The ranks take turns on the GPU."""

    settings: ClassVar = {
        "default": ("ipc", launch.hetlink()),
        "ipc, one queue": ("ipc", launch.hetlink("ipc", **ONE_QUEUE)),
        "shm": ("shm", launch.hetlink("shm")),
        "tcp": ("tcp", launch.hetlink("tcp")),
        "shm, one queue": ("shm", launch.hetlink("shm", **ONE_QUEUE)),
        "tcp, one queue": ("tcp", launch.hetlink("tcp", **ONE_QUEUE)),
        "net plugin, shm": ("shm", launch.net_plugin("shm")),
        "net plugin, tcp": ("tcp", launch.net_plugin("tcp")),
    }

    def test_ddp_trains_like_gloo(self):
        for size in (2, 3):
            jobs = {"gloo": (["train.py", "gloo"], size, launch.gloo())}
            jobs |= {k: (["train.py", "nccl"], size, env) for k, (_, env) in self.settings.items()}
            finished = dict(run_all(jobs, at_once=8))
            reference = finished.pop("gloo")()
            self.assertLess(reference[0]["losses"][-1], reference[0]["losses"][0] / 2)
            for name, results in finished.items():
                with self.subTest(name, ranks=size):
                    results = results()
                    self.assertEqual(len({r["weights"] for r in results}), 1, "replicas differ")
                    for ours, theirs in zip(results, reference, strict=True):
                        for a, b in zip(ours["losses"], theirs["losses"], strict=True):
                            self.assertAlmostEqual(a, b, delta=1e-3 * b)
                    gradients = len(reference[0]["losses"]) * reference[0]["bytes"]
                    assert_carried(results, self.settings[name][0], gradients)

    def test_ddp_has_the_same_loss_while_connections_are_cut(self):
        # Below the ports that the kernel deals out, so that only hetlink's connections have them.
        settings = {"HETLINK_PORTS": "20000-20063", "CUBLAS_WORKSPACE_CONFIG": ":4096:8"}
        settings["EPOCHS"] = "30"
        for route in (launch.hetlink, launch.net_plugin):
            with self.subTest(route.__name__):
                calm = launch.run(["train.py", "nccl"], 2, route("tcp", **settings))
                cut = launch.run(["cut.py", "train.py", "nccl"], 2, route("tcp", **settings))
                reconnects = [r["metrics"]["hetlink_reconnects_total"] for r in cut]
                print(f"{route.__name__}: {reconnects} reconnects, loss {cut[0]['losses'][-1]}")
                self.assertGreater(min(reconnects), 20)
                for ours, theirs in zip(cut, calm, strict=True):
                    self.assertEqual(ours["losses"], theirs["losses"])
                    self.assertEqual(ours["weights"], theirs["weights"])
                assert_carried(cut, "tcp", len(cut[0]["losses"]) * cut[0]["bytes"])

    def test_backend_trains_a_gpu_rank_with_a_cpu_rank(self):
        def env(lane):
            common = {"HETLINK_LANES": lane, "HETLINK_IFNAME": "lo"}
            common["PYTHONPATH"] = str(launch.LIB / "python")
            return lambda rank: {**common, **({"CUDA_VISIBLE_DEVICES": ""} if rank else {})}

        command = ["../torch/train.py", "hetlink"]
        for lane, results in run_all({x: (command, 2, env(x)) for x in LANES}):
            with self.subTest(lane):
                gpu, cpu = results = results()
                self.assertEqual((gpu["device"], cpu["device"]), ("cuda", "cpu"))
                self.assertEqual(gpu["gradients"], cpu["gradients"])
                self.assertLess(gpu["losses"][-1], gpu["losses"][0] / 2)
                assert_carried(results, lane, 5_000_000)

    def each_lane(self, scenario, **settings):
        command = ["scenarios.py", scenario]
        return run_all({x: (command, 2, launch.hetlink(x, **settings)) for x in ALL_LANES})

    def test_4_gib_returns_before_the_peer_starts(self):
        for lane, results in self.each_lane("huge", **ONE_QUEUE):
            with self.subTest(lane):
                results = results()
                self.assertTrue(results[0]["waiting"])
                self.assertLess(max(r["pinned"] for r in results), 256 << 20)
                assert_carried(results, lane, 4 << 30)

    def test_captured_all_reduce_replays_on_new_data(self):
        for lane, results in self.each_lane("graph"):
            with self.subTest(lane):
                results = results()
                assert_carried(results, lane, 30 * 20_000_000)
                self.assertLess(results[0]["idle_cpu"], 0.05, "still polling for a dead graph")

    def test_preload_carries_every_collective(self):
        for lane, results in self.each_lane("every_collective"):
            with self.subTest(lane):
                assert_carried(results(), lane, 15_000_000)

    def test_new_group_splits(self):
        command = ["scenarios.py", "collectives", "eager"]
        assert_carried(launch.run(command, 2, launch.hetlink("shm")), "shm", 160_000_000)

    def test_allocators_and_exit_without_destroy(self):
        expandable = "expandable_segments:True"
        allocators = {"ipc": expandable, "shm": expandable, "tcp": "backend:cudaMallocAsync"}
        command = ["scenarios.py", "collectives", "careless"]
        jobs = {
            lane: (command, 2, launch.hetlink(lane, PYTORCH_CUDA_ALLOC_CONF=allocator))
            for lane, allocator in allocators.items()
        }
        for lane, results in run_all(jobs):
            with self.subTest(lane):
                assert_carried(results(), lane, 160_000_000)

    def test_channel_takes_tensors_of_every_allocator(self):
        # PyTorch's pools under cudaMallocAsync cannot be exported, so they are staged.
        lanes = {"": "ipc", "expandable_segments:True": "ipc", "backend:cudaMallocAsync": "shm"}
        loopback = launch.gloo()(0)
        jobs = {
            x: (["channel.py"], 2, launch.hetlink("ipc", PYTORCH_CUDA_ALLOC_CONF=x, **loopback))
            for x in lanes
        }
        for allocator, results in run_all(jobs):
            with self.subTest(allocator):
                self.assertGreater(launch.sent(results()[0], lanes[allocator]), 600_000_000)

    def test_one_island_goes_to_nccl(self):
        env = launch.islands("aa", "shm")
        for result in launch.run(["scenarios.py", "collectives", "eager"], 2, env):
            self.assertGreater(launch.sent(result, "shm"), 0, "hetlink did not introduce the ranks")
            self.assertLess(launch.sent(result, "shm"), 10_000, "hetlink carried the data")

    def test_net_plugin_carries_every_collective(self):
        for size in (2, 4):
            command = ["scenarios.py", "every_collective"]
            jobs = {
                (lane, protocol): (command, size, launch.net_plugin(lane, NCCL_PROTO=protocol))
                for lane in LANES
                for protocol in ("LL", "Simple")
            }
            for (lane, protocol), results in run_all(jobs):
                with self.subTest(lane, protocol=protocol, ranks=size):
                    assert_carried(results(), lane, 20_000_000)

    def test_net_plugin_serves_later_communicators(self):
        command = ["scenarios.py", "one_after_another"]
        assert_carried(launch.run(command, 2, launch.net_plugin("shm")), "shm", 12_000_000)

    def test_routes_of_the_command_select_hetlink(self):
        command = ["scenarios.py", "every_collective"]
        jobs = {x: (command, 2, launch.routed(x, "tcp")) for x in ("net", "preload")}
        for route, results in run_all(jobs):
            with self.subTest(route):
                assert_carried(results(), "tcp", 15_000_000)

    def test_killed_rank_is_named(self):
        # PyTorch would otherwise take a minute over its debug records before it ends the job.
        hurry = {"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "100", "TORCH_FR_BUFFER_SIZE": "0"}
        for lane, results in self.each_lane("killed", **hurry):
            link = lane.replace("ipc", "shm")
            named = rf"(?s)ended with \[(-6|1), -9\].*rank 1 \(cuda.* was lost on lane {link}"
            with self.subTest(lane), self.assertRaisesRegex(RuntimeError, named):
                results()


class UnderMPS(SharedGPU):
    """The ranks' kernels run at the same time, as they would on separate GPUs."""

    settings: ClassVar = {k: v for k, v in SharedGPU.settings.items() if "queue" not in k}
    test_ddp_has_the_same_loss_while_connections_are_cut = None  # MPS adds nothing to it
    test_routes_of_the_command_select_hetlink = None  # nor to this
    test_killed_rank_is_named = None  # killing a client can take MPS down with it

    @classmethod
    def setUpClass(cls):
        cls.enterClassContext(launch.mps())
