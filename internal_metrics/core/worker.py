"""Our own thread, and how long the training thread is willing to wait for it."""

import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from ..signals.exchange import Exchange

_LOOK_SECONDS = 0.02


@dataclass
class Job:
    """A task, and what has become of it."""

    task: Callable[[], object] | None
    patience: float
    """For how many seconds the training thread waits for other ranks on its account."""
    is_sample: bool
    submitted: float = field(default_factory=time.monotonic)
    error: BaseException | None = None
    # Ctrl-C can cut `Event.wait` short with its lock held. A bare lock and a `SimpleQueue` are written in C.
    finished: threading.Lock = field(default_factory=threading.Lock)


class Worker:
    """Runs tasks in order. All its methods belong to the training thread."""

    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange
        self._jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._pending: deque[Job] = deque()
        self.errors: deque[BaseException] = deque()
        """Of the tasks that `wait` has seen end."""
        self._thread = threading.Thread(target=_work, args=(self._jobs,), name="internal-metrics records", daemon=True)
        self._thread.start()

    def submit(self, task: Callable[[], object], patience: float = 0.0, *, is_sample: bool = False) -> None:
        """Queue a task."""
        job = Job(task, patience, is_sample)
        job.finished.acquire()
        self._jobs.put(job)
        self._pending.append(job)

    def wait(self, leaving: int = 0, at_least: float = 0.0) -> bool:
        """Wait until no more than `leaving` tasks are pending. False if other ranks have outlasted their patience.

        Nobody waits for other ranks on account of those tasks again, unless they give a patience `at_least`.
        """
        began, pending = time.monotonic(), self._pending
        while pending and (len(pending) > leaving or pending[0].task is None):
            if pending[0].task is None:
                self.errors.extend(filter(None, [pending.popleft().error]))
                continue
            pending[0].finished.acquire(timeout=_LOOK_SECONDS)
            since, patience = self._exchange.waiting_since, max([at_least, *(job.patience for job in list(pending))])
            if since is not None and self._exchange.failure:
                self._exchange.hang_up()  # again, in case Ctrl-C cut that short
            elif since is not None and time.monotonic() - max(began, since) > patience:
                for job in pending:
                    job.patience = 0.0
                return False
        return True

    def samples(self) -> list[Job]:
        """The sampled steps whose records are still to come."""
        return [job for job in self._pending if job.is_sample and job.task is not None]

    def close(self) -> None:
        """End the thread after what is queued. Hang up first, or that may wait for other ranks."""
        self._jobs.put(None)
        self._thread.join()
        self.wait()


def _work(jobs: "queue.SimpleQueue[Job | None]") -> None:
    while (job := jobs.get()) is not None:
        try:
            job.task()  # type: ignore[misc]
        except BaseException as error:
            job.error = error
        job.task = None
        job.finished.release()
