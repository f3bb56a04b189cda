"""Megatron-Core: its process groups, its DDP's `main_grad`, and its optimizers.

Its mark for tensor parallelism, `tensor_model_parallel` on a plain parameter, is honoured in any model.
"""

import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from ..compat.patches import Patch
from ..compat.patching import Patches
from ..hooks.discovery.wrappers import class_names, is_megatrons, parts_of
from ..hooks.types import Unreadable
from .base import Adapter, GradientReader, LossScales, Setup, with_wrapped
from .shards import Gradient, Place, Shard, shape_of
from .topology import Axis, Topology

_GROUPS = {
    "tp": "get_tensor_model_parallel_group",
    "cp": "get_context_parallel_group",
    "pp": "get_pipeline_model_parallel_group",
    "ep": "get_expert_model_parallel_group",
    "expt_tp": "get_expert_tensor_parallel_group",
}


class Megatron(Adapter):
    """Found through the classes of the model's modules, and of its optimizer."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        in_use = is_imported() and any(map(is_megatrons, setup.model.modules()))
        self._groups = process_groups(setup.model) if in_use else {}
        self._ddps: list[Any] = [part for part in parts_of(setup.model) if in_use and hasattr(part, "finish_grad_sync")]
        self._optimizer: Any = next(
            (item for item in setup.optimizers if "MegatronOptimizer" in class_names(item)), None
        )
        self._chain = [] if self._optimizer is None else _unchained(self._optimizer)
        self._owned = {
            id(parameter): owned
            for item in self._chain
            if "DistributedOptimizer" in class_names(item)
            for parameter, owned in owned_ranges(item).items()
        }
        self._in_use = in_use

    def mesh(self) -> Any:
        return {kind: group for kind, group in self._groups.items() if kind != "expt_tp"} or None

    def shards(self, topology: Topology) -> Mapping[Place, Shard | None]:
        """A tied head has no parameter of its own: each forward hands it the embedding's."""
        tied: dict[Place, Shard | None] = {}
        for head, embedding in tied_heads(self.model) if self._in_use else ():
            shard = self.shard_of(embedding.weight, topology, topology.stage_ranks)
            tied[embedding, "weight"] = tied[head, "weight"] = shard
        return tied

    def shard_of(self, parameter: Any, topology: Topology, ranks: int) -> Shard | None:
        is_cut = is_marked_as_cut(parameter)
        if not (is_cut or self._in_use):
            return None
        axis = topology.tensor if is_cut else Axis()
        if is_cut and not getattr(parameter, "allreduce", True) and (group := self._groups.get("expt_tp")):
            axis = Axis(group.size(), group.rank())  # experts have a tensor parallelism of their own
        shape = list(shape_of(parameter))
        corner, dim = [0] * len(shape), max(0, getattr(parameter, "partition_dim", 0))
        if is_cut:
            corner[dim], shape[dim] = axis.rank * shape[dim], axis.size * shape[dim]
        shard = _Shard(parameter, tuple(shape), parameter.requires_grad, ranks // axis.size, tuple(corner), parameter)
        if id(parameter) not in self._owned:
            return shard
        owned, owners = self._owned[id(parameter)]
        start = axis.rank * parameter.numel() + owned.start
        return replace(shard, copies=shard.copies / owners, corner=start, owned=owned)

    def master_of(self, shard: Shard) -> Shard | None:
        master = getattr(shard.parameter, "main_param", None) if isinstance(shard, _Shard) else None
        if master is None:
            return None
        return Shard(master, shard.shape, shard.trainable, shard.copies, shard.corner, master)

    def optimizers(self) -> Iterable[Any]:
        return [inner for item in self._chain for inner in with_wrapped(item)]

    @property
    def finishes_gradients(self) -> bool:
        """They are reduced after the last backward pass, and unscaled and clipped in the optimizer's step."""
        return self._optimizer is not None or bool(self._ddps)

    def watch_gradients(self, patches: Patches, on_final: Callable[[], object]) -> bool:
        def report_first(prepare: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            on_final()
            return prepare(*args, **kwargs)

        def report_after(finalize: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            result = finalize(*args, **kwargs)
            on_final()
            return result

        if self._optimizer is not None:
            return patches.intercept(Patch.MEGATRON_GRADIENTS, report_first, self._optimizer, "prepare_grads")
        module = sys.modules.get("megatron.core.distributed.finalize_model_grads")
        return not self._ddps or patches.intercept(
            Patch.MEGATRON_GRADIENTS, report_after, module, "finalize_model_grads"
        )

    def gradient_reader(self) -> GradientReader | None:
        for settings in (ddp.ddp_config for ddp in self._ddps):
            if getattr(settings, "use_megatron_fsdp", False):
                raise Unreadable("Megatron-FSDP keeps the gradients in buffers of its own")
            if self._optimizer is None and (settings.use_distributed_optimizer or self._ddps[0].config.fp16):
                raise Unreadable("only Megatron's optimizer knows their ranges and loss scale; pass optimizer=")
        return None

    def loss_scales(self) -> LossScales | None:
        scalers = [scaler for item in self._chain if (scaler := getattr(item, "grad_scaler", None)) is not None]
        scale = scalers[0].scale.reshape(()) if scalers else None
        return None if scale is None else lambda _: scale

    @property
    def scales_loss(self) -> bool:
        return any("DynamicGradScaler" in class_names(getattr(item, "grad_scaler", None)) for item in self._chain)


@dataclass(frozen=True, eq=False)
class _Shard(Shard):
    owned: slice | None = None
    """Under the distributed optimizer, the range of the flattened parameter that this rank updates. Only there is the
    gradient reduced, and only there are the weights new before the next forward pass has gathered them."""

    @property
    def values(self) -> Tensor:
        return self.source if self.owned is None else self.source.detach().view(-1)[self.owned]

    @property
    def packed(self) -> bool:
        """Transformer Engine's FP8 weights are a subclass that states a wider type."""
        return type(self.source) not in (Tensor, nn.Parameter) or super().packed

    def gradient(self) -> Gradient | None:
        if getattr(self.parameter, "shared", False):  # a later stage's copy of the embedding, whose gradient it repeats
            return None
        grad = getattr(self.parameter, "main_grad", None)
        if grad is None:
            return super().gradient()
        return Gradient(grad if self.owned is None else grad.view(-1)[self.owned], self.copies)


def _unchained(optimizer: Any) -> list[Any]:
    if not hasattr(optimizer, "chained_optimizers"):
        return [] if getattr(optimizer, "is_stub_optimizer", False) else [optimizer]
    return [inner for item in optimizer.chained_optimizers for inner in _unchained(item)]


def is_marked_as_cut(parameter: Any) -> bool:
    """Whether tensor-parallel ranks each hold a slice of it."""
    return getattr(parameter, "tensor_model_parallel", False)


def is_imported() -> bool:
    """Whether this process may have a Megatron model at all."""
    return "megatron.core" in sys.modules


def tied_heads(model: nn.Module) -> list[tuple[Any, Any]]:
    """Each output layer that has no weight, with the embedding whose weight it is given."""
    models: list[Any] = [part for part in model.modules() if getattr(part, "share_embeddings_and_output_weights", 0)]
    return [
        (part.output_layer, part.embedding.word_embeddings)
        for part in models
        if hasattr(part, "embedding") and getattr(getattr(part, "output_layer", None), "weight", True) is None
    ]


def process_groups(model: nn.Module) -> dict[str, Any]:
    """A Megatron model's groups by kind: those that it was built with, or else the global ones."""
    state = sys.modules.get("megatron.core.parallel_state")
    if state is None or not dist.is_initialized():
        return {}
    own = next((found for part in model.modules() if (found := vars(part).get("pg_collection"))), None)
    groups = {
        kind: getattr(own, kind, None) or getattr(state, getter)(check_initialized=False)
        for kind, getter in _GROUPS.items()
    }
    return {kind: group for kind, group in groups.items() if group is not None}


def owned_ranges(optimizer: Any) -> dict[Any, tuple[slice, int]]:
    """For a `DistributedOptimizer`: this rank's range of each flattened parameter, and how many ranks divide it.

    The range is empty where other ranks have all of a parameter.
    """
    if not hasattr(optimizer, "buffers"):  # under Megatron-FSDP
        return {}
    owners = dist.get_world_size(optimizer.data_parallel_group)
    found = {parameter: (slice(0, 0), owners) for buffer in optimizer.buffers for parameter in buffer.params}
    for parameter in optimizer.model_param_gbuf_map:
        owned = optimizer._get_model_param_range_map(parameter)["param"]
        found[parameter] = slice(owned.start, owned.end), owners
    return found
