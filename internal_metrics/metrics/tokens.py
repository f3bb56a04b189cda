"""`tokens`: exact counts, kept on every step and reduced on sampled ones."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from ..hooks.events import BatchEvent, LabelsEvent
from ..signals.signal import Key, Reduce, Signal, When
from ..steps import Step
from .base import BaseMetric, Context, Totals, Values


class Tokens(BaseMetric):
    """Real and labelled tokens of the step, and the run's total."""

    flags = ("tokens",)
    every_step = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.total: int | None = 0
        """Tokens on all ranks up to the last reduction; None if a part of the run was not counted."""
        self._at_start: int | None = 0
        self._counted: Tensor | float = 0  # by this rank since the start or the resume, so a lost record loses none
        self._last_reduced = 0
        self._step: list[Tensor | int] = []

    def signals(self) -> Iterator[Signal]:
        yield from (Signal(name) for name in ("real", "positions", "labelled"))
        yield Signal("counted", when=When.EVERY_STEP)
        yield Signal("own", Reduce.LOCAL)

    def suits_the_model(self) -> bool:
        return bool(self.layers.embeddings)

    def why_absent(self, tag: str, layer: str) -> str:
        if tag == "tokens/total" and self.total is None:
            return "the run resumed from a checkpoint that has no token count, or a step could not be counted"
        return f"no training forward of this step took {'labels' if tag == 'tokens/labelled' else 'tokens'}"

    def begin_step(self) -> None:
        self._step = []

    def on_batch(self, event: BatchEvent) -> None:
        """Count a micro-batch, or a decoder's part of one."""
        batch = event.batch
        assert batch.shape is not None
        if batch.mask_is_ambiguous:
            self.lost_events()
        real = batch.count(batch.shape)
        self._step.append(real.to(self.context.stats.device) if isinstance(real, Tensor) else real)
        if self.context.sampled:
            self.add("", "positions", math.prod(batch.shape) * self.topology.token_share)

    def on_labels(self, event: LabelsEvent) -> None:
        """Count the labelled tokens of a micro-batch."""
        topology, labels = self.topology, event.batch.labels
        wanted = self.context.sampled and topology.pipeline.rank == topology.pipeline.size - 1
        if wanted and labels is not None and labels.ndim == 2 and not labels.is_floating_point():
            self.add("", "labelled", (labels >= 0).sum().to(self.context.stats.device).double() / topology.tensor.size)

    def lost_events(self) -> None:
        self._counted = math.nan  # which reaches every rank with the next reduction

    def end_step(self) -> None:
        real, counted = sum(self._step[1:], self._step[0]) if self._step else 0, self._counted
        total = (counted.to(self.context.stats.device) if isinstance(counted, Tensor) else counted) + real
        self._counted = total.double() if isinstance(total, Tensor) else total
        if self.topology.token_share:
            self.keep("counted", self._counted)
        elif not isinstance(total, Tensor) and math.isnan(total):
            self.keep("counted", total)
        if self.context.sampled:
            self.add("", "real", self._weighted(real))
            self.context.stats.merge(Key(self.name, "", "own", Reduce.LOCAL), real)

    def state_dict(self) -> dict[str, Any]:
        return {"tokens": self.total if self._last_reduced == self.context.state.done else None}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.total = self._at_start = state.get("tokens", None if state["step"] else 0)
        self._counted, self._last_reduced = 0, state["step"]

    def take_over(self, old: Any) -> None:
        self.total, self._at_start = old.total, old._at_start
        self._counted, self._last_reduced = old._counted, old._last_reduced

    def read_step(self, signals: Mapping[str, list[float]], step: Step) -> None:
        counted, self._last_reduced = signals["counted"][0] / self.topology.tensor.size, step.number
        self.total = None if self._at_start is None or math.isnan(counted) else self._at_start + round(counted)

    def compute(self, totals: Totals) -> Values:
        if (stats := totals.layers.get("")) is None:
            return
        if self.total is not None and self._last_reduced == totals.step and (self.total or "positions" in stats):
            yield "tokens/total", float(self.total)
        if positions := round(stats.get("positions", [0])[0]):
            real, topology = round(stats["real"][0]), self.topology
            yield "tokens/step", float(real)
            yield "tokens/padding_ratio", (positions - real) / positions
            yield "tokens/est_global_batch", stats["own"][0] * (topology.stage_ranks // topology.tensor.size)
        if "labelled" in stats:
            yield "tokens/labelled", float(round(stats["labelled"][0]))

    def _weighted(self, count: Tensor | float) -> Tensor | float:
        return (count.double() if isinstance(count, Tensor) else count) * self.topology.token_share
