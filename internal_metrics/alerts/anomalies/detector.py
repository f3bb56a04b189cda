"""The one detector. It holds a series against its own baseline, and knows nothing of what the numbers mean."""

import itertools
import math
import statistics
from dataclasses import dataclass, field

WINDOW = 64
_FEWEST, _TRUSTED = 5, 20
_REFRESH = 8  # with a full baseline, the level is worked out anew only after this many values
_SIGMAS_BETWEEN_DECILES, _SIGMAS_IN_A_STEP = 2.56, 1.5
_ONE_STEP = 0.8
_JUMP_SPREADS, _DRIFT_SPREADS, _STEEP_SPREADS = 5, 4, 2


@dataclass
class Stretch:
    """Counts up on values that are beyond some line, and twice as fast down on those that are not."""

    count: int = 0
    since: int = 0
    """The step at which it last left 0."""

    def add(self, step: int, is_beyond: bool, most: int) -> None:
        if is_beyond and not self.count:
            self.since = step
        self.count = min(most, self.count + 1) if is_beyond else max(0, self.count - 2)

    def has_lasted(self, steps: int, stride: float) -> bool:
        """In a log of every nth step fewer values will do, but not so few that chance would."""
        return self.count >= max(steps / stride, min(steps, math.sqrt(2 * steps)))


@dataclass
class Detector:
    """A value that the caller has flagged never enters the baseline, unless such values have come to stay."""

    window: int = WINDOW
    baseline: list[float] = field(default_factory=list)
    level: float | None = None
    """The baseline's median, after a fall between its halves is taken out. None until there are enough values."""
    spread: float = 0.0
    """Its standard deviation, from the deciles. It is taken wider while there are few values."""
    upward_spread: float = 0.0
    """The same, without what a dip has added to it."""
    highest: float | None = None
    """The highest level so far."""
    lowest: float = 0.0
    """The baseline's lowest value."""
    foot: float | None = None
    """The level from which a drift is measured: the lowest, of late if ordinary growth is allowed for."""
    foot_spread: float = 0.0
    allowed: float = 0.0
    """The foot with that growth."""
    start: float | None = None
    start_growth: float = 0.0
    """As the foot, for half that growth; and all the growth since. A runaway is slow at first, and begins here."""
    flagged: Stretch = field(default_factory=Stretch)
    stale: int = 0

    def level_for(self, value: float) -> float | None:
        """The level, brought up to date if this value may come near a limit."""
        if self.stale and self.level is not None and value > self.level + _JUMP_SPREADS / 2 * self.upward_spread:
            self._refresh()
        return self.level

    def limit(self, rise: float) -> float:
        """Above this, a value has jumped."""
        return math.inf if self.level is None else self.level + max(rise, _JUMP_SPREADS * self.upward_spread)

    def drift_limit(self, rise: float, share: float = 1.0) -> float:
        """Above this, a value has drifted, or has come `share` of the way."""
        if self.foot is None:
            return math.inf
        rise = max(rise, _DRIFT_SPREADS * self.foot_spread)
        if share < 1 or self.start is None or not self.start_growth:
            return self.foot + share * rise
        return min(self.foot + rise, self.start + max(rise, self.start_growth))

    def add(self, step: int, value: float, *, is_flagged: bool, growth: float = 0.0) -> None:
        """`growth` is how much the series may rise in this step without drifting."""
        if is_flagged or self.flagged.count:
            self.flagged.add(step, is_flagged, self.window)
        if self.flagged.count == self.window:
            self.baseline, self.level, self.flagged = [], None, Stretch()
        elif not is_flagged:
            self.baseline.append(value)
            self.stale += 1
            if value < self.lowest:
                self.lowest = value
            if len(self.baseline) > self.window:
                del self.baseline[0]
            if len(self.baseline) >= _FEWEST and (self.stale >= _REFRESH or len(self.baseline) < self.window):
                self._refresh()
        if self.level is not None:
            self.allowed += growth
            if (now := max(value, self.level)) <= self.allowed or self.foot is None:
                self.foot, self.allowed, self.foot_spread = now, now, self.spread
            self.start_growth += growth
            if self.start is None or now <= self.start + self.start_growth / 2:
                self.start, self.start_growth = now, 0.0
            if self.spread < self.foot_spread or value <= self.foot + self.foot_spread:  # a climb must not widen it
                self.foot_spread = self.spread

    def _refresh(self) -> None:
        size, half, self.stale = len(self.baseline), len(self.baseline) // 2, 0
        older, newer = sorted(self.baseline[:half]), sorted(self.baseline[half:])
        fall = max(0.0, older[half // 2] - newer[len(newer) // 2]) if size >= _TRUSTED else 0.0
        is_steep = fall > _STEEP_SPREADS * _spreads(newer)[0]  # then the older half says little of the present
        ordered = newer if is_steep else sorted([value - fall for value in older] + newer)
        self.level, self.lowest = ordered[len(ordered) // 2], min(older[0], newer[0])
        (both, upper), caution = _spreads(ordered), max(1.0, _TRUSTED / len(ordered))
        if size < _TRUSTED:  # in so few values, one step up or a steady climb would pass for their spread
            moves = [later - earlier for earlier, later in itertools.pairwise(self.baseline)]
            if max(moves) > _ONE_STEP * (ordered[-1] - ordered[0]):
                both = min(both, _SIGMAS_IN_A_STEP * statistics.median(map(abs, moves)))
            both *= size == _FEWEST or min(moves) <= 0
        self.spread, self.upward_spread = both * caution, (min(both, upper) if size == WINDOW else both) * caution
        self.highest = self.level if self.highest is None else max(self.highest, self.level)


def _spreads(ordered: list[float]) -> tuple[float, float]:
    """From both deciles, and from the upper one and the median."""
    cut = max(1, len(ordered) // 10)
    high, middle, low = ordered[-1 - cut], ordered[len(ordered) // 2], ordered[cut]
    return (high - low) / _SIGMAS_BETWEEN_DECILES, 2 * (high - middle) / _SIGMAS_BETWEEN_DECILES
