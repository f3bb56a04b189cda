"""Memory that grows until it will run out."""

import itertools
import operator
from collections.abc import Iterator
from typing import Any

from ...steps.memory import Level, MemoryLevels
from ...units import size
from ..finding import Diagnosis, Finding
from ..rule import Harm, check
from ..sample import StepSample

_BLOCK = 8  # steps, of which only the lowest level counts
_SPANS = (1, 3, 6, 12, 50, 200, 800, 3200)  # in blocks. Growth is looked for over four of each
_POINTS = 5
_UNEVEN = 0.5  # the least share of the mean growth that each span must have
_LONGER_ROWS = 0.1  # batches explain the growth if they have grown by this share of it, or more
_FEWEST_BYTES = 8 << 20
_FEWEST_GRAPHS = 64
# Growth counts if memory would run out within this many times the steps for which it has been seen. Until it has
# lasted for a while, only an end that is near tells it from a cache that fills.
_LONG_STEPS, _FAR, _NEAR = 192, 50, 3
_DETACH = "Call .detach() or .item() on whatever outlives its step, such as a running loss."


@check(every_step=True, harm=Harm.SPEED)
def memory_growth(sample: StepSample) -> Iterator[Finding]:
    """Look for a list or a cache that gains an entry on every step, such as stored outputs or predictions.

    Fires when the memory that is left at the end of a step grows steadily, and not because the batches do.
    """
    if (fact := sample.step.fact(MemoryLevels)) is None:
        return
    for kind, level in sorted(fact.levels.items()):
        memory = sample.memory.setdefault(kind, {"steps": 0, "open": {}, "points": {}})
        for points in _completed(memory, sample.step.number, level.used, fact.batch):
            if level.used > 2 * memory.get("said_at", 0) and (found := _judge(points, kind, level, fact.graphs)):
                memory["said_at"] = level.used
                yield found
                return


def _completed(memory: dict[str, Any], step: int, used: float, batch: float) -> list[list[list[float]]]:
    """Take a step. Gives the [step, lowest level, largest batch] of the latest spans, for each length that it ends."""
    memory["steps"] += 1
    found, point = [], [step, used, batch]
    for span in _SPANS if memory["steps"] % _BLOCK == 0 else _SPANS[:1]:
        held = memory["open"].get(key := str(span), point)
        merged = memory["open"][key] = [held[0], min(held[1], point[1]), max(held[2], point[2])]
        point = merged if span == 1 else point
        if memory["steps"] % (span * _BLOCK) == 0:
            points = memory["points"][key] = [*memory["points"].get(key, ()), memory["open"].pop(key)][1 - _POINTS :]
            if len(points) == _POINTS - 1:
                found.append([*points, [step + 1, used, point[2]]])
    return found


def _judge(points: list[list[float]], kind: str, level: Level, graphs: int) -> Finding | None:
    (since, lowest, first_batch), (now, _, _) = points[0], points[-1]
    gains = [later[1] - earlier[1] for earlier, later in itertools.pairwise(points)]
    floor = sum(gains[:-1]) / (len(gains) - 1)  # the last point is one step's level, which may be a passing high
    steps = now - since
    if floor * len(gains) < _FEWEST_BYTES or min(gains) < _UNEVEN * floor or steps <= 0:
        return None
    rate = floor * len(gains) / steps
    left, keeps_graphs = level.room / rate, graphs >= max(_FEWEST_GRAPHS, steps / 4)
    is_far = left > steps * (_FAR if steps >= _LONG_STEPS else _NEAR)
    batches = [point[2] for point in points[:-1]]
    follows_batches = all(map(operator.le, batches, batches[1:])) and first_batch > 0
    follows_batches = follows_batches and batches[-1] / first_batch - 1 > _LONGER_ROWS * (points[-2][1] / lowest - 1)
    if not keeps_graphs and (is_far or follows_batches):
        return None
    text = (
        f"{kind} memory has grown by {size(rate)} a step, from {size(lowest)} to {size(level.used)}, and at that rate "
        f"runs out near step {float(f'{now + left:.2g}'):,.0f}"
    )
    place = {"since": int(since), "rank": level.rank}
    if not keeps_graphs:
        return Finding(None, level.used, level.used + level.room, f"{text}. No old autograd graphs pile up", **place)
    text += f". The autograd graphs of {graphs:,} earlier steps are still alive"
    return Diagnosis(None, level.used, level.used + level.room, text, cause="graphs", advice=_DETACH, **place)
