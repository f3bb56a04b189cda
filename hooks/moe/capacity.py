"""Routers whose experts take only so many tokens, and which choices they dropped."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from ...compat.libraries import limits_its_experts
from ..discovery.wrappers import unadapted
from .load import sum_per_expert


def has_capacity(router: nn.Module) -> bool:
    """Whether a router states a capacity, beyond which it drops tokens. Megatron's has it in its config."""
    base = unadapted(router)
    in_config = getattr(getattr(base, "config", None), "moe_expert_capacity_factor", None) is not None
    return in_config or any("capacity" in key for key in vars(base))


def limiting_experts(beside: Iterable[nn.Module]) -> nn.Module | None:
    """The module that applies a capacity after the router has returned, if there is one."""
    return next(filter(limits_its_experts, beside), None)


def dropped_in(returned: list[Tensor], dense: list[Tensor], logits: Tensor, indices: Tensor) -> Tensor | None:
    """bool [tokens, k], from what a router with a capacity returned. Dynamo traces this.

    `dense` are those of the tensors that depend on its choice.
    """
    tokens, experts = logits.shape
    masks = [t.reshape(tokens, experts) != 0 for t in dense if t.numel() == logits.numel()]
    masks += [
        t.any(-1).reshape(tokens, experts)  # a dispatch mask: [tokens, experts, capacity]
        for t in returned
        if t.dtype == torch.bool and t.ndim > 2 and t.shape[-2] == experts and t.shape[:-2].numel() == tokens
    ]
    if masks:
        return ~torch.stack(masks).any(0).gather(1, indices.long())
    for tensor in returned:  # DeepSpeed's routes: [k, tokens], with -1 for the dropped
        if tensor.dtype in (torch.int32, torch.int64) and tensor.shape == (indices.shape[1], tokens):
            return tensor.T < 0
    return None


def beyond_capacity(indices: Tensor, experts: int, capacity: int) -> Tensor:
    """Which of these choices come after the first `capacity` of their expert."""
    chosen, order = indices.flatten().long().sort(stable=True)
    load = sum_per_expert(chosen, None, experts)
    place = torch.arange(len(chosen), device=chosen.device) - (load.cumsum(0) - load)[chosen]
    return torch.empty_like(chosen, dtype=torch.bool).scatter_(0, order, place >= capacity).view(indices.shape)
