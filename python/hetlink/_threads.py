"""The threads that a group needs in Python, which start at their first use."""

import contextlib
import queue
import threading
from collections.abc import Callable

Job = Callable[[], None]
GLANCE = 0.001  # seconds


class _Serving(threading.local):
    jobs: "queue.SimpleQueue[Job | None] | None" = None


_serving = _Serving()


def serve_until(done: Callable[[], bool]) -> None:
    """Is for a job that waits, since what it waits for may be a later one."""
    while (jobs := _serving.jobs) and not done():
        with contextlib.suppress(queue.Empty):
            if not (job := jobs.get(timeout=GLANCE)):
                jobs.put(None)
                return
            job()


class Threads:
    def __init__(self) -> None:
        self._running: dict[Job, threading.Thread] = {}
        self._starting = threading.RLock()
        self._jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()

    def run(self, target: Job) -> threading.Thread:
        """Starts a thread for the target, unless it has one."""

        def whole() -> None:
            try:
                target()
            finally:
                del self._running[target]

        with self._starting:
            if not (thread := self._running.get(target)):
                thread = threading.Thread(target=whole, name="hetlink", daemon=True)
                self._running[target] = thread
                thread.start()
        return thread

    def later(self, job: Job) -> None:
        """Runs it after all earlier ones."""
        self._jobs.put(job)
        self.run(self._serve)

    def _serve(self) -> None:
        _serving.jobs = self._jobs
        while job := self._jobs.get():
            job()
            del job  # and with it the tensors

    def stop(self, limit: float | None) -> bool:
        """Reports whether all have ended. One that is inside PyTorch at exit would crash."""
        self._jobs.put(None)
        with self._starting:
            threads = set(self._running.copy().values())
        for thread in threads - {threading.current_thread()}:
            thread.join(limit)
        return not self._running
