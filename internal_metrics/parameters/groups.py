"""Name the parameters, and pool those of a block that differ only by a number, so that their count stays small."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from torch import nn

from ..engines.shards import Place, Shard
from ..hooks.discovery.layers import Layers
from ..hooks.discovery.wrappers import join, named_modules, unadapted, unwrap
from ..steps.parameters import Named
from .members import Members

_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")
_FEWEST_POOLED = 4
_MOST_SAMPLED = 4


class Group(NamedTuple):
    """Parameters of one shape that are judged together."""

    named: Named
    shape: tuple[int, ...]
    places: list[Place]
    sampled: list[Place]
    """The few whose elements stand for all."""
    layers: tuple[str, ...]
    """The watched layers that it is in."""
    lora: list[nn.Module]
    """For each of `sampled`, the LoRA layer whose base weight it is. Empty for any other parameter."""


def find_groups(parameters: Members, layers: Layers) -> list[Group]:
    """This rank's parameters in the model's order, each once."""
    routed = {part for module in parameters.experts for part in module.modules()}
    parts = {*layers.attentions, *layers.routers, *layers.mlps}
    blocks, alike = layers.blocks, defaultdict(list)
    for name, place, owner in _named(parameters, layers.root):
        numbers = list(_NUMBER.finditer(name))
        block = _enclosing(name, blocks)
        kept = len(block) if block else numbers[0].end() if numbers else 0
        pattern = name[:kept] + _NUMBER.sub("*", name[kept:])
        alike[pattern, parameters.shards[place[0]][place[1]].shape, block].append((name, place, owner))
    inside: dict[Shard, list[str]] = defaultdict(list)
    adapters: set[Shard] = set()
    for layer, module in {**blocks, **parameters.groups}.items():
        for member in parameters.of(module):
            inside[member.shard] += [layer] if layer in parameters.groups else []
            adapters |= {member.shard} if member.adapter else set()
    groups = []
    for (pattern, shape, block), found in alike.items():
        is_routed = found[0][1][0] in routed
        pooled = len(found) >= _FEWEST_POOLED or (is_routed and pattern != found[0][0])
        for members in [found] if pooled else [[one] for one in found]:
            name, (module, key), _ = members[0]
            shard, sampled = parameters.shards[module][key], members[:: -(-len(members) // _MOST_SAMPLED)]
            named = Named(
                pattern if pooled else name,
                block,
                _enclosing(name, parts),
                block.rpartition(".")[0] if block in layers.repeated else None,
                shard in adapters or "lora_" in name.lower(),
                is_routed,
                isinstance(module, nn.Embedding | nn.EmbeddingBag),
                len(shape) < 2,
            )
            lora = [
                owner for _, (held, _), owner in sampled if key == "weight" and held is not owner and _is_lora(owner)
            ]
            places = [place for _, place, _ in members]
            groups.append(Group(named, shape, places, [place for _, place, _ in sampled], tuple(inside[shard]), lora))
    return groups


def _named(parameters: Members, root: nn.Module) -> Iterator[tuple[str, Place, nn.Module]]:
    """Each parameter's name, its place, and the module of that name, which for an adapted layer is PEFT's."""
    seen = set()
    for prefix, owner in named_modules(root):
        for module in dict.fromkeys([unwrap(unadapted(owner)), owner]):
            for key, shard in parameters.shards.get(module, {}).items():
                if shard not in seen and all(shard.shape):
                    seen.add(shard)
                    yield join(prefix, key), (module, key), owner


def _enclosing(name: str, layers: set[str] | dict[str, nn.Module]) -> str | None:
    """The innermost of the layers that holds a parameter."""
    while name := name.rpartition(".")[0]:
        if name in layers:
            return name
    return None


def _is_lora(module: nn.Module) -> bool:
    return isinstance(getattr(module, "lora_A", None), nn.ModuleDict)
