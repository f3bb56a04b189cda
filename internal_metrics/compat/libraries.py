"""What the hooks and the metrics need of other libraries, which keep it to themselves."""

import sys
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn


def is_compilers_frame(frame: FrameType) -> bool:
    """Whether a frame runs the code of `torch.compile` itself."""
    return frame.f_globals.get("__name__", "").startswith(("torch._inductor.", "torch._dynamo.backends."))


def autotp_group(module: nn.Module) -> Any:
    """The process group over which DeepSpeed's tensor parallelism has cut a layer, or None."""
    return vars(module).get("mp_group") if type(module).__module__ == "deepspeed.module_inject.layers" else None


def autotp_output_features(layer: Any) -> int | None:
    """The whole width of a linear layer that DeepSpeed has cut by its outputs."""
    return getattr(layer, "_orig_weight_shape", [None])[0]


def has_communication_hook(ddp: nn.Module) -> bool:
    """Whether a `DistributedDataParallel` leaves the averaging of gradients to a hook, which may skip it."""
    return bool(getattr(ddp, "_comm_hooks", None))


def dequantized(parameter: Any) -> Tensor | None:
    """The weights that a whole 4-bit parameter of bitsandbytes stands for. None for any other."""
    state, functional = getattr(parameter, "quant_state", None), sys.modules.get("bitsandbytes.functional")
    if functional is None or not isinstance(state, functional.QuantState):
        return None
    is_whole = 2 * parameter.numel() * parameter.element_size() >= state.shape.numel()
    if not is_whole or getattr(state, "packing_format_for_cpu", False):
        return None
    return functional.dequantize_4bit(parameter.data, state).reshape(state.shape)


def stage_input_shape(model: Any) -> Tensor | None:
    """An empty [rows, length, 0] tensor, in the shape of what a later pipeline stage of Megatron has received."""
    hidden = getattr(getattr(model, "decoder", None), "input_tensor", None)
    if not isinstance(hidden, Tensor):
        return None
    pieces = model.config.tensor_model_parallel_size if model.config.sequence_parallel else 1
    return torch.empty(hidden.shape[1], hidden.shape[0] * pieces, 0, device="cpu")


def limits_its_experts(experts: nn.Module) -> bool:
    """Whether this is OLMo-core's module of experts with a fixed capacity."""
    return hasattr(type(experts), "expert_capacity") and hasattr(experts, "ep_world_size")


def expert_capacity(experts: Any, tokens: int) -> int:
    """How many of this rank's `tokens` each expert takes: the first so many that chose it."""
    return experts.expert_capacity(tokens) // experts.ep_world_size
