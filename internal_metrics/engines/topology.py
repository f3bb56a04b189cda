"""Which ranks share tokens, and which hold different layers."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import torch.distributed as dist
from torch import nn

from .shards import Place

Item = TypeVar("Item")

UNSTATED_SPLIT = "the ranks hold slices of some weights, and nothing says how many share each. Pass mesh={'tp': group}"
_KINDS = {
    "data": ("dp", "ddp", "data", "fsdp", "efsdp", "edp", "dp_replicate", "dp_shard", "replicate", "shard", "batch"),
    "tensor": ("tp", "etp", "tensor", "mp", "model"),
    "context": ("cp", "sp", "context"),
    "pipeline": ("pp", "pipe", "pipeline"),
    "expert": ("ep", "expert"),
}
_KIND_OF = {name: kind for kind, names in _KINDS.items() for name in (*names, f"{kind}_parallel")}


@dataclass(frozen=True)
class Axis:
    """One kind of parallelism, and this rank's place along it."""

    size: int = 1
    rank: int = 0


@dataclass(frozen=True)
class Topology:
    """Tensor-parallel and pipeline ranks work on the same tokens; all other ranks have their own."""

    world: int = 1
    rank: int = 0
    tensor: Axis = Axis()
    context: Axis = Axis()
    pipeline: Axis = Axis()
    expert: Axis = Axis()
    gather: Callable[[int, Any], dict[int, Any]] | None = None
    """`Exchange.gather`, for a pipeline."""
    may_be_split: bool = False
    """Whether parameters have Megatron's mark for tensor parallelism, and nothing says over how many ranks."""

    @property
    def stage_ranks(self) -> int:
        """The ranks that run the same layers as this one."""
        return self.world // self.pipeline.size

    @property
    def token_share(self) -> float:
        """This rank's weight in a count of the step's tokens."""
        return 1 / self.tensor.size if self.pipeline.rank == 0 else 0.0

    def from_all_stages(self, items: list[Item]) -> list[Item]:
        """Every pipeline stage's items, in the stages' order. For set-up only: it waits for all ranks."""
        if self.pipeline.size == 1 or self.gather is None:
            return items
        stages = self.gather(self.pipeline.rank, items) | {self.pipeline.rank: items}
        return [item for stage in sorted(stages) for item in stages[stage]]


def find_topology(model: nn.Module, mesh: Any, engine_mesh: Any, parameter_meshes: Mapping[Place, Any]) -> Topology:
    """From the user's `mesh`, else from the engine's, else from the parameters' own.

    Either is a `DeviceMesh`, or this rank's process groups by name, such as {"tp": group}.
    `parameter_meshes` stand in for those of parameters that are also sharded over data-parallel ranks.
    """
    check_mesh(mesh)
    if not (dist.is_available() and dist.is_initialized()):
        return Topology()
    if isinstance(groups := engine_mesh if mesh is None else mesh, Mapping):
        return _of_groups(groups, _axes_of_parameters(model, parameter_meshes))
    if mesh is not None:
        axes = _named_axes(mesh)
    else:
        mesh = engine_mesh
        known = mesh is not None and all(name in _KIND_OF for name in mesh.mesh_dim_names or [""])
        axes = _named_axes(mesh) if known else _axes_of_parameters(model, parameter_meshes)
    return Topology(dist.get_world_size(), dist.get_rank(), gather=None, may_be_split=False, **axes)


def check_mesh(mesh: Any) -> None:
    """Refuse what is neither a `DeviceMesh` nor process groups under known names."""
    if not isinstance(mesh, Mapping):
        if mesh is not None and not hasattr(mesh, "mesh_dim_names"):
            raise TypeError(
                "mesh takes a torch.distributed DeviceMesh, or process groups by name such as {'tp': group}, "
                f"not {type(mesh).__name__}."
            )
        return
    for name, group in mesh.items():
        if name not in _KIND_OF:
            raise ValueError(f"mesh has a group named {name!r}. Name the groups dp, tp, cp, ep and pp.")
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise TypeError(f"mesh[{name!r}] must be the process group that this rank is in, not {group!r}.")
    kinds = [_KIND_OF[name] for name in mesh if _KIND_OF[name] != "data"]
    if len(set(kinds)) < len(kinds):
        raise ValueError(f"mesh has two groups for one kind of parallelism, among {list(mesh)}. Give one of them.")


def _of_groups(groups: Mapping[str, Any], shown_by_parameters: dict[str, Axis]) -> Topology:
    by_kind = {_KIND_OF[name]: group for name, group in groups.items() if group is not None and group.size() > 1}
    axes = {kind: Axis(group.size(), group.rank()) for kind, group in by_kind.items() if kind != "data"}
    axes = shown_by_parameters | axes
    return Topology(dist.get_world_size(), dist.get_rank(), gather=None, may_be_split=False, **axes)


def _named_axes(mesh: Any) -> dict[str, Axis]:
    names = mesh.mesh_dim_names
    if not names or any(name not in _KIND_OF for name in names):
        raise ValueError(
            f"The mesh's dimensions are named {names}, which does not say how they divide the work. Build it with "
            "mesh_dim_names from: dp, dp_replicate, dp_shard (data), tp, cp, ep and pp."
        )
    axes = {}
    for kind in _KINDS.keys() - {"data"}:
        dims = [dim for dim, name in enumerate(names) if _KIND_OF[name] == kind]
        rank = 0
        for dim in dims:
            rank = rank * mesh.size(dim) + mesh.get_local_rank(dim)
        axes[kind] = Axis(math.prod(mesh.size(dim) for dim in dims), rank)
    return axes


def _axes_of_parameters(model: nn.Module, meshes: Mapping[Place, Any]) -> dict[str, Axis]:
    """A parameter's mesh is tensor parallelism, or for experts alone, expert parallelism."""
    axes: dict[str, Axis] = {}
    for path, module in model.named_modules():
        for name, parameter in module.named_parameters(recurse=False):
            mesh: Any = meshes.get((module, name), getattr(parameter, "device_mesh", None))
            for dim in range(mesh.ndim if mesh is not None else 0):
                guess = "expert" if "expert" in path else "tensor" if dim == mesh.ndim - 1 else "data"
                kind = _KIND_OF.get(mesh.mesh_dim_names[dim], guess) if mesh.mesh_dim_names else guess
                if kind in ("tensor", "expert"):
                    axes.setdefault(kind, Axis(mesh.size(dim), mesh.get_local_rank(dim)))
    return axes
