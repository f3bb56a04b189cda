"""The matrices of a model: which module applies each, and to how many vectors a call of that module does."""

import functools
import math
import re
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

import torch
from torch import nn

from ..distributed.shards import Shard
from ..hooks.discovery.layers import Layers, Router
from ..hooks.discovery.wrappers import class_names, join, unadapted, wrapper_chain
from .direct_use import children_read_directly
from .parameters import Parameters

_NO_PRODUCT = re.compile(r"bias|A_log|embed|pos|token|scale|sink|modulation|weight_g$|original0$", re.IGNORECASE)
_NO_PRODUCT_CLASS = re.compile(r"Embedding(Bag)?$|Norm(\dd)?$")
_KEYS_AND_VALUES = re.compile(r"(k|v|kv|key|value)(_proj|_lin)?")
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
_PARAMETER_CONTAINERS = (nn.ParameterList, nn.ParameterDict, nn.utils.parametrize.ParametrizationList)
CROSS_ATTENTION = re.compile(r"cross|encoder_attn|EncDec", re.IGNORECASE)


class Matrices(NamedTuple):
    """Weights that are applied to the same vectors."""

    weights: int
    trainable: int
    widths: frozenset[int]
    """The sizes of their dimensions."""
    kind: Literal["linear", "convolution", "transposed", "unknown"]
    shards: tuple[Shard, ...]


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


class Experts(NamedTuple):
    """The weights behind each of a router's choices."""

    weights: tuple[float, ...]
    trainable: tuple[float, ...]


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
        self._routed = {module for router in layers.routers.values() for module in _routed_experts(router)}
        self._experts: dict[tuple[nn.Module, int], Experts] = {}
        self._distinct: dict[Experts, Experts] = {}
        self._visit("", layers.root, in_block=False)
        self.heads = self._find_heads(layers)
        self.followed = {*self.own, *self.children}
        self.weights = sum(matrices.weights for matrices in self.own.values())
        self.vocabularies = {
            matrices.shape[0]: _matrices([matrices], "linear")
            for module in (() if self.heads else layers.embeddings.values())
            if (matrices := self.shards.get(unadapted(module), {}).get("weight"))
            and len(matrices.shape) == 2
            and all(matrices.shape[0] not in own.widths for own in self.own.values())
        }
        """Without a head, the embeddings by their number of rows: the model may return logits from one of them."""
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

    def experts(self, router: Router, choices: int, ranks: int) -> Experts:
        """`ranks` may each hold a part of the experts. Routers with like experts get the same object."""
        if (router.module, choices) not in self._experts:
            groups = [self._each_expert(module, router, choices) for module in _routed_experts(router)]
            groups += [
                [(matrices.weights / shard.shape[0], matrices.trainable / shard.shape[0])] * shard.shape[0]
                for name, shard in self.shards.get(router.owner, {}).items()
                if len(shard.shape) == 3 and _is_matrix(name, shard) and (matrices := _matrices([shard], "linear"))
            ]
            total = torch.zeros(choices, 2, dtype=torch.float64, device="cpu")  # choices without weights come last
            for each in filter(None, groups):
                each = (each * ranks)[:choices]
                total[: len(each)] += torch.tensor(each, dtype=torch.float64, device="cpu")
            found = Experts(*map(tuple, total.T.tolist()))
            self._experts[router.module, choices] = self._distinct.setdefault(found, found)
        return self._experts[router.module, choices]

    def _each_expert(self, module: nn.Module, router: Router, choices: int) -> list[tuple[float, float]]:
        own = {member.shard for member in self._parameters.of(router.module)}
        if isinstance(module, nn.ModuleList | nn.ModuleDict):
            return [self._sizes(expert) for expert in module.children()]
        shards = [shard for shard in self._all_of(module) if shard not in own]
        held = min(
            (shard.shape[0] for shard in shards if len(shard.shape) == 3),
            default=vars(module).get("num_local_experts", choices),
        )
        matrices = _matrices(shards, "linear")
        return [(matrices.weights / held, matrices.trainable / held)] * held

    def _sizes(self, expert: nn.Module) -> tuple[float, float]:
        """Its weights, and those that train. There may be tens of thousands of experts, so this builds nothing."""
        weights = trainable = 0
        for part in expert.modules():
            for name, shard in self.shards.get(part, {}).items():
                if _is_matrix(name, shard) and not _looks_up(type(part).__name__):
                    weights += (size := math.prod(shard.shape))
                    trainable += size * shard.trainable
        return weights, trainable

    def _all_of(self, layer: nn.Module) -> list[Shard]:
        members = self._parameters.of(layer)
        return [m.shard for m in members if _is_matrix(m.name, m.shard) and not _looks_up(type(m.module).__name__)]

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
        return base if unadapted(leaf) is leaf else _matrices(self._all_of(leaf), base.kind)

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
        shards = [shard for key, shard in held.items() if _is_matrix(key, shard) and not any(map(_looks_up, classes))]
        if not isinstance(module, nn.Linear | nn.modules.conv._ConvNd):  # gains and tables broadcast over rows
            shards = [shard for shard in shards if shard.shape[0] > 1 and math.prod(shard.shape[1:]) > 1]
        if module in self._owners:
            shards = [shard for shard in shards if len(shard.shape) != 3]
        if not shards and not any(module.children()) and (size := _stated_size(module)):
            return Matrices(math.prod(size), 0, frozenset(size), "linear", ())  # quantized, or lent a tied weight
        dimensions = max((len(shard.shape) for shard in shards), default=0)
        if dimensions > 2 and any("Conv" in cls for cls in classes):
            return _matrices(shards, "transposed" if getattr(module, "transposed", False) else "convolution")
        stacked = (
            dimensions > 2
            and "shared" not in name
            and re.search("expert|moe", f"{name} {classes[0]} {' '.join(held)}", re.IGNORECASE)
        )
        return _matrices(shards, "unknown" if dimensions > 3 or stacked else "linear")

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


