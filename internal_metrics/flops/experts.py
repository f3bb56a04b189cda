"""The sizes of routed experts, whose calls are not followed: their router tells how many tokens each took."""

import math
from typing import NamedTuple

import torch
from torch import nn

from ..hooks.discovery.layers import Router
from ..parameters.table import Parameters
from .matrices import as_matrices, is_matrix, looks_up, matrices_in

_FIXED_BUFFERS = ("megatron", "olmo_core", "deepspeed")


class Experts(NamedTuple):
    """The weights behind each of a router's choices."""

    weights: tuple[float, ...]
    trainable: tuple[float, ...]


class ExpertSizes:
    """Worked out once for each router."""

    def __init__(self, parameters: Parameters) -> None:
        self._parameters, self.shards = parameters, parameters.shards
        self._experts: dict[tuple[nn.Module, int], Experts] = {}
        self._distinct: dict[Experts, Experts] = {}

    def of(self, router: Router, choices: int, ranks: int) -> Experts:
        """`ranks` may each hold a part of the experts. Routers with like experts get the same object."""
        if (router.module, choices) not in self._experts:
            groups = [self._each_expert(module, router, choices) for module in routed_experts(router)]
            groups += [
                [(matrices.weights / shard.shape[0], matrices.trainable / shard.shape[0])] * shard.shape[0]
                for name, shard in self.shards.get(router.owner, {}).items()
                if len(shard.shape) == 3 and is_matrix(name, shard) and (matrices := as_matrices([shard], "linear"))
            ]
            total = torch.zeros(choices, 2, dtype=torch.float64, device="cpu")  # choices without weights come last
            for each in filter(None, groups):
                each = (each * ranks)[:choices]
                total[: len(each)] += torch.tensor(each, dtype=torch.float64, device="cpu")
            found = Experts(*map(tuple, total.T.tolist()))
            self._experts[router.module, choices] = self._distinct.setdefault(found, found)
        return self._experts[router.module, choices]

    def _each_expert(self, module: nn.Module, router: Router, choices: int) -> list[tuple[float, float]]:
        own = {member.shard for member in self._parameters.of(router.module)}
        if isinstance(module, nn.ModuleList | nn.ModuleDict):
            return [self._sizes(expert) for expert in module.children()]
        shards = [shard for shard in matrices_in(self._parameters, module) if shard not in own]
        held = min(
            (shard.shape[0] for shard in shards if len(shard.shape) == 3),
            default=vars(module).get("num_local_experts", choices),
        )
        matrices = as_matrices(shards, "linear")
        return [(matrices.weights / held, matrices.trainable / held)] * held

    def _sizes(self, expert: nn.Module) -> tuple[float, float]:
        """Its weights, and those that train. There may be tens of thousands of experts, so this builds nothing."""
        weights = trainable = 0
        for part in expert.modules():
            for name, shard in self.shards.get(part, {}).items():
                if is_matrix(name, shard) and not looks_up(type(part).__name__):
                    weights += (size := math.prod(shard.shape))
                    trainable += size * shard.trainable
        return weights, trainable


def routed_experts(router: Router) -> list[nn.Module]:
    """Shared experts take every token, and are followed like any other layer."""
    return [module for name, module in router.experts.items() if "shared" not in name.rpartition(".")[2]]


def counts_dropped_tokens(router: Router) -> bool:
    """Whether it belongs to a framework whose own MFU counts every choice, also one beyond an expert's capacity."""
    return any(cls.__module__.startswith(_FIXED_BUFFERS) for cls in type(router.module).__mro__)
