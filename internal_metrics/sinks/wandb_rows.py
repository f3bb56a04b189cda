"""Share a W&B run's row counter with the user's own `log` calls.

W&B numbers a run's rows, and drops a `log(step=n)` for a row that is already closed. Each row of ours takes a number.
"""

import atexit
import contextlib
import inspect
import os
import threading
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

from ..compat.patches import Patch
from ..compat.patching import Patches
from ..guard import Guard, described
from ..notices import Notices

MAX_ROWS = 50_000
OWN_AXIS = "internal_metrics/step"

Send = Callable[..., None]
"""`send(step, values, axis, **options)` makes one `run.log` call."""


class SharedRows:
    """Watches the user's calls, and logs our rows where they cost none of theirs.

    While the user passes no `step=`, our rows are logged at once, but for the newest: the counter then stays behind the
    training step. Once they pass it, ours go into the rows that they skip and into their own, from within their calls.
    What is left over waits until the run finishes.
    """

    def __init__(self, run: Any, axis: str, send: Send) -> None:
        self._axis, self._send = axis, send
        self._rows: deque[tuple[int, dict[str, Any]]] = deque(maxlen=MAX_ROWS)
        self._lock = threading.RLock()
        self._counter = self._users_counter = int(run.step)
        """The open row's number, and what it would be without our rows."""
        self._has_ours = self._has_users = False
        """What the open row holds."""
        self._user_passes_step = self._sending = self._over = False
        self._say, self._process = Notices(), os.getpid()
        self._patches = Patches(self._say)
        self._patches.intercept(Patch.WANDB, self._users_log, run, "log")
        # `_finish` ends a run both for `finish()` and at the end of `with`.
        self._patches.intercept(Patch.WANDB, self._finish, run, "_finish" if hasattr(run, "_finish") else "finish")
        atexit.register(self._release)  # runs before W&B's own, which ends a run that nobody finished

    @staticmethod
    def can_watch(run: Any) -> bool:
        """Whether this is a real run. A disabled one has plain functions for methods."""
        return inspect.ismethod(run.log) and inspect.ismethod(getattr(run, "finish", None)) and hasattr(run, "step")

    def add(self, step: int, values: dict[str, Any]) -> None:
        """Log a row, now or when there is room."""
        with self._lock:
            if self._over:
                self._send(step, values, self._axis)
                return
            self._rows.append((step, values))
            if not self._user_passes_step and not self._has_users:
                self._commit(leaving=1)

    def close(self) -> None:
        """No more rows will come."""
        with self._lock:
            if not self._rows or not (self._user_passes_step or self._has_users):
                self._release()

    def _users_log(
        self,
        log: Callable[..., Any],
        /,
        data: Any,
        step: int | None = None,
        commit: bool | None = None,
        **options: Any,
    ) -> Any:
        if os.getpid() != self._process:  # a forked child has copies of its parent's rows
            return log(data, step, commit, **options)
        with self._lock:
            if self._sending or not isinstance(data, Mapping):
                return log(data, step, commit, **options)
            row = step
            with Guard(self._lose_rows):
                if step is not None:
                    row = self._make_room(data, step)
                elif not self._user_passes_step and not self._has_users:
                    self._commit()
            result = log(data if row == step else {"step": step, **data}, row, commit, **options)
            if step is None or step >= self._users_counter:
                self._users_counter, self._has_users = self._users_counter if step is None else step, True
                if commit or (commit is None and step is None):
                    self._users_counter += 1
                    self._move_to(self._counter + 1)
            return result

    def _make_room(self, data: Mapping[str, Any], step: int) -> int:
        """Fill the rows up to the user's `step`. Gives the row for their data."""
        self._user_passes_step = True
        if self._axis in data:  # in a row that we share, it would replace our step
            self._axis = OWN_AXIS
        if step < self._users_counter:  # W&B would drop it anyway
            return step
        row = max(step, self._counter + (self._has_users and step > self._users_counter))
        while self._rows and (free := self._counter + self._has_ours) <= row:
            if self._has_users and free == self._counter < row:
                free += 1
            self._log_next(step=free, commit=False)
            self._move_to(free)
            self._has_ours = True
        self._move_to(row)
        if row != step:
            self._say(
                f"WandbSink had used W&B's step {step} before your log(step={step}). Your rows are "
                "kept at a later one, with your number under 'step'. To prevent this, call "
                "wandb.log({}, step=0) once the monitor is built.",
                "step taken",
            )
        return row

    def _move_to(self, row: int) -> None:
        if row > self._counter:
            self._counter, self._has_ours, self._has_users = row, False, False

    def _commit(self, leaving: int = 0) -> None:
        while len(self._rows) > leaving:
            row = self._counter + (self._has_ours or self._has_users)
            self._log_next(**({"step": row, "commit": True} if row > self._counter else {}))
            self._move_to(row + 1)

    def _log_next(self, **options: Any) -> None:
        self._sending = True
        try:
            self._send(*self._rows.popleft(), self._axis, **options)
        finally:
            self._sending = False

    def _finish(self, finish: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._release()
        return finish(*args, **kwargs)

    def _release(self) -> None:
        if os.getpid() != self._process:
            return
        with self._lock, contextlib.closing(self._patches), Guard(self._lose_rows):
            self._over = True
            atexit.unregister(self._release)
            self._commit()

    def _lose_rows(self, error: Exception) -> None:
        """Our code runs inside the user's calls."""
        self._rows.clear()
        self._say(f"WandbSink lost some rows ({described(error)})")
