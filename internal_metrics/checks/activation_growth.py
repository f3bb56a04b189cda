"""`activation_growth`: a block's output runs away, or comes near the end of its dtype's range."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from ..alerts.finding import Diagnosis, Finding
from ..alerts.rule import Harm, check
from ..alerts.rules.anomalies import worded
from ..alerts.sample import BuiltinSample
from ..hooks.events import BlockEvent
from ..metrics.base import Context, Totals, Values
from ..signals.signal import Reduce, Signal
from .base import Check

_SHARE_OF_RANGE = 0.5


class OutputRanges(NamedTuple):
    """On a sampled step: the largest magnitude in each block's output, and the largest that its dtype holds."""

    by_block: dict[str, tuple[float, float]]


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

    def compute(self, totals: Totals) -> Values:
        self._measured = {"activations" for step in totals.steps if step.act_rms}
        self._measured |= {"gradients" for step in totals.steps if step.grad_norms or "grad_norm" in step.history}
        if totals.steps:
            largest = {block: totals.scalars.get(f"act_max/{block}", math.nan) for block in totals.layers}
            ranges = {
                block: (value, -totals.layers[block]["negated range"][0])
                for block, value in largest.items()
                if math.isfinite(value)
            }
            totals.steps[-1].add_fact(OutputRanges(ranges))
        return iter(())

    def _note_dtype(self, event: BlockEvent) -> None:
        if event.layer not in self.layers.heads:
            self.keep_largest(event.layer, "negated range", -torch.finfo(event.output.dtype).max)


@check(
    harm=Harm.DRIFT,
    evidence="act_rms",
    per_layer=False,
    every_step=True,
    symptom="activations ran away",
    explains=("grad_vanishing",),
)
def activation_growth(sample: BuiltinSample) -> Iterator[Finding]:
    """Look in this block for a weight or a gain that keeps growing, or a missing norm, and go back to {checkpoint}.

    Fires when a block's output grows faster than training explains, or has used half of its dtype's range.
    """
    for one in sample.anomalies_of("output", "drift"):
        how = "jumped" if one.step - one.since < one.steps else "climbed"
        yield worded(one, f"the output's RMS has {how} from {one.level:.3g} to {one.value:.3g}")
    ranges = sample.current.fact(OutputRanges)
    for block, (value, most) in ranges.by_block.items() if ranges else ():
        if value >= _SHARE_OF_RANGE * most:
            text = f"the output reaches {value:.5g}, and its dtype overflows at {most:.5g}"
            advice = (
                "Use bf16 in place of fp16, or keep this block in float32."
                if most < 1e5
                else "Go back to {checkpoint}."
            )
            if not sample.memory.get("is_near_its_range"):
                yield Diagnosis(block, value, _SHARE_OF_RANGE * most, text, cause="range", advice=advice)
            sample.memory["is_near_its_range"] = True
            return
    if ranges:
        sample.memory.clear()
