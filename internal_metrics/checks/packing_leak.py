"""`packing_leak`: where positions restart, the new document's first token can see the token before it."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..alerts.finding import Finding
from ..alerts.rule import check
from ..alerts.sample import BuiltinSample
from ..flops.modules import CROSS_ATTENTION
from ..hooks.attention.masks import hides_only_keys, square_mask
from ..hooks.batch import Batch
from ..hooks.events import AttentionEvent, BatchEvent
from ..hooks.types import AttnShape
from ..metrics.base import Context, Totals, Values
from ..parameters.norms import as_statistic
from ..signals.signal import Reduce, Signal
from ..signals.statistics import upload
from .base import Check

_HIDDEN = -50.0  # masks of -1e4 and even -100 are in use, and next to no weight is left below this
_CAUSES = {
    "no mask": "The attention call got neither cu_seqlens nor a mask that tells the documents apart",
    "mask": "The attention call's mask does not hide the other documents",
    "boundaries": "The attention kernel's cu_seqlens lack these boundaries",
}


CAUSES = ("no mask", "mask", "boundaries")
"""What a call had to keep documents apart: nothing, a mask, or the cumulative lengths of a varlen kernel."""


class Crossings(NamedTuple):
    """One attention layer, on all ranks."""

    boundaries: int
    """Where a document follows another."""
    crossed: int
    """At how many of them its first token sees the last of the one before."""
    both_ways: int
    """At how many of those that last token sees it too."""
    cause: str


class Packing(NamedTuple):
    """The layers of a sampled step that met a boundary, in the model's order."""

    layers: dict[str, Crossings]


class PackedDocuments(Check):
    """It does nothing unless the model is given `position_ids`. Then a call costs at most one small copy."""

    needs_softmax = False

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._layers = {
            name: number
            for number, name in enumerate(
                name
                for name in self.watched(self.layers.attentions)
                for module in [self.layers.attentions[name]]
                if not CROSS_ATTENTION.search(f"{name} {type(module).__name__}")
                and getattr(module, "is_cross_attention", False) is not True
            )
        }
        self._calls: dict[tuple, list[tuple[str, Tensor | None]]] = defaultdict(list)
        self._has_positions = False
        self._why_unchecked: str | None = None

    def kinds(self) -> Iterable[str]:
        return ("packing_leak",) if self._layers else ()

    def why_unchecked(self, kind: str) -> str | None:
        return self._why_unchecked if self._has_positions else None

    def signals(self) -> Iterator[Signal]:
        for layer in self._layers:
            yield from (Signal("counts", size=3, layer=layer), Signal("cause", Reduce.MAX, layer=layer))

    def begin_step(self) -> None:
        self._has_positions, self._why_unchecked = False, None

    def lost_events(self) -> None:
        self._why_unchecked = "an attention layer could not be read; its attention tags give the reason"

    def on_batch(self, event: BatchEvent) -> None:
        """Without positions there is nothing to check, and so nothing to excuse."""
        self._has_positions |= event.batch.positions is not None

    def on_attention(self, event: AttentionEvent) -> None:
        """Keep what the call's mask or boundaries say of neighbouring tokens."""
        layer, batch, _, shape = event
        if batch.positions is None or batch.shape is None or batch.shape[1] < 4 or layer not in self._layers:
            return
        if shape.mask is None:
            self._why_unchecked = f"the mask of {layer} cannot be read"
        elif not _lines_up(batch, shape):
            self._why_unchecked = f"the queries and keys of {layer} are not the tokens that position_ids describes"
        elif shape.documents is not None:
            self._keep(event, "boundaries", shape.documents[0].clone())
        elif shape.mask.neighbours is not None:
            self._keep(event, "mask", shape.mask.neighbours.clone())
        elif (dense := square_mask(shape)) is not None:
            self._keep(event, "mask", torch.stack([dense[:, 0].diagonal(side, 1, 2) for side in (-1, 1)]))
        elif hides_only_keys(shape):
            self._keep(event, "no mask", None)
        else:
            self._why_unchecked = f"the mask of {layer} cannot be read"

    def end_step(self) -> None:
        if not self._calls:
            return
        device = self.context.stats.device
        starts = {batch: _starts(batch) for batch in {key[0] for key in self._calls}}
        counts, numbers = [], []
        for (batch, cause, back, ahead, unpadded, *_), calls in self._calls.items():
            kept = [tensor for _, tensor in calls if tensor is not None]
            start = starts[batch].to(kept[0].device) if kept else starts[batch]
            if cause == "boundaries":
                sees = _same_document(torch.stack(kept), batch, unpadded)[:, None]
            else:
                sees = torch.stack(kept) if kept else start.new_ones(len(calls), 1, 1, 1)
                sees = sees if sees.dtype == torch.bool else sees > _HIDDEN
            crossed = start & sees[:, 0] & back
            found = torch.stack((start.expand_as(crossed), crossed, crossed & sees[:, -1] & ahead), 1).sum((2, 3))
            counts.append(as_statistic(found, device))
            numbers += [self._layers[layer] for layer, _ in calls]
        rows = torch.cat(counts).double()
        total = rows.new_zeros(len(self._layers), 3).index_add_(0, upload(numbers, device, torch.long), rows)
        for layer, row in zip(self._layers, total, strict=True):
            self.add(layer, "counts", row)

    def release(self) -> None:
        self._calls.clear()

    def compute(self, totals: Totals) -> Values:
        layers = {
            layer: Crossings._make((*map(round, stats["counts"]), CAUSES[int(stats["cause"][0])]))
            for layer, stats in totals.layers.items()
            if "cause" in stats and stats.get("counts", [0])[0]
        }
        if layers and totals.steps:
            order = sorted(layers, key=lambda layer: self._layers.get(layer, math.inf))
            totals.steps[-1].add_fact(Packing({layer: layers[layer] for layer in order}))
        return iter(())

    def _keep(self, event: AttentionEvent, cause: str, kept: Tensor | None) -> None:
        layer, batch, _, shape = event
        assert shape.mask is not None
        left, right = shape.mask.window
        form = () if kept is None else (kept.shape, kept.dtype, kept.device)
        unpadded = shape.rows * shape.queries != math.prod(batch.shape or ())
        self._calls[(batch, cause, left != 0, right != 0, unpadded, *form)].append((layer, kept))
        self.keep_largest(layer, "cause", CAUSES.index(cause))


