"""FSDP1 (`FullyShardedDataParallel`) and FSDP2 (`fully_shard`)."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .base import Adapter
from .dtensor import dtensor_shard
from .shards import Gradient, Place, Shard
from .topology import Topology


class Fsdp1(Adapter):
    """A rank holds one span of a flat parameter, in which the modules' own lie end to end."""

    def compute_device(self) -> torch.device | None:
        return fsdp1_offload_device(self.model)

    def shards(self, topology: Topology) -> Mapping[Place, Shard | None]:
        found: dict[Place, Shard | None] = dict.fromkeys(fsdp1_flat_parameters(self.model))
        for piece in fsdp1_pieces(self.model):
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
        return {(module, name): mesh for module, name, _, mesh in fsdp2_parameters(self.model)}

    def compute_device(self) -> torch.device | None:
        return fsdp2_offload_device(self.model)

    def shards(self, topology: Topology) -> Mapping[Place, Shard | None]:
        held = {(module, name): parameter for module, name, parameter, _ in fsdp2_parameters(self.model)}
        shards = {id(parameter): dtensor_shard(parameter, topology) for parameter in held.values()}
        return {place: shards[id(parameter)] for place, parameter in held.items()}


class FlatPiece(NamedTuple):
    """This rank's part of one parameter inside an FSDP1 flat parameter."""

    places: list[tuple[nn.Module, str]]
    shape: torch.Size
    start: int
    ranks: int
    handle: Any
    number: int
    span: slice

    def values(self) -> Tensor:
        """Its elements, even while the flat parameter is gathered."""
        flat = self.handle.flat_param
        return (flat._local_shard if hasattr(flat, "_local_shard") else flat.data)[self.span]

    def gradient(self) -> Tensor | None:
        """FSDP1 makes the flat gradient anew in each backward pass."""
        grad = self.handle.sharded_grad
        return None if grad is None else grad[self.span]

    def trainable(self) -> bool:
        """Parameters differ in this only under `use_orig_params`."""
        flat = self.handle.flat_param
        return (flat._params[self.number] if flat._params else flat).requires_grad


def _fsdp1_handles(model: nn.Module) -> list[Any]:
    if "torch.distributed.fsdp" not in sys.modules:
        return []
    from torch.distributed.fsdp import FullyShardedDataParallel

    wrappers = (module for module in model.modules() if isinstance(module, FullyShardedDataParallel))
    return [wrapper._handle for wrapper in wrappers if wrapper._handle is not None]


def fsdp1_offload_device(model: nn.Module) -> torch.device | None:
    """The device that FSDP1 computes on, if it keeps the shards on the CPU."""
    return next((handle.device for handle in _fsdp1_handles(model) if handle._offload_params), None)


def fsdp1_flat_parameters(model: nn.Module) -> list[tuple[nn.Module, str]]:
    """Where FSDP1 has registered its flat parameters."""
    return [(module, "_flat_param") for module in model.modules() if "_flat_param" in module._parameters]


def fsdp1_pieces(model: nn.Module) -> Iterator[FlatPiece]:
    """The local pieces of all parameters that FSDP1 has flattened."""
    for handle in _fsdp1_handles(model):
        flat = handle.flat_param
        for index, (info, shape, shard) in enumerate(
            zip(flat._param_infos, flat._shapes, flat._shard_param_infos, strict=True)
        ):
            begin = shard.offset_in_shard or 0
            span = slice(begin, begin + (shard.numel_in_shard or 0))
            place = (info.module, info.param_name)
            tied = [
                (other.module, other.param_name)
                for other in flat._shared_param_infos
                if (other.prim_module, other.prim_param_name) == place
            ]
            ranks = handle.world_size if handle.uses_sharded_strategy else 1
            yield FlatPiece([place, *tied], shape, shard.intra_param_start_idx or 0, ranks, handle, index, span)


def _fsdp2_items(model: nn.Module) -> Iterator[Any]:
    for module in model.modules():
        if hasattr(type(module), "_get_fsdp_state"):
            state = module._get_fsdp_state()  # type: ignore[operator]
            groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
            yield from (item for group in groups if group for item in group.fsdp_params)


def fsdp2_offload_device(model: nn.Module) -> torch.device | None:
    """The device that FSDP2 computes on, if it keeps the shards on the CPU."""
    return next((item.device for item in _fsdp2_items(model) if item.offload_to_cpu), None)


def fsdp2_parameters(model: nn.Module) -> Iterator[tuple[nn.Module, str, Tensor, Any]]:
    """(module, name, sharded parameter, the mesh that it had before FSDP2 or None), even while it is gathered."""
    for item in _fsdp2_items(model):
        info = item._module_info
        spec = getattr(item, "_unsharded_dtensor_spec", None) or getattr(item, "_tp_spec", None)
        tied = zip(info.shared_modules, info.shared_param_names, strict=True)
        for owner, name in [(info.module, info.param_name), *tied]:
            # Its own reference is stale until the first forward, if the weights were loaded after sharding.
            sharded = getattr(owner, name) if item.sharded_state.name == "SHARDED" else item.sharded_param
            yield owner, name, sharded, spec.mesh if spec else None
