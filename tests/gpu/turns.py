"""Jobs that start together and then take turns at scripts, since starting takes the longest."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from types import TracebackType

import launch
from torch.distributed import TCPStore

WARM_UP = "timed_collectives.py '8 B'"


class Job:
    def __init__(self, jobs: "Jobs", size: int, env: launch.Env, prefix: launch.Prefix):
        self.store, self.ranks, self.turn = jobs.store, range(size), 0
        self.name = str(len(jobs.all))
        command = ["timed_in_turn.py", str(self.store.port), self.name]
        self.results = jobs.pool.submit(launch.run, command, size, env, 1800, prefix)

    def tell(self, command: str) -> list[str]:
        """Returns the keys of the ranks' answers. An empty command ends the job."""
        key, self.turn = f"{self.name} {self.turn}", self.turn + 1
        self.store.set(key, command)
        return [f"{key} {rank}" for rank in self.ranks]

    def play(self, command: str) -> list[launch.Result]:
        answers = self.tell(command)
        while not self.store.check(answers):
            if self.results.done():
                raise SystemExit(self.results.exception())
            time.sleep(0.02)
        return [json.loads(self.store.get(key)) for key in answers]


class Jobs:
    """Ends them all on leaving. Each one's results are then there."""

    def __init__(self) -> None:
        self.store = TCPStore("127.0.0.1", 0, is_master=True)
        self.pool = ThreadPoolExecutor(64)
        self.all: list[Job] = []

    def start(self, size: int, env: launch.Env, prefix: launch.Prefix = launch.here) -> Job:
        self.all.append(Job(self, size, env, prefix))
        return self.all[-1]

    def warm_up(self) -> None:
        for job in self.all:
            job.play(WARM_UP)

    def __enter__(self) -> "Jobs":
        return self

    def __exit__(self, *_: type[BaseException] | BaseException | TracebackType | None) -> None:
        for job in self.all:
            job.tell("")
        self.pool.shutdown()