def _lines_up(batch: Batch, shape: AttnShape) -> bool:
    """Whether a call is over the batch's tokens. A varlen kernel gets all in one row, or only the real ones."""
    assert batch.shape is not None
    if shape.documents is None:
        return batch.shape == (shape.rows, shape.queries) and shape.keys == shape.queries
    tokens = math.prod(batch.shape)
    return shape.keys == shape.queries and (
        shape.queries == tokens or (shape.queries < tokens and batch.real is not None)
    )


def _starts(batch: Batch) -> Tensor:
    """bool [rows, length - 1]: whether the next token begins a document. Padding does not count up on both sides."""
    assert batch.positions is not None
    positions = batch.positions.expand(batch.shape or ())
    step, own = positions.diff(), positions[:, 1:]
    counts_up = torch.nn.functional.pad(step == 1, (1, 1))
    starts = (step < 0) & ((own == 0) | (own == positions[:, :1])) & counts_up[:, :-2] & counts_up[:, 2:]
    if batch.real is not None:
        real = batch.real.to(starts.device)
        starts &= real[:, 1:] & real[:, :-1]
    if batch.labels is not None and batch.labels.shape == batch.shape:  # without labels, the row's end is filler
        labelled = (batch.labels >= 0).to(starts.device).cumsum(1)
        starts &= labelled[:, :-1] < labelled[:, -1:]
    return starts


def _same_document(boundaries: Tensor, batch: Batch, unpadded: bool) -> Tensor:
    """bool [calls, rows, length - 1]: whether each call's cumulative lengths join the next token to this one."""
    assert batch.shape is not None
    tokens = math.prod(batch.shape)
    joined = torch.ones(len(boundaries), tokens + 1, dtype=torch.bool, device=boundaries.device)
    joined.scatter_(1, boundaries.long().clamp(0, tokens), False)
    if unpadded and batch.real is not None:
        joined = joined[:, (batch.real.flatten().cumsum(0) - 1).to(joined.device)]
    return joined[:, :tokens].unflatten(1, batch.shape)[..., 1:]


@check(per_layer=False)
def packing_leak(sample: BuiltinSample) -> Iterator[Finding]:
    """Give attention a block-diagonal mask, or each document's cu_seqlens. With transformers, pass no attention_mask
    beside packed position_ids, not even one of all ones, and set use_cache=False.

    Fires when the first token of a packed document can see the last token of the one before.
    """
    packing = sample.fact(Packing)
    layers = {} if packing is None else packing.layers
    some_keep_apart = any(not layer.crossed for layer in layers.values())
    for order, (name, (boundaries, crossed, both_ways, cause)) in enumerate(layers.items()):
        # Beside layers that keep documents apart, one that looks both ways is cross-attention under another name.
        if crossed and not (some_keep_apart and both_ways == crossed):
            text = (
                f"position_ids restart within a row, but attention crosses {crossed} of {boundaries} such boundaries, "
                f"so packed documents see each other. {_CAUSES[cause]}"
            )
            yield Finding(name, crossed / boundaries, 0, text, severity=-order)
