"""OLMo-core drops tokens in the module that holds the experts, and does not say which."""

from typing import Any

from torch import nn


def limits_its_experts(experts: nn.Module) -> bool:
    """Whether this is its module of experts with a fixed capacity."""
    return hasattr(type(experts), "expert_capacity") and hasattr(experts, "ep_world_size")


def expert_capacity(experts: Any, tokens: int) -> int:
    """How many of this rank's `tokens` each expert takes: the first so many that chose it."""
    return experts.expert_capacity(tokens) // experts.ep_world_size
