"""FSDP1 (`FullyShardedDataParallel`) and FSDP2 (`fully_shard`)."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..distributed.shards import Gradient, Place, Shard
from ..distributed.topology import Topology
from ..hooks.compat import fsdp
from .base import Adapter
from .dtensor import dtensor_shard


class Fsdp1(Adapter):
    """A rank holds one span of a flat parameter, in which the modules' own lie end to end."""

    def compute_device(self) -> torch.device | None:
        return fsdp.fsdp1_offload_device(self.model)

    def shards(self, topology: Topology) -> Mapping[Place, Shard | None]:
        found: dict[Place, Shard | None] = dict.fromkeys(fsdp.fsdp1_flat_parameters(self.model))
        for piece in fsdp.fsdp1_pieces(self.model):
            copies = topology.stage_ranks / piece.ranks
            shard = _FlatShard(piece, tuple(piece.shape), piece.trainable(), copies, piece.start)
            found |= dict.fromkeys(piece.places, shard)
        return found


class _FlatShard(Shard):
    @property
    def values(self) -> Tensor:
        return self.source.values()

    def gradient(self) -> Gradient | None:
        grad = self.source.gradient()
        return None if grad is None else Gradient(grad, self.copies)


class Fsdp2(Adapter):
    """The shards are DTensors, but a module holds the gathered parameter in their place while it runs."""

    def parameter_meshes(self) -> Mapping[Place, Any]:
        return {(module, name): mesh for module, name, _, mesh in fsdp.fsdp2_parameters(self.model)}

    def compute_device(self) -> torch.device | None:
        return fsdp.fsdp2_offload_device(self.model)

    def shards(self, topology: Topology) -> Mapping[Place, Shard | None]:
        held = {(module, name): parameter for module, name, parameter, _ in fsdp.fsdp2_parameters(self.model)}
        shards = {id(parameter): dtensor_shard(parameter, topology) for parameter in held.values()}
        return {place: shards[id(parameter)] for place, parameter in held.items()}
