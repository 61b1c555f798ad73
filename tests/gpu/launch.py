"""Starts the ranks of a PyTorch job on this machine, and reads their results."""

import contextlib
import ctypes
import json
import os
import random
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
LIB = HERE.parents[1] / "dist" / "lib"
OUT = HERE.parents[1] / "out"
IN_LIBRARY = {"HETLINK_ALGORITHM": "library"}  # even for short calls
ON_SOCKETS = {"NCCL_NET": "Socket"}  # so the cost model knows that the library is slow
ONLY_SOCKETS = {"NCCL_IB_DISABLE": "1", "NCCL_NET_PLUGIN": "none", "NCCL_SOCKET_IFNAME": "lo"}
ONE_QUEUE = {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}
PORTS = random.sample(range(21000, 32000), 4000)

Env = Callable[[int], dict[str, str]]
Prefix = Callable[[int], list[str]]  # of a rank's command
Result = dict[str, Any]  # what one rank printed, its metrics and its log


def inherited() -> dict[str, str]:
    """This process's environment, less the settings that a test chooses."""
    return {k: v for k, v in os.environ.items() if not k.startswith(("HETLINK_", "NCCL_"))}


def gloo() -> Env:
    return lambda rank: {"GLOO_SOCKET_IFNAME": "lo"}


def nccl_socket(**settings: str) -> Env:
    """Real NCCL, which takes the ranks for different hosts and so allows one GPU."""
    fixed = {**ON_SOCKETS, "NCCL_SOCKET_IFNAME": "lo"}
    return lambda rank: {"NCCL_HOSTID": f"host{rank}", **fixed, **settings}


def net_plugin(lane: str, **settings: str) -> Env:
    """The same, with hetlink as its only network."""
    search = os.pathsep.join(filter(None, [str(LIB), os.environ.get("LD_LIBRARY_PATH")]))
    chosen = {"NCCL_NET_PLUGIN": "hetlink", "NCCL_NET": "hetlink", "LD_LIBRARY_PATH": search}
    return nccl_socket(**{**chosen, "HETLINK_LANES": lane, **settings})


def hetlink(lane: str | None = None, **settings: str) -> Env:
    """The preload, with every rank its own island."""
    if lane:
        lanes = "ipc,shm" if lane == "ipc" else lane
        settings = {"HETLINK_LANES": lanes, "HETLINK_IFNAME": "lo", **settings}
    preload = str(LIB / "libhetlink-preload.so")
    return lambda rank: {"LD_PRELOAD": preload, "HETLINK_ISLAND": f"island{rank}", **settings}


def islands(letters: str, lane: str, **settings: str) -> Env:
    """The preload, with real NCCL among the ranks that have the same letter."""
    across = hetlink(lane, **ONLY_SOCKETS, **settings)
    return lambda r: {**across(r), "NCCL_HOSTID": f"host{r}", "HETLINK_ISLAND": letters[r]}


def backend(letters: str, lane: str, **settings: str) -> Env:
    """The same islands under the PyTorch backend, in place of the preload."""
    own = {"LD_PRELOAD": "", "PYTHONPATH": str(LIB / "python"), "HETLINK_TORCH_REPLACES": "nccl"}
    return islands(letters, lane, **own, **settings)


def routed(route: str, lane: str) -> Env:
    """The environment that `hetlink run` gives a route, with each rank its own host and island."""
    argv = [str(LIB.parent / "bin" / "hetlink"), "run", "--route", route, "--", "env", "-0"]
    listed = subprocess.check_output(argv, env=inherited(), text=True).split("\0")[:-1]
    settings = dict(variable.split("=", 1) for variable in listed)
    settings |= {"HETLINK_LANES": lane, "NCCL_SOCKET_IFNAME": "lo", "HETLINK_ANNOUNCE": "off"}
    return lambda rank: {**settings, "NCCL_HOSTID": f"host{rank}", "HETLINK_ISLAND": str(rank)}


def metrics() -> dict[str, int]:
    """Returns hetlink's metrics for this process, or none if it was never loaded."""
    try:
        library = ctypes.CDLL("libhetlink.so", mode=os.RTLD_NOLOAD)
    except OSError:
        return {}
    text = ctypes.create_string_buffer(1 << 16)
    library.hetlink_metrics(text, ctypes.c_size_t(len(text)))
    samples = (line.split() for line in text.value.decode().splitlines() if line[0] != "#")
    return {name: int(float(value)) for name, value in samples}


def sent(result: Result, lane: str) -> int:
    return int(result["metrics"].get(f'hetlink_sent_bytes_total{{lane="{lane}"}}', 0))


