"""A stretch of raised values of the loss and the gradient norm, which gives one alert or some notes."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from .anomaly import Anomaly, Series, natural
from .blocks import Move


class Reading:
    """One series in one step. Above `limit` the value is flagged, and above half the way it is raised."""

    __slots__ = ("alone", "is_flagged", "is_raised", "level", "limit", "may_last", "value")

    def __init__(self, value: float, level: float, limit: float) -> None:
        self.value, self.level, self.limit = value, level, limit
        self.is_raised, self.is_flagged = 2 * value > level + limit, value > limit
        self.alone = math.inf
        """Above this, one value is an alert."""
        self.may_last = True
        """Whether several flagged values in a row are one."""


@dataclass
class Jumps:
    """It begins with a raised value, and ends after some calm steps."""

    since: int
    calm: int = 0
    age: int = 0
    move: Move | None = None
    runs: dict[str, Anomaly] = field(default_factory=dict)
    """By series: the first of the flagged steps in a row that lead up to now."""
    notes: list[Anomaly] = field(default_factory=list)
    """What to say if it ends without an alert: each flagged step with a bad row, and its worst step."""
    has_alerted: bool = False
    moved_the_loss: bool = False

    def weigh(
        self, step: int, readings: dict[Series, Reading], in_a_row: int, blame: Callable[[Anomaly], Anomaly]
    ) -> list[Anomaly]:
        """The alert, if this step settles it, after a note for each bad row that led up to it and may be its cause."""
        flagged = []
        for series, reading in readings.items():
            run, value, level, limit, alone = (
                self.runs.pop(series, None),
                reading.value,
                reading.level,
                reading.limit,
                reading.alone,
            )
            if value <= limit:
                continue
            shown, usual, line = natural(series, value, level, alone if value > alone else limit)
            flagged.append(jump := blame(Anomaly(series, "jump", step, shown, usual, line, self.since)))
            run = self.runs[series] = run._replace(steps=run.steps + 1) if run else jump
            if value > alone or (reading.may_last and run.steps >= in_a_row):
                self.has_alerted, jump = True, jump if value > alone else run
                earlier = [note for note in self.notes if note.row and note.step < jump.step]
                return [
                    *earlier,
                    jump._replace(move=self.move, rows_known=jump.rows_known and not earlier, is_alert=True),
                ]
        if flagged:
            jump = max(flagged, key=lambda one: (one.row is not None, one.excess))
            notes = [*self.notes, jump._replace(since=jump.step) if jump.row else jump]  # bad data has no earlier cause
            worst = max(notes, key=lambda note: note.excess)
            self.notes = [note for note in notes if note.row or note is worst]
        return []

    def last_words(self) -> list[Anomaly]:
        """Its notes, as it ends."""
        return [] if self.has_alerted else [note if note.row else note._replace(move=self.move) for note in self.notes]
