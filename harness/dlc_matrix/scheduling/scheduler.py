"""Runs the builds, tasks and pushes of one run on worker threads."""

import concurrent.futures
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from dlc_matrix.scheduling.tasks import Deadline, Task
from dlc_matrix.util.concurrency import Cancellation

# How long a cancelled run waits for its containers to stop. GitHub Actions kills the process after 7.5 seconds.
CANCEL_SECONDS = 4
_TICK_SECONDS = 0.1


class Scheduler:
    """Each kind of work has its own queue, so one cell is tested while others are still being built.

    Work starts in the order in which it was submitted, and may submit more work.
    """

    def __init__(self, cancellation: Cancellation, *, jobs: int, builders: int) -> None:
        # When the run stops waiting for unfinished work.
        self.deadline = Deadline()
        self._cancellation = cancellation
        self._builds = ThreadPoolExecutor(builders, "dlc-matrix-build")
        self._tasks = ThreadPoolExecutor(jobs, "dlc-matrix-task")
        self._pushes = ThreadPoolExecutor(1, "dlc-matrix-push")
        self._lock = threading.Lock()
        self._futures: list[Future[None]] = []

    def submit_build(self, build: Callable[[], None]) -> None:
        self._submit(self._builds, build)

    def submit_task(self, task: Task, execute: Callable[[Task, Deadline], None]) -> None:
        self._submit(self._tasks, lambda: execute(task, self.deadline))

    def submit_push(self, push: Callable[[], None]) -> None:
        self._submit(self._pushes, push)

    def wait(self, on_tick: Callable[[], None]) -> None:
        """Wait for all work, and call `on_tick` regularly meanwhile.

        An exception from a piece of work is raised here, after the other work has finished. The threads are joined,
        unless one is still stuck at the deadline.
        """
        try:
            self._wait(on_tick)
        except BaseException:
            self._cancellation.request()  # or the cells would keep running with nothing to report them
            self._wait(on_tick)
            raise
        finally:
            finished = not self._list_unfinished()
            for pool in (self._builds, self._tasks, self._pushes):
                pool.shutdown(wait=finished, cancel_futures=True)
        for future in self._futures:
            if future.done() and not future.cancelled():
                future.result()

    def _wait(self, on_tick: Callable[[], None]) -> None:
        while (unfinished := self._list_unfinished()) and not self.deadline.expired:
            if self._cancellation.requested:
                self.deadline.shorten(CANCEL_SECONDS)
            else:
                on_tick()
            concurrent.futures.wait(unfinished, _TICK_SECONDS)

    def _submit(self, pool: ThreadPoolExecutor, work: Callable[[], None]) -> None:
        with self._lock:
            self._futures.append(pool.submit(work))

    def _list_unfinished(self) -> list[Future[None]]:
        # Under the lock, so that a build cannot submit its task and finish between two of these checks.
        with self._lock:
            return [future for future in self._futures if not future.done()]
