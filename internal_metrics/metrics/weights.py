"""`weights`: as this step's forward uses them, before the optimizer changes them."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..engines.shards import Shard, Shards
from ..hooks.discovery.wrappers import join, named_modules
from ..parameters.members import Member
from ..parameters.norms import SquareSums, WeightedSums, as_statistic, sums_of_squares
from ..signals.signal import Reduce, Signal
from .base import BaseMetric, Context, Totals, Values

_RANGED = "A_log"  # the decay of linear attention and state-space layers


class _Plan(NamedTuple):
    """How the parameters add up to each family and layer. It serves until the shards change."""

    shards: Shards
    read: list[Shard]
    parameters: list[Tensor] | None
    """The same as tensors, if each is simply its parameter. That spares a call for each of very many."""
    squares: SquareSums | None
    sums: WeightedSums[tuple[str, str]]
    elements: dict[tuple[str, str], float]


class Weights(BaseMetric):
    """RMS of each layer's weights and, apart, of its adapters; the range of each `A_log`."""

    flags = ("weights",)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._plan: _Plan | None = None
        self._ranged = {
            join(name, _RANGED): module
            for name, module in named_modules(self.layers.root)
            if _RANGED in context.parameters.shards.get(module, {}) and self.config.watches(join(name, _RANGED))
        }
        self._expected = [(family, layer) for family, groups in self._members().items() for layer in groups]

    def signals(self) -> Iterator[Signal]:
        for family, layer in self._expected:
            yield from (Signal(family, layer=layer), Signal(f"{family} elements", layer=layer))
        for layer in self._ranged:
            yield Signal("range", Reduce.MAX, size=2, layer=layer)

    def tags(self) -> Iterator[tuple[str, str]]:
        yield from ((f"{family}/{layer}", layer) for family, layer in self._expected)
        yield from ((f"{family}/{layer}", layer) for layer in self._ranged for family in ("weight_min", "weight_max"))

    def why_absent(self, tag: str, layer: str) -> str:
        if self._is_quantized(layer):
            return "its weights are packed quantized codes"
        return "its parameters have no elements"

    def begin_step(self) -> None:
        plan, device = self._current_plan(), self.context.stats.device
        if plan.parameters and plan.squares:
            squares = plan.squares(plan.parameters)
        else:
            squares = sums_of_squares([shard.values for shard in plan.read], device)
        for (family, layer), total in plan.sums(squares).items():
            self.add(layer, family, total)
            self.add(layer, f"{family} elements", plan.elements[family, layer])
        alike: dict[object, dict[str, Tensor]] = defaultdict(dict)
        for layer, module in self._ranged.items():
            if (values := plan.shards[module][_RANGED].values).numel():
                alike[values.device, values.shape][layer] = values
        for group in alike.values():
            rows = torch.stack(list(group.values())).reshape(len(group), -1)
            ranges = as_statistic(torch.stack([-rows.amin(1), rows.amax(1)], 1), device)
            for layer, extremes in zip(group, ranges.unbind(), strict=True):
                self.keep_largest(layer, "range", extremes)

    def compute(self, totals: Totals) -> Values:
        for layer, stats in totals.layers.items():
            for family in ("weight_rms", "adapter_rms"):
                if family in stats and (elements := stats[f"{family} elements"][0]):
                    yield f"{family}/{layer}", math.sqrt(stats[family][0] / elements)
            if "range" in stats:
                yield f"weight_min/{layer}", -stats["range"][0]
                yield f"weight_max/{layer}", stats["range"][1]

    def _current_plan(self) -> _Plan:
        shards = self.context.parameters.shards
        if self._plan is None or self._plan.shards is not shards:
            groups = {
                (family, layer): [member.shard for member in members]
                for family, layers in self._members().items()
                for layer, members in layers.items()
                if family != "weight_rms" or not self._is_quantized(layer)
            }
            used = dict.fromkeys(shard for group in groups.values() for shard in group)
            index = {shard: position for position, shard in enumerate(used)}
            terms = {key: [(index[shard], 1 / shard.copies) for shard in group] for key, group in groups.items()}
            elements = {key: sum(s.values.numel() / s.copies for s in group) for key, group in groups.items()}
            sums = WeightedSums(terms, self.context.stats.device)
            plain = [shard.source for shard in used] if all(type(shard) is Shard for shard in used) else None
            squares = SquareSums(plain, self.context.stats.device) if plain else None
            self._plan = _Plan(shards, list(used), plain, squares, sums, elements)
        return self._plan

    def _is_quantized(self, layer: str) -> bool:
        if (module := self.context.parameters.groups.get(layer)) is None:
            return any(member.shard.packed for member in self.context.parameters.others().get(layer, ()))
        return any(member.shard.packed for member in self.context.parameters.of(module)) or any(
            name.endswith(("qweight", "weight_packed")) for name, _ in module.named_buffers()
        )

    def _members(self) -> dict[str, dict[str, list[Member]]]:
        parameters = self.context.parameters
        members: dict[str, dict[str, list[Member]]] = {"weight_rms": {}, "adapter_rms": {}}
        # A norm's weights are about 1, and would hide all others in the summary.
        others = {name: own for name, own in parameters.others().items() if any(len(m.shard.shape) > 1 for m in own)}
        for layer, own in (
            {name: parameters.of(module) for name, module in parameters.groups.items()} | others
        ).items():
            for member in own:
                members["adapter_rms" if member.adapter else "weight_rms"].setdefault(layer, []).append(member)
        return members
