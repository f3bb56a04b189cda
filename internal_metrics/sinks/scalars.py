"""Log to anything that takes `log(scalars, step)`: a trainer's own logger, say."""

import functools
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ..guard import Guard, described
from ..notices import Notices
from ..record import Columns, StepRecord
from ..runfile.history import TrackerHistory
from .base import BuiltinSink
from .worker import may_pass

MAX_ROWS = 50_000


class ScalarSink(BuiltinSink):
    """Hands a function the scalar tags and the history, in one call for each step.

    The steps lie behind the trainer's own, and each tag's steps rise. Tags may be NaN or infinite.

    Args:
        log: Called as `log(scalars, step)`.
        name: The destination, for the start line and for warnings.
        on_training_thread: For a function that is not thread-safe. The values then wait for `deliver()`.
    """

    can_repeat_write = True

    def __init__(
        self, log: Callable[[dict[str, float], int], object], name: str, *, on_training_thread: bool = False
    ) -> None:
        self.name, self.on_training_thread = name, on_training_thread
        self._log = log
        self._rows: deque[tuple[int, dict[str, float]]] = deque(maxlen=MAX_ROWS)
        self._history, self._last_record = TrackerHistory(), -1
        self._disabled, self._say = False, Notices()

    def describe(self) -> str:
        return self.name

    def resume(self, step: int, state: Mapping[str, Any] | None) -> None:
        self._history, self._last_record = TrackerHistory(step), -1

    def write(self, record: StepRecord) -> None:
        rows = self._new_history(record.get("history", {}), record["scalars"])
        if record["scalars"] and record["step"] != self._last_record:
            self._last_record = record["step"]
            rows[record["step"]] = rows.get(record["step"], {}) | record["scalars"]
        self._add(rows)

    def write_history(self, columns: Columns) -> None:
        self._add(self._new_history(columns, ()))

    def close(self) -> None:
        self._history, self._last_record = TrackerHistory(), -1

    def deliver(self, *, strict: bool = False) -> None:
        """Log what waits for the training thread. Call it after each step, and once the monitor is closed.

        Args:
            strict: Whether to raise what `log` raises, in place of one warning.
        """
        while self.on_training_thread and self._rows and not self._disabled:
            step, scalars = self._rows.popleft()  # never sent twice: the logger may have kept it before it failed
            with Guard(functools.partial(self._fail, strict)):
                self._log(scalars, step)
                continue
            return

    def _new_history(self, columns: Columns, tags: Iterable[str]) -> dict[int, dict[str, float]]:
        prefix = self._catalog.infer_prefix(tags).prefix or ""
        return dict(self._history.new_points(columns, prefix, self._catalog.trainer_names))

    def _add(self, rows: dict[int, dict[str, float]]) -> None:
        if not self._disabled:
            self._rows.extend(rows.items())
        if not self.on_training_thread:
            self._send()

    def _send(self) -> None:
        while self._rows:
            step, scalars = self._rows[0]
            self._log(scalars, step)
            self._rows.popleft()

    def _fail(self, strict: bool, error: Exception) -> None:
        if strict:
            raise error
        self._disabled = not may_pass(error)
        outcome = "is disabled" if self._disabled else "will be tried again"
        self._say(
            f"{self.name} failed ({described(error)}) and {outcome}. Training and the other sinks go on; strict=True "
            "raises instead",
            outcome,
        )
