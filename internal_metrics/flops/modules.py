"""The matrices of a model: which module applies each."""

import math
import re
from typing import NamedTuple

import torch
from torch import nn

from ..hooks.discovery.layers import Layers
from ..hooks.discovery.wrappers import class_names, join, unadapted, wrapper_chain
from ..parameters.table import Parameters
from .direct_use import children_read_directly
from .experts import ExpertSizes, routed_experts
from .matrices import Matrices, as_matrices, is_matrix, looks_up, matrices_in

_KEYS_AND_VALUES = re.compile(r"(k|v|kv|key|value)(_proj|_lin)?")
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
_PARAMETER_CONTAINERS = (nn.ParameterList, nn.ParameterDict, nn.utils.parametrize.ParametrizationList)
CROSS_ATTENTION = re.compile(r"cross|encoder_attn|EncDec", re.IGNORECASE)


class Child(NamedTuple):
    """A linear or convolutional layer, whose parent may do its work without calling it."""

    module: nn.Module
    matrices: Matrices
    is_read: bool
    """Whether the parent's code takes its weight."""


class Head(NamedTuple):
    """An output head, which a fused loss does not call."""

    module: nn.Module
    matrices: Matrices
    beside: frozenset[nn.Module]
    """The followed modules of the model that it belongs to."""


