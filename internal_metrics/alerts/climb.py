"""Tell a value that runs away from one that grows as training makes it."""

import math
from typing import Any, NamedTuple

_RUNG = 2**0.25
_FEWEST_RUNGS, _MOST_RUNGS = 6, 48
# Weights can grow like the step number, or in a linear warm-up like its square, and a gated MLP cubes that.
_POWER, _POWER_IN_WARM_UP = 4, 6
_MOMENTUM_STEPS = 10


class Rise(NamedTuple):
    """A climb from `start` to `value`."""

    since: int
    start: float
    value: float


class Climb:
    """The rungs that a positive value has climbed and not come down from, kept in `memory` as JSON.

    A rung is [the last step at its level, the level, the highest value until then]. Training grows an output like a
    low power of the step number, however large the factor. A runaway is exponential, and passes any such power.
    """

    def __init__(self, memory: dict[str, Any]) -> None:
        self._memory = memory
        self._rungs: list[list[Any]] = memory.setdefault("rungs", [])

    def add(self, step: int, value: float) -> None:
        """The value of one more step."""
        if not 0 < value < math.inf:
            return
        rungs, peak = self._rungs, max(value, self._memory.get("peak", value))
        self._memory["peak"], self._memory["value"] = peak, value
        while rungs and rungs[-1][1] > value:
            rungs.pop()
        level = rungs.pop()[1] if rungs and value < rungs[-1][1] * _RUNG else value
        rungs.append([step, level, peak])
        del rungs[:-_MOST_RUNGS]

    def runaway(self, factor: float, warm_up_end: int) -> Rise | None:
        """The climb, if it is by `factor` or more, gradual, too fast, and far above all that came before it."""
        if len(self._rungs) <= _FEWEST_RUNGS:
            return None
        (now, _, _), value = self._rungs[-1], self._memory["value"]
        for place in reversed(range(len(self._rungs) - _FEWEST_RUNGS)):
            step, level, peak = self._rungs[place]
            power = _POWER if step > warm_up_end + _MOMENTUM_STEPS else _POWER_IN_WARM_UP
            if value >= factor * max(level, peak / 2) and value / level >= (now / step) ** power:
                return self._from_its_foot(place, value)
        return None

    def _from_its_foot(self, place: int, value: float) -> Rise:
        """Go down for as long as the rungs were climbed at a like pace."""
        rungs = self._rungs
        pace = (rungs[-1][0] - rungs[place][0]) / (len(rungs) - 1 - place)
        while place and rungs[place][0] - rungs[place - 1][0] <= 3 * pace:
            place -= 1
        return Rise(rungs[place][0] + 1, rungs[place][1], value)
