"""What Megatron-Core keeps in its models and optimizers without offering it."""

import importlib
import sys
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

_GROUPS = {
    "tp": "get_tensor_model_parallel_group",
    "cp": "get_context_parallel_group",
    "pp": "get_pipeline_model_parallel_group",
    "ep": "get_expert_model_parallel_group",
    "expt_tp": "get_expert_tensor_parallel_group",
}


def is_imported() -> bool:
    """Whether this process may have a Megatron model at all."""
    return "megatron.core" in sys.modules


def finalize_model_grads() -> Any:
    """The function that reduces a step's gradients over every kind of parallelism."""
    return sys.modules["megatron.core.distributed.finalize_model_grads"].finalize_model_grads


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


def stage_input_shape(model: Any) -> Tensor | None:
    """An empty [rows, length, 0] tensor, in the shape of what a later pipeline stage has received."""
    hidden = getattr(getattr(model, "decoder", None), "input_tensor", None)
    if not isinstance(hidden, Tensor):
        return None
    pieces = model.config.tensor_model_parallel_size if model.config.sequence_parallel else 1
    return torch.empty(hidden.shape[1], hidden.shape[0] * pieces, 0, device="cpu")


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


def loss_calculation() -> Any:
    """The function through which every schedule calls the user's loss function: `(model, output, loss_func, ...)`."""
    return importlib.import_module("megatron.core.pipeline_parallel.schedules").forward_step_calc_loss


def training_globals() -> tuple[Any, Any, Any]:
    """Megatron-LM's arguments, its `SummaryWriter` and its `wandb` module. Each may be None."""
    state = sys.modules.get("megatron.training.global_vars")
    if state is None:
        return None, None, None
    return state._GLOBAL_ARGS, state.get_tensorboard_writer(), state.get_wandb_writer()
