"""What the detectors find."""

import math
from typing import Literal, NamedTuple

from .blocks import Move
from .rows import BadRow

Series = Literal["loss", "gradient", "output", "row"]


class Anomaly(NamedTuple):
    """`value` passed `limit` at `step`, where `level` was usual."""

    series: Series
    form: Literal["jump", "drift", "collapse"]
    step: int
    value: float
    level: float
    limit: float
    since: int
    steps: int = 1
    """For how many values it was beyond the limit."""
    move: Move | None = None
    row: BadRow | None = None
    """The row at fault, in the batch of `step`."""
    rows_known: bool = False
    """Whether the rows are known to be alike, so that the whole batch was affected."""
    is_alert: bool = False

    @property
    def excess(self) -> float:
        """How far the value rose, in units of the rise that its limit allows."""
        return (self.value - self.level) / (self.limit - self.level) if self.limit > self.level else 1.0


def natural(series: Series, *numbers: float) -> list[float]:
    """In the series' own units. All but the loss are judged by their logarithms."""
    return [number if series == "loss" else float(f"{math.exp(min(number, 700)):.12g}") for number in numbers]
