"""DeepSpeed: ZeRO stages 0 to 3, with or without offload, in any precision; and its tensor parallelism, AutoTP."""

import inspect
import math
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..compat.autograd import loss_scale
from ..compat.libraries import autotp_group
from ..compat.patches import Patch
from ..compat.patching import Patches
from ..hooks.discovery.wrappers import class_names, wrapper_chain
from ..hooks.types import Unreadable
from .base import Adapter, GradientReader, LossScales, Setup, with_wrapped
from .shards import Gradient, Shard
from .topology import Topology

_STAGE_0_OPTIMIZERS = {"FP16_Optimizer", "FP16_UnfusedOptimizer"}  # they serve bf16 too


class DeepSpeed(Adapter):
    """Found through its engine among the model's wrappers, or through its optimizer."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        engines = (part for part in wrapper_chain(setup.model) if "DeepSpeedEngine" in class_names(part))
        self._engine: Any = next(engines, None)
        self._optimizer: Any = getattr(self._engine, "optimizer", None) or next(
            (item for item in setup.optimizers if _is_deepspeeds(item)), None
        )
        if self._engine is None:  # a stage 0 optimizer knows its engine
            self._engine = getattr(getattr(self._optimizer, "overflow_checker", None), "deepspeed", None)
        self._observed_scale: Tensor | None = None
        self._stage_0_places: dict[int, tuple[int, int, slice]] | None = None
        self._round_robin = zero_round_robin_spans(self._optimizer)

    def mesh(self) -> Any:
        group = next(filter(None, map(autotp_group, self.model.modules())), None)
        return None if group is None else {"tp": group}

    def compute_device(self) -> torch.device | None:
        """Under ZeRO-3 a parameter is an empty tensor on that device, wherever its shard lies."""
        partitioned = next((parameter for parameter in self.model.parameters() if hasattr(parameter, "ds_id")), None)
        return None if partitioned is None else torch.device(getattr(self._engine, "device", partitioned.device))

    def shard_of(self, parameter: Any, topology: Topology, ranks: int) -> Shard | None:
        """AutoTP cuts a parameter along one dimension. ZeRO-3 cuts the rest into equal flat parts, padding the last."""
        cut = autotp_cut(parameter, topology.tensor.rank, topology.tensor.size)
        if not hasattr(parameter, "ds_id"):
            if cut is None:
                return None
            return Shard(parameter, cut.shape, parameter.requires_grad, ranks / cut.parts, cut.corner, parameter)
        group = parameter.ds_process_group
        start, copies = dist.get_rank(group) * parameter.ds_tensor.numel(), topology.stage_ranks / group.size()
        shape, corner, parts = cut or (tuple(parameter.ds_shape), (), 1)
        place = _elements_before(shape, corner) + start
        return _Zero3Shard(parameter, shape, parameter.requires_grad, copies / parts, place, parameter, start)

    def master_of(self, shard: Shard) -> Shard | None:
        """Every stage updates a flat float32 copy. From stage 1 on, a rank has only its own span of it."""
        parameter = shard.parameter
        if self._optimizer is None or not shard.trainable:
            return None
        if (group := zero_group(parameter)) is not None:
            if id(parameter) in self._round_robin:
                values, start = zero_round_robin_master(self._optimizer, self._round_robin[id(parameter)])
            else:
                values, start = zero_master_fragment(parameter)
            start += _elements_before(shard.shape, shard.corner)
            return Shard(values, shard.shape, True, shard.copies / dist.get_world_size(group), start, parameter)
        if hasattr(parameter, "ds_id"):
            part = zero3_master(parameter)
            master = None if part is None else part[: shard.values.numel()]
            return None if master is None else Shard(master, shard.shape, True, shard.copies, shard.corner, parameter)
        if self._stage_0_places is None:
            self._stage_0_places = deepspeed_stage_0_places(self._optimizer)
        if (place := self._stage_0_places.get(id(parameter))) is None:
            return None
        master = deepspeed_stage_0_master(self._optimizer, *place).view(parameter.shape)
        return Shard(master, shard.shape, True, shard.copies, shard.corner, parameter)

    def optimizers(self) -> Iterable[Any]:
        return with_wrapped(self._optimizer)

    @property
    def finishes_gradients(self) -> bool:
        """It reduces them after the backward pass, and clips them in its step."""
        return self._engine is not None or self._optimizer is not None

    def watch_gradients(self, patches: Patches, on_final: Callable[[], object]) -> bool:
        def report_and_step(step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            on_final()
            return step(*args, **kwargs)

        self._observed_scale = None
        if self._engine is None:
            return self._optimizer is None or patches.intercept(
                Patch.DEEPSPEED, report_and_step, self._optimizer, "step"
            )
        if self._is_stage_0_fp16 and not patches.intercept(
            Patch.DEEPSPEED, self._observe_scale, self._engine, "backward"
        ):
            return False
        # It clips and applies the gradients. `step` calls it once they are accumulated and reduced.
        return patches.intercept(Patch.DEEPSPEED, report_and_step, self._engine, "_take_model_step")

    def gradient_reader(self) -> GradientReader | None:
        if "deepspeed" not in sys.modules:
            return None
        muon = "muon" in type(getattr(self._optimizer, "optimizer", None)).__name__.lower()
        if muon and hasattr(self._optimizer, "bit16_groups") and not self._optimizer.cpu_offload:
            raise Unreadable("ZeRO 1 and 2 replace Muon's gradients with its updates")
        finish_zero_gradients(self._optimizer)
        return self._partitioned_gradient if any(map(zero_group, self.model.parameters())) else None

    def _partitioned_gradient(self, shard: Shard) -> Gradient | None:
        """ZeRO 1 and 2 keep whole parameters, and cut only their gradients."""
        if (group := zero_group(shard.parameter)) is None:
            return shard.gradient()
        if id(shard.parameter) in self._round_robin:
            span = self._round_robin[id(shard.parameter)]
            grad = None if span is None else zero_round_robin_gradient(self._optimizer, span)
        else:
            grad = zero_gradient_fragment(shard.parameter)
        return None if grad is None else Gradient(grad, shard.copies / dist.get_world_size(group))

    def loss_scales(self) -> LossScales | None:
        scale = self._loss_scale() if self.finishes_gradients else None
        return None if scale is None else lambda _: scale

    @property
    def scales_loss(self) -> bool:
        if (scaler := self._autocast_scaler) is not None:
            return scaler.is_enabled()
        settings = getattr(self._optimizer, "loss_scale_config", self._optimizer)
        return bool(getattr(settings, "dynamic_loss_scale", False))

    @property
    def _autocast_scaler(self) -> Any:
        """The `GradScaler` of `torch_autocast` in fp16."""
        in_zero = getattr(self._optimizer, "torch_autocast_gradscaler", None)
        return in_zero or getattr(self._engine, "torch_autocast_z0_gradscaler", None)

    @property
    def _is_stage_0_fp16(self) -> bool:
        return not _STAGE_0_OPTIMIZERS.isdisjoint(class_names(self._optimizer)) and self._engine.fp16_enabled()

    def _loss_scale(self) -> Tensor | float | None:
        """In the order in which DeepSpeed chooses. bf16 has None or 1."""
        if self._observed_scale is not None:
            return self._observed_scale
        if getattr(self._optimizer, "custom_loss_scaler", False):
            return self._optimizer.external_loss_scale
        if (scaler := self._autocast_scaler) is not None:
            return loss_scale(scaler)[0]
        return getattr(self._optimizer, "loss_scale", None)

    def _observe_scale(self, backward: Callable[..., Any], loss: Tensor, *args: Any, **kwargs: Any) -> Any:
        """At stage 0, DeepSpeed 0.20 states a scale that it does not apply. The loss's gradient shows the real one."""
        divided = deepspeed_divides_loss(self._engine, loss, *args, **kwargs)
        steps = self._engine.gradient_accumulation_steps() if divided else 1

        def note(grad: Tensor) -> None:
            self._observed_scale = grad.detach().float().reshape(()) * steps

        if not (isinstance(loss, Tensor) and loss.requires_grad):
            return backward(loss, *args, **kwargs)
        with loss.register_hook(note):
            return backward(loss, *args, **kwargs)


