"""What is usual for one number, by the run's own history."""

from dataclasses import dataclass, field
from typing import NamedTuple

WINDOW = 64
_FEWEST, _TRUSTED = 5, 20
_FASTEST_FADE, _SLOWEST_FADE = 30, 5000
_SIGMAS_BETWEEN_DECILES = 2.56
_STEEP_FALL, _CLEAR_FALL_SIGMAS = 2, 3


class Usual(NamedTuple):
    """A summary of the recent values."""

    level: float
    """Their median."""
    noise: float
    """Their standard deviation, estimated from the deciles so that a few outliers do not count."""
    caution: float
    """The factor by which to widen a limit while there are few values. It falls to 1."""


@dataclass
class Series:
    """The last values of a number, and how far it has gone in healthy steps."""

    recent: list[float] = field(default_factory=list)
    count: int = 0
    peak: float = 0.0
    """The largest value given to `accept`. It fades faster in a young run, whose first steps soon say little."""

    def usual(self) -> Usual | None:
        """None until there are enough values to judge by."""
        if (size := len(self.recent)) < _FEWEST:
            return None
        ordered = sorted(self.recent)
        return Usual(ordered[size // 2], _noise(ordered), max(1.0, _TRUSTED / size))

    def add(self, value: float) -> None:
        self.recent.append(value)
        del self.recent[:-WINDOW]
        self.count += 1
        self.peak *= 1 - 1 / min(self.count + _FASTEST_FADE, _SLOWEST_FADE)

    def forget_first_fall(self) -> None:
        """Drop the older half of the values once a young run is far below them, lest its fall pass for noise."""
        half = len(self.recent) // 2
        if half < _TRUSTED or self.count > 2 * WINDOW:
            return
        older, newer = sorted(self.recent[:half]), sorted(self.recent[half:])
        is_clear = older[half // 2] - newer[half // 2] > _CLEAR_FALL_SIGMAS * _noise(newer)
        if is_clear or older[half // 2] > _STEEP_FALL * newer[-1 - half // 10] > 0:
            del self.recent[:half]

    def accept(self, extreme: float) -> None:
        """Count an extreme as part of healthy training."""
        self.peak = max(self.peak, extreme)


def _noise(ordered: list[float]) -> float:
    tenth = len(ordered) // 10
    return (ordered[-1 - tenth] - ordered[tenth]) / _SIGMAS_BETWEEN_DECILES