def assert_carried(results: list[Result], lane: str, at_least: int) -> None:
    """Checks that every rank's data took this lane and no other, without a warning."""
    others = {"ipc": ["tcp"], "shm": ["ipc", "tcp"], "tcp": ["ipc", "shm"]}[lane]
    for result in results:
        if sent(result, lane) < at_least or any(sent(result, other) for other in others):
            raise AssertionError(f"not {at_least} bytes on {lane} alone: {result['metrics']}")
        if "hetlink" in result["log"]:
            raise AssertionError(result["log"])


def free_port() -> int:
    """Below those that the kernel deals out, so that no connection takes it before its job does."""
    while True:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", PORTS.pop()))
            return int(probe.getsockname()[1])


def here(rank: int) -> list[str]:
    return []


def run(
    command: list[str], size: int, env: Env, timeout: float = 180, prefix: Prefix = here
) -> list[Result]:
    """Runs a script on every rank. Each must exit cleanly, its last output a line of JSON."""
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(size)}
    with tempfile.TemporaryDirectory() as folder:
        logs = [Path(folder, str(rank)) for rank in range(size)]
        ranks = []
        for rank, log in enumerate(logs):
            place = {"RANK": str(rank), "LOCAL_RANK": str(rank), "OMP_NUM_THREADS": "1"}
            with log.open("w") as out, log.with_suffix(".err").open("w") as err:
                argv = [*prefix(rank), sys.executable, str(HERE / "observe.py"), *command]
                environment = {**inherited(), **job, **place, **env(rank)}
                ranks.append(subprocess.Popen(argv, env=environment, stdout=out, stderr=err))
        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline and any(p.poll() is None for p in ranks):
            if any(p.poll() for p in ranks):  # the others get a moment to say what they saw
                deadline = min(deadline, time.monotonic() + 10)
            time.sleep(0.1)
        for process in ranks:
            process.kill()
        codes = [process.wait() for process in ranks]
        errors = [log.with_suffix(".err").read_text() for log in logs]
        if any(codes):
            tails = "\n".join(
                f"rank {rank}: {text[:1500] + text[1500:][-2500:]}"
                for rank, text in enumerate(errors)
            )
            raise RuntimeError(f"{command} ended with {codes}\n{tails}")
        return [result_of(log) for log in logs]


def result_of(log: Path) -> Result:
    *_, result, observed = (x for x in log.read_text().splitlines() if x.startswith("{"))
    errors = log.with_suffix(".err").read_text()
    return {**json.loads(result), "metrics": json.loads(observed), "log": errors}


def run_mpi(command: list[str], size: int, env: Env, btl: str = "vader") -> list[Result]:
    """The same as one job of Open MPI's, with its own preload in place of any that env has."""
    options = f"--allow-run-as-root --oversubscribe --bind-to none --mca btl self,{btl}"
    argv = ["mpirun", *f"{options} --mca pml ob1 --mca btl_tcp_if_include lo".split()]
    with tempfile.TemporaryDirectory() as folder:
        logs = [Path(folder, str(rank)) for rank in range(size)]
        for rank, log in enumerate(logs):
            settings = env(rank)
            if "LD_PRELOAD" in settings:
                settings["LD_PRELOAD"] = str(LIB / "libhetlink-mpi.so")
            argv += ["-n", "1", "sh", "-c", f'exec "$@" >{log} 2>{log}.err', "sh", "env"]
            argv += [f"{name}={value}" for name, value in settings.items()]
            argv += [sys.executable, str(HERE / "observe.py"), *command, ":"]
        if subprocess.run(["timeout", "180", *argv[:-1]], env=inherited(), check=False).returncode:
            raise RuntimeError([x.read_text()[-2500:] for x in Path(folder).glob("*.err")])
        return [result_of(log) for log in logs]


def run_all(
    jobs: dict[Any, tuple[list[str], int, Env]], at_once: int = 4
) -> Iterator[tuple[Any, Callable[[], list[Result]]]]:
    """Yields each job's name and a function that returns its results."""
    # Under MPS a waiting kernel holds its multiprocessors, and several jobs' can fill a GPU.
    with ThreadPoolExecutor(1 if "CUDA_MPS_PIPE_DIRECTORY" in os.environ else at_once) as pool:
        futures = {name: pool.submit(run, *job) for name, job in jobs.items()}
    return ((name, future.result) for name, future in futures.items())


@contextlib.contextmanager
def mps() -> Iterator[None]:
    """Lets processes share the GPU at once. Without it they take turns of milliseconds."""
    with tempfile.TemporaryDirectory() as folder:
        names = ("CUDA_MPS_PIPE_DIRECTORY", "CUDA_MPS_LOG_DIRECTORY")
        os.environ.update(dict.fromkeys(names, folder))
        try:
            subprocess.run(["nvidia-cuda-mps-control", "-d"], check=True)
            yield
        finally:
            subprocess.run(["nvidia-cuda-mps-control"], input=b"quit\n", check=False, timeout=60)
            for name in names:
                del os.environ[name]
