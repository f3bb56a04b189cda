"""Fold the sampled weights of each part of a layer into a few sums, with LoRA layers as their effective weights."""

import math
import zlib
from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ..engines.topology import Topology
from ..signals.statistics import upload
from .lora import Adapted, EffectiveWeights, adapted
from .sample import signs
from .table import Parameters

_PACKED = "its weights are quantized, offloaded or of a tensor subclass, in a form that cannot be sampled"
_OTHER_ADAPTER = "its effective weight is known only for PEFT's LoRA and DoRA on linear layers"
_STAGED = "its LoRA factors are sharded within a pipeline stage"


class Part(NamedTuple):
    """The parameters that are in the same watched layers, such as a block and its attention layer."""

    name: str
    layers: tuple[str, ...]
    rows: list[int]
    """Its groups, and after all groups, its LoRA layers."""
    reasons: list[str]
    """For each row, why it is unreadable if it is."""
    signature: int
    """Of its parameters' names and shapes."""


class Reading(NamedTuple):
    """The sample at one moment."""

    rows: Tensor
    factors: Tensor
    """What `EffectiveWeights.read` gave."""


class _Plan(NamedTuple):
    scales: list[float]
    factors: Tensor
    parts: Tensor


class Sketcher:
    """Where LoRA's factors are sharded, the caller sums `Reading.factors` over ranks for the `lora_` methods."""

    def __init__(self, parameters: Parameters, topology: Topology) -> None:
        self.sample = parameters.sample
        self._parameters, groups, shards = parameters, self.sample.groups, parameters.shards
        self._adapted: list[Adapted] = []
        self._bases: list[int] = []  # the group of each
        for number, group in enumerate(groups):
            found = [adapted(module, shards) for module in group.lora] if group.layers else []
            if all(found):
                self._adapted += filter(None, found)
                self._bases += [number] * len(found)
        self._is_sharded = any(
            not (shard.whole or shard.packed)
            or (shard.copies < topology.stage_ranks and not groups[base].named.is_routed)
            for layer, base in zip(self._adapted, self._bases, strict=True)
            for shard in (shards[module][name] for module, name in layer.places)
        )
        unknown = _OTHER_ADAPTER
        if self._is_sharded and topology.pipeline.size > 1:
            self._adapted, self._bases, unknown = [], [], _STAGED
        self._lora = EffectiveWeights(self._adapted, shards) if self._adapted else None
        self.sent_size = self._lora.size if self._lora and self._is_sharded else 0
        """The length of `Reading.factors`, if they must be summed over ranks."""
        self.row_count = len(groups) + len(self._adapted)
        replaced = {place for layer in self._adapted for place in layer.places}
        self._is_replaced = [not replaced.isdisjoint(group.sampled) for group in groups]
        self._is_unknown = [g.named.is_adapter and not done for g, done in zip(groups, self._is_replaced, strict=True)]
        self._stage_ranks = topology.stage_ranks
        self.parts = self._find_parts(unknown)
        part_of = {row: number for number, part in enumerate(self.parts) for row in part.rows}
        self._part_of = [part_of.get(row, len(self.parts)) for row in range(self.row_count)]
        names = (
            f"{groups[base].named.name} {number - self._bases.index(base)}" for number, base in enumerate(self._bases)
        )
        self._lora_signs = signs(names, self._lora.side**2) if self._lora else None
        self._plans: dict[str, _Plan] = {}

    def read(self, phase: str, device: torch.device) -> Reading:
        """The weights as they are now."""
        rows = self.sample.read(phase, device)
        if self._lora is None:
            return Reading(rows, rows)
        return Reading(rows, self._lora.read(self._parameters.shards, device, as_share=self._is_sharded))

    def trainable(self) -> list[bool]:
        """By row. A LoRA layer is if any of its parameters is."""
        shards, own = self._parameters.shards, self.sample.trainable()
        return own + [any(shards[module][name].trainable for module, name in layer.places) for layer in self._adapted]

    def unreadable(self) -> list[bool]:
        """By row."""
        own = [unknown or not plain for unknown, plain in zip(self._is_unknown, self.sample.is_readable, strict=True)]
        return own + [self._lora is not None and not self._lora.is_readable(n) for n in range(len(self._adapted))]

    def sketches(self, reading: Reading, width: int) -> Tensor:
        """[parts, width]: this rank's term of a sum over all."""
        rows, sample = reading.rows, self.sample
        scales = [math.sqrt(weight) / copies for weight, copies in zip(sample.rows.weights, sample.copies, strict=True)]
        sketches = self._folded("groups", rows, sample.signs(rows.device), scales, width)
        if self._lora is None or self._is_sharded:
            return sketches
        return sketches + self.lora_sketches(reading.factors, width) / self._stage_ranks

    def squares(self, before: Reading, now: Reading) -> Tensor:
        """[2, rows]: this rank's terms of ‖before‖² and ‖now − before‖²."""
        sample = self.sample
        weights = [weight / copies for weight, copies in zip(sample.rows.weights, sample.copies, strict=True)]
        squares = functional.pad(_squares(before.rows, now.rows, weights), (0, len(self._adapted)))
        if self._lora is None or self._is_sharded:
            return squares
        return squares + self.lora_squares(before.factors, now.factors) / self._stage_ranks

    def lora_sketches(self, factors: Tensor, width: int) -> Tensor:
        """What the LoRA layers add to `sketches`."""
        assert self._lora is not None
        assert self._lora_signs is not None
        scales = [math.sqrt(weight) for weight in self._lora_weights()]
        return self._folded("lora", self._lora.effective(factors), self._lora_signs, scales, width)

    def lora_squares(self, before: Tensor, now: Tensor) -> Tensor:
        """What the LoRA layers add to `squares`."""
        assert self._lora is not None
        squares = _squares(self._lora.effective(before), self._lora.effective(now), self._lora_weights())
        return functional.pad(squares, (len(self.sample.groups), 0))

    def _lora_weights(self) -> list[float]:
        assert self._lora is not None
        groups = (self.sample.groups[base] for base in self._bases)
        return [w * len(group.places) / len(group.sampled) for w, group in zip(self._lora.weights, groups, strict=True)]

    def _folded(self, kind: str, rows: Tensor, row_signs: Tensor, scales: list[float], width: int) -> Tensor:
        """Multiply each row by its signs and its scale, cut it into pieces of `width`, and add them to its part."""
        device, plan = rows.device, self._plans.get(kind)
        if plan is None or plan.scales != scales or plan.factors.device != device:
            parts = self._part_of[: len(rows)] if kind == "groups" else self._part_of[-len(rows) :]
            on_device = upload(row_signs, device, torch.int8) if row_signs.is_cpu else row_signs
            factors = on_device * upload(scales, device)[:, None]
            plan = self._plans[kind] = _Plan(scales, factors, upload(parts, device, torch.int64))
        rows = rows * plan.factors
        if rest := -rows.shape[1] % width:
            rows = functional.pad(rows, (0, rest))
        sketches = rows.new_zeros(len(self.parts) + 1, width)  # the last is of no part
        return sketches.index_add_(0, plan.parts, rows.view(len(rows), -1, width).sum(1))[:-1]

    def _find_parts(self, unknown: str) -> list[Part]:
        groups, side = self.sample.groups, self._lora.side if self._lora else 0
        rows: dict[tuple[str, ...], list[tuple[int, str, object]]] = defaultdict(list)
        for row, group in enumerate(groups):
            if group.layers and not self._is_replaced[row]:
                reason = unknown if self._is_unknown[row] else _PACKED
                rows[group.layers].append((row, reason, (group.named.name, group.shape, len(group.places))))
        for row, base in enumerate(self._bases, len(groups)):
            rows[groups[base].layers].append((row, _PACKED, (groups[base].named.name, groups[base].shape, side)))
        return [
            Part(
                " ".join(layers),
                layers,
                [row for row, _, _ in found],
                [reason for _, reason, _ in found],
                zlib.crc32(repr([described for _, _, described in found]).encode()),
            )
            for layers, found in rows.items()
        ]


def _squares(before: Tensor, now: Tensor, weights: list[float]) -> Tensor:
    return torch.stack([before, now - before]).square_().sum(2) * upload(weights, before.device)
