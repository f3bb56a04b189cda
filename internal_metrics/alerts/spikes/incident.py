"""A stretch of unusual steps, and the verdicts that come of it."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from .blocks import Move
from .limits import Limits
from .rows import BadRow

Signal = Literal["gradient", "loss", "row", "trend"]


class Spike(NamedTuple):
    """A verdict: `value` passed `limit` at `step`, where `level` was usual."""

    signal: Signal
    step: int
    value: float
    level: float
    limit: float
    since: int
    steps: int = 1
    """How many steps it was above the limit."""
    move: Move | None = None
    row: BadRow | None = None
    """The row at fault, in the batch of `step`."""
    rows_known: bool = False
    """Whether the rows are known to be alike, so that the whole batch was affected."""
    is_alert: bool = False


@dataclass
class Incident:
    """It begins with a raised step, ends after some calm ones, and gives at most one alert."""

    since: int
    limits: dict[str, Limits]
    """By signal, from before the incident, so that a gradual spike cannot lift its own limit."""
    age: int = 0
    calm: int = 0
    move: Move | None = None
    runs: dict[str, Spike] = field(default_factory=dict)
    """By signal: the first of the high steps in a row that lead up to now."""
    highest: dict[Signal, float] = field(default_factory=dict)
    notes: list[Spike] = field(default_factory=list)
    """What to say if it ends without an alert: each high step with a bad row, and its worst step."""
    has_alerted: bool = False
    broke: bool = False
    """Whether it had a NaN or Inf."""

    def alert(self, spike: Spike) -> list[Spike]:
        """The incident's one alert, after a note for each bad row that led up to it and may be its cause."""
        self.has_alerted = True
        earlier = [note for note in self.notes if note.row and note.step < spike.step]
        return [*earlier, spike._replace(move=self.move, rows_known=spike.rows_known and not earlier, is_alert=True)]

    def left_loss_alone(self) -> bool:
        """Whether the loss is known to have stayed within its limit."""
        return "loss" in self.limits and "loss" in self.highest and self.highest["loss"] <= self.limits["loss"].high

    def remember(self, spike: Spike) -> None:
        """Keep a high step for the notes."""
        notes = [*self.notes, spike._replace(since=spike.step) if spike.row else spike]  # bad data has no earlier cause
        worst = max(notes, key=excess)
        self.notes = [note for note in notes if note.row or note is worst]


def excess(spike: Spike) -> float:
    """How far a value rose, in units of the rise that its limit allows."""
    return (spike.value - spike.level) / (spike.limit - spike.level) if spike.limit > spike.level else 1.0