class ModelMatrices:
    """Valid for as long as `parameters.shards` is the same object. Routed experts are never followed one by one."""

    def __init__(self, layers: Layers, parameters: Parameters) -> None:
        self._parameters, self.shards = parameters, parameters.shards
        self.own: dict[nn.Module, Matrices] = {}
        self.children: dict[nn.Module, list[Child]] = {}
        self.names: dict[nn.Module, str] = {}
        self.in_blocks: set[nn.Module] = set()
        self.scripted: list[str] = []
        """TorchScript modules with matrices, inside which no hook runs."""
        self._blocks = set(layers.repeated.values())
        self._routers = {router.module for router in layers.routers.values()}
        self._owners = {router.owner for router in layers.routers.values()}
        self._routed = {module for router in layers.routers.values() for module in routed_experts(router)}
        self.experts = ExpertSizes(parameters)
        self._visit("", layers.root, in_block=False)
        self.heads = self._find_heads(layers)
        self.followed = {*self.own, *self.children}
        self.weights = sum(matrices.weights for matrices in self.own.values())
        self.vocabularies = {
            matrices.shape[0]: as_matrices([matrices], "linear")
            for module in (() if self.heads else layers.embeddings.values())
            if (matrices := self.shards.get(unadapted(module), {}).get("weight"))
            and len(matrices.shape) == 2
            and all(matrices.shape[0] not in own.widths for own in self.own.values())
        }
        """Without a head, the embeddings by their number of rows: the model may return logits from one of them."""
        outside = (module for module in self.names if self.vocabularies and module not in self.in_blocks)
        read = frozenset().union(*(children_read_directly(m) for m in outside if next(m.children(), None) is not None))
        self.tied_by_hand = [name for name in layers.embeddings if name.rpartition(".")[2] in read]
        """Those of them whose weight the model's own code takes, as in `x @ self.wte.weight.T`."""
        self.followed |= {layers.root} if self.vocabularies else set()
        self.on_memory = {
            part
            for name, attention in layers.attentions.items()
            if CROSS_ATTENTION.search(name)
            for key, child in attention.named_children()
            if _KEYS_AND_VALUES.fullmatch(key)
            for part in child.modules()
        }
        """The projections that cross-attention applies to the encoder's tokens, not to its own."""

    def _visit(self, name: str, module: nn.Module, in_block: bool) -> None:
        if module in self.names:
            return
        self.names[module] = name
        if module in self._routed:
            for key, child in module.named_children():
                if child in self._routers:
                    self._visit(join(name, key), child, in_block)
            return
        if isinstance(module, torch.jit.ScriptModule):
            self.scripted += [name] if any(parameter.ndim > 1 for parameter in module.parameters()) else []
            return
        if in_block := in_block or module in self._blocks:
            self.in_blocks.add(module)
        for key, child in module.named_children():
            if key != "parametrizations" and not isinstance(child, _PARAMETER_CONTAINERS):
                self._visit(join(name, key), child, in_block)
        if (own := self._own_matrices(name, module)).weights or module in self._routers:
            self.own[module] = own
        if isinstance(module, _CONTAINERS) or len(wrapper_chain(module)) > 1 or unadapted(module) is not module:
            return
        leaves = {key: child for key, child in module.named_children() if self._is_leaf(child)}
        if leaves:
            read = children_read_directly(module)
            self.children[module] = [Child(child, self._whole(child), key in read) for key, child in leaves.items()]

    def _is_leaf(self, module: nn.Module) -> bool:
        base = unadapted(module)
        return base in self.own and base not in self.children and base not in self._routers

    def _whole(self, leaf: nn.Module) -> Matrices:
        """With its adapters."""
        base = self.own[unadapted(leaf)]
        return base if unadapted(leaf) is leaf else as_matrices(matrices_in(self._parameters, leaf), base.kind)

    def _own_matrices(self, name: str, module: nn.Module) -> Matrices:
        classes = class_names(module)
        held = dict(self.shards.get(module, {}))
        for key, child in module.named_children():
            if key == "parametrizations" or isinstance(child, _PARAMETER_CONTAINERS):
                held |= {
                    f"{key}.{path}.{own}": shard
                    for path, part in child.named_modules()
                    for own, shard in self.shards.get(part, {}).items()
                }
        shards = [shard for key, shard in held.items() if is_matrix(key, shard) and not any(map(looks_up, classes))]
        if not isinstance(module, nn.Linear | nn.modules.conv._ConvNd):  # gains and tables broadcast over rows
            shards = [shard for shard in shards if shard.shape[0] > 1 and math.prod(shard.shape[1:]) > 1]
        if module in self._owners:
            shards = [shard for shard in shards if len(shard.shape) != 3]
        if not shards and not list(module.children()) and (size := _stated_size(module)):
            return Matrices(math.prod(size), 0, frozenset(size), "linear", ())  # quantized, or lent a tied weight
        dimensions = max((len(shard.shape) for shard in shards), default=0)
        if dimensions > 2 and any("Conv" in cls for cls in classes):
            return as_matrices(shards, "transposed" if getattr(module, "transposed", False) else "convolution")
        stacked = (
            dimensions > 2
            and "shared" not in name
            and re.search("expert|moe", f"{name} {classes[0]} {' '.join(held)}", re.IGNORECASE)
        )
        return as_matrices(shards, "unknown" if dimensions > 3 or stacked else "linear")

    def _find_heads(self, layers: Layers) -> list[Head]:
        """Discovery names one, but a copy of the model beside it, such as a teacher, has its own."""
        keys = {name.rpartition(".")[2] for name in layers.heads}
        return [
            Head(child, self._whole(child), frozenset(part for part, at in self.names.items() if at.startswith(prefix)))
            for parent, name in self.names.items()
            if parent not in self.in_blocks and parent not in self._routed
            for key, child in parent.named_children()
            if key in keys and not key.isdigit() and self._is_leaf(child)
            for prefix in [_model_around(name, self.in_blocks, self.names)]
        ]


def _model_around(name: str, in_blocks: set[nn.Module], names: dict[nn.Module, str]) -> str:
    """The prefix of the nearest module, from `name` outwards, that has blocks."""
    while name and not any(names[module].startswith(f"{name}.") for module in in_blocks):
        name = name.rpartition(".")[0]
    return f"{name}." if name else ""


def _stated_size(module: nn.Module) -> tuple[int, int] | None:
    for names in (("in_features", "out_features"), ("input_size", "output_size")):
        inputs, outputs = (getattr(module, name, None) for name in names)
        if isinstance(inputs, int) and isinstance(outputs, int) and "Linear" in "".join(class_names(module)):
            return inputs, outputs
    return None