def positions(matrices: Matrices, source: Sequence[int], result: Sequence[int], in_block: bool) -> Sequence[int] | None:
    """The dimensions over which a module applied these matrices, given the shapes that it took and gave."""
    if matrices.kind == "unknown":
        return None
    if matrices.kind != "linear":
        shape = source if matrices.kind == "transposed" else result
        channels = len(shape) - len(matrices.shards[0].shape) + 1  # 0 if there is no batch dimension
        return (*shape[:channels], *shape[channels + 1 :]) if channels in (0, 1) else None
    for shape in (source, result):  # streams or groups, which share a matrix between them
        if len(shape) > 3 and shape[-1] not in matrices.widths and shape[-2] * shape[-1] in matrices.widths:
            return shape[:-2]
    fitting = [shape[:-1] for shape in (source, result) if shape and shape[-1] in matrices.widths]
    if len(source) == len(result) > 0 and source[1:-1] == result[1:-1] and fitting:
        return max(source[:-1], result[:-1], key=math.prod) if in_block else result[:-1]  # it may gather the sequence
    if fitting:
        return fitting[0 if in_block else -1]
    return source[:-1] if in_block and source else None


def _routed_experts(router: Router) -> list[nn.Module]:
    return [module for name, module in router.experts.items() if "shared" not in name.rpartition(".")[2]]


def _model_around(name: str, in_blocks: set[nn.Module], names: dict[nn.Module, str]) -> str:
    """The prefix of the nearest module, from `name` outwards, that has blocks."""
    while name and not any(names[module].startswith(f"{name}.") for module in in_blocks):
        name = name.rpartition(".")[0]
    return f"{name}." if name else ""


def _matrices(shards: Iterable[Shard], kind: Literal["linear", "convolution", "transposed", "unknown"]) -> Matrices:
    shards = tuple(shards)
    weights = sum(math.prod(shard.shape) for shard in shards)
    trainable = sum(math.prod(shard.shape) for shard in shards if shard.trainable)
    return Matrices(weights, trainable, frozenset(size for shard in shards for size in shard.shape), kind, shards)


def _is_matrix(name: str, shard: Shard) -> bool:
    return len(shard.shape) > 1 and not _NO_PRODUCT.search(name)


@functools.lru_cache(maxsize=1024)
def _looks_up(cls: str) -> bool:
    return bool(_NO_PRODUCT_CLASS.search(cls))


def _stated_size(module: nn.Module) -> tuple[int, int] | None:
    for names in (("in_features", "out_features"), ("input_size", "output_size")):
        inputs, outputs = (getattr(module, name, None) for name in names)
        if isinstance(inputs, int) and isinstance(outputs, int) and "Linear" in "".join(class_names(module)):
            return inputs, outputs
    return None
