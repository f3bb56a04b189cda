"""A thread that keeps this rank's status up to date, with no collective, also while the training is stuck."""

import contextlib
import math
import queue
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

from torch import nn

from ..compat.process_groups import default_timeout, flight_recorder_file
from ..guard import Guard, Scope
from ..memory import host_memory, host_room
from ..runfile.status import HEARTBEAT_SECONDS, Process, Status
from ..signals.exchange import Exchange
from ..state import StepState
from .crash import Crashes
from .stacks import all_stacks, is_idle_notebook, phase_of, place_of, signature, stack_of
from .stalls import Stall
from .status_file import StatusFile

_LOOK_SECONDS = 0.1
_SHARE_OF_TIME = 0.1  # that writing the step's number may take, on a slow file system
_CLOSING_SECONDS = 5.0


class Watchdog:
    """Rank 0 writes as steps end. Any other rank writes once at the start, and then only if something is amiss.

    `before_first_write` is called on the watchdog's thread.
    """

    def __init__(
        self,
        model: nn.Module,
        state: StepState,
        exchange: Exchange,
        crashes: Crashes,
        folder: Path,
        before_first_write: Callable[[], None],
        fail: Scope,
    ) -> None:
        self._model, self._state, self._exchange, self._crashes = model, state, exchange, crashes
        self._folder, self._before_first_write, self._fail = folder, before_first_write, fail
        self.process = Process.current()
        self._timeout = default_timeout().total_seconds() if exchange.world > 1 else math.inf
        self._stall = Stall(time.monotonic(), state.done, self._timeout)
        self._file: StatusFile | None = None
        self._thread: threading.Thread | None = None
        self._orders: queue.SimpleQueue[Status | bool] = queue.SimpleQueue()  # the last status; or whether to go on
        self._written: tuple[object, ...] | None = None
        self._written_at = self._write_seconds = 0.0
        self._latest = Status()
        self._last: Status | None = None

    def start(self) -> None:
        """Steps are about to come."""
        if self._thread is None:
            self._stall, self._first_step = Stall(time.monotonic(), self._state.done, self._timeout), self._state.done
            thread = threading.Thread(target=self._watch, name="internal-metrics watchdog", daemon=True)
            thread.start()
            self._thread = thread

    def wake(self) -> None:
        """Look now: the launcher may be about to kill this process."""
        self._orders.put(True)

    def end(self, status: Status) -> Status:
        """Write the last status. Gives it with what the watchdog knows."""
        latest = self._latest
        if status.state != "finished" and latest.waited is not None and latest.step == status.step:
            waited = self._stall.waited(time.monotonic())
            status = status.model_copy(
                update={"waited": waited, "usual": latest.usual, "is_overdue": latest.is_overdue}
            )
        self._last = status = self._signed(status)
        if status.state != "finished":
            self.start()
        self._join(status)
        return status

    def close(self, *, may_be_ahead: bool = False) -> None:
        """After the run file is closed."""
        self._join(False)
        if self._file is not None and self._last is not None and not (may_be_ahead and self._exchange.rank):
            self._file.clear_up(self._last, self._exchange.world)

    def _join(self, order: Status | bool) -> None:
        self._orders.put(order)
        if self._thread is not None:
            self._thread.join(_CLOSING_SECONDS)

    def _watch(self) -> None:
        order: Status | bool = True
        while order is True:
            with Guard(self._fail):
                self._look()
            with contextlib.suppress(queue.Empty):
                order = self._orders.get(timeout=_LOOK_SECONDS)
        with Guard(self._fail):
            if isinstance(order, Status) and (self._file is not None or order.state != "finished"):
                self._write(order)

    def _look(self) -> None:
        now, state, stall, pending = time.monotonic(), self._state, self._stall, self._crashes.pending
        done = state.done
        stall.note_steps(now, done)
        if state.model_was_called:
            state.model_was_called = False
            stall.note_work(now)
        is_late = is_overdue = False
        if stall.wants_stack(now):
            stack = stack_of(sys._current_frames().get(state.thread))
            phase = phase_of(stack) or (None if state.is_open or self._model.training else "evaluation")
            stall.note_stack(now, signature(stack), phase)
            if is_idle_notebook(stack):
                stall.note_work(now)
            else:
                is_late, is_overdue = stall.is_late(now), stall.is_overdue(now, phase)
        if self._written is None and not (is_late or pending or state.is_open or done != self._first_step):
            return
        if not self._is_due(now, (is_late, is_overdue, pending and id(pending)), done):
            return
        status = Status(step=done) if pending is None else pending.model_copy(update={"state": "running"})
        if is_late:
            status.place, status.stacks = place_of(stack, self._model, in_step=state.is_open), all_stacks(state.thread)
            status.waited, status.usual, status.is_overdue = stall.waited(now), stall.usual, is_overdue
        status.host_memory, status.host_room = host_memory()[0], host_room()
        self._latest = status
        if self._write(self._signed(status)):
            self._written, self._written_at = (is_late, is_overdue, pending and id(pending)), now
            self._write_seconds, self._written_step = time.monotonic() - now, done

    def _is_due(self, now: float, news: tuple[object, ...], done: int) -> bool:
        if news != self._written:
            return True
        since = now - self._written_at
        if news[0]:  # more and more seldom
            return done != self._written_step or since > min(HEARTBEAT_SECONDS, self._stall.waited(now) / 4)
        has_stepped = done != self._written_step and since * _SHARE_OF_TIME > self._write_seconds
        return self._exchange.rank == 0 and (has_stepped or since > HEARTBEAT_SECONDS)

    def _signed(self, status: Status) -> Status:
        rank, dumps = self._exchange.rank, self._exchange.world > 1 and status.place is not None
        update = {"rank": rank, "time": time.time(), "process": self.process}
        return status.model_copy(update=update | {"flight_recorder": flight_recorder_file(rank) if dumps else None})

    def _write(self, status: Status) -> bool:
        if self._file is None:
            if not self._exchange.attempt:  # rank 0 has yet to tell it
                return False
            if status.state == "running":
                self._before_first_write()
            self._file = StatusFile(self._folder, self._exchange.attempt, self._exchange.rank)
        return self._file.write(status)
