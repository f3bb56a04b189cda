"""What the checks need to know of overflow: how large a block's output may get, and whether a scaler skips steps."""

import math
from collections.abc import Iterator, Mapping

import torch

from ..hooks.events import BlockEvent
from ..metrics.base import Context, Totals, Values
from ..signals.signal import Reduce, Signal, When
from ..steps import Step
from ..steps.ranges import OutputRanges, Rate
from .base import Check


class Ranges(Check):
    """It launches nothing: the values that the rules judge come from `activations` and `gradients`."""

    every_step = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        # Logits may be masked with the dtype's least value on purpose.
        self._blocks = [name for name in self.watched(self.layers.blocks) if name not in self.layers.heads]
        self._measured: set[str] = set()
        if self.config.activations:  # a handler would by itself put hooks on the blocks
            self.on_block = self._note_dtype

    def kinds(self) -> list[str]:
        return ["activation_growth", *(["skipped_steps"] if self.context.training.scales_loss else [])]

    def why_unchecked(self, kind: str) -> str | None:
        flag, what = ("gradients", "gradient") if kind == "skipped_steps" else ("activations", "block's output")
        if not getattr(self.config, flag):
            return f"it needs {flag}=True"
        return None if flag in self._measured else f"no {what} was measured on every step"

    def signals(self) -> Iterator[Signal]:
        yield from (
            Signal("negated range", Reduce.MAX, layer=block) for block in self._blocks if self.config.activations
        )
        yield Signal("rate", Reduce.MAX, When.EVERY_STEP)

    def end_step(self) -> None:
        if (rate := self.context.training.learning_rate) is not None:
            self.keep("rate", rate)

    def read_step(self, signals: Mapping[str, list[float]], step: Step) -> None:
        if math.isfinite(signals["rate"][0]):
            step.add_fact(Rate(signals["rate"][0]))

    def compute(self, totals: Totals) -> Values:
        self._measured = {"activations" for step in totals.steps if step.act_rms}
        self._measured |= {"gradients" for step in totals.steps if step.grad_norms or "grad_norm" in step.history}
        if totals.steps:
            ranges = {block: -stats["negated range"][0] for block, stats in totals.layers.items()}
            totals.steps[-1].add_fact(OutputRanges(ranges))
        return iter(())

    def _note_dtype(self, event: BlockEvent) -> None:
        if event.layer not in self.layers.heads:
            self.keep_largest(event.layer, "negated range", -torch.finfo(event.output.dtype).max)
