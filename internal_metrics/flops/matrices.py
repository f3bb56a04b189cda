"""Which parameters are matrices, and to how many vectors a call applies them."""

import functools
import math
import re
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from torch import nn

from ..engines.shards import Shard
from ..parameters.table import Parameters

_NO_PRODUCT = re.compile(r"bias|A_log|embed|pos|token|scale|sink|modulation|weight_g$|original0$", re.IGNORECASE)
_NO_PRODUCT_CLASS = re.compile(r"Embedding(Bag)?$|Norm(\dd)?$")


class Matrices(NamedTuple):
    """Weights that are applied to the same vectors."""

    weights: int
    trainable: int
    widths: frozenset[int]
    """The sizes of their dimensions."""
    kind: Literal["linear", "convolution", "transposed", "unknown"]
    shards: tuple[Shard, ...]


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


def matrices_in(parameters: Parameters, layer: nn.Module) -> list[Shard]:
    """A layer's, with those of its children and adapters."""
    members = parameters.of(layer)
    return [m.shard for m in members if is_matrix(m.name, m.shard) and not looks_up(type(m.module).__name__)]


def as_matrices(shards: Iterable[Shard], kind: Literal["linear", "convolution", "transposed", "unknown"]) -> Matrices:
    """These parameters together."""
    shards = tuple(shards)
    weights = sum(math.prod(shard.shape) for shard in shards)
    trainable = sum(math.prod(shard.shape) for shard in shards if shard.trainable)
    return Matrices(weights, trainable, frozenset(size for shard in shards for size in shard.shape), kind, shards)


def is_matrix(name: str, shard: Shard) -> bool:
    """Whether a parameter may take part in a product, by its name and shape."""
    return len(shard.shape) > 1 and not _NO_PRODUCT.search(name)


@functools.lru_cache(maxsize=1024)
def looks_up(cls: str) -> bool:
    """Whether a class of this name has only tables or gains."""
    return bool(_NO_PRODUCT_CLASS.search(cls))
