"""`tokens`: exact counts, kept on every step and reduced on sampled ones."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor

from ..hooks.events import BatchEvent, LabelsEvent
from ..signals.statistics import Key, Merge
from .base import BaseMetric, Context, Slot, Totals, Values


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

    def slots(self) -> Iterator[Slot]:
        yield from (Slot("", name) for name in ("real", "positions", "labelled", "counted"))
        yield Slot("", "own", Merge.LOCAL)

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
            self.add("", "positions", math.prod(batch.shape) * self.context.topology.token_share)

    def on_labels(self, event: LabelsEvent) -> None:
        """Count the labelled tokens of a micro-batch."""
        topology, labels = self.context.topology, event.batch.labels
        wanted = self.context.sampled and topology.pipeline.rank == topology.pipeline.size - 1
        if wanted and labels is not None and labels.ndim == 2 and not labels.is_floating_point():
            self.add("", "labelled", (labels >= 0).sum().to(self.context.stats.device).double() / topology.tensor.size)

    def lost_events(self) -> None:
        self._counted = math.nan  # which reaches every rank with the next reduction

    def end_step(self) -> None:
        real, counted = sum(self._step[1:], self._step[0]) if self._step else 0, self._counted
        self._counted = (counted.to(self.context.stats.device) if isinstance(counted, Tensor) else counted) + real
        if self.context.sampled:
            self.add("", "counted", self._weighted(self._counted))
            self.add("", "real", self._weighted(real))
            self.context.stats.merge(Key(self.name, "", "own", Merge.LOCAL), real)

    def state_dict(self, sum_over_ranks: Callable[[Tensor | float], float]) -> dict[str, Any]:
        # Between sampled steps, each rank knows only its own latest tokens.
        if self.context.steps_done != self._last_reduced:
            self._set_total(sum_over_ranks(self._weighted(self._counted)), self.context.steps_done)
        return {"tokens": self.total}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.total = self._at_start = state.get("tokens", None if state["step"] else 0)
        self._counted, self._last_reduced = 0, state["step"]

    def take_over(self, old: Any) -> None:
        self.total, self._at_start = old.total, old._at_start
        self._counted, self._last_reduced = old._counted, old._last_reduced

    def compute(self, totals: Totals) -> Values:
        if (stats := totals.layers.get("")) is None:
            return
        self._set_total(stats["counted"][0], totals.step)
        if self.total or (self.total is not None and "positions" in stats):
            yield "tokens/total", float(self.total)
        if positions := round(stats.get("positions", [0])[0]):
            real, topology = round(stats["real"][0]), self.context.topology
            yield "tokens/step", float(real)
            yield "tokens/padding_ratio", (positions - real) / positions
            yield "tokens/est_global_batch", stats["own"][0] * (topology.stage_ranks // topology.tensor.size)
        if "labelled" in stats:
            yield "tokens/labelled", float(round(stats["labelled"][0]))

    def _set_total(self, counted: float, step: int) -> None:
        self.total = None if self._at_start is None or math.isnan(counted) else self._at_start + round(counted)
        self._last_reduced = step

    def _weighted(self, count: Tensor | float) -> Tensor | float:
        return (count.double() if isinstance(count, Tensor) else count) * self.context.topology.token_share
