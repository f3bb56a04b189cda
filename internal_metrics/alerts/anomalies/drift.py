"""One series, and whether it has left its level for good: upwards, or down to nothing."""

import math
from dataclasses import dataclass, field

from .anomaly import Anomaly, Series, natural
from .detector import Detector, Stretch

_SLOW = 4  # a quarter of the rise counts if it lasts 4² times as long. A rise began where it was at 1/4²
_ONSET_STEPS = 20
_SETTLED_STEPS = 200
_COLLAPSE = 100


@dataclass(slots=True)
class Lines:
    """What counts as a drift of a series."""

    rise: float
    steps: int
    """For how long it must last."""
    fall_steps: int
    """The same for a collapse. 0 if none is looked for."""
    growth: float = 0.0
    """The rise in this step that is ordinary."""
    stride: float = 1.0
    """The steps since the value before."""


@dataclass
class Course:
    """A detector, and for how long its series has been beyond each line."""

    detector: Detector = field(default_factory=Detector)
    lifted: Stretch = field(default_factory=Stretch)
    raised: Stretch = field(default_factory=Stretch)
    drifted: Stretch = field(default_factory=Stretch)
    fallen: Stretch = field(default_factory=Stretch)
    has_fallen: bool = False
    settled: int | None = None
    """After a drift's alert, the values since its level last reached a new high, which is `peak`."""
    peak: float = 0.0
    latest: float = 0.0

    def add(self, series: Series, step: int, value: float, lines: Lines, *, is_flagged: bool) -> list[Anomaly]:
        """Gives a drift or a collapse, once it has lasted."""
        detector, self.latest = self.detector, value
        is_fallen = lines.fall_steps > 0 and value < self._floor(series)
        found = self.note_fall(series, step, value, lines, is_fallen) if is_fallen or self.fallen.count else []
        detector.add(step, value, is_flagged=is_flagged or is_fallen, growth=lines.growth)
        if detector.foot is None:
            return found
        is_lifted = value > detector.foot + max(lines.rise / _SLOW**2, detector.foot_spread)
        if not (is_lifted or self.lifted.count or self.raised.count or self.settled is not None):
            return found
        slow_steps = lines.steps * _SLOW**2 if series == "loss" else _ONSET_STEPS
        self.lifted.add(step, is_lifted, _ONSET_STEPS)
        is_raised = value > detector.drift_limit(lines.rise, 1 / _SLOW)
        if not (is_raised or self.raised.count or self.drifted.count or self.settled is not None):
            return found
        self.raised.add(step, is_raised, slow_steps)
        self.drifted.add(step, is_raised and value > detector.drift_limit(lines.rise), lines.steps)
        if self.settled is not None:
            self._settle()
        elif self.drifted.has_lasted(lines.steps, lines.stride):
            found.append(self.drift(series, lines))
        elif series == "loss" and self.raised.has_lasted(slow_steps, lines.stride):
            found.append(self.drift(series, lines, is_slow=True))
        return found

    def note_fall(self, series: Series, step: int, value: float, lines: Lines, is_fallen: bool) -> list[Anomaly]:
        """Count a value that may have collapsed."""
        self.fallen.add(step, is_fallen, lines.fall_steps)
        self.has_fallen &= self.fallen.count > 0
        if self.has_fallen or not is_fallen or not self.fallen.has_lasted(lines.fall_steps, lines.stride):
            return []
        self.has_fallen, since, detector = True, self.fallen.since, self.detector
        usual = detector.highest if series == "output" else detector.level
        value, level = natural(series, value, usual or 0.0)
        return [
            Anomaly(series, "collapse", since, value, level, level / _COLLAPSE, since, self.fallen.count, is_alert=True)
        ]

    def drift(self, series: Series, lines: Lines, *, is_slow: bool = False) -> Anomaly:
        """The alert. There is no other until the series has settled."""
        detector, stretch = self.detector, self.raised if is_slow else self.drifted
        self.settled, self.peak = 0, self.latest
        limit = detector.drift_limit(lines.rise, 1 / _SLOW if is_slow else 1)
        is_from_start = detector.start_growth and limit < (detector.foot or 0.0) + lines.rise
        foot = (detector.start if is_from_start else detector.foot) or 0.0
        value, level, limit = natural(series, self.latest, foot, limit)
        since = self.raised.since
        if self.lifted.count and stretch.since - since + is_slow > 0:  # it has climbed, and not jumped
            since = min(
                since, max(self.lifted.since, since - _SLOW * max(stretch.since - since, is_slow * stretch.count))
            )
        return Anomaly(series, "drift", stretch.since, value, level, limit, since, stretch.count, is_alert=True)

    def _floor(self, series: Series) -> float:
        """A loss or a norm must fall at once, since learning lowers both. An output may also fade."""
        detector = self.detector
        if detector.highest is None or (detector.level is None and series != "output"):
            return -math.inf
        if series == "loss":
            return detector.lowest / _COLLAPSE if detector.lowest > 0 <= self.latest else -math.inf
        return (detector.highest if series == "output" else detector.lowest) - math.log(_COLLAPSE)

    def _settle(self) -> None:
        """A drift is over when the series is back, or has stopped rising. Then that is the level to be judged by."""
        detector, self.settled = self.detector, (self.settled or 0) + 1
        if detector.level is not None and detector.level > self.peak + detector.spread:
            self.peak, self.settled = detector.level, 0
        if self.settled >= _SETTLED_STEPS:
            detector.start = None
            detector.foot, self.lifted, self.raised, self.drifted = None, Stretch(), Stretch(), Stretch()
        if not self.raised.count:
            self.settled = None
