"""`change_ratio`: how far the weights have moved since the run began.

Each part of a layer folds its sampled weights, with fixed signs, into a few hundred sums. Such a sketch adds up over
shards and keeps distances, so ‖w − w₀‖ is that between two sketches, and only the first needs to be saved.
"""

import array
import base64
import math
import struct
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..parameters.sketch import Part, Reading, Sketcher
from ..signals.signal import Signal
from ..signals.statistics import upload
from .base import BaseMetric, Context, Totals, Values

_BUDGET = 16_384
"""The sums of all parts together, if each can have enough."""
_WIDTHS = (512, 256, 128, 64)
_NO_START = (
    "its weights at the start of the run are not known: the run was resumed without the monitor's saved state, or "
    "with other parameters in this layer"
)


class _Start(NamedTuple):
    """What is kept of one part's first weights."""

    signature: int
    sketch: Tensor
    squares: list[float]
    """‖w₀‖² of each of its parameters."""
    trained: list[bool]
    """Whether each has been trainable so far."""


class ChangeRatio(BaseMetric):
    """‖w − w₀‖/‖w₀‖ after the step's update, over the parameters of each layer that have been trainable."""

    flags = ("change_ratio",)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        topology = context.topology
        self._sketcher = Sketcher(context.parameters, topology)
        self._stage = str(topology.pipeline.rank)
        self._stages: dict[str, list[Part]] = dict(topology.from_all_stages([(self._stage, self._sketcher.parts)]))
        count = sum(map(len, self._stages.values()))
        self._width = next((width for width in _WIDTHS if width * count <= _BUDGET), _WIDTHS[-1])
        self._starts: dict[str, _Start] = {}
        self._new = {part.name for part in self._sketcher.parts}  # those that begin with the next sampled step
        self._before: Reading | None = None
        self._reasons: dict[str, str] = {}

    def signals(self) -> Iterator[Signal]:
        sketcher, parts = self._sketcher, len(self._sketcher.parts)
        if parts:
            yield Signal(f"{self._stage} sketches", size=parts * self._width)
            yield Signal(f"{self._stage} states", size=parts + sketcher.row_count * 2)
            yield Signal(f"{self._stage} squares", size=sketcher.row_count * 2)
        if sketcher.sent_size:
            yield Signal("factors", size=sketcher.sent_size)
            yield Signal("first factors", size=sketcher.sent_size)

    def tags(self) -> Iterator[tuple[str, str]]:
        yield from ((f"change_ratio/{layer}", layer) for layer in self.context.parameters.groups)

    def why_absent(self, tag: str, layer: str) -> str:
        return self._reasons.get(layer, "its parameters are frozen, or began as zeros")

    def suits_the_model(self) -> bool:
        """A resume without its state, or another kind of adapter, leaves it absent through no fault of the run."""
        return False

    def begin_step(self) -> None:
        if self._new:
            self._before = self._sketcher.read("begin", self.context.stats.device)

    def end_step(self) -> None:
        sketcher, device = self._sketcher, self.context.stats.device
        if not sketcher.parts:
            return
        now, before = sketcher.read("end", device), self._before
        is_new = [part.name in self._new for part in sketcher.parts]
        sketches = sketcher.sketches(now, self._width)
        if before is not None:  # a new part sends its first weights, and this step's change beside them
            first = sketcher.sketches(before, self._width)
            sketches = torch.where(upload(is_new, device, torch.bool)[:, None], first, sketches)
            self.add("", f"{self._stage} squares", sketcher.squares(before, now))
        self.add("", f"{self._stage} sketches", sketches)
        self.add("", f"{self._stage} states", upload([*is_new, *sketcher.trainable(), *sketcher.unreadable()], device))
        if sketcher.sent_size:
            self.add("", "factors", now.factors)
            if before is not None:
                self.add("", "first factors", before.factors)
        self._new = set()

    def release(self) -> None:
        self._before = None
        self._sketcher.sample.release()

    def compute(self, totals: Totals) -> Values:
        stats = totals.layers.get("", {})
        sums: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
        reasons: dict[str, str] = {}
        for stage, parts in self._stages.items():
            for part, found in self._changes(parts, stage, stats) if f"{stage} sketches" in stats else ():
                for layer in part.layers:
                    if isinstance(found, str):
                        reasons[layer] = found
                    else:
                        sums[layer] = [sums[layer][0] + found[0], sums[layer][1] + found[1]]
        self._reasons = reasons
        for layer, (change, size) in sums.items():
            if size and layer not in reasons:
                yield f"change_ratio/{layer}", math.sqrt(change / size)

    def state_dict(self) -> dict[str, Any]:
        starts = {
            name: [
                start.signature,
                _encode(start.sketch.tolist(), "f"),
                _encode(start.squares, "d"),
                _as_text(start.trained),
            ]
            for name, start in self._starts.items()
        }
        return {"first_weights": starts}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._starts = {
            name: _Start(
                signature, _tensor(_decode(sketch, "f")), _decode(squares, "d"), [mark == "1" for mark in trained]
            )
            for name, (signature, sketch, squares, trained) in state.get("first_weights", {}).items()
        }
        self._new = set() if state["step"] else {part.name for part in self._sketcher.parts}

    def take_over(self, old: BaseMetric) -> None:
        """A part whose parameters are no longer the same begins anew."""
        assert isinstance(old, ChangeRatio)
        kept = {(part.name, part.signature) for part in old._sketcher.parts if part.name not in old._new}
        self._starts = old._starts
        self._new = {part.name for part in self._sketcher.parts if (part.name, part.signature) not in kept}

    def _changes(
        self, parts: list[Part], stage: str, stats: Mapping[str, list[float]]
    ) -> Iterator[tuple[Part, tuple[float, float] | str]]:
        """‖w − w₀‖² and ‖w₀‖² of each part, or the reason that there are none."""
        states, sketches = stats[f"{stage} states"], _tensor(stats[f"{stage} sketches"]).view(len(parts), -1)
        rows = (len(states) - len(parts)) // 2
        squares = _tensor(stats.get(f"{stage} squares", [0.0] * 2 * rows)).view(2, rows)
        if "factors" in stats:
            now, before = _tensor(stats["factors"]), _tensor(stats.get("first factors", stats["factors"]))
            is_new = _tensor(states[: len(parts)])[:, None] > 0
            sketcher = self._sketcher
            first, latest = (sketcher.lora_sketches(values, self._width) for values in (before, now))
            sketches = sketches + torch.where(is_new, first, latest)
            squares = squares + sketcher.lora_squares(before, now)
        # As they are saved, so that a resume changes nothing, and weights that stand still give exactly 0.
        sketches, (sizes, changes) = sketches.float().double(), squares.tolist()
        for number, part in enumerate(parts):
            trainable = [states[len(parts) + row] > 0 for row in part.rows]
            if states[number]:
                first_squares = [sizes[row] for row in part.rows]
                self._starts[part.name] = _Start(part.signature, sketches[number].clone(), first_squares, trainable)
            start = self._starts.get(part.name)
            if start is None or start.signature != part.signature:
                yield part, _NO_START if any(trainable) else (0.0, 0.0)
                continue
            start.trained[:] = [before or now for before, now in zip(start.trained, trainable, strict=True)]
            counted = [(place, row) for place, row in enumerate(part.rows) if start.trained[place]]
            if reasons := [part.reasons[place] for place, row in counted if states[len(parts) + rows + row]]:
                yield part, reasons[0]
            elif not counted:
                yield part, (0.0, 0.0)
            else:
                change = sum(changes[row] for _, row in counted) if states[number] else _apart(start, sketches[number])
                yield part, (change, sum(start.squares[place] for place, _ in counted))


def _apart(start: _Start, sketch: Tensor) -> float:
    """The squared distance. The wider of two sketches folds into the narrower."""
    first = start.sketch
    if len(first) != len(sketch):
        width = min(len(first), len(sketch))
        first, sketch = first.view(-1, width).sum(0), sketch.view(-1, width).sum(0)
    return torch.dist(first, sketch).item() ** 2


def _tensor(values: list[float]) -> Tensor:
    return torch.frombuffer(array.array("d", values), dtype=torch.float64)


def _encode(values: list[float], code: str) -> str:
    """As text, with a type code of `struct`."""
    return base64.b64encode(zlib.compress(struct.pack(f"<{len(values)}{code}", *values))).decode()


def _decode(text: str, code: str) -> list[float]:
    data = zlib.decompress(base64.b64decode(text))
    return list(struct.unpack(f"<{len(data) // struct.calcsize(code)}{code}", data))


def _as_text(marks: list[bool]) -> str:
    return "".join("01"[mark] for mark in marks)