@dataclass(frozen=True, eq=False)
class _Zero3Shard(Shard):
    start: int = 0
    """In the flattened parameter, as AutoTP has left it."""

    @property
    def values(self) -> Tensor:
        return self.source.ds_tensor.detach()[: max(0, self.source.ds_numel - self.start)]

    def gradient(self) -> Gradient | None:
        grad, size = zero3_gradient(self.parameter), self.values.numel()
        if grad is not None:
            return Gradient(grad if len(grad) == size else grad[:size], self.copies)
        whole = self.parameter.grad  # ZeRO neither reduces nor cuts the gradient of what its optimizer lacks
        return None if whole is None else Gradient(whole, self.copies * self.parameter.ds_process_group.size())


def _elements_before(shape: tuple[int, ...], corner: tuple[int, ...] | int) -> int:
    """Where a tensor-parallel rank's part begins, if all ranks' parts are flattened and laid end to end."""
    assert isinstance(corner, tuple)
    return sum(start * math.prod(shape) // size for start, size in zip(corner, shape, strict=False) if start)


def _is_deepspeeds(optimizer: Any) -> bool:
    return "DeepSpeedOptimizer" in class_names(optimizer) or hasattr(optimizer, "loss_scale")


def deepspeed_divides_loss(engine: Any, *args: Any, **kwargs: Any) -> bool:
    """Whether `engine.backward` with these arguments divides the loss by the number of accumulation steps."""
    return inspect.signature(engine.backward).bind(*args, **kwargs).arguments.get("scale_wrt_gas", True)


class AutoTpCut(NamedTuple):
    """The whole parameter's shape, and where this rank's part begins in it."""

    shape: tuple[int, ...]
    corner: tuple[int, ...]
    parts: int


def autotp_cut(parameter: Any, rank: int, ranks: int) -> AutoTpCut | None:
    """How DeepSpeed's tensor parallelism has cut a parameter, if it has. The parts may differ in size."""
    layout = getattr(parameter, "ds_autotp_universal_checkpoint_meta", {})
    if not hasattr(parameter, "ds_is_replaced_module") or layout.get("replicated"):
        return None
    shape, dim = list(getattr(parameter, "ds_shape", parameter.shape)), layout.get("partition_dim") or 0
    sizes, corner = layout.get("partition_sizes") or [shape[dim]] * ranks, [0] * len(shape)
    shape[dim], corner[dim] = sum(sizes), sum(sizes[:rank])
    return AutoTpCut(tuple(shape), tuple(corner), ranks)


def finish_zero_gradients(optimizer: Any) -> None:
    """Do what ZeRO's step does first anyway: await the copies to the CPU, and clear unused parameters' partitions."""
    for name in ("_wait_for_offload_copies", "_fill_missing_grad_partitions"):
        if hasattr(optimizer, name):
            getattr(optimizer, name)()


def zero3_gradient(parameter: Any) -> Tensor | None:
    """A view of this rank's flat, padded part of a gradient, if the optimizer has it. Valid between backward and step.

    DeepSpeed's own accessor waits for a stream, and makes a float32 copy on the accelerator.
    """
    optimizer = parameter._z3_optimizer
    if (position := optimizer.grad_position.get(optimizer.get_param_id(parameter))) is None:
        return None
    group, start, size = position
    if optimizer.offload_optimizer and not optimizer._swappable_optimizer_subgroup(group):
        return optimizer.fp32_partitioned_groups_flat[group].grad.narrow(0, start, size)
    return optimizer._DeepSpeedZeroOptimizer_Stage3__param_id_to_grad_partition[parameter.ds_id]


def zero_gradient_fragment(parameter: Any) -> Tensor | None:
    """A view of this rank's part of a gradient under ZeRO 1 or 2, if it has one. Valid between backward and step."""
    mapping = parameter._hp_mapping
    if mapping is None:
        return None
    grad, span = mapping.get_lp_grad_fragment(parameter._index_in_param_group), mapping.lp_fragment_address
    # With bf16 weights and float32 gradients, stage 1 gives the whole gradient to each rank that owns a part of it.
    return grad if grad.numel() == span.numel else grad.reshape(-1).narrow(0, span.start, span.numel)


def zero_group(parameter: Any) -> Any:
    """The process group over which ZeRO 1 or 2 has partitioned a parameter's gradient, or None."""
    return parameter._dp_group if hasattr(parameter, "_hp_mapping") else None


def zero_master_fragment(parameter: Any) -> tuple[Tensor, int]:
    """Under ZeRO 1 or 2, this rank's flat span of a parameter's master copy, which may be empty, and its start."""
    mapping = parameter._hp_mapping
    if mapping is None:
        return parameter.detach().new_empty(0).float(), 0
    return mapping.hp_fragment.detach(), mapping.lp_fragment_address.start


class RoundRobinSpan(NamedTuple):
    """This rank's part of a parameter under ZeRO 1 or 2, with `round_robin_gradients`."""

    group: int
    number: int
    """Among the parameters of the group of which this rank has a part."""
    start: int
    """In the flattened parameter."""
    in_partition: slice


def zero_round_robin_spans(optimizer: Any) -> dict[int, RoundRobinSpan | None]:
    """By id, the parameters whose `_hp_mapping` is wrong: it ignores their new order, unless they were also padded."""
    spans: dict[int, RoundRobinSpan | None] = {}
    padding = getattr(optimizer, "round_robin_bit16_padding", None)
    reordered = optimizer.round_robin_bit16_groups if getattr(optimizer, "round_robin_gradients", False) else ()
    for group, parameters in enumerate(reordered):
        if padding and any(padding[group]):
            continue
        spans |= dict.fromkeys(map(id, parameters))
        start, filled, room = optimizer.first_offset[group], 0, int(optimizer.partition_size[group])
        for number, parameter in enumerate(optimizer.params_in_partition[group]):
            size = min(parameter.numel() - start, room - filled)
            spans[id(parameter)] = RoundRobinSpan(group, number, start, slice(filled, filled + size))
            start, filled = 0, filled + size
    return spans


def zero_round_robin_gradient(optimizer: Any, span: RoundRobinSpan) -> Tensor:
    """As `zero_gradient_fragment`."""
    gradients = optimizer.offload_gradient_dict if optimizer.cpu_offload else optimizer.averaged_gradients
    return gradients[span.group][span.number]


def zero_round_robin_master(optimizer: Any, span: RoundRobinSpan | None) -> tuple[Tensor, int]:
    """As `zero_master_fragment`."""
    partitions = optimizer.single_partition_of_fp32_groups
    if span is None:
        return partitions[0].detach()[:0], 0
    return partitions[span.group].detach()[span.in_partition], span.start


def zero3_master(parameter: Any) -> Tensor | None:
    """This rank's flat, padded part of a parameter's master copy. None if there is none, or it is swapped to disk."""
    optimizer = getattr(parameter, "_z3_optimizer", None)
    if optimizer is None or (position := optimizer.grad_position.get(optimizer.get_param_id(parameter))) is None:
        return None
    group, start, size = position
    if optimizer._swappable_optimizer_subgroup(group):
        return None
    return optimizer.fp32_partitioned_groups_flat[group].detach().narrow(0, start, size)


def deepspeed_stage_0_places(optimizer: Any) -> dict[int, tuple[int, int, slice]]:
    """By a 16-bit parameter's id: its group, its number in that, and its span of the group laid end to end."""
    places, has_masters = {}, hasattr(optimizer, "fp32_groups") or hasattr(optimizer, "fp32_groups_flat")
    for group, parameters in enumerate(getattr(optimizer, "fp16_groups", ()) if has_masters else ()):
        start = 0
        for number, parameter in enumerate(parameters):
            places[id(parameter)] = group, number, slice(start, start + parameter.numel())
            start += parameter.numel()
    return places


def deepspeed_stage_0_master(optimizer: Any, group: int, number: int, span: slice) -> Tensor:
    """The master copy at one of `deepspeed_stage_0_places`. The fused optimizer keeps each group's in one tensor."""
    if hasattr(optimizer, "fp32_groups_flat"):
        return optimizer.fp32_groups_flat[group].detach()[span]
    return optimizer.fp32_groups[group][number].detach()
