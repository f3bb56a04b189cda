"""How many parameters a model has, from what one rank knows. No tensor's elements are read."""

import math
from collections import Counter
from typing import Any

import torch
from torch import nn

from ..engines.shards import Shard, shape_of
from ..engines.topology import Topology
from ..hooks.discovery.wrappers import class_names, is_megatrons


def model_size(root: nn.Module, shards: list[Shard], topology: Topology, shown: Topology) -> dict[str, Any]:
    """The parameters' count and types. A count that may be wrong is left out.

    Args:
        root: The bare model, or this rank's pipeline stage.
        shards: Its parameters, with a tied one once.
        topology: How the ranks divide the work.
        shown: As much of that as the parameters' own DTensors show.
    """
    by_dtype: Counter[str] = Counter()
    for shard in shards:
        by_dtype[str(shard.values.dtype).removeprefix("torch.")] += math.prod(shard.shape)
    size: dict[str, Any] = {}
    is_lazy = any(map(nn.parameter.is_lazy, root.parameters()))
    if not (is_lazy or _is_cut_unseen(root, shards, topology, shown) or _is_packed_unseen(root, shards)):
        scope = "_of_this_stage" if topology.pipeline.size > 1 else ""
        size[f"parameters{scope}"] = by_dtype.total()
        size[f"trainable{scope}"] = sum(math.prod(shard.shape) for shard in shards if shard.trainable)
    if by_dtype:
        size["dtype"] = ", ".join(dtype for dtype, _ in by_dtype.most_common())
    return size


def _is_cut_unseen(root: nn.Module, shards: list[Shard], topology: Topology, shown: Topology) -> bool:
    """Whether other ranks may hold parts of this stage that the shards' shapes leave out."""
    if topology.world == 1:
        return False
    if topology.expert.size > shown.expert.size or "PipelineModule" in class_names(root):  # DeepSpeed's stages
        return True
    if any(map(is_megatrons, root.modules())):
        return False
    if any(getattr(shard.parameter, "tensor_model_parallel", False) for shard in shards):
        return topology.tensor.size == 1  # cut, but among how many ranks is not known
    return topology.tensor.size > shown.tensor.size


def _is_packed_unseen(root: nn.Module, shards: list[Shard]) -> bool:
    """Whether quantization may hide weights: several in one element, or in buffers."""
    stated = [shard for shard in shards if getattr(shard.parameter, "quant_state", None) is not None]
    if stated:  # bitsandbytes in 4 bits keeps each weight's real shape, which a sharding engine may not pass on
        return any(shard.shape != shape_of(shard.parameter) for shard in stated)
    dtypes = {shard.values.dtype for shard in shards}
    if method := getattr(root, "quantization_method", None):
        return method != "bitsandbytes" or torch.int8 not in dtypes
    return not dtypes.isdisjoint((torch.uint8, torch.int32))
