"""This rank's shard of each parameter, by the layers that report on it."""

import operator
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from ..compat.dispatch import without_function_modes
from ..compat.tree import ModuleTree
from ..config import MetricsConfig
from ..engines.shards import Shard, Shards
from ..engines.topology import Topology
from ..engines.training import Training
from ..hooks.discovery.layers import Layers
from ..hooks.discovery.wrappers import join, named_modules, unadapted, unwrap

_LORA = re.compile(r"lora_", re.IGNORECASE)
_PROPERTIES: list[Callable[[Any], object]] = [
    *map(operator.attrgetter, ("requires_grad", "dtype", "device")),
    torch.Tensor.numel,
]


class Member(NamedTuple):
    """One parameter of a layer."""

    module: nn.Module
    name: str
    shard: Shard
    adapter: bool


class Members:
    """Weights, gradients and updates are given for each block, attention layer, router and MLP."""

    def __init__(self, training: Training, layers: Layers, topology: Topology, config: MetricsConfig) -> None:
        self._training, self._topology = training, topology
        self.experts = [module for router in layers.routers.values() for module in router.experts.values()]
        routers = {name: router.module for name, router in layers.routers.items()}
        groups = {**layers.blocks, **layers.attentions, **layers.attention_parents, **routers, **layers.mlps}
        self._modules: dict[nn.Module, list[tuple[nn.Module, bool]]] = {}
        self._tree = ModuleTree(layers.root)
        self._find_shards()
        self.groups = {name: module for name, module in groups.items() if config.watches(name) and self.of(module)}
        self._others = {
            name: found for name, found in self._outside(layers.root, groups).items() if config.watches(name)
        }

    def others(self) -> dict[str, list[Member]]:
        """The parameters of no group, such as a patch embedding's or a final norm's, by their outermost module.

        One whose module also holds a group, such as a class token, goes by its own name.
        """
        return {
            name: [
                Member(module, key, self.shards[module][key], adapter)
                for module, key, adapter in places
                if key in self.shards.get(module, {})
            ]
            for name, places in self._others.items()
        }

    def _outside(self, root: nn.Module, groups: dict[str, nn.Module]) -> dict[str, list[tuple[nn.Module, str, bool]]]:
        left = {member.shard: member for member in self.everything() if all(member.shard.shape)}
        for member in (member for module in groups.values() for member in self.of(module)):
            left.pop(member.shard, None)
        above = {name[:end] for name in groups for end, mark in enumerate(f"{name}.") if mark == "."}
        found: dict[str, list[tuple[nn.Module, str, bool]]] = {}
        for prefix, owner in named_modules(root) if left else ():
            for module in dict.fromkeys([unwrap(unadapted(owner)), owner]):
                for key in (key for key, shard in self.shards.get(module, {}).items() if left.pop(shard, None)):
                    name = join(prefix, key)
                    starts = (name[:end] for end, mark in enumerate(f"{name}.") if mark == ".")
                    place = next((start for start in starts if start not in above), name)
                    found.setdefault(place, []).append((module, key, bool(_LORA.search(name))))
        return {name: places for name, places in found.items() if name != "total"}

    def refresh(self, *, force: bool = False) -> None:
        """Find the shards anew if a parameter has been added, replaced, frozen, unfrozen, resized, cast or moved."""
        held = self._tree.parameters()
        if (
            force
            or len(held) != len(self.tensors)
            or not all(map(operator.is_, held, self.tensors))
            or self._describe(held) != self._described
        ):
            self._find_shards()

    def refresh_trainable(self) -> None:
        """A quicker `refresh`, for when nothing but freezing or unfreezing can have happened since the last."""
        if self._has_lazy or list(map(_PROPERTIES[0], self.tensors)) != self._described[0]:
            self._find_shards()

    def _describe(self, held: list[Any]) -> list[list[object]]:
        """In flat lists, since a tuple for each of many parameters would keep the garbage collector busy."""
        with without_function_modes():  # a lazy parameter would refuse to tell its size
            return [list(map(read, held)) for read in _PROPERTIES]

    def _find_shards(self) -> None:
        self.shards: Shards = self._training.local_shards(self._topology, self.experts)
        """Replaced, and never changed, when `refresh` finds them anew."""
        self._members: dict[nn.Module | None, list[Member]] = {}
        self.tensors = self._tree.parameters()
        """What the modules hold. A tied parameter is there once for each."""
        self._has_lazy = any(map(nn.parameter.is_lazy, self.tensors))
        self._described = self._describe(self.tensors)
        self.trainable_count = self._described[0].count(True)
        self.device = self._find_device()
        """Where statistics are kept: where the forward pass runs, if that device has float64."""

    def of(self, layer: nn.Module) -> list[Member]:
        """A layer's parameters, each once."""
        if layer not in self._modules:
            self._modules[layer] = list(_owners(layer))
        return self._list(layer, self._modules[layer])

    def master_of(self, shard: Shard) -> Shard:
        """What the optimizer updates: an engine's float32 copy of a parameter, or else the parameter itself."""
        return self._training.master_of(shard)

    def everything(self) -> list[Member]:
        """All of this rank's parameters, each once."""
        return self._list(None, ((module, False) for module in self.shards))

    def _list(self, layer: nn.Module | None, owners: Iterable[tuple[nn.Module, bool]]) -> list[Member]:
        if layer not in self._members:
            members = {
                shard: Member(module, name, shard, adapter or bool(_LORA.match(name)))
                for module, adapter in owners
                for name, shard in self.shards.get(module, {}).items()
            }
            self._members[layer] = list(members.values())
        return self._members[layer]

    def _find_device(self) -> torch.device:
        stated = self._training.compute_device()
        devices = [stated] if stated else [member.shard.values.device for member in self.everything()]
        if devices and all(device.type == "meta" for device in devices):
            return devices[0]
        return next((device for device in devices if device.type not in ("cpu", "mps", "meta")), torch.device("cpu"))


def _owners(layer: nn.Module) -> Iterator[tuple[nn.Module, bool]]:
    """The modules that hold a layer's parameters, and whether each belongs to an adapter."""
    adapters: set[nn.Module] = set()
    for name, module in named_modules(layer):
        base = unadapted(module)
        if base is not module and not hasattr(module, "modules_to_save"):  # there, a copy stands in for the original
            adapters.update(set(module.modules()) - set(base.modules()))
            yield base, False
        yield module, module in adapters or bool(_LORA.search(name))
