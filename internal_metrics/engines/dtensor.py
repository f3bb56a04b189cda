"""Parameters that are DTensors, as in torch's tensor parallelism."""

import math
from typing import Any

from torch import Tensor

from ..compat.tree import local_part
from .base import Adapter
from .shards import Gradient, Shard, shape_of
from .topology import Topology


class DTensors(Adapter):
    """A DTensor's placements say how it is cut."""

    def shard_of(self, parameter: Any, topology: Topology, ranks: int) -> Shard | None:
        return dtensor_shard(parameter, topology) if hasattr(parameter, "to_local") else None


class _DTensorShard(Shard):
    may_have_partial_gradient = True

    @property
    def values(self) -> Tensor:
        return local_part(self.source)

    def gradient(self) -> Gradient | None:
        grad = self.parameter.grad
        if grad is None:
            return None
        if grad.placements == self.parameter.placements:
            return Gradient(local_part(grad), self.copies)
        if all(place.is_replicate() for place in grad.placements) and isinstance(self.corner, tuple):
            own = (slice(start, start + size) for start, size in zip(self.corner, self.values.shape, strict=True))
            return Gradient(local_part(grad)[tuple(own)], self.copies)  # an embedding's, of which we hold some rows
        partial = any(place.is_partial() for place in grad.placements)
        return Gradient(local_part(grad), self.copies * _pieces(self.parameter) / _pieces(grad), partial)


def dtensor_shard(parameter: Any, topology: Topology) -> Shard:
    """This rank's part of a DTensor."""
    shape, copies = shape_of(parameter), topology.stage_ranks / _pieces(parameter)
    return _DTensorShard(parameter, shape, parameter.requires_grad, copies, _corner(parameter), parameter)


def _pieces(tensor: Any) -> int:
    """Into how many different parts a DTensor is cut."""
    cuts = zip(tensor.device_mesh.shape, tensor.placements, strict=True)
    return math.prod(size for size, place in cuts if not (place.is_replicate() or place.is_partial()))


def _corner(parameter: Any) -> tuple[int, ...]:
    mesh, corner, sizes = parameter.device_mesh, [0] * parameter.ndim, list(parameter.shape)
    cuts = [(dim, place) for dim, place in enumerate(parameter.placements) if not place.is_replicate()]
    for dim, place in sorted(cuts, key=lambda cut: hasattr(cut[1], "split_factor")):  # FSDP cuts after TP has
        chunk = -(-sizes[place.dim] // mesh.size(dim))
        skipped = min(sizes[place.dim], chunk * mesh.get_local_rank(dim))
        corner[place.dim] += skipped
        sizes[place.dim] = min(chunk, sizes[place.dim] - skipped)
    return tuple(corner)
