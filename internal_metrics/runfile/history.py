"""Put together the history of every step from parts that overlap."""

import bisect
import math
import operator
from collections.abc import Container, Iterator, Sequence

from ..record import NO_VALUE, Columns
from ..steps import Step


def columns_of(steps: Sequence[Step]) -> Columns:
    """The history of some steps."""
    rows = [step.history | step.logged for step in steps]
    names = dict.fromkeys(name for row in rows for name in row)
    return {"step": [step.number for step in steps]} | {
        name: [row.get(name, NO_VALUE) for row in rows] for name in names
    }


class History:
    """Columns merged by step. A later value replaces an earlier one, but NaN replaces no number."""

    def __init__(self) -> None:
        self._steps: list[int] = []
        self._columns: Columns = {}
        """A column may be shorter than `_steps`. The rest of it is `NO_VALUE`."""

    def add(self, part: Columns) -> None:
        """Merge in some steps."""
        steps = list(map(int, part["step"]))
        values = {name: column for name, column in part.items() if name != "step"}
        ordered = self._steps[-1:] + steps
        if all(map(operator.lt, ordered, ordered[1:])):
            for name, column in values.items():
                self._padded(name).extend(column)
            self._steps += steps
            return
        for source, step in enumerate(steps):
            row = self._row(step)
            for name, column in values.items():
                target = self._padded(name)
                if target[row] is NO_VALUE or not math.isnan(column[source]):
                    target[row] = column[source]

    def take_until(self, last: int) -> Columns:
        """Remove the steps up to and including `last`, and give them."""
        taken = self.columns(last=last)
        for column in (self._steps, *self._columns.values()):
            del column[: len(taken["step"])]
        return taken

    def columns(self, after: float = -math.inf, last: float = math.inf) -> Columns:
        """The steps beyond `after`, up to and including `last`."""
        rows = slice(bisect.bisect_right(self._steps, after), bisect.bisect_right(self._steps, last))
        if not (steps := self._steps[rows]):
            return {"step": []}
        return {"step": steps, **{name: self._padded(name)[rows] for name in self._columns}}

    def _padded(self, name: str) -> list[float]:
        column = self._columns.setdefault(name, [])
        if missing := len(self._steps) - len(column):
            column += [NO_VALUE] * missing
        return column

    def _row(self, step: int) -> int:
        row = bisect.bisect_left(self._steps, step)
        if self._steps[row : row + 1] != [step]:
            self._steps.insert(row, step)
            for column in self._columns.values():
                if row < len(column):
                    column.insert(row, NO_VALUE)
        return row


class TrackerHistory:
    """Picks out of the history what a tracker does not have yet.

    Args:
        resumed_from: The tracker has all steps up to this one.
    """

    def __init__(self, resumed_from: int = 0) -> None:
        self._resumed_from = resumed_from
        self._last_sent: dict[str, int] = {}

    def new_points(self, part: Columns, prefix: str, skip: Container[str]) -> Iterator[tuple[int, dict[str, float]]]:
        """Each step with its tags and values. NaN is left out, and so are the names in `skip`."""
        tags = {name: f"{prefix}step/{name}" for name in part if name != "step" and name not in skip}
        for row, step in enumerate(map(int, part.get("step", ()))):
            values = {}
            for name, tag in tags.items():
                if step > self._last_sent.get(name, self._resumed_from) and not math.isnan(part[name][row]):
                    values[tag], self._last_sent[name] = part[name][row], step
            if values:
                yield step, values
