"""`memory_growth`: every step's memory, the autograd graphs that outlive their step, and when memory will run out."""

import itertools
import math
import operator
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ..alerts.finding import Diagnosis, Finding
from ..alerts.rule import Harm, check
from ..alerts.sample import BuiltinSample
from ..hooks.events import BackwardEvent, MicroBatchEvent, OutputEvent
from ..memory import device_memory, host_memory, host_room
from ..metrics.base import Context
from ..signals.signal import Reduce, Signal, When
from ..steps import Step
from ..units import size
from .base import Check

_OUTPUTS_MARKED = 4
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


COLUMNS = tuple(f"memory/{name}" for name in ("host", "allocated", "reserved", "peak", "host_rank", "device_rank"))
"""Its names in the history."""


class Level(NamedTuple):
    """One kind of memory as a step ends, in bytes, on the rank that has the most."""

    used: float
    room: float
    """How much more the rank with the least could get."""
    rank: int | None


class MemoryLevels(NamedTuple):
    """Of one step."""

    levels: dict[str, Level]
    """For "host", and for "device" if there is one."""
    graphs: int
    """The most earlier steps whose autograd graphs a rank still holds."""
    batch: float
    """The elements of the largest input."""


class _Marker:
    """One step's autograd nodes hold it, so it lives for as long as any of them does."""


class MemoryUse(Check):
    """Each number is the highest of any rank. Reading them neither waits for the device nor resets a peak."""

    flags = ("history", "checks")
    every_step = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.families = []
        self._markers: weakref.WeakSet[_Marker] = weakref.WeakSet()
        self._host_limit: int | None = None  # the private memory at which the host would be full
        self._batch = 0
        self.release()

    def kinds(self) -> list[str]:
        return ["memory_growth"]

    def signals(self) -> Iterator[Signal]:
        yield from (Signal(name, Reduce.ARGMAX, When.EVERY_STEP) for name in ("host", "private", "allocated"))
        for name in ("reserved", "peak", "negated host room", "negated device room", "graphs", "batch"):
            yield Signal(name, Reduce.MAX, When.EVERY_STEP)

    def on_micro_batch(self, event: MicroBatchEvent) -> None:
        self._batch = max(self._batch, math.prod(event.shape or (0,)))

    def on_output(self, event: OutputEvent) -> None:
        """The model's forward pass has ended."""
        for output in event.outputs[:_OUTPUTS_MARKED]:
            self._mark(output.grad_fn)

    def on_backward(self, event: BackwardEvent) -> None:
        self._mark(event.node)

    def end_step(self) -> None:
        resident, private = host_memory()
        if self.context.sampled or self._host_limit is None:
            self._host_limit = private + host_room()
        values = {"host": resident, "private": private, "negated host room": private - self._host_limit}
        if device := device_memory(self.context.stats.device):
            values |= {"allocated": device.allocated, "reserved": device.reserved, "peak": device.peak}
            values["negated device room"] = device.peak - device.capacity
        for name, value in (values | {"graphs": len(self._markers) - bool(self._marker), "batch": self._batch}).items():
            self.keep(name, value)

    def release(self) -> None:
        self._marker: _Marker | None = None
        self._batch = 0

    def take_over(self, old: Any) -> None:
        self._markers = old._markers

    def read_step(self, signals: Mapping[str, list[float]], step: Step) -> None:
        values = {name: column[0] for name, column in signals.items() if column[0] > -math.inf}
        step.history |= {
            f"memory/{name}": values[name] for name in ("host", "allocated", "reserved", "peak") if name in values
        }
        levels, has_ranks = {}, self.topology.world > 1
        for kind, shown, judged in (("host", "host", "private"), ("device", "allocated", "allocated")):
            if shown in values:
                rank = int(values[f"{judged} rank"]) if has_ranks else None
                levels[kind] = Level(values[judged], max(0.0, -values[f"negated {kind} room"]), rank)
                step.history |= {f"memory/{kind}_rank": values[f"{shown} rank"]} if has_ranks else {}
        if levels:
            step.add_fact(MemoryLevels(levels, int(values["graphs"]), values["batch"]))

    def _mark(self, node: Any) -> None:
        if node is not None and self.config.checks:
            if self._marker is None:
                self._markers.add(marker := _Marker())
                self._marker = marker
            node.metadata[id(self)] = self._marker


@check(every_step=True, harm=Harm.SPEED)
def memory_growth(sample: BuiltinSample) -> Iterator[Finding]:
    """Look for a list or a cache that gains an entry on every step, such as stored outputs or predictions.

    Fires when the memory that is left at the end of a step grows steadily, and not because the batches do.
    """
    if (fact := sample.current.fact(MemoryLevels)) is None:
        return
    for kind, level in sorted(fact.levels.items()):
        memory = sample.memory.setdefault(kind, {"steps": 0, "open": {}, "points": {}})
        for points in _completed(memory, sample.current.number, level.used, fact.batch):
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
    place: dict[str, Any] = {"since": int(since), "rank": level.rank}
    if not keeps_graphs:
        return Finding(None, level.used, level.used + level.room, f"{text}. No old autograd graphs pile up", **place)
    text += f". The autograd graphs of {graphs:,} earlier steps are still alive"
    return Diagnosis(None, level.used, level.used + level.room, text, cause="graphs", advice=_DETACH, **place)
