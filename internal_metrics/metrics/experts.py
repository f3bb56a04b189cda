"""`experts`: the size of each expert's output, before its gate weight."""

import math
import statistics
from collections.abc import Iterator

import torch

from ..catalog import extreme
from ..hooks.events import ExpertsEvent
from ..hooks.moe.load import sum_per_expert
from ..hooks.probes import token_norms
from ..hooks.types import Unreadable
from ..signals.signal import Signal
from .base import BaseMetric, Totals, Values, ratio
from .routing import most_experts


class Experts(BaseMetric):
    """RMS per expert over the real tokens that it served. An unused expert is NaN in the vector."""

    flags = ("experts",)

    def signals(self) -> Iterator[Signal]:
        for layer in self.watched(self.layers.routers):
            yield from (
                Signal(name, size=most_experts(self.context, layer), layer=layer) for name in ("squares", "rows")
            )

    def why_absent(self, tag: str, layer: str) -> str:
        return (
            "no expert's output was multiplied by its gate weight: a fused kernel applies it, or it weights the input"
        )

    def on_experts(self, event: ExpertsEvent) -> None:
        if self.topology.tensor.size > 1:
            raise Unreadable("under tensor parallelism each rank has only a part of each expert's output")
        squares = (
            token_norms(event.rows).flatten().to(self.context.stats.device).double().square() / event.rows.shape[-1]
        )
        chosen = event.expert_of_row.to(squares.device)
        self.add(event.layer, "squares", sum_per_expert(chosen, squares, event.experts))
        self.add(event.layer, "rows", sum_per_expert(chosen, torch.ones_like(squares), event.experts))

    def compute(self, totals: Totals) -> Values:
        for layer, stats in totals.layers.items():
            rms = [math.sqrt(ratio(*pair)) for pair in zip(stats["squares"], stats["rows"], strict=True)]
            if used := [value for value, rows in zip(rms, stats["rows"], strict=True) if rows]:
                median = extreme(used, statistics.median)
                yield f"expert_act_max_ratio/{layer}", ratio(extreme(used), median)
                yield f"expert_act_min_ratio/{layer}", ratio(extreme(used, min), median)
                yield f"expert_act_rms/{layer}", rms
