"""`updates`: how far the step moved the weights, and how far LoRA has moved them in all."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..engines.shards import Shard
from ..hooks.discovery.wrappers import unadapted, unwrap
from ..hooks.types import Unreadable
from ..parameters.norms import WeightedSums, as_statistic, sums_of_squares
from ..signals.signal import Signal
from ..signals.statistics import upload
from .base import BaseMetric, Context, Totals, Values, ratio

SAMPLE = 65_536


def _stride(shape: tuple[int, ...]) -> int:
    """Sample every so-many-th element of the whole parameter: a step that visits all columns."""
    stride = max(1, math.ceil(math.prod(shape) / SAMPLE))
    while stride > 1 and math.gcd(stride, shape[-1]) > 1:
        stride += 1
    return stride


def _sample(shard: Shard) -> Tensor:
    """This rank's part of the sample, which is the same however the parameter is sharded."""
    stride, values, corner = _stride(shard.shape), shard.values, shard.corner
    if isinstance(corner, int) or values.shape[1:] == shard.shape[1:]:
        start = corner if isinstance(corner, int) else sum(corner[:1]) * math.prod(shard.shape[1:])
        return values.reshape(-1)[-start % stride :: stride]
    whole = torch.arange(0, math.prod(shard.shape), stride, device="cpu")
    places = torch.stack(torch.unravel_index(whole, shard.shape), 1) - torch.tensor(corner, device="cpu")
    places = places[((places >= 0) & (places < torch.tensor(values.shape, device="cpu"))).all(1)]
    return values[upload(places, values.device, torch.int64).unbind(1)]


def _widened(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))


class Updates(BaseMetric):
    """‖Δw‖/‖w‖ over each layer's trainable parameters, from a sample taken as the step begins and as it ends."""

    flags = ("updates",)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._before: dict[tuple[nn.Module, str], Tensor] = {}
        adapted = {
            layer: [part for part in module.modules() if isinstance(getattr(part, "lora_A", None), nn.ModuleDict)]
            for layer, module in context.parameters.groups.items()
        }
        self._adapted = {layer: parts for layer, parts in adapted.items() if parts}

    def signals(self) -> Iterator[Signal]:
        yield from (
            Signal(name, layer=layer) for layer in self.context.parameters.groups for name in ("change", "size")
        )
        yield from (Signal("squares", size=2, layer=f"{layer} lora") for layer in self._adapted)

    def tags(self) -> Iterator[tuple[str, str]]:
        yield from ((f"update_ratio/{layer}", layer) for layer in self.context.parameters.groups)
        yield from ((f"lora_delta_ratio/{layer}", f"{layer} lora") for layer in self._adapted)

    def why_absent(self, tag: str, layer: str) -> str:
        return "no adapter is active" if tag.startswith("lora") else "its parameters are frozen or all zero"

    def begin_step(self) -> None:
        parameters, master_of = self.context.parameters, self.context.parameters.master_of
        watched = {member.shard for module in parameters.groups.values() for member in parameters.of(module)}
        self._before = {
            (member.module, member.name): _sample(master_of(member.shard)).clone()
            for member in parameters.everything()
            if member.shard.trainable and member.shard in watched
        }
        deltas: dict[nn.Module, Tensor | None] = {}
        for layer, parts in self._adapted.items():
            self.context.guard(self, f"{layer} lora", self._add_lora, layer, parts, deltas)

    def end_step(self) -> None:
        parameters, device = self.context.parameters, self.context.stats.device
        parameters.refresh()
        shards = [self.context.parameters.master_of(parameters.shards[module][name]) for module, name in self._before]
        before = list(self._before.values())
        changes = [_widened(_sample(shard)) - _widened(old) for shard, old in zip(shards, before, strict=True)]
        term = {
            parameters.shards[module][name]: (position, size / math.ceil(size / _stride(shard.shape)) / shard.copies)
            for position, ((module, name), shard) in enumerate(zip(self._before, shards, strict=True))
            if (size := math.prod(shard.shape))
        }
        groups = {
            layer: [term[member.shard] for member in parameters.of(module) if member.shard in term]
            for layer, module in parameters.groups.items()
        }
        sums = WeightedSums(groups, device)
        for name, tensors in (("change", changes), ("size", before)):
            for layer, total in sums(sums_of_squares(tensors, device)).items():
                self.add(layer, name, total)

    def release(self) -> None:
        self._before = {}

    def compute(self, totals: Totals) -> Values:
        for layer, stats in totals.layers.items():
            if "squares" in stats:
                yield f"lora_delta_ratio/{layer.removesuffix(' lora')}", math.sqrt(ratio(*stats["squares"]))
            elif stats["size"][0]:
                yield f"update_ratio/{layer}", math.sqrt(stats["change"][0] / stats["size"][0])

    def _add_lora(self, layer: str, parts: list[nn.Module], known: dict[nn.Module, Tensor | None]) -> None:
        for part in parts:
            if part not in known:
                known[part] = self._lora_squares(part)
            if (squares := known[part]) is not None:
                self.add(f"{layer} lora", "squares", squares)

    def _lora_squares(self, part: Any) -> Tensor | None:
        """‖Σ scale · BA‖² and ‖W‖², without forming BA."""
        shards, device = self.context.parameters.shards, self.context.stats.device
        active = [name for name in part.active_adapters if name in part.lora_A]
        if not active:
            return None
        base = shards.get(unwrap(unadapted(part)), {}).get("weight")
        a, b = ([shards[unwrap(factor[name])]["weight"] for name in active] for factor in (part.lora_A, part.lora_B))
        if base is None or base.packed or hasattr(part, "parameter_name"):
            raise Unreadable("the weight that it adapts is packed, or is no plain matrix")
        if not all(shard.whole for shard in (base, *a, *b)):
            raise Unreadable("its LoRA factors are sharded, so their whole product is not at hand; see change_ratio")
        down = torch.cat(
            [shard.values.flatten(1).float() * part.scaling[name] for name, shard in zip(active, a, strict=True)]
        )
        up = torch.cat([shard.values.flatten(1).float() for shard in b], 1)
        delta = as_statistic(((down @ down.T) * (up.T @ up)).sum().clamp(min=0), device)
        return torch.stack([delta, sums_of_squares([base.values], device)[0]])
