"""The stretches of steps whose batches were unlike those before, by their sketches and sizes."""

import itertools
import math
import operator
import statistics
from dataclasses import dataclass, field, replace

from ..steps.given import SKETCH_PARTS, SKETCH_WIDTH, Given
from .anomalies.detector import Detector

_FEWEST_SKETCHES, _SKETCHES_AVERAGED = 8, 32
_UNLIKE, _SPREADS = math.log(1.5), 3.5
_GAP = 4  # steps between two that belong to one stretch of data
_STRETCHES_KEPT, _MEANS_KEPT = 8, 12
_DRIFTED, _SHIFT_STEPS = 2, 4


@dataclass
class Unusual:
    """A stretch of steps whose batches are unlike those before."""

    first: int
    last: int
    is_larger: bool = False
    may_go_on: bool = False
    """Whether it may only seem to end, because the mean has moved to the new data."""
    is_blamed: bool = False
    is_told: bool = False


@dataclass
class Batches:
    """It holds no step's own sketch, only running averages of them, so no batch can be read back from it."""

    mean: list[float] = field(default_factory=list)
    variance: list[float] = field(default_factory=list)
    sketches: int = 0
    means: list[tuple[int, list[float]]] = field(default_factory=list)
    """The mean as it was at some earlier steps."""
    distance: Detector = field(default_factory=Detector)
    strangeness: Detector = field(default_factory=Detector)
    """Of a sketch's lack of the mean's pattern. That tells unrelated data far sooner than the distance does."""
    shift: list[float] = field(default_factory=list)
    """How the last few sketches lie from the mean. It shows a change that is too faint for any one of them."""
    shift_size: Detector = field(default_factory=Detector)
    unexplained: int = 0
    """The onset of the latest jump for which nothing had changed by then."""
    size: Detector = field(default_factory=Detector)
    stretches: list[Unusual] = field(default_factory=list)

    def add(self, number: int, given: Given, *, is_rl: bool) -> None:
        """Take the next step. In RL the model makes its own data, which is meant to drift."""
        if not is_rl and self.sketches >= _SKETCHES_AVERAGED and number % (2 * _SKETCHES_AVERAGED) == 0:
            self.means.append((number, self.mean))
            if len(self.means) > _MEANS_KEPT:
                del self.means[1 : _MEANS_KEPT // 2 : 2]
        size = math.log(given.elements) if given.elements else None
        is_larger = size is not None and self._is_flagged(self.size, number, size, 2 * _SPREADS)
        if (given.sketch is not None and self._is_unlike(number, given.sketch)) or is_larger:
            stretch = self._note_stretch(number, number)
            stretch.is_larger |= is_larger
            stretch.may_go_on = not self.sketches or self.size.level is None
        elif (shifted := self.shift_size.flagged).count >= _SHIFT_STEPS:
            stretch = self._note_stretch(shifted.since - _SHIFT_STEPS // 2, number - _SHIFT_STEPS // 2)
            stretch.may_go_on = True
            if self.unexplained and abs(stretch.first - self.unexplained) <= 3 * _SHIFT_STEPS:
                stretch.first, stretch.is_blamed = min(stretch.first, self.unexplained), True

    def to_save(self) -> "Batches":
        """Without a mean of so few sketches that it would tell of single batches."""
        return self if self.sketches >= _FEWEST_SKETCHES else replace(self, mean=[], variance=[], sketches=0, shift=[])

    def drifted_since(self, onset: int) -> int | None:
        """A step before the onset, if the mean is far further from what it was then than it used to move."""
        before = [pair for pair in self.means if pair[0] <= onset]
        if len(before) < 3 or not self.mean:
            return None

        def distance(one: list[float], other: list[float]) -> float:
            return sum(
                (a - b) ** 2 / (variance + 1e-8) for a, b, variance in zip(one, other, self.variance, strict=True)
            )

        usual = statistics.median_low(distance(one[1], other[1]) for one, other in itertools.pairwise(before))
        earlier = list(map(statistics.fmean, zip(*(mean for _, mean in before[:-1]), strict=True)))
        return before[-2][0] if distance(self.mean, earlier) > _DRIFTED * usual else None

    def take_blamed_stretch(self, step: int, *, is_end: bool) -> Unusual | None:
        """Once for each stretch that was blamed, when it is over."""
        for stretch in self.stretches:
            if stretch.is_blamed and not stretch.is_told and (is_end or step - stretch.last > _GAP):
                stretch.is_told = True
                return stretch
        return None

    def _note_stretch(self, first: int, last: int) -> Unusual:
        old = self.stretches[-1] if self.stretches else None
        if old is None or first - old.last > (_GAP if old.last > old.first else 2):  # one step may stand out by chance
            self.stretches = [*self.stretches, Unusual(first, last)][-_STRETCHES_KEPT:]
        self.stretches[-1].last, self.stretches[-1].is_told = max(last, self.stretches[-1].last), False
        return self.stretches[-1]

    def _is_unlike(self, step: int, sketch: list[float]) -> bool:
        """One that is not becomes part of the mean."""
        if len(sketch) != len(self.mean):
            self.mean, self.variance = list(sketch), [0.0] * len(sketch)
        squares = [(value - mean) ** 2 for value, mean in zip(sketch, self.mean, strict=True)]
        if self.sketches >= _FEWEST_SKETCHES:
            deviations = [math.sqrt(variance + 1e-8) for variance in self.variance]
            scores = [(new - mean) / size for new, mean, size in zip(sketch, self.mean, deviations, strict=True)]
            if self._are_unusual(step, scores, list(map(operator.truediv, self.mean, deviations))):
                self.sketches *= None not in (self.distance.level, self.strangeness.level)  # new data has come to stay
                return True
            shifts = zip(self.shift or [0.0] * len(scores), scores, strict=True)
            self.shift = [round(old + (new - old) / _SHIFT_STEPS, 2) for old, new in shifts]
            self._is_flagged(self.shift_size, step, 2 * math.log(math.hypot(*self.shift) + 1e-2), _SPREADS - 1.5)
        self.sketches += 1
        weight = 1 / min(self.sketches, _SKETCHES_AVERAGED)
        late = 1 / max(1, min(self.sketches - 1, _SKETCHES_AVERAGED))  # the first has no deviation
        self.mean = [round(mean + weight * (value - mean), 5) for value, mean in zip(sketch, self.mean, strict=True)]
        self.variance = [old + late * (square - old) for square, old in zip(squares, self.variance, strict=True)]
        return False

    def _are_unusual(self, step: int, scores: list[float], pattern: list[float]) -> bool:
        """Of a sketch's z-scores: their size in the part where that is larger, or how they go against the mean."""
        parts = (scores[part * SKETCH_WIDTH : (part + 1) * SKETCH_WIDTH] for part in range(SKETCH_PARTS))
        distance = math.log(max(math.hypot(*part) for part in parts) ** 2 / SKETCH_WIDTH + 1e-3)
        against = -sum(map(operator.mul, scores, pattern)) / (math.hypot(*pattern) + 1e-8)
        is_far = self._is_flagged(self.distance, step, distance, _SPREADS)
        return self._is_flagged(self.strangeness, step, against, _SPREADS) or is_far

    @staticmethod
    def _is_flagged(detector: Detector, step: int, value: float, spreads: float) -> bool:
        is_flagged = detector.level is not None and value > detector.level + max(_UNLIKE, spreads * detector.spread)
        detector.add(step, round(value, 4), is_flagged=is_flagged)
        return is_flagged
