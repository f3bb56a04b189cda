"""`attn_lse`, `attn_logits` and `attn_entropy`."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ..catalog import extreme
from ..hooks.batch import Batch
from ..hooks.buffer import Buffer
from ..hooks.events import AttentionEvent
from ..hooks.types import AttnShape, Unreadable, Wanted
from ..signals.signal import Reduce, Signal
from .base import BaseMetric, Context, Totals, Values, ratio

_UNDECLARED_HEADS = 256
_MAXIMA = ("attn_max_lse", "attn_max_logits")


def heads_are_divided(context: Context, layer: str, shape: AttnShape) -> bool:
    """Whether each tensor-parallel rank has its own heads of an attention layer."""
    size, layers = context.topology.tensor.size, context.layers
    if size == 1:
        return False
    if layers.heads_of(layer) in (shape.heads * size, shape.heads * size * context.topology.context.size):
        return True
    # Some set-ups divide the module's own count, so look at the width of its output projection.
    parent = layers.parent_of(layer)
    module = layers.attentions[layer] if parent is None else parent
    matrices = [member.shard for member in context.parameters.of(module) if len(member.shard.shape) == 2]
    return any(shard.shape[1] == shape.heads * size * shape.v_dim and not shard.whole for shard in matrices)


class Attention(BaseMetric):
    """Per-head maxima and mean entropy over real queries."""

    flags = ("attn_lse", "attn_logits", "attn_entropy")

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.wanted = Wanted(self.config.attn_lse, self.config.attn_logits, self.config.attn_entropy)
        self._lses: Buffer[object, tuple[str, int, Tensor]] = Buffer(self._reduce_lses)

    def signals(self) -> Iterator[Signal]:
        for layer in self.watched(self.layers.attentions):
            heads = self.layers.heads_of(layer) or _UNDECLARED_HEADS
            heads *= self.topology.tensor.size
            for name, wanted in zip(_MAXIMA, self.wanted, strict=False):
                if wanted:
                    yield Signal(name, Reduce.MAX, size=heads, layer=layer)
            if self.wanted.entropy:
                yield from (Signal(name, size=heads, layer=layer) for name in ("entropy", "queries"))

    def why_absent(self, tag: str, layer: str) -> str:
        return f"{super().why_absent(tag, layer)}, or its backend cannot give this statistic"

    def on_attention(self, event: AttentionEvent) -> None:
        """Reduce one call to a value per head."""
        layer, batch, result, shape = event
        first = self._first_head(layer, batch, shape)
        if self.config.attn_lse and "softmax_lse" in result:
            lse = result["softmax_lse"]
            self._lses.hold((lse.shape, lse.device), (layer, first, lse), lse.numel())
        if self.config.attn_logits and "max_logits" in result:
            self.keep_largest(layer, "attn_max_logits", result["max_logits"], first)
        if self.config.attn_entropy and "entropy" in result:
            device = self.context.stats.device
            self.add(layer, "entropy", result["entropy"].sum(2).to(device).sum(0, dtype=torch.float64), first)
            self.add(layer, "queries", (~result["softmax_lse"].isneginf()).sum((0, 2)), first)

    def end_step(self) -> None:
        self._lses.flush()

    def release(self) -> None:
        self._lses.clear()

    def compute(self, totals: Totals) -> Values:
        for layer, stats in totals.layers.items():
            for family in _MAXIMA:
                if family in stats and (largest := extreme(stats[family])) != -math.inf:
                    yield f"{family}/{layer}", largest
                    yield f"{family}_by_head/{layer}", stats[family]
            if sum(stats.get("queries", ())):
                by_head = [ratio(*pair) for pair in zip(stats["entropy"], stats["queries"], strict=True)]
                yield f"attn_entropy/{layer}", sum(stats["entropy"]) / sum(stats["queries"])
                yield f"attn_min_entropy/{layer}", extreme(by_head, min)
                yield f"attn_entropy_by_head/{layer}", by_head

    def _reduce_lses(self, _: object, calls: list[tuple[str, int, Tensor]]) -> None:
        maxima = torch.stack([lse for _, _, lse in calls]).amax((1, 3))
        for (layer, first, _), by_head in zip(calls, maxima.unbind(), strict=True):
            self.keep_largest(layer, "attn_max_lse", by_head, first)

    def _first_head(self, layer: str, batch: Batch, shape: AttnShape) -> int:
        topology = self.topology
        part = topology.tensor.rank if heads_are_divided(self.context, layer, shape) else 0
        if topology.context.size > 1 and batch.shape is not None:
            if shape.queries == batch.shape[1] * topology.context.size:  # Ulysses: all tokens, some heads
                part = part * topology.context.size + topology.context.rank
            elif shape.keys <= shape.queries:
                raise Unreadable("under context parallelism each of its kernel calls sees only some of the keys")
        return part * shape.heads
